"""Random programs, beside the values that TVM 0.19 gave for them. `tools/fuzz-classic` writes that table."""

from pathlib import Path

import pytest

import classic_programs
import tvm
from classic_cases import TABLE, batches, difference, make_case, read_table, runner
from classic_cases.operators import WRITERS
from tvm.relay._operator import operator_names

GIVEN = read_table(TABLE)
SHARES = 4
NOT_IN_TVM = {"image.resize", "scatter", "scatter_add"}
"""Operators of releases before 0.19."""
FULL_NAMES = {
    "reverse_reshape": "contrib_reverse_reshape",
    "nn.contrib_conv2d_nchwc": "nn.contrib_conv2d_NCHWc",
    "nn.contrib_depthwise_conv2d_nchwc": "nn.contrib_depthwise_conv2d_NCHWc",
}
NOT_BUILT_BY_TVM = {"nn.contrib_conv2d_winograd_without_weight_transform"}
MADE_BY_PASSES = {
    "fast_erf",
    "fast_exp",
    "fast_tanh",
    "nn.sparse_conv2d",
    "qnn.contrib_dense_pack",
    "relay.op.annotation.simulated_quantize",
}
PLACEMENTS = {"device_copy", "on_device"}
SHAPED_BY_DATA = {"argwhere"}
"""`relay_dynamic_cases.py` has these."""


def faults(cases, run):
    found = {}
    for batch in batches([case for case in cases if not isinstance(GIVEN[case["seed"], case["digest"]], str)]):
        for case, ours in zip(batch, run(batch), strict=True):
            if fault := difference(case, ours, GIVEN[case["seed"], case["digest"]]):
                found[case["seed"]] = f"{case['program']}: {fault}"
    return found


@pytest.mark.parametrize("share", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, SHARES))])
def test_values_and_types(share):
    cases = [make_case(seed) for seed, _ in list(GIVEN)[share::SHARES]]
    assert all((case["seed"], case["digest"]) in GIVEN for case in cases), "the cases changed; write the table again"
    assert not faults(cases, runner.run)


NEEDED_SIZES = {
    "gather_nd": {"b": [0]},
    "image.dilation2d": {"b": range(3)},
    "mean_std": {"a": range(3)},
    "nn.contrib_conv2d_winograd_weight_transform": {"a": range(2, 4)},
    "nn.contrib_conv3d_winograd_weight_transform": {"a": range(2, 5)},
    **{f"nn.conv{rank}d_transpose": {"b": range(2, 5)} for rank in (1, 2, 3)},
    "sparse_reshape": {"c": [0]},
    "squeeze": {"a": range(3)},
    "unravel_index": {"b": [0]},
}
"""The axes of operands that can't be open: they decide a rank, or are those of a window that no attribute gives."""
OPEN_SHARES = 12


def is_open(case, operand, axis):
    return axis not in NEEDED_SIZES.get(case["name"], {}).get(operand, ())


def operator_cases():
    return [make_case(seed) for seed, digest in GIVEN if seed % 3 == 0 and not isinstance(GIVEN[seed, digest], str)]


@pytest.mark.slow
def test_every_operator_has_a_type_with_any_for_every_size():
    for case in {case["name"]: case for case in operator_cases()}.values():
        module, _, _ = runner.relay_module([case], is_open)
        types = tvm.relay.transform.InferType()(module)["main"].ret_type.fields
        for kind, (dtype, shape, _) in zip(types, GIVEN[case["seed"], case["digest"]], strict=True):
            sizes = zip(kind.shape, shape, strict=True)
            assert kind.dtype == dtype and all(isinstance(a, type(tvm.relay.Any())) or a == b for a, b in sizes), case[
                "program"
            ]


@pytest.mark.parametrize("share", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, OPEN_SHARES))])
def test_operators_run_with_any_for_every_size(share):
    cases, writers = operator_cases(), dict(WRITERS)  # operators that share a writer treat their sizes alike
    one_each = list({writers[case["name"]]: case for case in cases}.values())
    one_each += [case for case in cases if case["name"] == "image.resize2d" and "asymmetric" in case["program"]]
    assert not faults(one_each[share::OPEN_SHARES], lambda batch: runner.run_relay(batch, "llvm", tvm.cpu(), is_open))


@pytest.mark.slow
def test_topi_beyond_what_relay_calls():
    program = Path(__file__).with_name("topi_calls.py")
    expected = program.with_suffix(".txt").read_text()
    assert classic_programs.difference(classic_programs.printed(program), expected) is None


def test_every_operator_takes_a_turn():
    classic = {name for name in operator_names() if not name.startswith(("tilewright.", "dyn."))}
    without_turn = NOT_IN_TVM | PLACEMENTS | SHAPED_BY_DATA | MADE_BY_PASSES | NOT_BUILT_BY_TVM
    assert classic - {FULL_NAMES.get(name, name) for name, _ in WRITERS} == without_turn
    assert set(range(0, 3 * len(WRITERS), 3)) <= {seed for seed, _ in GIVEN}
