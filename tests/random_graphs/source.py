"""Holds the rules themselves to ONNX Runtime, so that the meaning which they test is not only our own."""

import numpy as np

from nets import in_onnxruntime
from random_graphs.bounded import disagreement
from random_graphs.case import Case

_LOSING_NAN = {"ArgMax", "ArgMin", "LogSoftmax", "MaxPool", "ReduceMax", "ReduceMin", "Sign"}
_SUMS = {"ReduceSum", "ReduceSumSquare"}
_LONGEST_SUM = 5000


def _is_reliable(node):
    """Whether ONNX Runtime keeps to the standard here."""
    first, values = node.operands[0], [x.trials[0] for x in node.operands if x]
    if node.operator in _LOSING_NAN and not values[0].is_finite:
        return False  # these keep a NaN only in some places and types
    if node.operator.startswith(("Reduce", "MatMul", "Gemm", "Einsum")) and any(0 in x.shape for x in values):
        return False  # it skips negative axes, leaves the results of empty sums unwritten, or crashes
    if first.is_float:
        return max(values[0].shape, default=0) <= _LONGEST_SUM  # some of its sums lose more as they grow
    if node.operator in ("Div", "Einsum", "Mod"):
        return False  # these trap, or go through float64
    return node.operator not in _SUMS or np.abs(values[0].value.astype("float64")).max(initial=0) < 100  # or saturate


def departures(case):
    """The nodes whose results in ONNX Runtime lie outside the bounds, and how many nodes it could run."""
    reports, count = [], 0
    for node in filter(_is_reliable, case.nodes):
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
