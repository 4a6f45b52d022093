"""Every operator of topi against NumPy, under the schedules that topi gives."""

import math

import numpy as np
import pytest

from classic_kernels import assert_same, floats, ints, of_numpy, run
from tvm import topi

nn, image, ref = topi.nn, topi.image, topi.testing
X, Y, ROW, UNIT = floats(3, 4, 5), floats(3, 4, 5, low=-3), floats(5), floats(3, 4, low=0.1, high=0.9)
INTS, DIVISORS = ints(3, 4, 5), ints(4, 5, low=1)
IMAGE, KERNEL, CHANNELS = floats(2, 4, 9, 18), floats(6, 4, 3, 3), floats(4, low=0.5)
NHWC, VOLUME, LINE = IMAGE.transpose(0, 2, 3, 1).copy(), floats(1, 2, 4, 5, 6), floats(2, 4, 11)
ODD = np.array([np.nan, np.inf, -np.inf, 0, -1.5], "float32")
erf = np.vectorize(math.erf)

UNARY = {
    **of_numpy("abs ceil cos cosh exp floor log log2 log10 negative sign sin"),
    **of_numpy("sinh sqrt tan tanh trunc round"),
    **{name: getattr(np, f"arc{name[1:]}") for name in ("acos", "asin", "asinh", "atan", "atanh")},
    **{"erf": erf, "fast_erf": erf, "fast_exp": np.exp, "fast_tanh": np.tanh, "identity": np.copy},
    **{"rsqrt": lambda x: x**-0.5, "sigmoid": lambda x: 1 / (1 + np.exp(-x))},
}
BINARY = {
    **of_numpy("add subtract multiply floor_divide maximum minimum equal not_equal"),
    **of_numpy("greater greater_equal less less_equal"),
    **{"mod": np.fmod, "floor_mod": np.mod},
}
BITWISE = of_numpy("bitwise_and bitwise_or bitwise_xor left_shift right_shift")
LOGICAL = of_numpy("logical_and logical_or logical_xor")
REDUCTIONS = of_numpy("sum prod max min argmax argmin")
TESTS = of_numpy("isnan isinf isfinite")


def family(table, *arrays, **options):
    """A case that computes all of a table's operators in one build."""
    return (
        lambda *x: [getattr(topi, name)(*x, **options) for name in table],
        lambda *x: [function(*x, **options) for function in table.values()],
        *arrays,
    )


def same(name, *arrays, reference=None, **options):
    """A case whose reference takes the same arguments as the operator."""
    function, reference = name if callable(name) else getattr(topi, name), reference or getattr(np, name)
    return lambda *x: function(*x, *options.values()), lambda *x: reference(*x, *options.values()), *arrays


def pool(rank, array, layout, *geometry, **options):
    kernel, stride, dilation, padding = geometry
    before, after, function = padding[:rank], padding[rank:], getattr(nn, f"pool{rank}d")
    return (
        lambda x: [function(x, *geometry, kind, layout=layout, **options) for kind in ("max", "avg")],
        lambda x: [
            ref.poolnd_python(x, kernel, stride, dilation, before, after, kind, layout=layout, **options)
            for kind in ("max", "avg")
        ],
        array,
    )


def resize(rank, array, layout, scale, size, method, mode):
    function, reference = getattr(image, f"resize{rank}d"), getattr(ref, f"resize{rank}d_python")
    return (
        lambda x: function(x, [0.0] * 2 * rank, size, layout, method, mode),
        lambda x: reference(x, scale, layout, method, mode),
        array,
    )


def scattered(x, where, values):
    result = x.copy()
    result[where] = values
    return result


def conv_of(w, stride, padding, dilation=(1, 1)):
    return ref.conv2d_nchw_python(IMAGE, ref.dilate_python(w, (1, 1, *dilation)), stride, padding)


def blocked(x):
    return x.reshape(len(x), -1, 2, *x.shape[2:]).transpose(0, 1, 3, 4, 2).copy()


