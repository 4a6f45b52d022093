"""Converters for operators that resample, select and scatter."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.onnx.node import CONVERTERS, OnnxNode, converts, known_sizes, known_values
from tilewright.graph import Value
from tilewright.ir.shapes import is_empty, is_static
from tilewright.ops.rules import normal_axis

_METHODS = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic", "bicubic": "cubic"}
_COMBINATIONS = {"none": "replace", "add": "add", "mul": "mul", "max": "max", "min": "min"}

CONVERTERS.update(
    ReverseSequence=lambda node, x, lengths: ops.reverse_sequence(
        x, lengths, axis=node.attr("time_axis", 0), batch_axis=node.attr("batch_axis", 1)
    ),
    Einsum=lambda node, *operands: ops.einsum(node.attr("equation"), *operands),
    ScatterND=lambda node, *inputs: _scatter(node, ops.scatter_nd, *inputs),
)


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
        factors = _numbers(given[0], "scales") if given else node.attr("scales")
        if method == "nearest" and min(factors or [1]) < 1:
            raise Error("before opset 11, which elements a nearest-neighbour reduction keeps is not specified")
        return ops.resize(x, scales=factors, method=method, coordinates="asymmetric", rounding="floor")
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
    return op(*inputs, combine=_COMBINATIONS[reduction], **attrs)


@converts("OneHot")
def _one_hot(node: OnnxNode, indices: Value, depth: Value, values: Value) -> Value:
    (count,) = known_sizes(ops.cast(depth, dtype="int64"), "depth")
    off, on = (ops.reshape(ops.slice_axis(values, 0, n, n + 1), shape=()) for n in (0, 1))
    positions = ops.cast(indices, dtype="int64")
    return ops.one_hot(positions, on, off, depth=count, axis=node.attr("axis", -1), wrap=node.opset >= 11)
