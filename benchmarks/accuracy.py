"""Decides whether our outputs are right."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.reference import float64_outputs

TOLERANCE = 1e-5
QUANTISED_MARGIN = 1.25
BFLOAT16_TOLERANCE = 0.05
"""From the float32 result, for every engine. The errors themselves are printed side by side."""


def relative_error(actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The worst relative L2 error over the outputs; infinite if shapes differ or there is a NaN."""
    if [array.shape for array in actual] != [array.shape for array in expected]:
        return math.inf
    pairs = zip(actual, expected, strict=True)
    errors = [
        float(np.linalg.norm(ours.astype(np.float64) - theirs) / np.linalg.norm(theirs)) for ours, theirs in pairs
    ]
    return math.inf if any(map(math.isnan, errors)) else max(errors)


@dataclass(frozen=True)
class Verdict:
    passed: bool
    error: float  # Against ONNX Runtime.
    remark: str = ""


def judge(path: Path, inputs: dict[str, np.ndarray], ours: list[np.ndarray], baseline: list[np.ndarray]) -> Verdict:
    """We pass within the tolerance of ONNX Runtime's outputs, or else by being nearer than they are to float64."""
    error = relative_error(ours, baseline)
    if error <= TOLERANCE:
        return Verdict(True, error)
    exact = float64_outputs(path, inputs)
    our_error, their_error = relative_error(ours, exact), relative_error(baseline, exact)
    remark = f"{error:.1e} from ONNX Runtime; from float64, we are {our_error:.1e} and it is {their_error:.1e}"
    return Verdict(our_error <= their_error, error, remark)


def judge_quantised(
    source: Path, inputs: dict[str, np.ndarray], ours: list[np.ndarray], baseline: list[np.ndarray]
) -> Verdict:
    """One value rounded the other way changes all that follows, so two right engines differ by the quantiser's noise.

    We pass by being about as near as ONNX Runtime to the model before it was quantised. Exactness is for the tests.
    """
    exact = float64_outputs(source, inputs)
    our_error, their_error = relative_error(ours, exact), relative_error(baseline, exact)
    remark = f"from the unquantised model, we are {our_error:.1e} and ONNX Runtime is {their_error:.1e}"
    return Verdict(our_error <= QUANTISED_MARGIN * their_error, relative_error(ours, baseline), remark)
