"""Converters for operators that resample, select and scatter."""

from __future__ import annotations

from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.onnx.node import CONVERTERS, OnnxNode, converts, known_sizes
from tilewright.graph import Value
from tilewright.graph.constants import constant_array
from tilewright.ir.shapes import is_empty
from tilewright.ops.rules import normal_axis

_METHODS = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic", "bicubic": "cubic"}
_COMBINATIONS = {"none": "replace", "add": "add", "mul": "mul", "max": "max", "min": "min"}

CONVERTERS.update(
    DepthToSpace=lambda node, x: ops.depth_to_space(
        x, node.attr("blocksize"), blocks_first={"DCR": True, "CRD": False}[node.attr("mode", "DCR")]
    ),
    SpaceToDepth=lambda node, x: ops.space_to_depth(x, node.attr("blocksize")),
    Einsum=lambda node, *operands: ops.einsum(node.attr("equation"), *operands),
    ScatterND=lambda node, *inputs: ops.scatter_nd(*inputs, combine=_COMBINATIONS[node.attr("reduction", "none")]),
)


def _numbers(value: Value | None, what: str) -> list[float] | None:
    """None for an input that is left out, which older opsets spell as an empty tensor."""
    if value is None or is_empty(value.shape):
        return None
    if not value.is_constant:
        raise Error(f"its {what} must be constant")
    return constant_array(value).reshape(-1).tolist()


@converts("Resize", "Upsample")
def _resize(node: OnnxNode, x: Value, *given: Value | None) -> Value:
    method = _METHODS[node.attr("mode", "nearest")]
    if node.opset < 11:
        factors = _numbers(given[0], "scales") if given else node.attr("scales")
        if method == "nearest" and min(factors or [1]) < 1:
            raise Error("before opset 11, which elements a nearest-neighbour reduction keeps is not specified")
        return ops.resize(x, scales=factors, method=method, coordinates="asymmetric", rounding="floor")
    if node.attr("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Error("only the keep_aspect_ratio_policy 'stretch' is supported")
    roi, scales, sizes = (*given, None, None)[:3]
    axes = [normal_axis(axis, x.ndim) for axis in node.attr("axes", range(x.ndim))]
    coordinates = node.attr("coordinate_transformation_mode", "half_pixel")

    def on_every_axis(values: Any, others: Any) -> Any:
        chosen = None if values is None else dict(zip(axes, values, strict=True))
        return chosen and tuple(chosen.get(axis, other) for axis, other in enumerate(others))

    region = _numbers(roi, "roi") if coordinates == "tf_crop_and_resize" else None
    return ops.resize(
        x,
        shape=on_every_axis(known_sizes(sizes, "sizes") if sizes and not is_empty(sizes.shape) else None, x.shape),
        scales=on_every_axis(_numbers(scales, "scales"), [1.0] * x.ndim),
        method=method,
        coordinates=coordinates,
        rounding=node.attr("nearest_mode", "round_prefer_floor"),
        cubic_a=node.attr("cubic_coeff_a", -0.75),
        exclude_outside=bool(node.attr("exclude_outside", 0)),
        antialias=bool(node.attr("antialias", 0)),
        roi=on_every_axis(region and zip(region, region[len(axes) :], strict=False), [(0.0, 1.0)] * x.ndim),
        extrapolation=node.attr("extrapolation_value", 0.0),
    )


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
    combine = _COMBINATIONS[node.attr("reduction", "none")]
    return ops.scatter_along_axis(x, indices, updates, axis=node.attr("axis", 0), combine=combine)


@converts("OneHot")
def _one_hot(node: OnnxNode, indices: Value, depth: Value, values: Value) -> Value:
    (count,) = known_sizes(ops.cast(depth, dtype="int64"), "depth")
    off, on = (ops.reshape(ops.slice_axis(values, 0, n, n + 1), shape=()) for n in (0, 1))
    positions = ops.cast(indices, dtype="int64")
    return ops.one_hot(positions, on, off, depth=count, axis=node.attr("axis", -1), wrap=node.opset >= 11)
