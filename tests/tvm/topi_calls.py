"""Calls of topi that no Relay operator makes in the same way. Each prints its results' types and weighted sums.

`tools/record-classic-programs` writes `topi_calls.txt` from this, with a TVM that has pytest.
"""

import numpy as np
from tvm.topi.sparse.csrmm import csrmm_default
from tvm.topi.sparse.csrmv import csrmv_default
from tvm.topi.sparse.dense import dense_si, dense_sw
from tvm.topi.vision.rcnn import generate_anchor

import tvm
from tvm import te, tir, topi
from tvm.topi import nn, testing, utils, vision

ARRAYS = {}


def given(values, dtype):
    tensor = te.placeholder(np.shape(values), dtype, f"x{len(ARRAYS)}")
    ARRAYS[tensor] = np.array(values, dtype)
    return tensor


def f(*shape, low=-2, high=2, dtype="float32"):
    return given(np.random.RandomState(len(ARRAYS)).randint(8 * low, 8 * high, shape) / 8, dtype)


def i(*shape, low=0, high=4, dtype="int32"):
    return given(np.random.RandomState(len(ARRAYS)).randint(low, high, shape), dtype)


def csr(*block):
    return f(5, *block), given([2, 0, 1, 0, 2], "int32"), given([0, 2, 2, 5], "int32")


def key():
    return given([1, 2, 3, 4, 0, 0, 0, 0, 1 << 63, 0], "uint64")


def ints(*values):
    return given(values, "int32")


def detections():
    corners = np.random.RandomState(0).randint(0, 4, (1, 6, 2)) / 8
    labels = [[[n % 2, score / 8] for n, score in enumerate([3, 1, 6, 2, 7, 5])]]
    return given(np.concatenate([labels, corners, corners + 0.5], -1), "float32")


