"""Each Relay operator beside NumPy. A case is (Relay function, NumPy function, *inputs)."""

import math

import numpy as np

from tvm import relay as R
from tvm.relay import image, nn, vision
from tvm.relay.qnn import op as qnn
from tvm.topi import testing as T

rng = np.random.default_rng(4)
C = R.const


def f(*shape, low=-2.0, high=2.0):
    return rng.uniform(low, high, shape).astype("float32")


def i(*shape, low=-9, high=10, dtype="int32"):
    return rng.integers(low, high, shape).astype(dtype)


def ints(*values, dtype="int32"):
    return np.array(values, dtype)


def same(name, reference, *inputs, **attrs):
    return lambda *xs: getattr(R, name)(*xs, **attrs), reference, *inputs


A, B, ROW, UNIT, POSITIVE = f(3, 5), f(3, 5), f(5), f(3, 5, low=-0.9, high=0.9), f(3, 5, low=1.1, high=3)
K, L, SMALL = i(3, 5), i(3, 5, low=1) * ints(1, -1, 1, -1, 1), i(3, 5, low=0, high=4)
P, Q, CUBE, IMAGE = A > 0, B > 0, f(2, 3, 4), f(2, 4, 6, 8)
ODD = np.array([0.5, 1.5, -2.5, np.inf, -np.inf, np.nan], "float32")

