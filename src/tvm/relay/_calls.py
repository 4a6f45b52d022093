"""A call of an operator, on the results of its arguments."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilewright import ir, ops
from tilewright.graph import Value, graph_input
from tilewright.graph.constants import elements
from tilewright.graph.measuring import comes_from_data, integers
from tvm._views import plain
from tvm.error import TVMError
from tvm.relay._operator import Op
from tvm.relay._values import Result, Unshaped, settled
from tvm.relay.expr import Call


def arguments_of(
    op: Op, args: Sequence[Result], call: Call, sizes: Mapping[ir.Var, ir.Dim], *, from_data: bool
) -> dict[str, Any]:
    """What the operator's definition takes. `sizes` are what the variables in attributes stand for."""
    attrs = {name: with_sizes(value, sizes) for name, value in call.attrs.items()} if sizes else call.attrs
    given = op.arguments(args, attrs)
    _shape_weights(op, given)
    tensors = op.kept_as_tensors(given)
    for name, value in given.items():
        if isinstance(value, Value | Unshaped) and name not in tensors:
            given[name] = _attribute(op, name, settled(value), from_data)
    _require_tensors(op, given)
    return {name: settled(value) for name, value in given.items()}


def with_sizes(thing: Any, sizes: Mapping[ir.Var, ir.Dim]) -> Any:
    if isinstance(thing, ir.Expr):
        typed = {var: ir.cast(size, var.dtype) for var, size in sizes.items()}
        return thing if thing.dtype.is_float else ir.as_dim(ir.substitute(thing, typed))
    if isinstance(thing, tuple | list):
        return tuple(with_sizes(part, sizes) for part in thing)
    if dataclasses.is_dataclass(thing) and not isinstance(thing, type):
        return dataclasses.replace(thing, **{name: with_sizes(part, sizes) for name, part in vars(thing).items()})
    return thing


def _require_tensors(op: Op, given: Mapping[str, Any]) -> None:
    for name in op.operands:
        several = op.signature.parameters[name].annotation == "Values"
        if op.name != "on_device" and not isinstance(settled(given[name]), tuple if several else Value):
            raise TVMError(f"{name} must be {'a tuple of tensors' if several else 'a tensor'}")


def _attribute(op: Op, name: str, value: Value, from_data: bool) -> Any:
    """As a number, or as nested tuples."""
    kind = op.signature.parameters[name].annotation
    value = ops.cast(value, dtype="int64") if kind == "Sizes" and value.dtype.is_float else value
    found = elements(value)
    if found is None and kind not in ("Sizes", "Numbers"):
        raise TVMError(f"{name} can't depend on the inputs' values")
    if found is None and not from_data:
        raise TVMError(f"{name} depends on the inputs' values, which only create_executor and relay.vm can compile")
    if found is None or comes_from_data(*found):
        if kind == "Numbers":
            return value
        found = list(integers(value))
    nested = np.empty(len(found), object)
    nested[:] = [ir.as_dim(item) if isinstance(item, ir.Expr) and item.dtype.is_integer else item for item in found]
    return plain(nested.reshape(value.shape))  # type: ignore[arg-type]


def _shape_weights(op: Op, given: Mapping[str, Any]) -> None:
    operands = [given[name] for name in op.operands]
    if op.weights is None or not any(isinstance(x, Unshaped) and x.value is None for x in operands[1:]):
        return
    data = settled(operands[0])
    shapes = op.weights(SimpleNamespace(**{**given, op.operands[0]: data}))
    for weight, shape in zip(operands[1:], shapes, strict=False):
        if isinstance(weight, Unshaped) and weight.value is None:
            if any(size is None for size in shape):
                raise TVMError(f"give {weight.name!r} a shape, or the operator the attributes that decide it")
            weight.value = graph_input(weight.name, data.dtype, shape)


def layer_of(call: Call) -> str | None:
    """The name that it had in an imported model."""
    return call.span.source_name.name if call.span and call.span.source_name and not call.span.line else None


def place_of(call: Call) -> str:
    if call.span and call.span.line:
        return f" at line {call.span.line}, column {call.span.column}"
    return f" at {layer_of(call)!r}" if layer_of(call) else ""
