"""Random programs, beside the values that TVM 0.19 gave for them. `tools/fuzz-classic` writes that table."""

import pytest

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


@pytest.mark.parametrize("share", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, SHARES))])
def test_values_and_types(share):
    cases = [make_case(seed) for seed, _ in list(GIVEN)[share::SHARES]]
    assert all((case["seed"], case["digest"]) in GIVEN for case in cases), "the cases changed; write the table again"
    faults = {}
    for batch in batches([case for case in cases if not isinstance(GIVEN[case["seed"], case["digest"]], str)]):
        for case, ours in zip(batch, runner.run(batch), strict=True):
            if fault := difference(case, ours, GIVEN[case["seed"], case["digest"]]):
                faults[case["seed"]] = f"{case['program']}: {fault}"
    assert not faults


def test_every_operator_takes_a_turn():
    classic = {name for name in operator_names() if not name.startswith(("tilewright.", "dyn."))}
    without_turn = NOT_IN_TVM | PLACEMENTS | SHAPED_BY_DATA | MADE_BY_PASSES
    assert classic - {FULL_NAMES.get(name, name) for name, _ in WRITERS} == without_turn
    assert set(range(0, 3 * len(WRITERS), 3)) <= {seed for seed, _ in GIVEN}