UNARY = {
    **{n: same(n, getattr(np, n), A) for n in ("abs", "negative", "sign", "ceil", "floor", "trunc")},
    **{n: same(n, getattr(np, n), A) for n in ("exp", "sin", "cos", "sinh", "cosh", "tanh")},
    **{n: same(n, getattr(np, n), A) for n in ("copy", "zeros_like", "ones_like")},
    **{n: same(n, getattr(np, n), POSITIVE) for n in ("log", "log2", "log10", "sqrt")},
    **{f"a{n}": same(f"a{n}", getattr(np, f"arc{n}"), UNIT) for n in ("sin", "cos", "tan", "sinh", "tanh")},
    **{n: same(n, getattr(np, n), ODD) for n in ("isnan", "isinf", "isfinite")},
    "tan": same("tan", np.tan, UNIT),
    "acosh": same("acosh", np.arccosh, POSITIVE),
    "round": same("round", lambda x: np.trunc(x + np.copysign(np.float32(0.5), x)), ODD),
    "rsqrt": same("rsqrt", lambda x: x**-0.5, POSITIVE),
    "erf": same("erf", np.vectorize(math.erf, ["float32"]), A),
    "sigmoid": same("sigmoid", lambda x: 1 / (1 + np.exp(-x)), A),
    "logical_not": same("logical_not", np.logical_not, P),
    "bitwise_not": same("bitwise_not", np.invert, K),
    "clip": same("clip", lambda x: x.clip(-1, 0.5), A, a_min=-1, a_max=0.5),
    "cast": same("cast", lambda x: x.astype("int8"), A, dtype="int8"),
    "cast_like": same("cast_like", lambda x, _: x.astype("int32"), A, K),
    "reinterpret": same("reinterpret", lambda x: x.view("int32"), A, dtype="int32"),
    "fixed_point_multiply": same("fixed_point_multiply", lambda x: (x * 3 + 4) // 8, K, multiplier=3 << 29, shift=-1),
}

BINARY = {
    **{n: same(n, getattr(np, n), A, ROW) for n in ("add", "subtract", "multiply", "divide", "maximum", "minimum")},
    **{n: same(n, getattr(np, n), K, L) for n in ("equal", "less", "greater")},
    **{n: same(n, getattr(np, n), K, L) for n in ("not_equal", "less_equal", "greater_equal")},
    **{n: same(n, getattr(np, n), K, L) for n in ("floor_divide", "bitwise_and", "bitwise_or", "bitwise_xor")},
    **{n: same(n, getattr(np, n), K, SMALL) for n in ("left_shift", "right_shift")},
    **{n: same(n, getattr(np, n), P, Q) for n in ("logical_and", "logical_or", "logical_xor")},
    "power": same("power", np.power, POSITIVE, B),
    "mod": same("mod", np.fmod, K, L),
    "floor_mod": same("floor_mod", np.mod, K, L),
    "where": same("where", np.where, P, A, ROW),
    "zeros": (lambda: R.zeros((2, 3), "int8"), lambda: np.zeros((2, 3), "int8")),
    "ones": (lambda: R.ones((2,), "float32"), lambda: np.ones(2, "float32")),
    "full": same("full", lambda x: np.full((2, 3), x), f(), shape=(2, 3), dtype="float32"),
    "full_like": same("full_like", np.full_like, A, f()),
    "arange": (lambda: R.arange(C(2.0), C(-1.0), C(-0.5)), lambda: np.arange(2, -1, -0.5, dtype="float32")),
    "shape_of": same("shape_of", lambda x: ints(*x.shape), A),
    "ndarray_size": same("ndarray_size", lambda x: np.int32(x.size), A),
    "annotation.checkpoint": (lambda x: R.annotation.checkpoint(x + x), lambda x: x + x, A),
    "annotation.stop_fusion": (lambda x: R.annotation.stop_fusion(x * x), lambda x: x * x, A),
}


def scattered(x, indices, updates, combine):
    result = x.copy()
    for at in np.ndindex(*indices.shape):
        result[at[0], indices[at]] = combine(result[at[0], indices[at]], updates[at])
    return result


def assigned(x, where, values):
    result = x.copy()
    result[where] = values
    return result


def unique(x, ordered):
    values, firsts, inverse, counts = np.unique(x, True, True, True)
    order = np.arange(len(values)) if ordered else np.argsort(firsts)
    parts = [firsts[order], np.argsort(order)[inverse], [len(values)], counts[order]]
    return [values[order], *(np.asarray(part, "int32") for part in parts)]


def distinct(x, ordered):
    """The five elements that are there, without the padding."""
    parts = R.unique(x, ordered, True)
    return [R.strided_slice(parts[n], [0], [5]) if n in (0, 1, 4) else parts[n] for n in range(5)]


REPEATS = ints(4, 7, 4, -1, 9, 7, 4, 0)
REDUCTIONS = {
    **{
        n: same(n, lambda x, n=n: getattr(np, n)(x, 1), CUBE, axis=1)
        for n in ("sum", "prod", "max", "min", "mean", "std")
    },
    **{n: same(n, lambda x, n=n: getattr(np, n)(x, 0), P, axis=0) for n in ("all", "any")},
    **{n: same(n, lambda x, n=n: getattr(np, n)(x, 1).astype("int32"), CUBE, axis=1) for n in ("argmax", "argmin")},
    **{n: same(n, lambda x, n=n: getattr(np, n)(x, 1), A, axis=1) for n in ("cumsum", "cumprod")},
    "sum of the others": same("sum", lambda x: x.sum((0, 2), keepdims=True), CUBE, axis=1, keepdims=True, exclude=True),
    "sum of all": same("sum", np.sum, CUBE),
    "variance": same("variance", lambda x: x.var((0, 2), ddof=1), CUBE, axis=(0, 2), unbiased=True),
    "mean_variance": same("mean_variance", lambda x: [x.mean(1), x.var(1)], CUBE, axis=1),
    "mean_std": same("mean_std", lambda x: [x.mean(1), x.std(1)], CUBE, axis=1),
    "logsumexp": same("logsumexp", lambda x: np.logaddexp.reduce(x, 1), CUBE * 100, axis=1),
    "collapse_sum_like": same("collapse_sum_like", lambda x, _: x.sum(0).sum(1, keepdims=True), CUBE, f(3, 1)),
    "collapse_sum_to": same("collapse_sum_to", lambda x: x.sum(0), CUBE, shape=(3, 4)),
    "einsum": (lambda x, y: R.einsum([x, y], "ij,kj->ik"), lambda x, y: x @ y.T, A, B),
}
ORDERING = {
    "sort": same("sort", lambda x: -np.sort(-x, 0), A, axis=0, is_ascend=False),
    "argsort": same("argsort", lambda x: np.argsort(x).astype("int32"), A),
    "topk": same("topk", lambda x: [-np.sort(-x)[:, :2], np.argsort(-x)[:, :2].astype("int32")], A, k=2),
    "searchsorted": same("searchsorted", lambda x, y: np.searchsorted(x, y).astype("int32"), np.sort(ROW), A),
    "unique": (lambda x: distinct(x, True), lambda x: unique(x, True), REPEATS),
    "unique unsorted": (lambda x: distinct(x, False), lambda x: unique(x, False), REPEATS),
    "segment_sum": same(
        "segment_sum", lambda x, _: np.stack([x[1], x[0] * 0, x[0] + x[2]]), A, ints(2, 0, 2), num_segments=3
    ),
}

PICKS = np.stack([rng.permutation(5)[:4] for _ in range(3)]).astype("int32")
MOVEMENTS = {
    "reshape": same("reshape", lambda x: x.reshape(2, 2, 2, 48), IMAGE, newshape=(0, -4, -1, 2, -3)),
    "reshape the rest": same("reshape", lambda x: x.reshape(8, 6, 8), IMAGE, newshape=(-3, -2)),
    "reverse_reshape": same("reverse_reshape", lambda x: x.reshape(6, 4), CUBE, newshape=(-1, 0)),
    "reshape_like": same("reshape_like", lambda x, _: x.reshape(4, 6), CUBE, f(4, 6)),
    "expand_dims": same("expand_dims", lambda x: x[:, None, None], A, axis=1, num_newaxis=2),
    "squeeze": same("squeeze", lambda x: x[:, 0], f(1, 1, 3), axis=[1]),
    "transpose": same("transpose", lambda x: x.transpose(1, 2, 0), CUBE, axes=(1, 2, 0)),
    "layout_transform": (
        lambda x: R.layout_transform(x, "NCHW", "NCHW2c"),
        lambda x: x.reshape(2, 2, 2, 6, 8).transpose(0, 1, 3, 4, 2),
        IMAGE,
    ),
    "broadcast_to": same("broadcast_to", lambda x: np.broadcast_to(x, (2, 5)), ROW, shape=(2, 5)),
    "broadcast_to_like": same("broadcast_to_like", lambda x, y: np.broadcast_to(x, y.shape), ROW, A),
    "repeat": same("repeat", lambda x: x.repeat(2, 1), A, repeats=2, axis=1),
    "tile": same("tile", lambda x: np.tile(x, (2, 1, 2)), A, reps=(2, 1, 2)),
    "reverse": same("reverse", lambda x: x[:, ::-1], A, axis=1),
    "reverse_sequence": same(
        "reverse_sequence",
        lambda x, n: np.stack([[*r[:k][::-1], *r[k:]] for r, k in zip(x, n, strict=True)]),
        A,
        ints(2, 5, 3),
    ),
    "sequence_mask": same("sequence_mask", lambda x, n: T.sequence_mask(x, n, 7, 0), CUBE, ints(1, 2, 0), mask_value=7),
    "concatenate": (lambda *x: R.concatenate(x, 1), lambda *x: np.concatenate(x, 1), A, B),
    "stack": (lambda *x: R.stack(x, -1), lambda *x: np.stack(x, -1), A, B),
    "split": same("split", lambda x: np.split(x, [1, 3], 1), A, indices_or_sections=[1, 3], axis=1),
    "meshgrid": (lambda *x: R.meshgrid(list(x), "xy"), np.meshgrid, ROW, f(2)),
    "strided_slice": same("strided_slice", lambda x: x[1:9, 4:0:-2], A, begin=[1, 4], end=[9, 0], strides=[1, -2]),
    "slice_like": same("slice_like", lambda x, _: x[:, :2], A, f(1, 2), axes=[1]),
    "strided_set": (
        lambda x, v: R.strided_set(x, v, C([0, 1]), C([3, 3]), C([2, 1])),
        lambda x, v: assigned(x, np.s_[::2, 1:3], v),
        A,
        f(2, 2),
    ),
    "matrix_set_diag": same("matrix_set_diag", lambda x, d: assigned(x, np.diag_indices(3), d), A, f(3)),
    "trilu": (lambda x: R.trilu(x, C(1)), lambda x: np.triu(x, 1), A),
}
INDEXING = {
    "take": same("take", lambda x, n: x.take(n, 1, mode="clip"), A, K, axis=1),
    "gather": (lambda x, n: R.gather(x, 1, n), lambda x, n: np.take_along_axis(x, n, 1), A, PICKS),
    "gather_nd": same("gather_nd", lambda x, n: x[tuple(n)], CUBE, i(2, 3, low=0, high=2)),
    "adv_index": (
        lambda *x: R.adv_index(x),
        lambda x, m, n: x[m, n],
        A,
        ints([2], [0], dtype="int64"),
        ints(4, 1, 3, dtype="int64"),
    ),
    "scatter": same("scatter", lambda *x: scattered(*x, lambda _, new: new), A, PICKS, f(3, 4), axis=1),
    "scatter_add": same("scatter_add", lambda *x: scattered(*x, np.add), A, SMALL, B, axis=1),
    "scatter_elements": same("scatter_elements", lambda *x: scattered(*x, max), A, SMALL, B, axis=1, reduction="max"),
    "scatter_nd": same(
        "scatter_nd", lambda x, n, v: assigned(x, tuple(n), v), CUBE, ints([1, 0], [2, 1], dtype="int64"), f(2, 4)
    ),
    "sparse_to_dense": (
        lambda n, v: R.sparse_to_dense(n, [3, 5], v, C(7.0)),
        lambda n, v: assigned(np.full((3, 5), 7, "float32"), tuple(n.T), v),
        ints([0, 4], [2, 1]),
        f(2),
    ),
    "one_hot": (
        lambda n: R.one_hot(n, C(2.0), C(-1.0), 4, -1, "float32"),
        lambda n: np.eye(4, dtype="float32")[n] * 3 - 1,
        SMALL,
    ),
    "unravel_index": same("unravel_index", lambda n, s: ints(*np.unravel_index(n, s)), ints(22, 7, 0), ints(2, 3, 4)),
}


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + np.float32(1e-5))


