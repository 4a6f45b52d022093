"""One largest magnitude for a whole tensor, by the two classic rules that `relay.quantize` offers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.errors import Error
from tilewright.quantising.probe import Arrays, Probe

_BINS = 4096
_CANDIDATES = 128


@dataclass(frozen=True)
class Histogram:
    """Of the magnitudes, in even bins up to `peak`. Zeros have an exact code, and are counted apart."""

    peak: float
    counts: np.ndarray
    zeros: int


def histograms(probe: Probe, feeds: Sequence[Arrays]) -> list[Histogram]:
    """One for each of the probe's values. It runs twice, so that no activation need be kept."""
    peaks = np.max([[np.abs(y).max(initial=0) for y in probe.run(feed)] for feed in feeds], axis=0)
    if not np.isfinite(peaks).all():
        raise Error("the calibration data brings a NaN or an infinity to a layer")
    counts, zeros = np.zeros((len(peaks), _BINS), np.int64), [0] * len(peaks)
    for feed in feeds:
        for n, y in enumerate(probe.run(feed)):
            sizes = np.abs(y[y != 0]) / peaks[n]
            counts[n] += np.bincount(np.minimum(sizes * _BINS, _BINS - 1).astype(np.intp), minlength=_BINS)
            zeros[n] += y.size - sizes.size
    return [Histogram(float(peak), counts[n], zeros[n]) for n, peak in enumerate(peaks)]


def by_percentile(histogram: Histogram, percent: float) -> float:
    totals = histogram.zeros + np.cumsum(histogram.counts)
    return histogram.peak * (int(np.searchsorted(totals, totals[-1] * percent / 100)) + 1) / _BINS


def by_divergence(histogram: Histogram, levels: int) -> float:
    """The limit at which so many levels lose least of the distribution, by Kullback and Leibler's measure."""
    counts = histogram.counts.astype(np.float64)
    if levels >= _BINS or not counts.any():
        return histogram.peak

    def divergence(end: int) -> float:
        clipped = counts[:end].copy()
        clipped[-1] += counts[end:].sum()
        level, used = np.arange(end) * levels // end, clipped > 0
        # Each level spreads its count over the bins that have any. What was clipped is missing from it.
        spread = np.bincount(level, counts[:end]) / np.maximum(np.bincount(level, used), 1)
        exact, coarse = clipped[used] / counts.sum(), np.maximum(spread[level[used]], 1e-4) / counts.sum()
        return float(exact @ np.log(exact / coarse))

    ends = np.linspace(_BINS, levels, _CANDIDATES).astype(int).tolist()
    return histogram.peak * min(ends, key=divergence) / _BINS
