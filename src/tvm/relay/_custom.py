"""Operators whose computation a program registers. That tensor expression becomes a node of the graph like any other.

The compiler fuses and schedules it, so a schedule that is registered with it is kept but not run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright import ops
from tilewright.graph import Value, apply, constant
from tilewright.graph.effects import checked
from tilewright.ir.shapes import same_size
from tilewright.ops.rules import Requirements
from tilewright.te import Tensor
from tvm._views import classic, native, sizes
from tvm.error import OpNotImplemented, TVMError
from tvm.relay import ty
from tvm.relay._operator import Op, Values
from tvm.relay.expr import Attrs, Call
from tvm.target import Target


class CustomOp(Op):
    """One that the program has also named. Its calls are made with `relay.Call`, and have any attributes."""

    def __init__(self, name: str, description: str = "") -> None:
        def definition(inputs: Values, attrs: Any) -> Any:
            types = [_type(x) for x in inputs]
            if self.num_inputs not in (-1, len(inputs)):
                raise TVMError(f"it takes {self.num_inputs} operands")
            result_type = self.type_relation(types, attrs) if self.type_relation else None
            if result_type is None:
                raise TVMError("its type can't be inferred; give it a relation that accepts these, with add_type_rel")
            return _computed(self, inputs, attrs, result_type)

        super().__init__(name, definition)
        self.description, self.num_inputs = description, -1
        self.reset_attr("TOpPattern")

    @property
    def definition(self) -> Callable[..., Any]:
        return self.own_definition

    def call(self, /, *positional: Any, **named: Any) -> Any:
        return Call(self, positional, named)

    def arguments(self, args: Sequence[Any], attrs: Mapping[str, Any]) -> dict[str, Any]:
        return {"inputs": tuple(args), "attrs": attrs if isinstance(attrs, Attrs) else Attrs(attrs)}


def overridden(op: Op) -> Callable[..., Any]:
    """The definition of one of our operators, which still gives the result's type, with the program's computation."""

    def definition(*positional: Any, **named: Any) -> Any:
        given = op.signature.bind(*positional, **named).arguments
        result_type = _type(op.own_definition(**given))
        inputs = [x for name in op.inputs for x in _fields(given.get(name)) if isinstance(x, Value)]
        return _computed(op, inputs, op.attributes(given), result_type)

    return definition


def known_relation(name: str) -> Callable[..., Any]:
    def broadcast(types: Sequence[ty.TensorType], attrs: Attrs, dtype: str = "") -> ty.Type:
        return ty.TensorType(Requirements().broadcast(*(sizes(kind.shape) for kind in types)), dtype or types[0].dtype)

    relations: dict[str, Callable[..., Any]] = {
        "Identity": lambda types, attrs: types[0],
        "Broadcast": broadcast,
        "BroadcastComp": functools.partial(broadcast, dtype="bool"),
    }
    if name not in relations:
        raise TVMError(f"there is no type relation {name!r}; give a function, or one of {', '.join(relations)}")
    return relations[name]


def _fields(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _type(value: Any) -> ty.Type:
    if isinstance(value, list | tuple):
        return ty.TupleType(map(_type, value))
    return ty.TensorType(value.shape, value.dtype)


def _computation(op: Op, attrs: Attrs, inputs: list[Any], result_type: ty.Type) -> Callable[..., Any]:
    if strategy := op.get_attr("FTVMStrategy"):
        target = Target.current() or Target("llvm")
        with target:
            return strategy(attrs, inputs, result_type, target).best().compute
    return op.get_attr("FTVMCompute")


def _computed(op: Op, inputs: Sequence[Any], attrs: Attrs, result_type: ty.Type) -> Any:
    types: Any = result_type.fields if isinstance(result_type, ty.TupleType) else [result_type]

    def definition(*tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        shown = classic(tensors)
        results = _fields(native(_computation(op, attrs, shown, result_type)(attrs, shown, result_type)))
        if len(results) != len(types) or not all(map(_has_type, results, types)):
            given = ", ".join(str(_type(x)) for x in results)
            raise TVMError(f"the registered computation gives {given}, but the operator's type is {result_type}")
        return tuple(results) if isinstance(result_type, ty.TupleType) else results[0]

    if not (op.has_attr("FTVMCompute") or op.has_attr("FTVMStrategy")):
        results = [_uncomputable(op, kind) for kind in types]
        return results if isinstance(result_type, ty.TupleType) else results[0]
    return apply(ops.Operator(op.name, ops.Kind.HEAVY, definition), *(x for each in inputs for x in _fields(each)))


def _has_type(result: Tensor, kind: ty.TensorType) -> bool:
    if (result.dtype, result.ndim) != (kind.dtype, len(kind.dims)):
        return False
    pairs = zip(result.shape, kind.dims, strict=True)
    return all(not (isinstance(a, int) and isinstance(b, int)) or same_size(a, b) for a, b in pairs)


def _uncomputable(op: Op, kind: ty.TensorType) -> Value:
    """Passes may work on a module that has such a call, but a run fails."""
    if any(isinstance(size, ty.Any) for size in kind.dims):
        raise OpNotImplemented("a result with Any() in its type needs register_compute or register_strategy")
    message = f"{op.name} has no computation; give it one with register_compute or register_strategy"
    return checked(ops.broadcast_to(constant(0, kind.dtype), shape=sizes(kind.shape)), constant(False), message)