def channel(vector):
    return vector[:, None, None]


def layer(name, reference, *inputs, **attrs):
    return lambda *xs: getattr(nn, name)(*xs, **attrs), reference, *inputs


GAMMA, BETA = f(4), f(4)
LAYERS = {
    "nn.dense": layer("dense", lambda x, w: x @ w.T, A, f(4, 5)),
    "nn.dense of bytes": layer(
        "dense",
        lambda x, w: x.astype("int32") @ w.T,
        i(3, 5, dtype="int8") * 14,
        i(2, 5, dtype="int8"),
        out_dtype="int32",
    ),
    "nn.matmul": layer("matmul", lambda x, w: x.T @ w, A, B, transpose_a=True),
    "nn.batch_matmul": layer("batch_matmul", lambda x, w: x @ w.swapaxes(1, 2), CUBE, f(2, 5, 4)),
    "nn.bias_add": layer("bias_add", lambda x, b: x + channel(b), IMAGE, BETA),
    "nn.relu": layer("relu", lambda x: x * (x > 0), A),
    "nn.leaky_relu": layer("leaky_relu", lambda x: np.where(x > 0, x, x / 4), A, alpha=0.25),
    "nn.prelu": layer("prelu", lambda x, a: np.where(x > 0, x, x * channel(a)), IMAGE, GAMMA),
    "nn.softmax": layer("softmax", lambda x: np.exp(x) / np.exp(x).sum(0), A, axis=0),
    "nn.fast_softmax": layer("fast_softmax", T.softmax_python, A),
    "nn.log_softmax": layer("log_softmax", T.log_softmax_python, A),
    "nn.dropout": layer("dropout", lambda x: x, A),
    "nn.batch_flatten": layer("batch_flatten", lambda x: x.reshape(2, 12), CUBE),
    "nn.nll_loss": layer(
        "nll_loss", lambda *x: np.float32(T.nll_loss(*x, "mean", 1)), A, ints(4, 1, 0), POSITIVE[0], ignore_index=1
    ),
}
NORMS = {
    "nn.batch_norm": (
        lambda *x: nn.batch_norm(*x, epsilon=0.5)[0],
        lambda x, g, b, m, v: (x - channel(m)) / channel(np.sqrt(v + 0.5)) * channel(g) + channel(b),
        *(IMAGE, GAMMA, BETA, f(4), f(4, low=0)),
    ),
    "nn.layer_norm": layer("layer_norm", lambda x, g, b: standardized(x, 2) * g + b, CUBE, GAMMA, BETA),
    "nn.instance_norm": layer(
        "instance_norm", lambda x, g, b: standardized(x, (2, 3)) * channel(g) + channel(b), IMAGE, GAMMA, BETA
    ),
    "nn.group_norm": layer(
        "group_norm",
        lambda x, g, b: standardized(x.reshape(2, 2, -1), 2).reshape(x.shape) * channel(g) + channel(b),
        *(IMAGE, GAMMA, BETA),
        num_groups=2,
    ),
    "nn.lrn": layer("lrn", lambda x: T.lrn_python(x, 3, 1, 2, 0.5, 0.75), IMAGE, size=3, alpha=0.5),
    "nn.l2_normalize": layer(
        "l2_normalize", lambda x: x / np.linalg.norm(x, axis=1, keepdims=True), IMAGE, eps=1e-9, axis=[1]
    ),
    "nn.pad": layer(
        "pad", lambda x: np.pad(x, [(1, 0), (2, 1)], constant_values=3), A, pad_width=[(1, 0), (2, 1)], pad_value=3
    ),
    "nn.mirror_pad": layer(
        "mirror_pad", lambda x: np.pad(x, [(1, 0), (2, 1)], "symmetric"), A, pad_width=[(1, 0), (2, 1)]
    ),
    "nn.dilate": layer("dilate", lambda x: T.dilate_python(x, (2, 3)), A, strides=(2, 3)),
    "nn.depth_to_space": layer("depth_to_space", lambda x: T.depth_to_space_python(x, 2), IMAGE, block_size=2),
    "nn.space_to_depth": layer("space_to_depth", lambda x: T.space_to_depth_python(x, 2), IMAGE, block_size=2),
    "nn.space_to_batch_nd": layer(
        "space_to_batch_nd",
        lambda x: T.space_to_batch_nd_python(x, [2], [1], [0]),
        CUBE,
        block_shape=[2],
        paddings=[[1, 0]],
    ),
    "nn.batch_to_space_nd": layer(
        "batch_to_space_nd",
        lambda x: T.batch_to_space_nd_python(x, [2], [1], [0]),
        CUBE,
        block_shape=[2],
        crops=[[1, 0]],
    ),
}


