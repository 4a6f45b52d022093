"""Sizes that come from data. Each is a symbol, which is read from its tensor while the model runs."""

from __future__ import annotations

import math
import weakref
from collections.abc import Container, Sequence
from typing import Any

from tilewright import ops
from tilewright.dtype import BOOL, INT32, INT64
from tilewright.errors import Error
from tilewright.graph.broadcasting import broadcast_size, may_stretch, nesting
from tilewright.graph.constants import elements
from tilewright.graph.dependence import in_order
from tilewright.graph.flow import scalar
from tilewright.graph.nodes import Node, Value, apply, producers, typical
from tilewright.graph.statements import TYPICAL_SIZE, Found, Statement
from tilewright.ir import Dim, Expr, as_dim
from tilewright.ir.expr import Binary, Call, Const
from tilewright.ir.shapes import Shape, format_shape, is_static, same_shape, size_vars
from tilewright.ir.traverse import nodes
from tilewright.ops.rules import at_most_one
from tilewright.te.tensor import Requirement

_MOST_INTEGERS = 64
_DEEPEST_BROADCAST = 3
"""Beyond this `nesting`, sizes must be equal, lest each layer of a model have sizes and kernels of its own."""
_readings: weakref.WeakValueDictionary[int, Statement] = weakref.WeakValueDictionary()
"""By the identity of the tensor, so that two readings of one give sizes that are known to be equal."""


def measure_size(count: Value) -> Dim:
    """An integer that can't be negative."""
    symbol = Found()
    Statement("read", [scalar(count, INT64, "a size")], symbols=[symbol])
    return symbol


def comes_from_data(*sizes: Any) -> bool:
    return any(isinstance(var, Found) for var in size_vars(sizes))


def may_be_negative(*sizes: Any) -> bool:
    """Whether they depend on integers from data, which may be anything."""
    return any(not var.is_size for var in size_vars(sizes))


def named(size: Any) -> Dim:
    """A size, as one symbol if it is a formula of integers from data. That keeps the shapes after it simple."""
    size = as_dim(size)
    return _defined(size) if may_be_negative(size) else size


def _defined(size: Dim) -> Dim:
    symbol = Found()
    Statement("define", [], symbols=[symbol], sizes=[size])
    return symbol


def stretched(operands: Sequence[Value], *, kept: int = 0) -> list[Value]:
    """Operands that are to be broadcast together, but for their last `kept` axes, with symbolic sizes that may be 1."""
    whole = broadcast_shape(*(x.shape[: max(x.ndim - kept, 0)] for x in operands))
    return [stretched_to(x, (*whole, *x.shape[max(x.ndim - kept, 0) :])) for x in operands]


def broadcast_shape(*shapes: Shape) -> Shape:
    """What shapes broadcast to, if they do."""
    result: list[Dim] = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = [shape[axis] for shape in shapes if len(shape) >= -axis]
        long = [size for size in sizes if not at_most_one(size)] or sizes
        whole = broadcast_size(long)
        if nesting(whole) > _DEEPEST_BROADCAST:
            whole = _defined(whole) if comes_from_data(whole) else min(long, key=nesting)
        result.append(whole)
    return tuple(result)


def stretched_to(x: Value, shape: Shape) -> Value:
    """`x` with the sizes that `shape` has on its last axes, wherever its own might have to stretch to them."""
    sizes = list(x.shape)
    for axis in range(-min(x.ndim, len(shape)), 0):
        own, whole = sizes[axis], shape[axis]
        is_too_deep = nesting(own) >= _DEEPEST_BROADCAST and not comes_from_data(own) and nesting(own) > nesting(whole)
        if may_stretch(own, whole) and not (at_most_one(own) or is_too_deep):
            sizes[axis] = whole
    return x if same_shape(x.shape, sizes) else ops.stretch(x, shape=tuple(sizes))