BOXES = np.array([[0.1, 0.2, 0.8, 0.7], [-0.2, 0.3, 1.1, 0.9]], "float32")
# Each case is the operator, its reference and their arrays.
CASES = {
    "unary": family(UNARY, UNIT),
    "tests of floats": family(TESTS, ODD),
    "binary on floats": family({**BINARY, "divide": np.divide}, X, ROW),
    "binary on integers": family({**BINARY, **BITWISE}, INTS, DIVISORS),
    "logical": family(LOGICAL, X > 0, ROW > 0),
    "power": same("power", UNIT, floats(4)),
    "not": (lambda a, b: [topi.logical_not(a), topi.bitwise_not(b)], lambda a, b: [~a, ~b], X > 0, INTS),
    "round": (topi.round, lambda _: [[-2.0, -1, 0, 1, 3]], np.array([-1.5, -0.5, 0.49999997, 0.5, 2.5], "float32")),
    "numbers": (
        lambda x: [topi.add(x, 0.5), topi.subtract(2, x), topi.divide(x, 4), x * x + 1, x.astype("float32") / 4.0],
        lambda x: [x + 0.5, 2 - x, (x / 4).astype(int), x * x + 1, x / 4],
        INTS,
    ),
    "cast": (lambda x: [topi.cast(x, "int32"), topi.cast(x, "bool")], lambda x: [x.astype(int), x != 0], X),
    "reinterpret": same("reinterpret", X, reference=np.ndarray.view, dtype="int32"),
    "clip": same("clip", X, low=-0.5, high=1.0),
    "where": same("where", X[:, :1] > 0, ROW, Y),
    "elemwise_sum": (lambda *x: topi.elemwise_sum(x), lambda *x: sum(x), X, Y, X * X),
    "full": (
        lambda x: [topi.full((2, 3), "int32", 7), topi.full_like(x, 1.5)],
        lambda x: [np.full((2, 3), 7), np.full_like(x, 1.5)],
        X,
    ),
    "reductions along an axis": family(REDUCTIONS, X, axis=1, keepdims=True),
    "reductions of all": family(REDUCTIONS, floats(5, 40, low=-1.2, high=-0.8), axis=None, keepdims=True),
    "sum to a scalar": same("sum", X),
    "sum along axes": same("sum", X, axis=(0, -1)),
    "argmax along axes": (lambda x: topi.argmax(x, (1, 2)), lambda x: x.reshape(3, -1).argmax(1), X),
    "all and any": family({"all": np.all, "any": np.any}, X > -0.5, axis=0),
    "running totals": family({"cumsum": np.cumsum, "cumprod": np.cumprod}, X, axis=1),
    "flat running total": (lambda x: topi.cumsum(x, exclusive=True), lambda x: x.cumsum() - x.ravel(), INTS),
    "sort": (lambda x: [topi.sort(x, 1), topi.sort(x, -1, False)], lambda x: [np.sort(x, 1), -np.sort(-x)], X),
    "long argsort": (
        lambda x: topi.argsort(x, dtype="int32"),
        lambda x: np.argsort(x, kind="stable"),
        ints(2, 300, dtype="float32"),
    ),
    "topk": (lambda x: topi.topk(x, 2), lambda x: [-np.sort(-x)[..., :2], np.argsort(-x)[..., :2]], X),
    "sort_by_key": (topi.cuda.sort_by_key, lambda k, v: [np.sort(k), v[k.argsort()]], ROW, ints(5)),
    "searchsorted": same("searchsorted", np.sort(X), Y, reference=ref.searchsorted_ref, right=True, dtype="int32"),
    "matmul": (lambda a, b: topi.matmul(a, b, True, True), lambda a, b: a.T @ b.T, floats(4, 3), floats(5, 4)),
    "tiled matmul": same("matmul", floats(44, 31, low=-1, high=1), floats(31, 37, low=-1, high=1)),
    "tensordot": same("tensordot", X, floats(5, 2, 3), axes=((0, 2), (2, 0))),
    "tensordot by count": same("tensordot", X, floats(4, 5, 2), axes=2),
    "einsum": (lambda *x: topi.einsum("bij,bkj->bki", *x), lambda *x: np.einsum("bij,bkj->bki", *x), X, Y),
    "broadcast_to": same("broadcast_to", ROW, shape=(2, 3, 5)),
    "expand_dims": (lambda x: topi.expand_dims(x, -2, 2), lambda x: x[:, :, None, None], X),
    "expand_like": (lambda a, b: topi.expand_like(a, b, [0, 2]), lambda a, b: a[:, None] + 0 * b, CHANNELS, X),
    "transpose": (lambda x: [topi.transpose(x), topi.transpose(x, (1, 0, 2))], lambda x: [x.T, x.swapaxes(0, 1)], X),
    "flip": same("flip", X, axis=-2),
    "reshape": same("reshape", X, shape=(6, 10)),
    "squeeze": same("squeeze", floats(1, 3, 1), axis=2),
    "concatenate": (lambda *x: topi.concatenate(x, 1), lambda *x: np.concatenate(x, 1), X, floats(3, 2, 5)),
    "stack": (lambda *x: topi.stack(x, -1), lambda *x: np.stack(x, -1), X, Y),
    "split": same("split", X, indices=[1, 3], axis=2),
    "split evenly": same("split", X, sections=2, axis=1),
    "repeat": same("repeat", X, count=2, axis=1),
    "tile": same("tile", UNIT, repeats=(2, 1, 3)),
    "meshgrid": (lambda *x: topi.meshgrid(x, "xy"), lambda *x: list(np.meshgrid(*x)), ROW, CHANNELS),
    "layout_transform": (lambda x: topi.layout_transform(x, "NCHW", "NCHW2c"), blocked, IMAGE),
    "strided_slice": same("strided_slice", X, reference=ref.strided_slice_python, a=[1, -1], b=[9, 0], by=[1, -2]),
    "strided_slice by sizes": (
        lambda x: topi.strided_slice(x, [1, 2], [-1, 2], [1, 1], [0, 2], "size"),
        lambda x: x[1:, :, 2:4],
        X,
    ),
    "strided_set": same(
        "strided_set",
        X,
        floats(2, 2, 5),
        *np.array([[1, 3], [3, 0], [1, -2]], "int32"),
        reference=ref.strided_set_python,
    ),
    "reverse_sequence": (
        lambda x, n: topi.reverse_sequence(x, n),
        lambda x, n: np.array([[*row[:k][::-1], *row[k:]] for row, k in zip(x, n, strict=True)]),
        UNIT,
        np.array([2, 4, 1], "int32"),
    ),
    "sequence_mask": same("sequence_mask", X, ints(4, low=1, high=3), reference=ref.sequence_mask, fill=-7.0, axis=0),
    "take": (
        lambda x, i: [topi.take(x, i), topi.take(x, i, 1, mode="wrap")],
        lambda x, i: [x.take(i, mode="clip"), x.take(i, 1, mode="wrap")],
        X,
        ints(2, 3, high=70),
    ),
    "take in batches": (
        lambda x, i: topi.take(x, i, 2, 1),
        lambda x, i: np.stack([a.take(b, 1) for a, b in zip(x, i, strict=True)]),
        X,
        ints(3, 2, low=0, high=5),
    ),
    "gather": (lambda x, i: topi.gather(x, 1, i), lambda x, i: ref.gather_python(x, 1, i), X, INTS[:, :2] % 4),
    "gather_nd": same("gather_nd", X, ints(2, 6, low=0, high=3), reference=ref.gather_nd_python),
    "adv_index": (lambda x, *i: topi.adv_index(x, i), lambda x, *i: x[i], X, ints(2, 1) % 3, ints(3) % 4),
    "scatter_nd": (
        lambda x, i, v: topi.scatter_nd(x, i, v, "update"),
        lambda x, i, v: scattered(x, tuple(i), v),
        X,
        np.array([[2, 0], [1, 3]]),
        floats(2, 5),
    ),
    "sparse_to_dense": (
        lambda i, v: topi.sparse_to_dense(i, (3, 4), v, 0.5),
        lambda i, v: scattered(np.full((3, 4), 0.5), tuple(i.T), v),
        np.array([[0, 1], [2, 3]], "int32"),
        floats(2),
    ),
    "one_hot": same(
        topi.transform.one_hot, ints(2, 3, low=-1, high=5), reference=ref.one_hot, on=2, off=-1, n=4, axis=1, t="int32"
    ),
    "unravel_index": (
        topi.unravel_index,
        lambda i, n: np.stack(np.unravel_index(i, n)),
        ints(4) % 24,
        np.int32([2, 3, 4]),
    ),
    "one diagonal": same(topi.transform.matrix_set_diag, X, UNIT, reference=ref.matrix_set_diag),
    "a band of diagonals": same(
        "matrix_set_diag", X, floats(3, 4, 4), reference=ref.matrix_set_diag, k=(-1, 2), align="LEFT_RIGHT"
    ),
    "arange": (lambda: [topi.arange(5), topi.arange(9, 1, -2.5)], lambda: [np.arange(5.0), np.arange(9, 1, -2.5)]),
    "shape and size": (lambda x: [topi.shape(x), topi.ndarray_size(x)], lambda x: [np.array(x.shape), x.size], X),
    "conv2d_nchw": (lambda x, w: nn.conv2d_nchw(x, w, 1, 1, 1), lambda _, w: conv_of(w, 1, 1), IMAGE, KERNEL),
    "strided and dilated conv2d": (
        lambda x, w: nn.conv2d(x, w, (2, 1), (0, 1, 2, 3), (1, 2)),
        lambda _, w: conv_of(w, (2, 1), (0, 1, 2, 3), (1, 2)),
        IMAGE,
        KERNEL,
    ),
    "conv2d_nhwc": (
        lambda x, w: nn.conv2d_nhwc(x, w, 2, "SAME", 1),
        lambda x, w: ref.conv2d_nhwc_python(x, w, 2, "SAME"),
        NHWC,
        floats(2, 3, 4, 16),
    ),
    "conv2d_hwcn": (
        lambda x, w: nn.conv2d_hwcn(x, w, 1, "VALID", 1),
        lambda x, w: ref.conv2d_hwcn_python(x, w, 1, "VALID"),
        floats(5, 5, 3, 2),
        floats(3, 3, 3, 4),
    ),
    "group_conv2d_nchw": (
        lambda x, w: nn.group_conv2d_nchw(x, w, 1, 1, 1, 2),
        lambda x, w: ref.conv2d_nchw_python(x, w, 1, 1, 2),
        IMAGE,
        floats(6, 2, 3, 3),
    ),
    "int8 conv2d": (
        lambda x, w: nn.conv2d_nchw(x, w, 1, 0, 1, "int32"),
        lambda x, w: ref.conv2d_nchw_python(x.astype("int32"), w.astype("int32"), 1, 0),
        ints(1, 4, 5, 5, low=-128, high=127, dtype="int8"),
        ints(2, 4, 3, 3, low=-128, high=127, dtype="int8"),
    ),
    "conv1d_ncw": same(nn.conv1d_ncw, LINE, floats(3, 4, 3), reference=ref.conv1d_ncw_python, by=2, pad="SAME", gap=2),
    "conv1d_nwc": (
        lambda x, w: nn.conv1d_nwc(x, w, 1, (1, 2)),
        lambda x, w: ref.conv1d_ncw_python(x.swapaxes(1, 2), w.T, 1, (1, 2), 1).swapaxes(1, 2),
        LINE,
        floats(3, 11, 2),
    ),
    "conv3d": (
        lambda x, w: nn.conv3d_ncdhw(x, w, 1, 1, 1, 1),
        lambda x, w: ref.conv3d_ncdhw_python(x, w, 1, 1),
        VOLUME,
        floats(3, 2, 2, 3, 3),
    ),
    "depthwise nchw": (
        lambda x, w: nn.depthwise_conv2d_nchw(x, w, 1, "SAME", 1),
        lambda x, w: ref.depthwise_conv2d_python_nchw(x, w, 1, "SAME"),
        IMAGE,
        floats(4, 2, 3, 3),
    ),
    "depthwise nhwc": (
        lambda x, w: nn.depthwise_conv2d_nhwc(x, w, 2, "VALID", 1),
        lambda x, w: ref.depthwise_conv2d_python_nhwc(x, w, 2, "VALID"),
        NHWC,
        floats(3, 3, 4, 2),
    ),
    "depthwise in blocks": (
        lambda x, w: nn.depthwise_conv2d_NCHWc(x, w, (1, 1), (1, 1), (1, 1), "NCHW2c", "NCHW2c", "float32"),
        lambda _, w: blocked(ref.depthwise_conv2d_python_nchw(IMAGE, np.moveaxis(w, 5, 1).reshape(4, 1, 3, 3), 1, 1)),
        blocked(IMAGE),
        floats(2, 1, 3, 3, 1, 2),
    ),
    "conv2d_transpose": (
        lambda x, w: nn.conv2d_transpose_nchw(x, w, (2, 2), (1, 0), "float32", (1, 0)),
        lambda x, w: ref.conv2d_transpose_nchw_python(x, w, (2, 2), (1, 0), (1, 0)),
        IMAGE,
        floats(4, 3, 3, 2),
    ),
    "dense": (nn.dense, lambda x, w, b: x @ w.T + b, floats(3, 200, low=-1, high=1), floats(5, 200) / 9, ROW),
    "tiled dense": (nn.dense, lambda x, w: x @ w.T, floats(14, 77, low=-1, high=1), floats(36, 77) / 9),
    "row maxima": same("max", floats(9, 4003, high=-1), axis=1),
    "nn.matmul": (lambda a, b: nn.matmul(a, b, transpose_a=True), lambda a, b: a.T @ b, UNIT, floats(3, 2)),
    "batch_matmul": (nn.batch_matmul, ref.batch_matmul, X, floats(3, 2, 5)),
    "activations": (
        lambda x, slope: [nn.relu(x), nn.leaky_relu(x, 0.1), nn.prelu(x, slope)],
        lambda x, slope: [np.maximum(x, 0), np.maximum(x, 0.1 * x), np.where(x < 0, x * slope[:, None, None], x)],
        IMAGE,
        CHANNELS,
    ),
    "scale_shift_nchw": (
        nn.scale_shift_nchw,
        lambda x, a, b: (x.T * a[:, None] + b[:, None]).T,
        IMAGE,
        CHANNELS,
        floats(4),
    ),
    "scale_shift_nhwc": (nn.scale_shift_nhwc, lambda x, a, b: x * a + b, NHWC, CHANNELS, floats(4)),
    "softmax": (nn.softmax, ref.softmax_python, floats(3, 200, low=90, high=99)),
    "log_softmax": (nn.log_softmax, ref.log_softmax_python, UNIT),
    "batch_norm": same(
        nn.batch_norm,
        IMAGE,
        *floats(3, 4),
        CHANNELS,
        reference=ref.batch_norm,
        axis=1,
        eps=0.01,
        center=True,
        scale=False,
    ),
    "batch_norm in training": (
        lambda *x: nn.batch_norm(*x, 3, 0.01, False, True, True, 0.2),
        lambda *x: ref.batch_norm(*x, 3, 0.01, False, True, True, 0.2),
        *(NHWC, *floats(3, 4), CHANNELS),
    ),
    "layer_norm": same(
        nn.layer_norm, X, floats(4, 5), floats(4, 5, low=0), reference=ref.layer_norm_python, axis=(1, 2)
    ),
    "lrn": (lambda x: nn.lrn(x, 3, 1, 0.5, 0.75, 2.0), lambda x: ref.lrn_python(x, 3, 1, 2.0, 0.5, 0.75), IMAGE),
    "l2_normalize": (lambda x: nn.l2_normalize(x, 0.01, [1]), lambda x: ref.l2_normalize_python(x, 0.01, [1]), X),
    "pad": (lambda x: nn.pad(x, (1, 0), (0, 2), 7.0), lambda x: np.pad(x, ((1, 0), (0, 2)), constant_values=7), UNIT),
    "mirror_pad": (
        lambda x: [nn.mirror_pad(x, (2, 0), (1, 2), mode) for mode in ("SYMMETRIC", "REFLECT")],
        lambda x: [np.pad(x, ((2, 1), (0, 2)), mode) for mode in ("symmetric", "reflect")],
        UNIT,
    ),
    "dilate": same(nn.dilate, X, reference=ref.dilate_python, strides=(1, 2, 3)),
    "flatten": (nn.flatten, lambda x: x.reshape(3, 20), X),
    "depth_to_space": (
        lambda x: [nn.depth_to_space(x, 2, mode=mode) for mode in ("DCR", "CDR")],
        lambda x: [ref.depth_to_space_python(x, 2, mode) for mode in ("DCR", "CDR")],
        floats(1, 8, 2, 3),
    ),
    "space_to_depth": same(nn.space_to_depth, IMAGE, reference=ref.space_to_depth_python, block=3),
    "space_to_batch": same(
        nn.space_to_batch_nd, NHWC, reference=ref.space_to_batch_nd_python, by=[2, 3], a=[1, 0], b=[0, 3]
    ),
    "batch_to_space": same(
        nn.batch_to_space_nd, floats(8, 2, 3, 2), reference=ref.batch_to_space_nd_python, by=[2, 2], a=[1, 0], b=[0, 2]
    ),
    "pool1d": pool(1, LINE, "NCW", [3], [2], [2], [1, 0]),
    "pool2d": pool(2, NHWC, "NHWC", [3, 3], [2, 2], [1, 1], [1, 0, 0, 2], ceil_mode=True),
    "pool3d": pool(3, VOLUME, "NCDHW", [2, 2, 3], [1, 2, 2], [1, 1, 1], [1, 0, 1] * 2, count_include_pad=False),
    "global_pool": (lambda x: nn.global_pool(x, "avg"), lambda x: x.mean((2, 3), keepdims=True), IMAGE),
    "adaptive_pool": same(nn.adaptive_pool, NHWC, reference=ref.adaptive_pool, size=(4, 5), kind="avg", layout="NHWC"),
    "adaptive_pool3d": same(
        nn.adaptive_pool3d, VOLUME, reference=ref.adaptive_pool, size=(3, 2, 4), kind="max", layout="NCDHW"
    ),
    "pool_grad": (
        lambda g, x: [nn.pool_grad(g, x, (3, 3), (2, 2), (1, 1, 1, 2), kind, True) for kind in ("max", "avg")],
        lambda g, x: [ref.pool_grad_nchw(x, g, (3, 3), (2, 2), (1, 1, 1, 2), kind, True) for kind in ("max", "avg")],
        floats(2, 4, 5, 10),
        IMAGE,
    ),
    "upsampling": (lambda x: nn.upsampling(x, 2, 3), lambda x: x.repeat(2, 2).repeat(3, 3), IMAGE),
    "upsampling3d": (
        lambda x: nn.upsampling3d(x, 2.0, 1.0, 1.5, method="trilinear"),
        lambda x: ref.resize3d_python(x, (2, 1, 1.5), "NCDHW", "linear", "half_pixel"),
        VOLUME,
    ),
    "resize1d": resize(1, LINE, "NCW", [2], [22], "nearest_neighbor", "asymmetric"),
    "linear resize2d": resize(2, NHWC, "NHWC", (2, 0.5), (18, 9), "linear", "align_corners"),
    "cubic resize2d": resize(2, IMAGE, "NCHW", (2, 0.5), (18, 9), "cubic", "half_pixel"),
    "resize3d": resize(3, VOLUME, "NCDHW", (2, 2, 0.5), (8, 10, 3), "linear", "asymmetric"),
    "affine_grid": same(image.affine_grid, floats(2, 2, 3), reference=ref.affine_grid_python, size=(3, 4)),
    "grid_sample": (
        image.grid_sample,
        ref.grid_sample_python,
        floats(2, 3, 4, 5),
        floats(2, 2, 3, 4, low=-1.2, high=1.2),
    ),
    "reflected cubic grid_sample": same(
        image.grid_sample,
        *(floats(1, 2, 4, 5), floats(1, 2, 3, 4)),
        reference=ref.grid_sample_python,
        **{"method": "bicubic", "layout": "NCHW", "padding": "reflection", "corners": False},
    ),
    "crop_and_resize": same(
        image.crop_and_resize,
        NHWC,
        BOXES,
        np.int32([1, 0]),
        reference=ref.crop_and_resize_python,
        size=(3, 4),
        layout="NHWC",
    ),
}
ON_GPUS = ["reductions of all", "long argsort", "dense", "softmax", "conv2d_nhwc", "pool2d", "linear resize2d"]


def check(name, target):
    operator, reference, *arrays = CASES[name]
    actual = run(operator, *arrays, target=target, schedule=topi.generic.schedule_injective)
    assert_same(actual, reference(*arrays), name)


@pytest.mark.parametrize("name", CASES)
def test_on_the_cpu(name):
    check(name, "llvm")


@pytest.mark.parametrize("name", ON_GPUS)
@pytest.mark.slow
def test_on_a_gpu(name, gpu):
    check(name, gpu)