def windows(x, size, stride=1, padding=0, fill=0.0):
    """(batch, channels, *positions, *window)."""
    axes = tuple(range(2, x.ndim))
    padded = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * len(axes), constant_values=fill)
    views = np.lib.stride_tricks.sliding_window_view(padded, size, axes)
    return views[(slice(None),) * 2 + (slice(None, None, stride),) * len(axes)]


def conv(x, w, stride=1, padding=0, groups=1):
    rank, parts = x.ndim - 2, zip(np.split(x, groups, 1), np.split(w, groups), strict=True)
    summed = [1, *range(-rank, 0)]
    results = [np.tensordot(windows(a, b.shape[2:], stride, padding), b, (summed, summed)) for a, b in parts]
    return np.moveaxis(np.concatenate(results, -1), -1, 1)


def conv_transpose(x, w):
    """With stride 2 and padding 1."""
    spread = T.dilate_python(x, (1, 1, *[2] * (x.ndim - 2)))
    return conv(spread, np.flip(w, tuple(range(2, w.ndim))).swapaxes(0, 1), 1, w.shape[2] - 2)


def last(x):
    return np.moveaxis(x, 1, -1)


def first(x):
    return np.moveaxis(x, -1, 1)


def pooled(x, kind):
    """With windows of 3, stride 2 and padding 1."""
    rank = x.ndim - 2
    return (np.nanmax if kind == "max" else np.nanmean)(windows(x, (3,) * rank, 2, 1, np.nan), tuple(range(-rank, 0)))


