"""Chooses how an activation becomes codes: the way that is predicted to add least error to the layers that read it.

Each channel has its own step, which is multiplied into the weights before those are rounded. Even steps are hard on
activations with outliers in a few channels, and steps that fit each channel are hard on the weights, so several
balances are tried, as in SmoothQuant (Xiao et al., 2023).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.quantising.layers import Layer
from tilewright.quantising.statistics import Statistics

HIGHEST_CODE, HIGHEST_WEIGHT = 255, 127
HIGHEST_FLOAT8 = 448.0
_BALANCES = (0.25, 0.5, 0.75)
_CLIPS = np.linspace(0.5, 1, 11)
_HEADROOM = 2.0
"""Other inputs may reach so much further than the calibration data. Clipping them costs more than a bit does."""
_FLOAT8_HEADROOM = 4.0
"""It costs floats nothing."""
_ENOUGH_ROWS = 128
"""Fewer say too little about each channel's range."""
_WIDEST_SPREAD = 256.0
_COST_OF_ROW_SCALES = 2.0
"""They take a kernel of their own, so they must divide the squared error by this much."""


@dataclass(frozen=True)
class Encoding:
    """A real number is `centre + step * (code - zero_point)`, with a centre and a step for each channel.

    If it is `by_row`, each row's values of `(real - centre) / step` are spread over all codes at each run.
    """

    precision: str
    steps: np.ndarray
    centres: np.ndarray
    zero_point: int = 0
    by_row: bool = False


class _Readers:
    """What the error depends on of the weights that multiply an activation."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.are_dense = all(layer.is_dense for layer in layers)
        self._peaks: list[tuple[np.ndarray, int]] = []
        gains = []
        for weights in (layer.weights() for layer in layers):
            self._peaks.append((np.abs(weights).max(axis=3), weights.shape[3]))
            gains.append(np.einsum("goct,goct->gc", weights, weights, dtype=np.float64).reshape(-1))
        self.gains = np.sum(gains, axis=0)
        """How much of each channel's squared error reaches the results."""
        self.largest = np.max([peaks.max(axis=1).reshape(-1) for peaks, _ in self._peaks], axis=0)

    def rounding_error(self, steps: np.ndarray, variance: np.ndarray) -> float:
        """What rounding the weights adds. The part that is due to the channels' means is corrected in the bias."""
        total = 0.0
        for peaks, taps in self._peaks:
            by_group = steps.reshape(len(peaks), 1, -1).astype(np.float32)
            weight_steps = (peaks * by_group).max(axis=2).astype(np.float64) / HIGHEST_WEIGHT
            energy = (variance / steps**2).reshape(len(peaks), -1).sum(axis=1)
            total += taps * float((weight_steps**2).sum(axis=1) @ energy) / 12
        return total


def choose_encoding(precision: str, seen: Statistics, layers: Sequence[Layer]) -> Encoding:
    if precision == "float8":
        peak = float(max(-seen.lowest.min(), seen.highest.max()))
        step = peak * _FLOAT8_HEADROOM / HIGHEST_FLOAT8
        return Encoding(precision, np.full_like(seen.mean, step), np.zeros_like(seen.mean))
    return min(_candidates(seen, _Readers(layers)), key=lambda candidate: candidate[0])[1]


def _candidates(seen: Statistics, readers: _Readers) -> Iterator[tuple[float, Encoding]]:
    """Each with its predicted squared error."""
    has_enough = seen.rows >= _ENOUGH_ROWS
    # A convolution's padding must have one code in all channels. After a ReLU, zero is best kept at the end.
    can_centre = readers.are_dense and has_enough
    centres = np.where(can_centre & (seen.lowest[:, 0] != 0), seen.mean, 0)
    spans = np.maximum(seen.highest[:, -1], centres) - np.minimum(seen.lowest[:, 0], centres)
    proportions = [np.ones_like(spans)]
    if has_enough:
        proportions += [_floored(spans) ** share / _floored(readers.largest) ** (1 - share) for share in _BALANCES]
    for steps in (each / each.max() for each in proportions):
        of_weights = readers.rounding_error(steps, seen.variance)
        if has_enough or not readers.are_dense:
            error, encoding = _fixed(seen, readers, steps, centres)
            yield error + of_weights, encoding
        if readers.are_dense:
            row_steps = np.ptp((seen.sample - centres[:, None]) / steps[:, None], axis=0) / HIGHEST_CODE
            error = float(np.mean(row_steps**2) * (readers.gains @ steps**2)) / 12
            yield (error + of_weights) * _COST_OF_ROW_SCALES, Encoding("int8", steps, centres, by_row=True)


def _floored(sizes: np.ndarray) -> np.ndarray:
    """A channel that was quiet in calibration may not stay so."""
    floor = max(float(np.median(sizes)) / 2, float(sizes.max()) / _WIDEST_SPREAD)
    return np.maximum(sizes, floor or 1.0)


def _fixed(seen: Statistics, readers: _Readers, proportions: np.ndarray, centres: np.ndarray) -> tuple[float, Encoding]:
    """Steps in these proportions, with the range at which rounding and clipping together cost least."""
    lows, highs = (
        (tail - centres[:, None]) * (_HEADROOM / proportions[:, None]) for tail in (seen.lowest, seen.highest)
    )
    below, above = max(-float(lows.min()), 0), max(float(highs.max()), 0)
    span = (below + above) or 1.0
    zero_point, gains = int(np.ceil(HIGHEST_CODE * below / span)), readers.gains * proportions**2

    def error(step: float) -> float:
        under = np.minimum(lows + zero_point * step, 0)
        over = np.maximum(highs - (HIGHEST_CODE - zero_point) * step, 0)
        return float(gains @ (seen.density * step**2 / 12 + (under**2 + over**2).sum(axis=1) / seen.rows))

    least, step = min((error(step), step) for step in _CLIPS * span / HIGHEST_CODE)
    steps = proportions * step
    return least, Encoding("int8", steps, np.round(centres / steps) * steps, zero_point)  # zero stays exact
