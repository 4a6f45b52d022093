"""Winograd's convolution, for programs that hold their weights in its transformed form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright import ops
from tilewright.graph import Value, constant
from tilewright.ir.shapes import ceil_div
from tvm._views import classic
from tvm.error import InvalidValue
from tvm.topi._adapt import as_declared, as_type, per_axis
from tvm.topi._values import composite, first, table
from tvm.topi.nn.convolution import conv
from tvm.topi.nn.utils import get_pad_tuple

__all__ = [
    "conv2d_winograd_nchw",
    "conv2d_winograd_nchw_without_weight_transform",
    "conv2d_winograd_nhwc",
    "conv2d_winograd_nhwc_without_weight_transform",
    "conv2d_winograd_weight_transform",
    "conv3d_winograd_weight_transform",
    "winograd_transform_matrices",
]

_FIRST = (0, -1, 1, 1 / 2)
_SEVEN = (*_FIRST, -1 / 2, 2, -2)
_POINTS = {
    len(points): points
    for points in [
        _FIRST[:3],
        _FIRST,
        (*_FIRST, -2),
        (*_FIRST, -2, -1 / 2),
        _SEVEN,
        (*_SEVEN, -1 / 4),
        (*_SEVEN, -1 / 4, 4),
        (*_SEVEN, -1 / 4, 3 / 4, -4 / 3),
        (*_SEVEN, -1 / 4, 4, 3 / 4, -4 / 3),
        (*_SEVEN, -1 / 4, 4, 3 / 4, -4 / 3, 1 / 4),
        (*_SEVEN, -1 / 4, 4, 1 / 4, -3 / 4, 4 / 3, -4),
    ]
}
"""Where the polynomials are evaluated, by how many finite points there are (Barabasz and others, 2018)."""


def _matrices(tile: int, kernel: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A, B and G of Toom and Cook's method: a tile of results is `A.T @ ((G @ weights) * (B.T @ samples))`."""
    if not (2 <= tile <= 8 and 3 <= kernel <= 7):
        raise InvalidValue(f"Winograd's method takes tiles of 2 to 8 and kernels of 3 to 7, not {tile} and {kernel}")
    points = np.array(_POINTS[tile + kernel - 2])
    others = [np.delete(points, n) for n in range(len(points))]

    def evaluation(count: int) -> np.ndarray:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    scales = np.array([*(np.prod(point - rest) for point, rest in zip(points, others, strict=True)), 1])
    signs = np.array([np.sign(scales[0]), *np.ones(len(points))])
    columns = [*(np.append(np.poly(rest)[::-1], 0) for rest in others), np.poly(points)[::-1]]
    return evaluation(tile), np.stack(columns, 1) * signs, evaluation(kernel) / (scales * signs)[:, None]


def winograd_transform_matrices(tile_size: int, kernel_size: int, out_dtype: str) -> Any:
    matrices = _matrices(int(tile_size), int(kernel_size))
    return tuple(classic(table(matrix.astype(out_dtype), name)) for matrix, name in zip(matrices, "ABG", strict=True))


def _along(matrix: np.ndarray, x: Value, axes: range) -> Value:
    """Multiplies each of the last axes by the matrix, and moves it to the front."""
    for _ in axes:
        x = ops.tensordot(constant(matrix, x.dtype), x, [1], [x.ndim - 1])
    return x


def _transformed(kernel: Value, tile: int, rank: int) -> Value:
    size = kernel.shape[-1]
    if not isinstance(size, int) or any(other != size for other in kernel.shape[-rank:]):
        raise InvalidValue(f"Winograd's method needs a square kernel, not one of the shape {kernel.shape}")
    return _along(_matrices(tile, size)[2], kernel, range(rank))


@composite("winograd")
def conv2d_winograd_weight_transform(kernel: Any, tile_size: int) -> Any:
    """From OIHW to (tile's rows, tile's columns, O, I)."""
    return _transformed(kernel, tile_size, 2)


@composite("winograd")
def conv3d_winograd_weight_transform(kernel: Any, tile_size: int) -> Any:
    """A depth that is not that of the other axes stays as it is, after those two."""
    if kernel.shape[2] == kernel.shape[3]:
        return _transformed(kernel, tile_size, 3)
    return ops.transpose(_transformed(kernel, tile_size, 2), axes=(0, 1, 4, 2, 3))


@composite("conv2d_winograd")
def _from_transformed(data: Any, weight: Any, padding: Any, layout: str, out_dtype: str) -> Any:
    """The kernel was 3 by 3. As in TVM, the weight ends in (outputs, inputs) for NHWC, but the reverse for NCHW."""
    x, span = as_type(ops.change_layout(data, layout, "NCHW"), out_dtype), weight.shape[0]
    tile, (top, left, bottom, right) = span - 2, get_pad_tuple(padding, (3, 3))
    height, width = x.shape[2] + top + bottom - 2, x.shape[3] + left + right - 2
    rows, columns = ceil_div(height, tile), ceil_div(width, tile)
    widths = (0, 0), (0, 0), (top, bottom + rows * tile - height), (left, right + columns * tile - width)
    patches = ops.sliding_window(ops.pad(x, widths=widths), axis=2, size=(span, span), strides=(tile, tile))
    a, b, _ = _matrices(tile, 3)
    equation = f"uvncyx,uv{'co' if layout == 'NCHW' else 'oc'}->noyxuv"
    products = ops.einsum(equation, _along(b.T, patches, range(2)), as_type(weight, x.dtype))
    tiles = ops.transpose(_along(a.T, products, range(2)), axes=(2, 3, 4, 0, 5, 1))
    image = ops.reshape(tiles, shape=(*tiles.shape[:2], rows * tile, columns * tile))
    return ops.change_layout(first(first(image, 2, height), 3, width), "NCHW", layout)


def _convolution(layout: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def transformed(data: Any, weight: Any, strides: Any, padding: Any, dilation: Any, out_dtype: str) -> Any:
        if {*per_axis(strides, 2, "the stride"), *per_axis(dilation, 2, "the dilation")} != {1}:
            raise InvalidValue("a convolution with transformed weights can have no stride and no dilation")
        return _from_transformed(data, weight, padding, layout, out_dtype)

    def either(
        data: Any, weight: Any, strides: Any, padding: Any, dilation: Any, out_dtype: str, pre_computed: bool = False
    ) -> Any:
        if pre_computed:
            return transformed(data, weight, strides, padding, dilation, out_dtype)
        return conv(data, weight, strides, padding, dilation, 1, layout, "", out_dtype, name="conv2d_winograd")

    return as_declared(either), as_declared(transformed)


conv2d_winograd_nchw, conv2d_winograd_nchw_without_weight_transform = _convolution("NCHW")
conv2d_winograd_nhwc, conv2d_winograd_nhwc_without_weight_transform = _convolution("NHWC")