def unchecked(measured: Sequence[Value], results: Sequence[Value], given: Container[Value] = ()) -> list[Requirement]:
    """A node whose shape alone is wanted never runs, but that shape is right only if its conditions hold.

    These are the conditions behind `measured`, back to what is `given`, that computing the results doesn't check.
    """

    def behind(values: Sequence[Value]) -> dict[Expr, Requirement]:
        items = in_order(values, given)
        return {each.condition: each for item in items if isinstance(item, Node) for each in item.requires}

    wanted = behind(measured)
    checked = wanted and behind(results)
    return [requirement for condition, requirement in wanted.items() if condition not in checked]


def integers(value: Value) -> tuple[Dim, ...]:
    """The elements of a short tensor of integers. As much as can be is resolved now, and only the rest is read."""
    if not value.dtype.is_integer:
        raise Error(f"expected integers, not {value.dtype} values")
    if (found := _resolved(value)) is not None:
        return found
    if not _is_short(value):
        raise Error(f"expected a known number of integers, at most {_MOST_INTEGERS}, not {format_shape(value.shape)}")

    def is_read(x: Value) -> bool:
        return x.node is None or not all(y.is_constant or _is_short(y) for y in x.node.operands)

    twins: dict[Value, Value] = {}

    def twin(x: Value) -> Value:
        if x not in twins:
            twins[x] = x if x.is_constant or _resolved(x) is not None else _read(x)
        return twins[x]

    for node in producers([value], lambda x: x.is_constant or is_read(x)):
        rebuilt = Node(node.op, [x and twin(x) for x in node.inputs], node.attrs)
        may_wrap = node.op.kind is not ops.Kind.MOVEMENT and node.output.dtype not in (BOOL, INT64)
        if not may_wrap and all(map(_is_plain, rebuilt.outputs)):
            twins.update(zip(node.outputs, rebuilt.outputs, strict=True))
    found = _resolved(twin(value))
    return found if found is not None else _resolved(_read(value)) or ()


def _is_plain(value: Value) -> bool:
    """Whether formulas can stand for its elements. If not, a kernel computes them, and they are read.

    A huge integer is cut down when it is read, so it must stay huge: no other huge one may meet it, nor a remainder.
    """

    def is_plain(part: Expr) -> bool:
        if part.dtype not in (BOOL, INT32, INT64) or isinstance(part, Call):
            return False
        if isinstance(part, Const):
            return abs(part.value) <= INT32.highest
        return not isinstance(part, Binary) or part.dtype is BOOL or part.op in ("add", "sub", "mul", "min", "max")

    found = elements(value)
    return found is not None and all(
        sum(not var.is_size for var in formula.free_vars) == 1 and all(map(is_plain, nodes(formula)))
        for formula in found
        if may_be_negative(formula)
    )


def _is_short(value: Value) -> bool:
    whole = not value.dtype.is_float
    return whole and is_static(value.shape) and math.prod(map(typical, value.shape)) <= _MOST_INTEGERS


def _resolved(value: Value) -> tuple[Dim, ...] | None:
    """Sizes are computed in integers, so a formula that passes through floats is left to a kernel."""
    found = elements(value)
    parts = (part for size in found or () if isinstance(size, Expr) for part in nodes(size))
    if found is None or any(part.dtype.is_float for part in parts):
        return None
    return tuple(map(as_dim, found)) if value.dtype.is_integer else tuple(found)


def _read(value: Value) -> Value:
    """An equal tensor that is made of symbols."""
    statement = _readings.get(id(value))
    if statement is None:
        count = math.prod(map(typical, value.shape))
        symbols = [Found(typical=TYPICAL_SIZE // 8, signed=True) for _ in range(count)]
        statement = _readings[id(value)] = Statement("read", [value], symbols=symbols)
    return ops.cast(ops.reshape(apply(ops.sizes, values=statement.symbols), shape=value.shape), dtype=value.dtype)