CALLS = {
    "binarize_pack": lambda: nn.binarize_pack(f(2, 64)),
    "binary_dense": lambda: nn.binary_dense(nn.binarize_pack(f(2, 64)), nn.binarize_pack(f(3, 64))),
    "bitpack": lambda: nn.bitpack(i(2, 16, 3, dtype="uint8"), 2, 1, 3, "uint8"),
    "bitserial_conv2d_nchw": lambda: nn.bitserial_conv2d_nchw(
        i(1, 32, 4, 4), i(2, 32, 3, 3), 2, 1, 2, 2, unipolar=False
    ),
    "bitserial_dense, packed": lambda: nn.bitserial_dense(i(2, 32), nn.bitpack(i(3, 32), 2, 1, 1, "uint32"), 2, 2),
    "conv2d_NCHWc": lambda: nn.conv2d_NCHWc(f(1, 2, 4, 4, 2), f(2, 2, 3, 3, 2, 4), 1, 1, 1, "NCHW2c", "NCHW4c"),
    "conv2d_NCHWc_int8": lambda: nn.conv2d_NCHWc_int8(
        i(1, 1, 4, 4, 8, high=255, dtype="uint8"), i(1, 1, 3, 3, 2, 4, 4, low=-99, dtype="int8"), 1, 0, 1, "", ""
    ),
    "unpack_NCHWc_to_nchw": lambda: nn.unpack_NCHWc_to_nchw(f(1, 2, 2, 3, 4), "float32"),
    "scale_shift_nchwc": lambda: nn.scale_shift_nchwc(f(1, 2, 2, 3, 4), f(2, 4), f(2, 4)),
    "conv2d_winograd_nhwc": lambda: nn.conv2d_winograd_nhwc(f(1, 5, 5, 2), f(3, 3, 2, 3), 1, 1, 1, "float32"),
    "winograd, transformed": lambda: nn.conv2d_winograd_nhwc_without_weight_transform(
        f(1, 5, 5, 2), f(6, 6, 3, 2), (1, 1), (1, 1), (1, 1), "float32"
    ),
    "winograd_nchw, transformed": lambda: nn.conv2d_winograd_nchw_without_weight_transform(
        f(1, 2, 4, 4), f(6, 6, 2, 3), (1, 1), (1, 1), (1, 1), "float32"
    ),
    "winograd_transform_matrices": lambda: nn.winograd_util.winograd_transform_matrices(4, 3, "float32"),
    "group_conv1d_nwc": lambda: nn.group_conv1d_nwc(f(1, 6, 4), f(3, 2, 4), 2, 1, 1, 2),
    "group_conv1d_transpose_ncw": lambda: nn.group_conv1d_transpose_ncw(f(1, 4, 3), f(4, 1, 3), 2, 1, "float32", 1, 2),
    "group_conv3d_transpose_ncdhw": lambda: nn.group_conv3d_transpose_ncdhw(
        f(1, 4, 2, 2, 2), f(4, 1, 2, 2, 2), (1, 2, 1), 0, "float32", (0, 0, 0), 2
    ),
    "depthwise_conv2d_nhwc": lambda: nn.depthwise_conv2d_nhwc(f(1, 4, 4, 2), f(3, 3, 2, 2), 1, 1, 1, "HWOI"),
    "depthwise_conv2d_nhwc, HWIO": lambda: nn.depthwise_conv2d_nhwc(f(1, 4, 4, 2), f(3, 3, 1, 2), 1, 1, 1, "HWIO"),
    "depthwise backward input": lambda: nn.depthwise_conv2d_backward_input_nhwc(
        f(3, 3, 2, 2), f(1, 3, 3, 4), (1, 3, 3, 4), (1, 5, 5, 2), (2, 2), (1, 1)
    ),
    "depthwise backward weight": lambda: nn.depthwise_conv2d_backward_weight_nhwc(
        f(1, 5, 5, 2), f(1, 3, 3, 4), (1, 3, 3, 4), (3, 3, 2, 2), (2, 2), (1, 1)
    ),
    "deformable_conv2d_nhwc": lambda: nn.deformable_conv2d_nhwc(
        f(1, 4, 4, 2), f(1, 3, 3, 8), f(2, 2, 2, 3), 1, 0, 1, 1, 1, "float32"
    ),
    "lstm": lambda: nn.lstm(f(3, 2, 3), f(8, 3), f(8, 2), f(8), f(8), f(2, 2), f(2, 2)),
    "lstm, with all": lambda: nn.lstm(
        f(3, 2, 3),
        f(12, 3),
        f(12, 2),
        proj=f(2, 3),
        p_i=f(2, 3),
        p_f=f(2, 3),
        p_o=f(2, 3),
        reverse=True,
        weight_layout="IOFG",
    ),
    "batch_norm, training": lambda: nn.batch_norm(
        f(2, 3, 2), f(3), f(3), f(3), f(3, low=1), 1, 1e-3, True, True, True, 0.25
    ),
    "rms_norm": lambda: nn.rms_norm(f(2, 3, 4), f(4), [2]),
    "instance_norm": lambda: nn.instance_norm(f(2, 3, 4), f(4), f(4), [2]),
    "group_norm": lambda: nn.group_norm(f(2, 4, 3), f(4), f(4), 2, 1, [2]),
    "simulated_quantize": lambda: nn.simulated_quantize(f(2, 3), given(1, "int32"), given([0.01], "float32"), ints(3)),
    "simulated_dequantize": lambda: nn.simulated_dequantize(f(2, 3), given(2, "int32"), f(3, low=1), ints(3, 1, 2)),
    "sparse_dense": lambda: nn.sparse_dense(f(2, 6), *csr(2, 2), sparse_lhs=False),
    "sparse_dense, on the left": lambda: nn.sparse_dense_sp_lhs(*csr(), f(2, 3)),
    "sparse_conv2d": lambda: nn.sparse_conv2d(f(1, 2, 2, 3), *csr(2, 1), "NHWC"),
    "sparse_conv2d, NCHW": lambda: nn.sparse_conv2d(f(1, 3, 2, 2), *csr(2), "NCHW"),
    "csrmm": lambda: csrmm_default(*csr(), f(3, 2), f(3)),
    "csrmv": lambda: csrmv_default(*csr(), f(3, 1), f(3)),
    "dense_si": lambda: dense_si(*csr(), f(2, 3), f(2)),
    "dense_sw": lambda: dense_sw(f(2, 3), *csr(), f(3)),
    "dilation2d_nhwc": lambda: topi.image.dilation2d_nhwc(f(1, 4, 4, 2), f(2, 2, 2), [1, 2], [1, 1], [1, 1]),
    "upsampling by tensors": lambda: nn.upsampling(
        f(1, 1, 2, 3),
        given([2], "float32")[0],
        given([2], "float32")[0],
        output_shape=tvm.runtime.convert([tir.const(n) for n in (1, 1, 4, 6)]),
    ),
    "dynamic_strided_slice": lambda: topi.dynamic_strided_slice(
        f(4, 5), *(given(x, "int64") for x in ([1, 0], [4, 5], [2, 2])), (2, 3)
    ),
    "fixed_point_multiply_per_axis": lambda: topi.fixed_point_multiply_per_axis(
        i(2, 3, low=-999, high=999), ints(2**30, 3 << 29, 5 << 28), ints(1, 0, 0), ints(0, 2, 3), 1, 1, [1]
    ),
    "collapse_sum": lambda: topi.collapse_sum(f(2, 3, 4), (3, 1)),
    "scanop": lambda: topi.scanop(f(2, 4), tir.max, -9, "running", 1, None, True),
    "eye": lambda: topi.eye(3, 4, 1),
    "threefry_generate": lambda: topi.random.threefry_generate(key(), (2, 4)),
    "non_max_suppression": lambda: vision.non_max_suppression(
        detections(), ints(6), given([range(6)], "int32"), -1, 0.4, return_indices=False
    ),
    "multibox_detection": lambda: vision.ssd.multibox_detection(
        f(1, 3, 4, low=0, high=1), f(1, 16), vision.ssd.multibox_prior(f(1, 1, 2, 2), (0.5,)), threshold=0
    ),
    "keep_background": lambda: vision.ssd.multibox_transform_loc(
        f(1, 3, 4, low=0, high=1),
        f(1, 16),
        vision.ssd.multibox_prior(f(1, 1, 2, 2), (0.5,)),
        threshold=0,
        keep_background=True,
    ),
    "x86.conv2d_NCHWc": lambda: topi.x86.conv2d_NCHWc(
        f(1, 2, 4, 4, 2), f(2, 2, 3, 3, 2, 2), (1, 1), (1, 1), (1, 1), "NCHW2c", "NCHW2c", "float32"
    ),
    "x86.depthwise_conv2d_NCHWc": lambda: topi.x86.depthwise_conv2d_NCHWc(
        f(1, 2, 4, 4, 2), f(2, 1, 3, 3, 1, 2), (1, 1), (1, 1), (1, 1), "NCHW2c", "NCHW2c", "float32"
    ),
    "x86.dense_pack": lambda: topi.x86.dense_pack(f(2, 3), f(2, 3, 4), f(8)),
    "cuda.conv2d_NCHWc_int8": lambda: topi.cuda.conv2d_NCHWc_int8(
        i(1, 4, 3, 3, dtype="int8"), i(8, 4, 2, 2, dtype="int8"), 1, 0, 1, "NCHW", "int32"
    ),
    "cuda.group_conv2d_NCHWc_int8": lambda: topi.cuda.group_conv2d_NCHWc_int8(
        i(1, 8, 3, 3, dtype="int8"), i(8, 4, 2, 2, dtype="int8"), 1, 0, 1, 2, "int32"
    ),
    "arm_cpu.bitserial_conv2d_nhwc": lambda: topi.arm_cpu.bitserial_conv2d_nhwc(
        i(1, 4, 4, 64, dtype="uint8"), i(3, 3, 64, 8, dtype="uint8"), 1, 1, 2, 1, "uint8", "int16", True
    ),
    "adreno.conv2d_nchwc": lambda: topi.adreno.conv2d_nchwc(
        f(1, 1, 3, 3, 4), f(2, 4, 2, 2, 4), (1, 1), 0, 1, "float32"
    ),
    "roi_align_nhwc": lambda: vision.roi_align_nhwc(
        f(1, 4, 4, 2), given([[0, 0.5, 1, 3, 2.5]], "float32"), 2, 1.0, b"max", 2
    ),
}


