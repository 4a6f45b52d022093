"""Random graphs give what NumPy does. `tools/fuzz-graphs` tries many more seeds."""

import numpy as np
import onnx
import pytest

from interpreted import Interpreted
from random_graphs import MODES, RULES, random_case, try_seeds
from random_graphs.bounded import disagreement
from random_graphs.case import faults
from random_graphs.source import departures
from tilewright.codegen.llvm import expressions


@pytest.mark.parametrize("first", range(0, 12, 2))
def test_on_a_cpu(first):
    assert not (found := try_seeds(range(first, first + 2), modes=[list(MODES)[first // 2 % 3]])), "\n".join(found)


def test_on_a_gpu(gpu):
    assert not (found := try_seeds(range(16, 17), gpu, ["checked"])), "\n".join(found)


@pytest.mark.parametrize("first", range(0, 40, 4))
def test_hard_values_on_a_cpu(first):
    assert not (found := try_seeds(range(first, first + 4), modes=["full"], hard=True)), "\n".join(found)


def test_hard_values_on_a_gpu(gpu):
    assert not (found := try_seeds(range(2, 6), gpu, ["full"], hard=True)), "\n".join(found)


def test_onnxruntime_keeps_within_the_same_bounds():
    reports, counts = zip(*(departures(random_case(seed, hard=True)) for seed in range(40)), strict=True)
    assert not any(reports) and sum(counts) > 150, "\n".join(report for each in reports for report in each)


@pytest.mark.parametrize("seed", range(20, 23))
def test_on_the_interpreter(seed):
    """There, memory that was never written shows."""
    case = random_case(seed, branches=False, most_elements=150)
    case.check(Interpreted(case.model(), threads=(1, 2, 5)[seed % 3]).run, trials=1)


def test_every_rule_makes_valid_onnx_with_tight_bounds():
    cases = [random_case(seed, most_elements=1000) for seed in range(150)]
    for case in cases:
        onnx.checker.check_model(case.model(), full_check=True)
    operators = {node.operator for case in cases for node in case.nodes}
    assert len(operators) > len(RULES) and operators >= {"Conv", "MatMul", "MaxPool", "Softmax", "Concat", "ScatterND"}
    results = [y.trials[0] for case in cases for y in case.outputs if y.dtype == "float32"]
    noticed = [disagreement(np.float32(y.value * 1.0001), y) is not None for y in results if y.size.any()]
    assert np.mean(noticed) > 0.9


def test_a_planted_fault_is_found_and_made_small(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "0")
    monkeypatch.setitem(expressions._INSTRUCTIONS, "div", ("fmul", "sdiv", "udiv"))
    cases = (random_case(seed, most_elements=200) for seed in range(100))
    case = next(
        x
        for x in cases
        if 3 < len(x.nodes) < 7 and any(y.node.operator == "Div" and y.is_float for y in x.outputs if y.node)
    )
    (report,) = faults([case])
    assert "elements are wrong" in report and report.count(" = ") == report.count(" = Div(") == 1
