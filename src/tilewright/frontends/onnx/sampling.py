"""Converters for operators that resample, select and scatter."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.onnx.node import CONVERTERS, OnnxNode, converts, known_sizes, known_values
from tilewright.frontends.onnx.rounding import converted, widened
from tilewright.graph import Value
from tilewright.graph.measuring import broadcast_shape, stretched_to
from tilewright.ir import Dim, as_dim, as_index, minimum, select
from tilewright.ir.shapes import is_empty, is_static
from tilewright.ops.contraction import parse_equation
from tilewright.ops.rules import normal_axis, same_dtype

_METHODS = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic", "bicubic": "cubic"}
_COMBINATIONS = {"none": "replace", "max": "max", "min": "min"}
_EXACT_PARTS = 16
"""float32 holds sixteenths of any size up to a million."""

CONVERTERS.update(
    ReverseSequence=lambda node, x, lengths: ops.reverse_sequence(
        x, lengths, axis=node.attr("time_axis", 0), batch_axis=node.attr("batch_axis", 1)
    ),
    ScatterND=lambda node, *inputs: _scatter(node, ops.scatter_nd, *inputs),
)


@converts("Einsum")
def _einsum(node: OnnxNode, *operands: Value) -> Value:
    equation = node.attr("equation")
    terms, wanted = parse_equation(equation, [x.ndim for x in operands])
    sizes = defaultdict(list)
    for x, labels in zip(operands, terms, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            sizes[label].append((size,))
    shapes = [tuple(broadcast_shape(*sizes[label])[0] for label in labels) for labels in terms]
    factors = list(map(stretched_to, operands, shapes))
    sums_first = len(terms) == 2 and not set(terms[0]) ^ set(terms[1]) <= set(wanted)
    if len(terms) > 2 or sums_first:
        return converted(ops.einsum(equation, *map(widened, factors)), same_dtype(*operands))
    return ops.einsum(equation, *factors)


@converts("DepthToSpace", "SpaceToDepth")
def _move_blocks(node: OnnxNode, x: Value) -> Value:
    move = ops.depth_to_space if node.op_type == "DepthToSpace" else ops.space_to_depth
    return move(x, node.attr("blocksize"), blocks_first={"DCR": True, "CRD": False}[node.attr("mode", "DCR")])


def _numbers(value: Value | None, what: str) -> list[float] | None:
    """None for an input that is left out, which older opsets spell as an empty tensor."""
    return None if value is None or is_empty(value.shape) else known_values(value, what)


@converts("Resize", "Upsample")
def _resize(node: OnnxNode, x: Value, *given: Value | None) -> Value:
    method = _METHODS[node.attr("mode", "nearest")]
    if node.opset < 11:
        return _old_resize(x, (_numbers(given[0], "scales") if given else node.attr("scales")) or [], method)
    roi, scales, sizes = (*given, None, None)[:3]
    axes = [normal_axis(axis, x.ndim) for axis in node.attr("axes", range(x.ndim))]
    coordinates = node.attr("coordinate_transformation_mode", "half_pixel")

    def on_every_axis(values: Any, others: Any) -> Any:
        chosen = None if values is None else dict(zip(axes, values, strict=True))
        return chosen and tuple(chosen.get(axis, other) for axis, other in enumerate(others))

    region = _numbers(roi, "roi") if coordinates == "tf_crop_and_resize" else None
    shape = known_sizes(sizes, "sizes") if sizes and not is_empty(sizes.shape) else None
    factors, policy = _numbers(scales, "scales"), node.attr("keep_aspect_ratio_policy", "stretch")
    if shape and policy != "stretch":
        shape, factors = _same_aspect([x.shape[axis] for axis in axes], shape, policy)
    elif factors and not shape:
        shape = _scaled([x.shape[axis] for axis in axes], factors)
    return ops.resize(
        x,
        shape=on_every_axis(shape, x.shape),
        scales=on_every_axis(factors, [1.0] * x.ndim),
        method=method,
        coordinates=coordinates,
        rounding=node.attr("nearest_mode", "round_prefer_floor"),
        cubic_a=node.attr("cubic_coeff_a", -0.75),
        exclude_outside=bool(node.attr("exclude_outside", 0)),
        antialias=bool(node.attr("antialias", 0)),
        roi=on_every_axis(region and zip(region, region[len(axes) :], strict=False), [(0.0, 1.0)] * x.ndim),
        extrapolation=node.attr("extrapolation_value", 0.0),
    )


def _old_resize(x: Value, scales: Sequence[float], method: str) -> Value:
    """Before opset 11, the standard doesn't say which neighbour is nearest. ONNX Runtime rounds up where it shrinks."""

    def resized(x: Value, scales: Sequence[float], rounding: str) -> Value:
        shape = _scaled(x.shape, scales)
        return ops.resize(x, shape=shape, scales=scales, method=method, coordinates="asymmetric", rounding=rounding)

    if method == "nearest" and min(scales, default=1) < 1:
        x, scales = resized(x, [min(scale, 1.0) for scale in scales], "ceil"), [max(scale, 1.0) for scale in scales]
    return resized(x, scales, "floor")


