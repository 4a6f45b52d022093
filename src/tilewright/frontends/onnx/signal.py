"""Converters for operators on signals. The windows, such as Hann's, come from the standard's own definitions."""

from __future__ import annotations

from tilewright import ops
from tilewright.errors import Error
from tilewright.frontends.onnx.elements import element_type
from tilewright.frontends.onnx.node import OnnxNode, converts, known_sizes
from tilewright.frontends.onnx.rounding import rounding_once
from tilewright.graph import Value
from tilewright.ir import as_dim
from tilewright.ir.shapes import same_size


@converts("DFT")
def _dft(node: OnnxNode, x: Value, length: Value | None = None, axis: Value | None = None) -> Value:
    (along,) = node.integers("axis", axis) if axis else (node.attr("axis", 1) if node.opset < 20 else -2,)
    inverse, onesided = bool(node.attr("inverse", 0)), bool(node.attr("onesided", 0))
    whole = as_dim(2 * (x.shape[along] - 1)) if inverse and onesided else x.shape[along]
    (size,) = known_sizes(length, "dft_length") if length else (whole,)
    return ops.dft(x, axis=along, length=size, inverse=inverse, onesided=onesided)


@converts("STFT")
@rounding_once
def _stft(node: OnnxNode, x: Value, step: Value, window: Value | None = None, length: Value | None = None) -> Value:
    (stride,) = node.integers("frame_step", step)
    (size,) = node.integers("frame_length", length) if length else window.shape if window else (x.shape[1],)
    frames = ops.frames(ops.expand_dims(x, [2]) if x.ndim == 2 else x, length=size, step=stride)
    if window:
        if isinstance(window.shape[0], int) and not same_size(window.shape[0], size):
            raise Error(f"its window has {window.shape[0]} elements, but a frame has {size}")
        frames = ops.multiply(frames, ops.reshape(window, shape=(size, 1)))
    return ops.dft(frames, axis=2, length=size, onesided=bool(node.attr("onesided", 1)))


@converts("MelWeightMatrix")
def _mel_weight_matrix(node: OnnxNode, bands: Value, length: Value, rate: Value, low: Value, high: Value) -> Value:
    (count,), (size,) = known_sizes(bands, "num_mel_bins"), known_sizes(length, "dft_length")
    weights = ops.mel_weights(low, high, rate, bands=count, length=size)
    return ops.cast(weights, dtype=element_type(node.attr("output_datatype", 1), "its result"))