SPATIAL = {1: f(2, 4, 7), 2: IMAGE, 3: f(1, 4, 4, 5, 4)}
CONVOLUTIONS = {
    "nn.conv2d in NHWC": layer(
        "conv2d",
        lambda x, w: last(conv(first(x), w.transpose(3, 2, 0, 1), 1, 1)),
        *(last(IMAGE).copy(), f(3, 3, 4, 5)),
        **{"padding": (1, 1), "data_layout": "NHWC", "kernel_layout": "HWIO"},
    ),
    **{
        f"nn.conv2d_transpose in OIHW, {release}": layer(
            "conv2d_transpose",
            lambda x, w, axes=axes: conv_transpose(x, w.transpose(axes)),
            *(IMAGE, f(*shape)),
            **{"strides": (2, 2), "padding": (1, 1), "kernel_layout": "OIHW"},
        )
        for release, shape, axes in [("0.19", (4, 4, 3, 3), (1, 0, 2, 3)), ("0.6", (4, 2, 3, 3), (0, 1, 2, 3))]
    },
    "nn.conv2d in groups": layer("conv2d", lambda x, w: conv(x, w, groups=2), IMAGE, f(6, 2, 3, 1), groups=2),
    "nn.conv2d depthwise": layer(
        "conv2d",
        lambda x, w: conv(x, w.reshape(8, 1, 3, 3), groups=4),
        *(IMAGE, f(4, 2, 3, 3)),
        **{"groups": 4, "channels": 8, "kernel_size": (3, 3)},
    ),
    "nn.deformable_conv2d": layer(
        "deformable_conv2d",
        lambda *x: T.deformable_conv2d_nchw_python(*x, 2, 1, 1, 2, 1),
        *(IMAGE, f(2, 36, 3, 4), f(3, 4, 3, 3)),
        **{"strides": (2, 2), "padding": (1, 1), "deformable_groups": 2},
    ),
    "image.dilation2d": (
        lambda x, w: image.dilation2d(x, w, padding=(1, 1)),
        lambda x, w: (windows(x, (3, 3), 1, 1) + w[:, None, None]).max((-2, -1)),
        *(IMAGE, f(4, 3, 3)),
    ),
}
POOLS = {}
for rank, x in SPATIAL.items():
    sliding, spatial = {"strides": (2,) * rank, "padding": (1,) * rank}, tuple(range(2, 2 + rank))
    for name, reference, w in [
        (f"conv{rank}d", lambda x, w: conv(x, w, 2, 1), f(3, 4, *[3] * rank)),
        (f"conv{rank}d_transpose", conv_transpose, f(4, 2, *[3] * rank)),
    ]:
        CONVOLUTIONS[f"nn.{name}"] = layer(name, reference, x, w, **sliding)
    for kind, reduce in [("max", np.max), ("avg", np.mean)]:
        name, size = f"{kind}_pool{rank}d", (3,) * rank
        POOLS[f"nn.{name}"] = layer(name, lambda x, k=kind: pooled(x, k), x, pool_size=size, **sliding)
        POOLS[f"nn.global_{name}"] = layer(f"global_{name}", lambda x, r=reduce, a=spatial: r(x, a, keepdims=True), x)
        POOLS[f"nn.adaptive_{name}"] = layer(
            f"adaptive_{name}",
            lambda x, s=size, k=kind: T.adaptive_pool(x, s, k, "NC" + "DHW"[-len(s) :]).astype("float32"),
            x,
            output_size=size,
        )