def _scaled(sizes: Sequence[Dim], scales: Sequence[float]) -> tuple[Dim, ...]:
    if len(scales) != len(sizes) or not all(0 < scale < math.inf for scale in scales):
        raise Error(f"it needs a positive scale for each of {len(sizes)} axes, not {list(scales)}")
    return tuple(map(_scaled_size, sizes, scales))


def _scaled_size(size: Dim, scale: float) -> Dim:
    """The product is rounded to float32 before its fraction is dropped, so it may reach the next integer."""
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    numerator, denominator = scale.as_integer_ratio()
    exact = as_index(size) * numerator
    if numerator == 1 or denominator <= _EXACT_PARTS:
        return as_dim(exact // denominator)
    # It does if it lacks at most 2 ** -24 of its leading bit. The xor tells that `exact` has the higher leading bit.
    lack = minimum(-exact % denominator, 2**31) * 2**24 - 1
    return as_dim(exact // denominator + select((lack < exact) & (lack < (lack ^ exact)), 1, 0))


def _same_aspect(old: Sequence[Any], bounds: Sequence[Any], policy: str) -> tuple[tuple[int, ...], list[float]]:
    """The sizes and the scales, if one scale must keep all axes within their bounds, or all beyond them."""
    if not is_static([*old, *bounds]):
        raise Error("to keep the aspect ratio, the sizes must be known when compiling")
    scale = {"not_larger": min, "not_smaller": max}[policy](map(Fraction, bounds, old))
    return tuple(int(size * scale + Fraction(1, 2)) for size in old), [float(scale)] * len(old)


@converts("GridSample")
def _grid_sample(node: OnnxNode, x: Value, grid: Value) -> Value:
    method, padding = _METHODS[node.attr("mode", "linear")], node.attr("padding_mode", "zeros")
    return ops.grid_sample(x, grid, method=method, padding=padding, align_corners=bool(node.attr("align_corners", 0)))


@converts("AffineGrid")
def _affine_grid(node: OnnxNode, theta: Value, size: Value) -> Value:
    return ops.affine_grid(theta, size=known_sizes(size, "size")[2:], align_corners=bool(node.attr("align_corners", 0)))


@converts("TopK")
def _top_k(node: OnnxNode, x: Value, k: Value | None = None) -> Any:
    node.ignore("sorted")  # they always are
    (count,) = known_sizes(k, "K") if k else (node.attr("k"),)
    return ops.top_k(x, k=count, axis=node.attr("axis", -1), largest=bool(node.attr("largest", 1)))


@converts("ScatterElements", "Scatter")
def _scatter_elements(node: OnnxNode, x: Value, indices: Value, updates: Value) -> Value:
    return _scatter(node, ops.scatter_along_axis, x, indices, updates, axis=node.attr("axis", 0))


def _scatter(node: OnnxNode, op: ops.Operator, *inputs: Value, **attrs: Any) -> Value:
    reduction = node.attr("reduction", "none")
    if reduction == "mean":
        return ops.scatter_mean(op, *inputs, **attrs)
    if reduction in ("add", "mul"):  # many updates may meet in one element
        return converted(op(*map(widened, inputs), combine=reduction, **attrs), same_dtype(inputs[0], inputs[2]))
    return op(*inputs, combine=_COMBINATIONS[reduction], **attrs)


@converts("OneHot")
def _one_hot(node: OnnxNode, indices: Value, depth: Value, values: Value) -> Value:
    (count,) = known_sizes(ops.cast(depth, dtype="int64"), "depth")
    off, on = (ops.reshape(ops.slice_axis(values, 0, n, n + 1), shape=()) for n in (0, 1))
    positions = ops.cast(indices, dtype="int64")
    return ops.one_hot(positions, on, off, depth=count, axis=node.attr("axis", -1), wrap=node.opset >= 11)
