"""The standard's own tests of its operators, at its own tolerances. `expected_failures.py` lists what doesn't pass."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tilewright as tw
from conformance.expected_failures import DIFFERENT, DRAWN, REFUSED, RELEASE, TOTAL
from tilewright import onnx_backend

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not onnx.__version__.startswith(f"{RELEASE}."), reason=f"the list is for onnx {RELEASE}"),
]
PARTS = 8
MESSAGES = {name: message for message, _, names in REFUSED for name in names.split()}
BOUNDS = {name: bound for bound, _, names in DIFFERENT for name in names.split()}


@pytest.fixture(scope="module")
def cases():
    """Making them takes seconds, so it must not happen while tests are collected."""
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def compare(actual, expected, rtol, atol):
    """The standard's comparison, which itself fails on a scalar in a sequence."""
    from onnx.backend.test.runner import Runner

    if isinstance(expected, list | tuple):
        assert isinstance(actual, list | tuple) and len(actual) == len(expected)
        for ours, theirs in zip(actual, expected, strict=True):
            compare(ours, theirs, rtol, atol)
    elif expected is None:
        assert actual is None
    else:
        Runner.assert_similar_outputs([as_array(expected)], [actual], rtol, atol)


def judge(name, model, data_sets, rtol, atol):
    def results():
        prepared = onnx_backend.prepare(model, threads=1)
        return [prepared.run([as_array(x) for x in inputs]) for inputs, _ in data_sets]

    if name in MESSAGES:
        with pytest.raises(tw.Error, match=MESSAGES[name]):
            results()
        return
    actual, expected = results(), [outputs for _, outputs in data_sets]
    if name in DRAWN.split():  # each element is either zero, or what the test has wherever that isn't
        for ours, theirs in zip(actual[0], map(as_array, expected[0]), strict=True):
            compare(ours * (theirs != 0), theirs * (ours != 0), rtol, atol)
    elif name in BOUNDS:
        compare(actual, expected, rtol, BOUNDS[name])
        with pytest.raises(AssertionError):
            compare(actual, expected, rtol, atol)
    else:
        compare(actual, expected, rtol, atol)


@pytest.mark.parametrize("part", range(PARTS))
def test_nodes(cases, part):
    problems = []
    for case in np.array_split(np.array(cases, object), PARTS)[part]:
        name = case.name.removeprefix("test_")
        try:
            judge(name, case.model, case.data_sets, case.rtol, case.atol)
        except pytest.fail.Exception:
            problems.append(f"{name} no longer fails as listed: take it out of expected_failures.py")
        except Exception as error:
            problems.append(f"{name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
    assert not problems, "\n".join(problems)


def test_the_list_and_the_manual_add_up(cases):
    names, failing = {case.name.removeprefix("test_") for case in cases}, {*MESSAGES, *BOUNDS, *DRAWN.split()}
    assert len(cases) == TOTAL and failing <= names
    manual = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text("utf-8")
    assert re.search(rf"{TOTAL - len(failing):,} of the {TOTAL:,}", manual)