def a(*shape):
    return ARRAYS[f(*shape)]


REFERENCES = {
    "attention_python": lambda: testing.attention_python(
        a(1, 3, 2, 4), a(1, 5, 2, 4), a(1, 5, 2, 2), None, 0.5, "BottomRight", 2
    ),
    "lstm_python": lambda: testing.lstm_python(a(3, 2, 3), a(8, 3), a(8, 2), a(8), a(8), p_o=a(2, 2), reverse=True),
    "group_norm_python": lambda: testing.group_norm_python(a(2, 4, 3), a(4), a(4), 2, 1, [2]),
    "instance_norm_python": lambda: testing.instance_norm_python(a(2, 3, 4), a(4), a(4), (2,)),
    "rms_norm_python": lambda: testing.rms_norm_python(a(2, 4), a(4), (1,)),
    "dense": lambda: testing.dense(a(2, 3), a(4, 3), a(4), True, True),
    "correlation_nchw_python": lambda: testing.correlation_nchw_python(
        a(1, 2, 5, 5), a(1, 2, 5, 5), 1, 2, 1, 2, 2, False
    ),
    "conv2d_backward_weight_python": lambda: testing.conv2d_backward_weight_python(
        a(1, 3, 3, 3), a(1, 2, 4, 4), (2, 2), (1, 1), (0, 0)
    ),
    "depthwise_conv2d_python_nchwc": lambda: testing.depthwise_conv2d_python_nchwc(
        a(1, 2, 4, 4, 2), a(2, 1, 3, 3, 1, 2), 1, "SAME"
    ),
    "group_conv1d_ncw_python": lambda: testing.group_conv1d_ncw_python(a(1, 4, 6), a(4, 2, 3), 2, 1, 1, 2),
    "conv1d_transpose_ncw_python": lambda: testing.conv1d_transpose_ncw_python(a(1, 2, 3), a(2, 3, 3), 2, 1, (1,)),
    "conv3d_transpose_ncdhw_python": lambda: testing.conv3d_transpose_ncdhw_python(
        a(1, 2, 2, 2, 2), a(2, 1, 2, 2, 2), (2, 1, 1), 0, (1, 0, 0)
    ),
    "slice_axis_python": lambda: testing.slice_axis_python(a(3, 4), 1, -3, 0),
    "get_max_power2_factor": lambda: np.array([utils.get_max_power2_factor(*x) for x in [(24,), (64, 20), (7,)]]),
    "get_shape": lambda: np.array(utils.get_shape((1, 2, 3, 4), "NCHW", "NHWC")),
    "generate_anchor": lambda: np.array(generate_anchor(0.5, 8, 16)),
}


def built(call):
    with tvm.target.Target("llvm"):
        results = call()
    results = [results] if isinstance(results, te.Tensor) else list(results)
    schedule = te.create_schedule(list(dict.fromkeys(x.op for x in results)))
    outputs = [tvm.nd.empty([int(size) for size in x.shape], x.dtype) for x in results]
    with tvm.transform.PassContext(config={"tir.disable_cse_tir": True}):  # LLVM 22 rejects what that pass makes
        function = tvm.build(schedule, [*ARRAYS, *results], "llvm -opt-level=0")
    function(*map(tvm.nd.array, ARRAYS.values()), *outputs)
    return tuple(output.numpy() for output in outputs)


def digest(array):
    values = array.ravel() % 1009 if array.dtype == "uint64" else array.ravel()
    return f"{list(array.shape)} {values.astype('float64') @ np.cos(np.arange(values.size)):.3f}"


for name, call in CALLS.items():
    ARRAYS.clear()
    print(name, *(f"{result.dtype}{digest(result)}" for result in built(call)))
for name, call in REFERENCES.items():
    ARRAYS.clear()
    results = call()
    print(name, *map(digest, results if isinstance(results, tuple) else [results]))
