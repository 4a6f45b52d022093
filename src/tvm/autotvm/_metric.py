"""Curves that show how a search went. Entry n is of its trials up to n."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from tvm.autotvm.utils import get_rank


def _counts(trials: ArrayLike) -> np.ndarray:
    return np.arange(1, np.size(trials) + 1)


def max_curve(trial_scores: ArrayLike) -> np.ndarray:
    return np.maximum.accumulate(np.asarray(trial_scores, float))


def mean_curve(trial_scores: ArrayLike) -> np.ndarray:
    return np.cumsum(trial_scores) / _counts(trial_scores)


def recall_curve(trial_ranks: ArrayLike, top: int | None = None) -> np.ndarray:
    """The share of the `top` best, or of as many as there were trials, that was found before that trial."""
    ranks = np.asarray(trial_ranks)
    return np.array([np.sum(ranks[: n - 1] < (top or n)) / (top or n) for n in _counts(ranks)])


def cover_curve(trial_ranks: ArrayLike) -> np.ndarray:
    """How many of the best were found with no gap, as a share of all trials."""
    seen, covered, curve = set(), 0, []
    for rank in np.asarray(trial_ranks).tolist():
        seen.add(rank)
        while covered in seen:
            covered += 1
        curve.append(covered)
    return np.array(curve) / len(curve)


def average_recall(preds: ArrayLike, labels: ArrayLike, N: int) -> float:
    order = np.argsort(preds)[::-1]
    return float(np.sum(recall_curve(get_rank(np.asarray(labels)[order]))[:N]) / N)