BOXES, GRID = np.array([[0.1, 0.2, 0.8, 0.7], [0.5, 0.1, 1.2, 0.9]], "float32"), f(2, 2, 3, 3, low=-1.2, high=1.2)
REGIONS = np.array([[1, 1.2, 0.4, 13.1, 9.3], [0, 6.5, 3.3, 19.0, 8.2]], "float32")
IMAGES = {
    **{
        f"image.resize{n}d": (
            lambda x, n=n: getattr(image, f"resize{n}d")(x, [2 * size for size in SPATIAL[n].shape[2:]]),
            lambda x, n=n: getattr(T, f"resize{n}d_python")(
                x, (2,) * n, "NC" + "DHW"[-n:], "linear", "half_pixel"
            ).astype("float32"),
            x,
        )
        for n, x in SPATIAL.items()
    },
    "nn.upsampling": layer("upsampling", lambda x: x.repeat(2, 2).repeat(3, 3), IMAGE, scale_h=2, scale_w=3),
    "nn.upsampling3d": layer(
        "upsampling3d", lambda x: x.repeat(2, 2), SPATIAL[3], scale_d=2, coordinate_transformation_mode="asymmetric"
    ),
    "image.crop_and_resize": (
        lambda *x: image.crop_and_resize(*x, (3, 4), "NCHW"),
        lambda *x: T.crop_and_resize_python(*x, (3, 4), "NCHW").astype("float32"),
        *(IMAGE, BOXES, ints(1, 0)),
    ),
    "image.affine_grid": (
        lambda x: image.affine_grid(x, (3, 4)),
        lambda x: T.affine_grid_python(x, (3, 4)).astype("float32"),
        f(2, 2, 3),
    ),
    "image.grid_sample": (image.grid_sample, lambda *x: T.grid_sample_python(*x).astype("float32"), IMAGE, GRID),
    "vision.roi_align": (
        lambda *x: vision.roi_align(*x, (2, 3), 0.5),
        lambda *x: T.roi_align_nchw_python(*x, (2, 3), 0.5, -1),
        IMAGE,
        REGIONS,
    ),
    "vision.roi_pool": (
        lambda *x: vision.roi_pool(*x, (2, 2), 0.5),
        lambda *x: T.roi_pool_nchw_python(*x, 2, 0.5),
        IMAGE,
        REGIONS,
    ),
    "vision.yolo_reorg": (lambda x: vision.yolo_reorg(x, 2), lambda x: T.reorg_python(x, 2), IMAGE),
}


def overlap(a, b):
    shared = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0).prod()
    return shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)


def greedy(rows, threshold):
    """The positions of the rows (class, score, box) that survive, best first."""
    kept = []
    for n in np.argsort(-rows[:, 1], kind="stable"):
        if all(rows[k, 0] != rows[n, 0] or overlap(rows[k, 2:], rows[n, 2:]) < threshold for k in kept):
            kept.append(n)
    return kept


def padded(rows, length):
    rows = np.asarray(rows)
    return np.concatenate([rows, np.full((length - len(rows), *rows.shape[1:]), -1, rows.dtype)])


def valid(batch):
    kept = [np.flatnonzero(rows[:, 1] > 0.2).astype("int32") for rows in batch]
    rows = [padded(rows[k], len(rows)) for rows, k in zip(batch, kept, strict=True)]
    return [ints(*map(len, kept)), np.stack(rows), np.stack([padded(k, batch.shape[1]) for k in kept])]


def suppress(x, **options):
    count, rows, indices = (vision.get_valid_counts(x, 0.2)[n] for n in range(3))
    return vision.non_max_suppression(rows, count, indices, iou_threshold=0.3, **options)


