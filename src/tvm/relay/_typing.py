"""Between Relay's types and the results of lowering, in both directions."""

from __future__ import annotations

import functools
from collections import defaultdict

from tilewright import ir, ops
from tilewright.frontends.inputs import typical_size
from tilewright.graph import Symbol, Value, effects, graph_input
from tilewright.ir.shapes import same_size, size_vars
from tvm.error import TVMError
from tvm.relay import ty
from tvm.relay._calls import with_sizes
from tvm.relay._values import Abstract, Cell, Choice, Closure, Path, Result, Unknown, Unshaped, is_any, settled
from tvm.relay.expr import Expr, Function, Var


class Typing:
    def __init__(self, *, finds_only_types: bool) -> None:
        self.finds_only_types = finds_only_types
        self.path = Path()
        self.results: dict[Expr, Result] = {}
        self.earlier_results: defaultdict[Expr, list[Result]] = defaultdict(list)
        """Those from the other calls of a function."""
        self.called: set[Function] = set()
        self.sizes: dict[ir.Var, ir.Dim] = {}
        """What the variables in the parameters' shapes stand for."""
        self.first_contents: dict[Cell, Result] = {}
        self._names: set[str] = set()

    def parameter(self, var: Var) -> Result:
        """New inputs of the graph, of the variable's type."""
        return self.inputs(var.name_hint, var.type_annotation)

    def inputs(self, name: str, kind: ty.Type | None) -> Result:
        if isinstance(kind, ty.TupleType):
            return tuple(self.inputs(f"{name}.{n}", field) for n, field in enumerate(kind.fields))
        if isinstance(kind, ty.TensorType):
            return graph_input(name, kind.dtype, [self._size(name, axis, kind) for axis in range(len(kind.dims))])
        if kind is None or isinstance(kind, ty.IncompleteType):
            return Unshaped(name)
        if not self.finds_only_types:
            raise TVMError(f"the parameter {name!r} is {kind}, but a compiled program takes tensors and tuples")
        return self.new_cell(self.inputs(name, kind.value)) if isinstance(kind, ty.RefType) else Abstract(kind)

    def _size(self, name: str, axis: int, kind: ty.TensorType) -> ir.Dim:
        size = kind.dims[axis]
        if isinstance(size, ty.Any):
            return self._unknown(name, axis, kind)
        if self.finds_only_types or isinstance(size, int):
            return size
        for var in size_vars([size]):
            if var not in self.sizes:
                self.sizes[var] = Symbol(self._label(var.name), typical_size(axis, len(kind.dims)))
        return with_sizes(size, self.sizes)

    def _unknown(self, name: str, axis: int, kind: ty.TensorType) -> Unknown:
        return Unknown(self._label(f"{name}[{axis}]"), typical_size(axis, len(kind.dims)))

    def _label(self, name: str) -> str:
        """A Plan tells sizes apart by their names."""
        label = f"{name}_{len(self._names)}" if name in self._names else name
        self._names.add(label)
        return label

    def new_cell(self, contents: Result) -> Cell:
        cell = Cell()
        self.first_contents[cell] = contents
        self.path.store = self.path.store | {cell: contents}
        return cell

    def conformed(self, result: Result, declared: ty.Type | None, what: str) -> Result:
        """The result as one of the declared type. If only a run can tell whether it has those sizes, that checks."""
        if isinstance(result, Unshaped) and result.value is None and isinstance(declared, ty.TensorType):
            result.value = self.inputs(result.name, declared)
        if not self._fits(result, declared):
            raise TVMError(f"{what} is declared as {declared}, but is {self.type_of(result)}")
        return self._resized(result, declared, f"{what} doesn't have the sizes of its type, {declared}")

    def _fits(self, result: Result, declared: ty.Type | None) -> bool:
        if isinstance(declared, ty.TupleType):
            same_length = isinstance(result, tuple) and len(result) == len(declared.fields)
            return same_length and all(map(self._fits, result, declared.fields))
        if isinstance(declared, ty.FuncType | ty.RefType):
            return not isinstance(result, Value | tuple)
        if not isinstance(declared, ty.TensorType):
            return True
        value = settled(result)
        if not isinstance(value, Value) or (value.dtype, value.ndim) != (declared.dtype, len(declared.dims)):
            return False
        for size, wanted in zip(value.shape, declared.dims, strict=True):
            named = size_vars([wanted])
            if len(named) == 1 and same_size(ir.as_dim(named[0]), wanted):  # type: ignore[arg-type]
                self.sizes.setdefault(named[0], size)
            expected = wanted if isinstance(wanted, ty.Any) else with_sizes(wanted, self.sizes)
            if isinstance(size, int) and isinstance(expected, int) and size != expected:
                return False
        return True

    def _resized(self, result: Result, declared: ty.Type | None, message: str) -> Result:
        if isinstance(declared, ty.TupleType):
            return tuple(self._resized(*pair, message) for pair in zip(result, declared.fields, strict=True))
        if not isinstance(declared, ty.TensorType):
            return result
        value = settled(result)
        shape, conditions = list(value.shape), []
        for axis, (size, wanted) in enumerate(zip(value.shape, declared.dims, strict=True)):
            if isinstance(wanted, int) and not isinstance(size, int):
                shape[axis] = wanted
                conditions.append(ir.equal(size, wanted))
            elif isinstance(wanted, ty.Any) and self.finds_only_types and not is_any(size):
                shape[axis] = self._unknown("", axis, declared)
        if all(map(same_size, shape, value.shape)):
            return value
        if self.finds_only_types:
            return graph_input(value.name, value.dtype, shape)
        return ops.reshape(effects.checked(value, ir.all_of(*conditions), message), shape=tuple(shape))

    def type_of(self, result: Result, within: tuple[Function, ...] = ()) -> ty.Type:
        match result:
            case Unshaped():
                return self.type_of(result.value)
            case tuple():
                return ty.TupleType(self.type_of(field, within) for field in result)
            case Choice():
                return self.type_of(result.then, within)
            case Abstract():
                return result.type
            case Cell():
                return ty.RefType(self.type_of(self.first_contents[result], within))
            case Closure(function) if function not in within:
                return self.function_type(function, (*within, function))
            case Value():
                return ty.TensorType([ty.Any() if is_any(n) else n for n in result.shape], result.dtype)
        return ty.IncompleteType()

    def type_at(self, expr: Expr, within: tuple[Function, ...] = ()) -> ty.Type:
        """One that holds what the expression was in every call."""
        results = [self.results.get(expr), *self.earlier_results.get(expr, ())]
        return functools.reduce(_joined, (self.type_of(result, within) for result in results))

    def function_type(self, function: Function, within: tuple[Function, ...] = ()) -> ty.FuncType:
        def found(declared: ty.Type | None, part: Expr) -> ty.Type:
            return declared if declared is not None and is_complete(declared) else self.type_at(part, within)

        params = [found(param.type_annotation, param) for param in function.params]
        return ty.FuncType(params, found(function.ret_type, function.body), function.type_params)


