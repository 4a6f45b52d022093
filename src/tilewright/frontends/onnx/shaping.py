"""Converters for operators that make, rearrange and index tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.onnx.elements import element_type
from tilewright.frontends.onnx.node import CONVERTERS, OnnxNode, converts, known_sizes
from tilewright.graph import Value, apply, constant
from tilewright.graph.constants import elements
from tilewright.graph.effects import checked
from tilewright.graph.measuring import broadcast_shape, may_be_negative, named, stretched_to
from tilewright.ir import Dim, Expr, as_dim, as_index, equal, select
from tilewright.ir.shapes import Shape, ceil_div, larger, product, same_size, smaller
from tilewright.ops.rules import normal_axis

_LONGEST_SHORT_STEP = 2**16

CONVERTERS.update(
    Concat=lambda node, *parts: ops.concatenate(*parts, axis=node.attr("axis")),
    Gather=lambda node, x, indices: ops.take(x, indices, axis=node.attr("axis", 0)),
    GatherElements=lambda node, x, indices: ops.take_along_axis(x, indices, axis=node.attr("axis", 0)),
    GatherND=lambda node, x, indices: ops.gather_nd(x, indices, batch_axes=node.attr("batch_dims", 0)),
    Shape=lambda node, x: apply(ops.sizes, values=x.shape[node.attr("start", 0) : node.attr("end", None)]),
    Size=lambda node, x: ops.reshape(apply(ops.sizes, values=(product(x.shape),)), shape=()),
    Squeeze=lambda node, x, axes=None: ops.squeeze(x, node.integers("axes", axes) or None),
    Tile=lambda node, x, repeats: ops.tile(x, repeats=known_sizes(repeats, "repeats")),
    Transpose=lambda node, x: ops.transpose(x, axes=node.attr("perm", tuple(reversed(range(x.ndim))))),
    Trilu=lambda node, x, k=None: ops.triangle(x, k or constant(0, "int64"), upper=bool(node.attr("upper", 1))),
    Unsqueeze=lambda node, x, axes=None: ops.expand_dims(x, node.integers("axes", axes)),
)


@converts("Constant")
def _constant(node: OnnxNode) -> Value:
    for name, dtype in (("value_float", "float32"), ("value_int", "int64")):
        for spelling in (name, name + "s"):
            if (numbers := node.attr(spelling, None)) is not None:
                return constant(numbers, dtype)
    if not isinstance(value := node.attr("value"), Value):
        raise Error("its value must be a tensor")
    return value


@converts("ConstantOfShape")
def _constant_of_shape(node: OnnxNode, shape: Value) -> Value:
    fill = ops.reshape(node.attr("value", constant(0, "float32")), shape=())
    return ops.broadcast_to(fill, shape=tuple(map(named, known_sizes(shape, "shape"))))


@converts("Expand")
def _expand(node: OnnxNode, x: Value, shape: Value) -> Value:
    sizes = tuple(map(named, known_sizes(shape, "shape")))
    whole = broadcast_shape(x.shape, sizes)
    # The sizes that are asked for may stretch too, and must fit all the same.
    asked = stretched_to(ops.broadcast_to(constant(0, x.dtype), shape=sizes), whole)
    if asked.node is not None and asked.node.op is ops.stretch:
        x = ops.provided(x, requires=asked.node.definition.requires)
    return ops.broadcast_to(stretched_to(x, whole), shape=asked.shape)


@converts("EyeLike")
def _eye_like(node: OnnxNode, like: Value) -> Value:
    rows, columns = (apply(ops.arange, size=size) for size in like.shape)
    ones, code = ops.equal(ops.add(ops.expand_dims(rows, [1]), node.attr("k", 0)), columns), node.attr("dtype", None)
    return ops.cast(ones, dtype=like.dtype if code is None else element_type(code, "its result"))


@converts("Range")
def _range(node: OnnxNode, start: Value, limit: Value, delta: Value) -> Value:
    start, limit, delta = (ops.reshape(x, shape=()) for x in (start, limit, delta))
    (step,) = elements(delta) or [None]
    if isinstance(step, int | float) and step == 0:
        raise Error("its step can't be zero")
    wide = "float32" if start.dtype.is_float and start.dtype.bits < 32 and node.attr("stash_type", 1) else start.dtype
    node.ignore("stash_type")
    # A huge span is cut down when it is read from data, yet with a long step it has few elements.
    are_known = all(elements(x) is not None for x in (start, limit))
    if start.dtype.is_integer and isinstance(step, int) and (are_known or abs(step) <= _LONGEST_SHORT_STEP):
        (span,) = known_sizes(ops.subtract(*(ops.cast(x, dtype="int64") for x in (limit, start))), "limit")
        count = named(larger(ceil_div(span * (1 if step > 0 else -1), abs(step)), 0))
    else:
        bounds = (x if x.dtype.is_float else ops.cast(x, dtype="int64") for x in (start, limit, delta))
        (steps,) = known_sizes(ops.range_length(*bounds), "limit")
        count = named(steps)
    positions, first_value, stride = (ops.cast(x, dtype=wide) for x in (apply(ops.arange, size=count), start, delta))
    return ops.cast(ops.add(ops.multiply(positions, stride), first_value), dtype=start.dtype)


@converts("Reshape")
def _reshape(node: OnnxNode, x: Value, shape: Value) -> Value:
    sizes, copies = known_sizes(shape, "shape"), not node.attr("allowzero", 0)
    wanted: list[Any] = [x.shape[n] if copies and same_size(size, 0) else size for n, size in enumerate(sizes)]
    if may_be_negative(*wanted):  # Then any of them may turn out to be 0, for a copy, or -1, for the rest.
        for n in range(min(len(wanted), x.ndim) if copies else 0):
            wanted[n] = _or_copied(wanted[n], x.shape[n]) if may_be_negative(wanted[n]) else wanted[n]
        inferred = sum(select(equal(size, -1), as_index(1), as_index(0)) for size in wanted)
        x = checked(x, inferred <= 1, "can't reshape to a shape in which more than one size is -1")
        rest = _rest(x.shape, wanted)
        wanted = [named(select(equal(size, -1), rest, as_index(size))) for size in wanted]
    elif copies and any(same_size(size, -1) for size in wanted):
        for n, size in enumerate(wanted[: x.ndim]):
            if not _is_factor(size, x.shape):
                wanted[n] = _or_copied(size, x.shape[n])
            elif not isinstance(size, int) and not isinstance(as_dim(size // x.shape[n]), int):
                stays = (size > 0) | equal(x.shape[n], 0)
                x = checked(x, stays, f"can't reshape an empty tensor so that a size of 0 copies its axis {n}")
    return ops.reshape(x, shape=wanted)


def _or_copied(size: Dim, own: Dim) -> Dim:
    return as_dim(select(equal(size, 0), as_index(own), as_index(size)))


def _is_factor(size: Dim, shape: Shape) -> bool:
    """Such a size is zero only if there are no elements. Refusing to copy one then keeps later sizes simple."""
    return isinstance(size, int) or same_size(as_dim(product(shape) % size), 0)


def _rest(shape: Shape, wanted: Sequence[Dim]) -> Expr:
    """What -1 stands for. Where another size is zero, zeros count on neither side, as in ONNX Runtime."""
    others = [as_dim(select(equal(size, -1), 1, as_index(size))) for size in wanted]
    whole, rest = (product(larger(size, 1) for size in sizes) for sizes in (shape, others))
    is_empty = equal(product(shape), 0) & (as_index(product(others)) != 0)
    return select(is_empty, 0, as_index(whole) // rest)


@converts("Flatten")
def _flatten(node: OnnxNode, x: Value) -> Value:
    axis = node.attr("axis", 1)
    return flattened(x, axis if axis == x.ndim else normal_axis(axis, x.ndim))


def flattened(x: Value, axis: int) -> Value:
    return ops.reshape(x, shape=(product(x.shape[:axis]), product(x.shape[axis:])))


@converts("Slice")
def _slice(node: OnnxNode, x: Value, *inputs: Value | None) -> Value:
    starts, ends, axes, steps = [*inputs] + [None] * (4 - len(inputs))
    firsts = known_sizes(starts, "starts") if starts else node.attr("starts")
    lasts = known_sizes(ends, "ends") if ends else node.attr("ends")
    chosen, strides = node.integers("axes", axes, range(len(firsts))), node.integers("steps", steps, [1] * len(firsts))
    for axis, first, last, step in zip(chosen, firsts, lasts, strides, strict=True):
        size = x.shape[normal_axis(axis, x.ndim)]
        # Unlike Python, a backward slice that starts before the beginning takes the first element.
        if step < 0 and (may_be_negative(first) or (isinstance(first, int) and first < -1)):
            first = larger(first, smaller(as_dim(-size), -1))
        x = ops.slice_axis(x, axis, first, last, step)
        if may_be_negative(first, last) and x.node:
            x = x.node.op(*x.node.inputs, **x.node.attrs | {"size": named(x.node.attrs["size"])})
    return x


@converts("Split")
def _split(node: OnnxNode, x: Value, lengths: Value | None = None) -> list[Value]:
    axis = normal_axis(node.attr("axis", 0), x.ndim)
    sizes = list(map(named, known_sizes(lengths, "split"))) if lengths else node.attr("split", None)
    if sizes is None:
        count, total = node.attr("num_outputs", node.output_count), x.shape[axis]
        each = ceil_div(total, count)
        sizes = [smaller(each, larger(as_dim(total - n * each), 0)) for n in range(count)]
    return ops.split(x, axis, sizes)


@converts("Pad")
def _pad(node: OnnxNode, x: Value, pads: Value | None = None, fill: Any = None, axes: Value | None = None) -> Value:
    amounts = known_sizes(pads, "pads") if pads else node.attr("pads")
    chosen = node.integers("axes", axes, range(x.ndim))
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.ndim
    for axis, before, after in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        widths[normal_axis(axis, x.ndim)] = (before, after)
    fill, mode = fill or node.attr("value", None), node.attr("mode", "constant")
    if mode == "constant":
        return ops.pad(x, fill, widths=widths)
    # What is cropped is not there to be reflected or wrapped.
    cropped = ops.pad(x, widths=[(smaller(before, 0), smaller(after, 0)) for before, after in widths])
    return ops.pad(cropped, fill, widths=[(larger(before, 0), larger(after, 0)) for before, after in widths], mode=mode)
