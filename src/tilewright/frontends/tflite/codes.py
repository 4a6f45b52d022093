"""Quantised tensors: integers, with the scales and zero points that say which real numbers they stand for."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tilewright import ops
from tilewright.dtype import FLOAT32, INT32, DType
from tilewright.errors import Error
from tilewright.frontends.tflite.images import each_position
from tilewright.frontends.tflite.tensors import Quantisation, Tensor
from tilewright.graph import Value, constant
from tilewright.ir.shapes import same_size
from tilewright.ops import fixed_point


@dataclass(frozen=True)
class Coding:
    """A type with one scale and one zero point."""

    dtype: DType
    scale: np.float32
    zero: int

    @staticmethod
    def of(tensor: Tensor) -> Coding:
        given = _checked(tensor)
        if len(given.scale) > 1:
            raise Error(f"tensor {tensor.name!r} has a scale for each channel, which only weights may have")
        return Coding(tensor.dtype, given.scale[0], int(given.zero[0]))

    def limits(self, low: float = -math.inf, high: float = math.inf) -> tuple[int, int]:
        """The least and the most steps from the zero point, within a range of real numbers."""
        with np.errstate(over="ignore"):
            steps = np.array([low, high], np.float32) / self.scale
        nearest = np.copysign(np.floor(np.abs(steps.astype(np.float64)) + 0.5), steps)
        least, most = np.clip(nearest, self.dtype.lowest - self.zero, self.dtype.highest - self.zero)
        return int(least), int(most)

    def steps(self, codes: Value) -> Value:
        wide = ops.cast(codes, dtype=INT32)
        return ops.subtract(wide, self.zero) if self.zero else wide

    def codes(self, steps: Value, low: float = -math.inf, high: float = math.inf) -> Value:
        return ops.cast(ops.add(ops.clip(steps, *self.limits(low, high)), self.zero), dtype=self.dtype)

    def quantised(self, real: Value) -> Value:
        """Halves are rounded away from zero."""

        def codes(x: Value) -> Value:
            least, most = self.limits()
            steps = ops.divide(x, constant(self.scale))
            within = ops.minimum(ops.where(ops.greater(steps, least), steps, least), most)  # NaN is the least
            return ops.cast(ops.add(ops.cast(ops.round_away(within), dtype=INT32), self.zero), dtype=self.dtype)

        return each_position(codes, [real])


@dataclass(frozen=True)
class Quantised:
    codes: Value
    tensor: Tensor

    @property
    def coding(self) -> Coding:
        return Coding.of(self.tensor)

    def by_channel(self, axis: int) -> tuple[np.ndarray, np.ndarray]:
        """The scales and the zero points, which may vary only along this axis."""
        given = _checked(self.tensor)
        fits = (
            given.axis == axis and 0 <= axis < self.codes.ndim and same_size(self.codes.shape[axis], len(given.scale))
        )
        if len(given.scale) > 1 and not fits:
            raise Error(f"the {len(given.scale)} scales of {self.tensor.name!r} don't fit its channels")
        return given.scale, given.zero.astype(self.codes.dtype.numpy)

    def real(self) -> Value:
        x, given = self.codes, _checked(self.tensor)
        if x.ndim == 1 and len(given.scale) > 1:  # converters have given a bias the axis of its filters
            return self._dequantised(*(along(each, 0, 1) for each in (given.scale, given.zero.astype(x.dtype.numpy))))
        return self._dequantised(*(along(each, given.axis, x.ndim) for each in self.by_channel(given.axis)))

    def _dequantised(self, scale: Value, zero: Value) -> Value:
        if self.codes.dtype.bits > 32:
            return ops.multiply(ops.cast(ops.subtract(self.codes, zero), dtype=FLOAT32), scale)
        return each_position(ops.dequantize, [self.codes, scale, zero])


def _checked(tensor: Tensor) -> Quantisation:
    given, dtype = tensor.quantisation, tensor.dtype
    if given is None or not dtype.is_integer:
        raise Error(f"tensor {tensor.name!r} is not quantised, unlike the others")
    if not (np.isfinite(given.scale).all() and given.scale.min() >= 0):
        raise Error(f"tensor {tensor.name!r} has a scale that is negative or not finite")
    if given.zero.min() < dtype.lowest or given.zero.max() > dtype.highest:
        raise Error(f"tensor {tensor.name!r} has a zero point that {dtype} can't hold")
    return given


def along(numbers: np.ndarray, axis: int, rank: int) -> Value:
    """One number, or one for each position along an axis."""
    return constant(numbers.reshape(())) if numbers.size == 1 else ops.along_axis(constant(numbers), axis, rank)


def scaled(x: Value, factor: float | np.floating | np.ndarray, axis: int = 0, *, signed: bool = True) -> Value:
    """Unless `signed`, a result below zero may be one too high."""
    return scaled_by_parts(x, *fixed_point.split_factor(np.asarray(factor)), axis, signed=signed)


def scaled_by_parts(
    x: Value, multiplier: np.ndarray, exponent: np.ndarray, axis: int = 0, *, signed: bool = True
) -> Value:
    multipliers = along(multiplier, axis, x.ndim)
    if exponent.max() < 0:
        return fixed_point.scale_down(x, multipliers, along(np.asarray(-1 - exponent), axis, x.ndim), signed=signed)
    return fixed_point.scale_by(x, multipliers, along(exponent, axis, x.ndim))
