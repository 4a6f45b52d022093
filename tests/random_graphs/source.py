"""Holds the rules themselves to ONNX Runtime, so that the meaning which they test is not only our own."""

import numpy as np

from nets import in_onnxruntime
from random_graphs.bounded import disagreement
from random_graphs.case import Case

_EXTREMES = {"ArgMax", "ArgMin", "MaxPool", "ReduceMax", "ReduceMin"}
_SUMS = {"ReduceSum", "ReduceSumSquare"}


def _has_one_answer(node):
    """Whether ONNX Runtime does. Its maximum keeps a NaN only in some places, and its integer sums may saturate."""
    first = node.operands[0]
    if node.operator in _EXTREMES:
        return first.trials[0].is_finite
    return node.operator not in _SUMS or first.is_float or np.abs(first.trials[0].value).max(initial=0) < 100


def departures(case):
    """The nodes whose results in ONNX Runtime lie outside the bounds, and how many nodes it could run."""
    reports, count = [], 0
    for node in filter(_has_one_answer, case.nodes):
        alone = Case(node.results, frozenset(x for x in node.operands + node.captured if x and x.node))
        try:
            results = in_onnxruntime(alone.model(), alone.feeds(0))
        except Exception:  # it has no kernel for many types
            continue
        count += 1
        for y, result in zip(node.results, results, strict=True):
            is_signed = y.has_signed_zeros and node.operator != "Where"  # its Where loses the sign
            if problem := disagreement(result, y.trials[0], is_signed):
                reports.append(f"in ONNX Runtime, {y.name} {problem}\n{alone}")
    return reports, count
