"""The references that no operator of topi checks, on cases with known answers; and the schedules."""

import numpy as np
import pytest
from topi.nn.util import get_pad_tuple

import topi
import tvm
from classic_kernels import floats
from topi import testing as ref

IMAGE, KERNEL = floats(1, 4, 6, 6), floats(2, 4, 3, 3)
ROWS, COLUMNS = np.indices((8, 8), "float32")
SLOPE = (10 * ROWS + COLUMNS)[None, None]


def last(x):
    return x.transpose(0, 2, 3, 1)


def close(actual, expected):
    tvm.testing.assert_allclose(actual, expected, atol=1e-5)


def test_padding():
    assert get_pad_tuple("SAME", (4, 3)) == (2, 1, 1, 1) and get_pad_tuple((1, 2), (3, 3)) == (1, 2, 1, 2)


def test_a_convolution_by_hand():
    close(ref.conv2d_nchw_python(IMAGE, KERNEL, 2, 1)[0, 1, 1, 2], (IMAGE[0, :, 1:4, 3:6] * KERNEL[1]).sum())


def test_transposed_convolution_in_nhwc():
    actual = ref.conv2d_transpose_nhwc_python(last(IMAGE[:, :2]), KERNEL.transpose(2, 3, 1, 0), "HWOI", 2, 1)
    close(actual, last(ref.conv2d_transpose_nchw_python(IMAGE[:, :2], KERNEL, 2, 1)))


def test_a_deformable_convolution_with_whole_offsets_is_a_shifted_one():
    offsets = np.zeros((1, 2 * 9 * 2, 6, 6), "float32")
    offsets[:, ::2] = 1
    expected = ref.conv2d_nchw_python(IMAGE, KERNEL, 1, (0, 1, 2, 1))
    close(ref.deformable_conv2d_nchw_python(IMAGE, offsets, KERNEL, 1, 1, 1, 2, 1), expected)
    weights = KERNEL.transpose(2, 3, 1, 0)
    close(ref.deformable_conv2d_nhwc_python(last(IMAGE), last(offsets), weights, 1, 1, 1, 2, 1), last(expected))


def test_regions_of_a_slope():
    regions = np.float32([[0, 2, 4, 10, 12]])
    close(ref.roi_align_nchw_python(SLOPE, regions, 2, 0.5, -1), [[[[32, 34], [52, 54]]]])
    close(ref.roi_align_nhwc_python(last(SLOPE), regions, 1, 0.5, 2, "max"), [[[[54]]]])
    close(ref.roi_pool_nchw_python(SLOPE, regions, 2, 0.5), [[[[43, 45], [63, 65]]]])


def test_older_samplers():
    close(ref.bilinear_resize_python(SLOPE, (3, 2), "NCHW"), [[[[0, 7], [35, 42], [70, 77]]]])
    close(ref.upsampling_python(IMAGE, (2, 3)), IMAGE.repeat(2, 2).repeat(3, 3))
    close(ref.grid_sample_nchw_python(SLOPE, np.float32([1, 0]).reshape(1, 2, 1, 1)), [[[[42]]]])


def test_reorg_and_nll_loss():
    assert ref.reorg_python(np.arange(16).reshape(1, 4, 2, 2), 2).ravel()[:8].tolist() == [0, 2, 8, 10, 1, 3, 9, 11]
    scores, classes, weights = -np.arange(6.0).reshape(3, 2), np.array([1, -100, 0]), np.array([1.0, 3.0])
    close([ref.nll_loss(scores, classes, weights), ref.nll_loss(scores, classes, weights, "sum")], [7 / 4, 7])


@pytest.mark.parametrize("target", ["llvm", "opencl -device=mali"])
def test_schedules_by_target(target, require_gpu):
    kind = "cpu" if target == "llvm" else require_gpu("opencl")
    implementations = {
        "generic": (topi.arm_cpu.conv2d_nhwc_spatial_pack, topi.arm_cpu.schedule_conv2d_nhwc_spatial_pack),
        "mali": (topi.mali.conv2d_nhwc_spatial_pack, topi.mali.schedule_conv2d_nhwc_spatial_pack),
        "gpu": None,
    }
    compute, schedule = ref.dispatch(target, implementations)
    common = topi.schedules.for_cpu if target == "llvm" else topi.schedules.for_gpu
    for chosen in (ref.get_injective_schedule, ref.get_broadcast_schedule, ref.get_elemwise_schedule):
        assert chosen(target) is ref.get_reduce_schedule(target) is common
    assert ref.get_conv2d_nchw_implement(target) == (topi.nn.conv2d_nchw, common)
    inputs, expected = [last(IMAGE), KERNEL.transpose(2, 3, 1, 0)], last(ref.conv2d_nchw_python(IMAGE, KERNEL, 1, 1))
    ref.compare_numpy_tvm(inputs, expected, target, tvm.device(kind), lambda *x: compute(*x, 1, 1, 1), schedule)
