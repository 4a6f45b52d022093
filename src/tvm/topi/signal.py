"""Fourier transforms."""

from __future__ import annotations

import math
from typing import Any

from tilewright import ir, ops
from tilewright.ir import Dim, Expr, intrinsics
from tilewright.ops.definition import Kind
from tilewright.ops.definition import operator as core_operator
from tilewright.ops.rules import Requirements, accumulator
from tilewright.te import Tensor, compute
from tvm.topi._adapt import as_type, operator, require_shape

pi = math.pi


@core_operator(Kind.HEAVY)
def windowed_waves(window: Tensor, *, length: int, bins: Dim, scale: float) -> Tensor:
    """For each sample of a frame, its weight in the real and the imaginary part of each bin."""
    requires, wide = Requirements(), accumulator(window.dtype)
    requires.that(window.ndim == 1 and window.shape[0] >= length, f"the window must be a vector of {length} numbers")

    def element(sample: Expr, column: Expr) -> Expr:
        angle = ir.cast(sample * (column // 2) % length, wide) * (2 * math.pi / length)
        wave = ir.select((column % 2).equal(0), intrinsics.cos(angle), -intrinsics.sin(angle))
        return ir.cast(window[sample], wide) * wave * scale

    return compute((length, 2 * bins), element, "windowed_waves", requires)


@operator("stft", stages=True)
def stft(
    data: Any,
    n_fft: int,
    hop_length: int,
    win_length: int,
    window: Any,
    normalized: bool,
    onesided: bool,
    output_shape: Any = None,
) -> Any:
    """(batch, bins, frames, 2). As in TVM, the waves' period is `win_length`, and a window starts with its frame."""
    bins = n_fft // 2 + 1 if onesided else n_fft
    scale = n_fft**-0.5 if normalized else 1.0
    waves = windowed_waves(as_type(window, data.dtype), length=win_length, bins=bins, scale=scale)
    frames = ops.sliding_window(data, axis=data.ndim - 1, size=(n_fft,), strides=(hop_length,))
    spectra = ops.matmul(as_type(ops.slice_axis(frames, -1, 0, win_length), waves.dtype), waves)
    parts = ops.reshape(as_type(spectra, data.dtype), shape=(*spectra.shape[:-1], bins, 2))
    last = parts.ndim - 1
    return require_shape(ops.transpose(parts, axes=(*range(last - 2), last - 1, last - 2, last)), output_shape)


@operator("dft", stages=True)
def dft(re_data: Any, im_data: Any, inverse: Any) -> Any:
    """Along the last axis. Gives the real and the imaginary parts."""
    pairs = ops.stack([re_data, im_data], -1)
    spectrum = ops.dft(pairs, axis=re_data.ndim - 1, length=re_data.shape[-1], inverse=bool(inverse))
    return [ops.squeeze(part, [-1]) for part in ops.split(spectrum, -1, [1, 1])]
