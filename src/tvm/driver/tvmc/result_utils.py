"""Looking at the results of a run."""

from __future__ import annotations

import numpy as np

from tvm.driver.tvmc.model import TVMCResult


def get_top_results(result: TVMCResult, max_results: int) -> np.ndarray:
    """Two rows: the places of the largest scores of the first output's first sample, and those scores."""
    output = result.get_output("output_0")
    scores = (output[0] if output.ndim > 1 and len(output) else output).ravel()
    places = np.argsort(scores, kind="stable")[::-1][:max_results]
    return np.array([places, scores[places]])