def is_complete(kind: ty.Type | None) -> bool:
    match kind:
        case ty.TupleType():
            return all(map(is_complete, kind.fields))
        case ty.FuncType():
            return all(map(is_complete, (*kind.arg_types, kind.ret_type)))
        case ty.RefType():
            return is_complete(kind.value)
    return not isinstance(kind, ty.IncompleteType | None)


def _joined(a: ty.Type, b: ty.Type) -> ty.Type:
    if isinstance(a, ty.TupleType) and isinstance(b, ty.TupleType) and len(a.fields) == len(b.fields):
        return ty.TupleType(map(_joined, a.fields, b.fields))
    if isinstance(a, ty.TensorType) and isinstance(b, ty.TensorType) and len(a.dims) == len(b.dims):
        return ty.TensorType(
            [x if str(x) == str(y) else ty.Any() for x, y in zip(a.dims, b.dims, strict=True)], a.dtype
        )
    return a


def alike(a: ty.Type, b: ty.Type, *, sizes_may_differ: bool) -> bool:
    if isinstance(a, ty.TupleType) and isinstance(b, ty.TupleType) and len(a.fields) == len(b.fields):
        return all(alike(x, y, sizes_may_differ=sizes_may_differ) for x, y in zip(a.fields, b.fields, strict=True))
    if isinstance(a, ty.TensorType) and isinstance(b, ty.TensorType):
        fixed = [(x, y) for x, y in zip(a.dims, b.dims, strict=False) if isinstance(x, int) and isinstance(y, int)]
        sizes_fit = sizes_may_differ or all(x == y for x, y in fixed)
        return (a.dtype, len(a.dims)) == (b.dtype, len(b.dims)) and sizes_fit
    return not any(isinstance(kind, ty.TupleType | ty.TensorType) for kind in (a, b))
