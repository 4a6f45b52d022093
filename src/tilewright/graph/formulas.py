"""Tensor expressions as nodes, for those that no operator names, such as the stages of a gradient."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ops
from tilewright.graph.nodes import Value, apply
from tilewright.ir import Const, Dim, Expr, Var, as_dim, as_index, cast
from tilewright.ir.expr import Select
from tilewright.ir.shapes import is_one, same_size, size_vars
from tilewright.ir.traverse import nodes, rewriter, substituter
from tilewright.ops.pointwise import elementwise
from tilewright.ops.properties import Properties, broadcast_operands
from tilewright.te.autodiff.stages import values_of, with_own_axes
from tilewright.te.reduction import Reduce
from tilewright.te.serial import has_reductions
from tilewright.te.tensor import ComputeOp, Read, Requirement, Tensor, compute_many


class Formula:
    """One stage, as an attribute. Its symbols are an attribute too, `sizes`, so that passes can see and change them."""

    def __init__(self, op: ComputeOp) -> None:
        self.op, self.operands = op, op.input_tensors
        parts = [*op.body, *op.outputs[0].shape, *(each.condition for each in op.requires)]
        self.symbols = tuple(var for var in size_vars(parts) if var not in op.axis)
        self._operator: ops.Operator[Tensor] | ops.Operator[tuple[Tensor, ...]]
        if self._is_elementwise():
            self._operator = _mapped
        else:
            self._operator = _moved if all(map(_only_moves, op.body)) else _computed

    def __call__(self, *operands: Value) -> tuple[Value, ...]:
        """Adds the node."""
        results = apply(self._operator, *operands, formula=self, sizes=self.symbols)
        return results if isinstance(results, tuple) else (results,)

    def __repr__(self) -> str:
        return self.op.name

    def _is_elementwise(self) -> bool:
        op, shape = self.op, self.op.outputs[0].shape
        if len(op.body) > 1 or has_reductions(op.body[0]) or not self.operands:
            return False
        reads = [node for node in nodes(*op.body) if isinstance(node, Read)]
        for read in reads:
            if any(index.is_data for index in read.operands):  # it may be out of range, even where the size is 1
                return False
            own = zip(read.operands[::-1], read.tensor.shape[::-1], op.axis[::-1], strict=False)
            if not all(is_one(size) or (index is axis and same_size(size, axis.extent)) for index, size, axis in own):
                return False
        fills_shape = any(x.ndim == len(shape) and all(map(same_size, x.shape, shape)) for x in self.operands)
        scalars: dict[Expr, Expr] = {read: Var("element", read.dtype, is_data=True) for read in reads}
        uses_position = not rewriter(lambda node: scalars.get(node, node))(op.body[0]).free_vars.isdisjoint(op.axis)
        fits = all(x.ndim <= len(shape) for x in self.operands)
        return fills_shape and fits and not uses_position


def _only_moves(value: Expr) -> bool:
    if isinstance(value, Select):
        return all(map(_only_moves, value.operands[1:])) and not value.operands[0].is_data
    return not value.is_data or (isinstance(value, Read | Const) and not has_reductions(value))


def _element(*elements: Expr, formula: Formula, sizes: Sequence[Dim]) -> Expr:
    given = dict(zip(formula.operands, elements, strict=True))
    read = rewriter(lambda node: cast(given[node.tensor], node.dtype) if isinstance(node, Read) else node)
    return read(substituter(dict(zip(formula.symbols, sizes, strict=True)))(formula.op.body[0]))


def _definition(*operands: Tensor, formula: Formula, sizes: Sequence[Dim]) -> tuple[Tensor, ...]:
    op, given = formula.op, dict(zip(formula.operands, operands, strict=True))
    known = dict(zip(formula.symbols, sizes, strict=True))

    def rebuilt(node: Expr) -> Expr:
        return cast(given[node.tensor][node.operands], node.dtype) if isinstance(node, Read) else with_own_axes(node)

    def elements(*indices: Expr) -> Sequence[Expr]:
        put, rebuild = substituter(known | dict(zip(op.axis, indices, strict=True))), rewriter(rebuilt)
        body = [rebuild(put(value)) for value in op.body]
        is_one_reduction = isinstance(op.body[0], Reduce) and op.body == values_of(op.body[0])
        return values_of(body[0]) if is_one_reduction and isinstance(body[0], Reduce) else body

    resized = substituter(known)
    shape = [as_dim(resized(as_index(size))) for size in op.outputs[0].shape]
    requires = [Requirement(resized(each.condition), each.message) for each in op.requires]
    return compute_many(shape, elements, op.name, requires)


_mapped = elementwise(_element, "map")
_moved = ops.Operator("move", ops.Kind.MOVEMENT, _definition, Properties(reread=broadcast_operands))
_computed = ops.Operator("compute", ops.Kind.HEAVY, _definition)
