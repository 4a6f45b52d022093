import numpy as np
import pytest

import tvm
from relay_cases import GROUPS, check, combined
from tvm import relay


@pytest.mark.parametrize("group", GROUPS)
def test_operators_agree_with_numpy(group):
    check(GROUPS[group])


@pytest.mark.parametrize("group", ["ordering", "images", "detectors", "quantized"])
@pytest.mark.slow
def test_operators_on_a_gpu(group, require_gpu):
    check(GROUPS[group], require_gpu("opencl"), tvm.opencl())


@pytest.mark.parametrize("group", GROUPS)
def test_inferred_types_are_those_of_numpy(group):
    function, _, expected = combined(GROUPS[group])
    types = relay.testing.run_infer_type(function).ret_type.fields
    assert list(types) == [relay.TensorType(value.shape, value.dtype.name) for _, value in expected]


def test_the_oldest_resize_aligns_corners():
    x = relay.const(np.float32([[[[0, 3]]]]))
    result = relay.create_executor().evaluate(relay.image.resize(x, (1, 4)))
    np.testing.assert_allclose(result.numpy().ravel(), [0, 1, 2, 3], atol=1e-6)


def test_arguments_by_position_as_in_older_releases():
    x = relay.var("x", shape=(1, 6, 6, 2))
    pooled = relay.nn.max_pool2d(x, (2, 2), (2, 2), (1, 1), "NHWC")
    resized = relay.image.resize2d(x, (3, 9), "NHWC", "nearest_neighbor")
    types = relay.testing.run_infer_type(relay.Tuple([pooled, resized])).checked_type.fields
    assert [kind.concrete_shape for kind in types] == [(1, 4, 4, 2), (1, 3, 9, 2)]


def test_a_box_that_is_suppressed_suppresses_no_other():
    """A chain of boxes, each of which overlaps only the next: every other one survives, across words and blocks."""
    left = np.float32([-9, *range(599)])
    rows = np.stack([left * 0, 1000 - left, left, left * 0, left + 2, left * 0 + 1], -1)[None]
    x = relay.var("x", shape=rows.shape)
    indices = relay.vision.non_max_suppression(x, relay.const([595]), iou_threshold=0.3)
    result = relay.create_executor().evaluate(relay.Function([x], indices))(rows).numpy()
    assert result[0].tolist() == [0, *range(1, 595, 2), *[-1] * 302]
