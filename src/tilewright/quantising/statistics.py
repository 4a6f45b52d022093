"""What is kept of an activation over all calibration data. Its size doesn't depend on how much of that there is."""

from __future__ import annotations

import numpy as np

_TAIL = 32
_SAMPLED_ROWS = 256


class Statistics:
    """Arrays have the channels first. A row is one element of each channel: a pixel, or a token."""

    def __init__(self, channels: int) -> None:
        self.rows, self.is_finite = 0, True
        self.lowest = self.highest = self.sample = np.empty((channels, 0), np.float32)
        """The extreme values of each channel in rising order, and some rows drawn evenly from all."""
        self.mean, self._squares, self._zeros = np.zeros(channels), np.zeros(channels), np.zeros(channels)
        self._tickets, self._random = np.empty(0), np.random.default_rng(0)

    def add(self, array: np.ndarray) -> None:
        if not array.size or not self.is_finite:
            return
        x = array.reshape(len(array), -1)
        ordered = np.sort(x, axis=1)
        self.is_finite = bool(np.isfinite(ordered[:, [0, -1]]).all())
        if not self.is_finite:
            return
        self.lowest = np.sort(np.hstack([self.lowest, ordered[:, :_TAIL]]), axis=1)[:, :_TAIL].copy()
        self.highest = np.sort(np.hstack([self.highest, ordered[:, -_TAIL:]]), axis=1)[:, -_TAIL:].copy()
        self._zeros += np.count_nonzero(x == 0, axis=1)
        self._add_moments(x)
        self._draw(x)

    def _add_moments(self, x: np.ndarray) -> None:
        """By Chan's update, which a large mean doesn't spoil."""
        count, mean = x.shape[1], x.mean(axis=1, dtype=np.float64)
        centred, shift, total = x - mean[:, None], mean - self.mean, self.rows + count
        self._squares += np.einsum("cr,cr->c", centred, centred) + shift**2 * self.rows * count / total
        self.mean, self.rows = self.mean + shift * count / total, total

    def _draw(self, x: np.ndarray) -> None:
        """Each row gets a random ticket, and the lowest tickets stay."""
        tickets = np.concatenate([self._tickets, self._random.random(x.shape[1])])
        kept, held = np.sort(np.argsort(tickets)[:_SAMPLED_ROWS]), len(self._tickets)
        self.sample = np.hstack([self.sample[:, kept[kept < held]], x[:, kept[kept >= held] - held]])
        self._tickets = tickets[kept]

    @property
    def variance(self) -> np.ndarray:
        return self._squares / self.rows

    @property
    def density(self) -> np.ndarray:
        """The share of each channel that is not zero."""
        return 1 - self._zeros / self.rows