def surviving(batch, limit=None):
    return [[n for n in greedy(rows, 0.3) if rows[n, 1] > 0.2][:limit] for rows in batch]


def decoded(probabilities, moves, anchors):
    moves, (low, high) = moves.reshape(-1, 4) * np.float32([0.1, 0.1, 0.2, 0.2]), np.split(anchors[0], 2, 1)
    center, half = moves[:, :2] * (high - low) + (low + high) / 2, np.exp(moves[:, 2:]) * (high - low) / 2
    objects = probabilities[0, 1:]
    boxes = np.hstack([center - half, center + half]).clip(0, 1)
    return [np.column_stack([objects.argmax(0), objects.max(0), boxes])[None].astype("float32"), ints(len(boxes))]


def by_class(boxes, scores):
    lists = [np.column_stack([row * 0, row, boxes[0]]) for row in scores[0]]
    rows = [(0, kind, n) for kind, rows in enumerate(lists) for n in greedy(rows, 0.3)[:4]]
    return [np.array(rows, "int64"), ints(len(rows), dtype="int64")]


def first_eight(boxes, scores):
    result = vision.all_class_non_max_suppression(boxes, scores, C(4), C(0.3), C(0.0))
    return [R.strided_slice(result[0], [0], [8]), result[1]]


CORNERS = f(2, 150, 2, low=0, high=0.7)
DETECTIONS = np.dstack(
    [i(2, 150, low=0, high=2), f(2, 150, low=0, high=1), CORNERS, CORNERS + f(2, 150, 2, low=0.1, high=0.3)]
)
DETECTIONS = DETECTIONS.astype("float32")
DETECTORS = {
    "vision.get_valid_counts": (lambda x: vision.get_valid_counts(x, 0.2), valid, DETECTIONS),
    "vision.non_max_suppression": (
        suppress,
        lambda x: [ints(*(padded(k, 150) for k in surviving(x))), ints(*([len(k)] for k in surviving(x)))],
        DETECTIONS,
    ),
    "vision.non_max_suppression of rows": (
        lambda x: suppress(x, max_output_size=40, return_indices=False, invalid_to_bottom=True),
        lambda x: np.stack([padded(rows[k], 150) for rows, k in zip(x, surviving(x, 40), strict=True)]),
        DETECTIONS,
    ),
    "vision.all_class_non_max_suppression": (
        first_eight,
        by_class,
        DETECTIONS[:1, :20, 2:].copy(),
        f(1, 2, 20, low=0.1),
    ),
    "vision.multibox_prior": (
        lambda x: vision.multibox_prior(x, sizes=(0.5,), ratios=(1.0, 4.0)),
        lambda _: np.float32([[[1, 2, 3, 6], [0, 3, 4, 5], [5, 2, 7, 6], [4, 3, 8, 5]]]) / 8,
        f(1, 1, 1, 2),
    ),
    "vision.multibox_transform_loc": (
        vision.multibox_transform_loc,
        decoded,
        f(1, 4, 5, low=0.1),
        f(1, 20),
        DETECTIONS[:1, :5, 2:].copy(),
    ),
}


def saturated(x, dtype):
    return np.clip(x, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def half_up(x):
    return np.floor(x + 0.5)


U, V = i(3, 5, low=0, high=256, dtype="uint8"), i(3, 5, low=0, high=256, dtype="uint8")
STEPS = C(0.5), C(100), C(0.25), C(30), C(1.0), C(7)
QUANTIZED = {
    "qnn.quantize": (
        lambda x: qnn.quantize(x, C(0.5), C(3), out_dtype="int8"),
        lambda _: ints(4, 5, 2, -1, 127, -128, dtype="int8"),
        np.float32([0.25, 0.75, -0.25, -1.75, 99, -99]),
    ),
    "qnn.dequantize": (
        lambda x: qnn.dequantize(x, C([0.5, 2, 4]), C(9), axis=0),
        lambda x: (x - np.float32(9)) * np.float32([[0.5], [2], [4]]),
        U,
    ),
    "qnn.requantize": (
        lambda x: qnn.requantize(x, C(0.5), C(100), C(1.0), C(80)),
        lambda x: saturated(half_up((x - 100.0) / 2) + 80, "int8"),
        U,
    ),
    "qnn.add": (
        lambda *x: qnn.add(*x, *STEPS),
        lambda x, y: saturated(half_up((x - 100.0) / 2) + half_up((y - 30.0) / 4) + 7, "uint8"),
        U,
        V,
    ),
    "qnn.subtract": (
        lambda *x: qnn.subtract(*x, *STEPS),
        lambda x, y: saturated(half_up((x - 100.0) / 2) - half_up((y - 30.0) / 4) + 7, "uint8"),
        U,
        V,
    ),
    "qnn.mul": (
        lambda *x: qnn.mul(*x, *STEPS),
        lambda x, y: saturated(half_up((x - 100.0) * (y - 30.0) / 8) + 7, "uint8"),
        U // 16 + 95,
        V,
    ),
    "qnn.concatenate": (
        lambda *x: qnn.concatenate(x, (C(0.5), C(1.0)), (C(100), C(7)), C(1.0), C(7), 0),
        lambda x, y: np.concatenate([saturated(half_up((x - 100.0) / 2) + 7, "uint8"), y]),
        *(U, V),
    ),
    "qnn.dense": (
        lambda *x: qnn.dense(*x, C(100), C(30), C(1.0), C(1.0), 3),
        lambda x, w: (x.astype("int32") - 100) @ (w.astype("int32") - 30).T,
        U,
        V,
    ),
    "qnn.batch_matmul": (
        lambda *x: qnn.batch_matmul(*x, C(100), C(30), C(1.0), C(1.0)),
        lambda x, w: (x.astype("int32") - 100) @ (w.astype("int32") - 30).swapaxes(1, 2),
        *(U[None], V[None]),
    ),
    "qnn.conv2d": (
        lambda *x: qnn.conv2d(*x, C(100), C(3), C(1.0), C(1.0), (3, 3), 2, padding=(1, 1)),
        lambda x, w: conv(x.astype("int32") - 100, w.astype("int32") - 3, 1, 1),
        *(i(1, 4, 5, 5, low=0, high=256, dtype="uint8"), i(2, 4, 3, 3, low=-128, high=128, dtype="int8")),
    ),
}


def weight_gradient(g, x):
    return np.einsum("nohw,nchwrs->ocrs", g, windows(x, (3, 3), 2, 1))


def pool_gradient(kind, **attrs):
    def reference(g, x):
        return T.pool_grad_nchw(x, g, (3, 3), (2, 2), (1, 1, 1, 1), kind, False, **attrs).astype("float32")

    return layer(f"{kind}_pool2d_grad", reference, f(2, 4, 3, 4), IMAGE, pool_size=3, strides=2, padding=1, **attrs)


TRAINING = {
    "cross_entropy": layer("cross_entropy", lambda p, t: -(np.log(p) * t).sum(1).mean(), POSITIVE, A),
    "cross_entropy_with_logits": layer("cross_entropy_with_logits", lambda p, t: -(p * t).sum(1).mean(), A, B),
    "conv2d_backward_weight": layer(
        "conv2d_backward_weight", weight_gradient, f(2, 5, 3, 4), IMAGE, strides=2, padding=1, kernel_size=3
    ),
    "max_pool2d_grad": pool_gradient("max"),
    "avg_pool2d_grad": pool_gradient("avg", count_include_pad=False),
}

GROUPS = {
    "unary": UNARY,
    "binary": BINARY,
    "reductions": REDUCTIONS,
    "ordering": ORDERING,
    "movements": MOVEMENTS,
    "indexing": INDEXING,
    "layers": LAYERS,
    "norms": NORMS,
    "convolutions": CONVOLUTIONS,
    "pools": POOLS,
    "training": TRAINING,
    "images": IMAGES,
    "detectors": DETECTORS,
    "quantized": QUANTIZED,
}


def several(result):
    return (
        [result[n] for n in range(len(result))] if isinstance(result, list | tuple | R.expr.TupleWrapper) else [result]
    )


def combined(cases):
    """One function of all the cases, its arguments, and the name and the expected value of each of its results."""
    params, args, results, expected = [], [], [], []
    for name, (build, reference, *inputs) in cases.items():
        own = [R.var(f"x{len(params) + n}", shape=x.shape, dtype=str(x.dtype)) for n, x in enumerate(inputs)]
        params, args = params + own, args + inputs
        results += several(build(*own))
        expected += [(name, np.asarray(value)) for value in several(reference(*inputs))]
    return R.Function(params, R.Tuple(results)), args, expected


def check(cases, target="llvm", device=None):
    function, args, expected = combined(cases)
    outputs = R.create_executor("graph", device=device, target=target).evaluate(function)(*args)
    for output, (name, wanted) in zip(outputs, expected, strict=True):
        assert (output.shape, output.dtype) == (wanted.shape, wanted.dtype.name), name
        np.testing.assert_allclose(output.numpy() * 1, wanted * 1, rtol=1e-5, atol=1e-5, err_msg=name)
