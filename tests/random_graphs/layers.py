"""Rules for reductions, norms, matrix products and windows."""

import functools
import math
import operator

import ml_dtypes
import numpy as np

from random_graphs.bounded import (
    UNITS,
    Bounded,
    correctly_rounded,
    each,
    exact,
    mean,
    moved,
    products,
    require,
    smooth,
    summed,
    total,
)
from random_graphs.graph import SIZES, is_static, least
from random_graphs.movement import transposed
from random_graphs.pointwise import activation, by_a_number, dequantised, where

# Winograd's transforms mix a whole patch, and magnify the roundings of its largest products by about this much.
WINOGRAD_UNITS = 32
# No pixel of the patch may be more than so many times the largest in an output's own window.
WINOGRAD_RATIO = 256


def extreme(function, a, axes, keepdims):
    pick = functools.partial(function, axis=tuple(axes), keepdims=keepdims)
    return each(pick, a)


def reduce(g, x):
    axes, keep = sorted({g.axis(x), g.axis(x)}), g.pick(False, True, True)
    meanings = {"ReduceSum": lambda a: summed(a, axes, keep), "ReduceSumSquare": lambda a: summed(a * a, axes, keep)}
    if all(least(x.shape[axis]) for axis in axes):
        meanings["ReduceMax"] = lambda a: extreme(np.max, a, axes, keep)
        meanings["ReduceMin"] = lambda a: extreme(np.min, a, axes, keep)
        if x.is_float:
            meanings["ReduceMean"] = lambda a: mean(a.widened(), axes, keep).narrowed(a.dtype)
            meanings["ReduceL2"] = lambda a: smooth(lambda v: np.sqrt(np.maximum(v, 0)), summed(a * a, axes, keep))
    name = g.pick(*meanings)
    return g.apply(name, x, [g.spelt(axis, x) for axis in axes], meaning=meanings[name], keepdims=int(keep))


def require_order(a, axis):
    """Whichever way they are rounded, the elements along the axis keep their order."""
    order = np.argsort(a.value, axis)
    value, error = (np.moveaxis(np.take_along_axis(v, order, axis), axis, 0) for v in (a.value, a.error))
    slack = error[1:] + error[:-1]
    require(not slack.any() or np.all((slack == 0) | ~(value[1:] - value[:-1] <= slack)))


def arg_extreme(g, x):
    axis, name, keep = g.axis(x), g.pick("ArgMax", "ArgMin"), g.pick(0, 1)
    require(least(x.shape[axis]))

    def meaning(a):
        require_order(a, axis)
        return exact(getattr(np, name.lower())(a.value, axis, keepdims=bool(keep)))

    return g.apply(name, x, meaning=meaning, axis=axis, keepdims=keep)


def top_k(g, x):
    axis, largest = g.axis(x), g.pick(0, 1)
    count = g.pick(*range(1, least(x.shape[axis]) + 1))

    def meaning(a):
        require(a.is_finite)
        require_order(a, axis)
        keys = (-a.value if a.is_float else ~a.value) if largest else a.value
        order = np.argsort(keys, axis, kind="stable").take(range(count), axis)
        return [moved(lambda v: np.take_along_axis(v, order, axis), a), exact(order)]

    return g.TopK(x, [count], meaning=meaning, axis=axis, largest=largest)


def running_sum(g, x):
    axis, reverse = g.axis(x), g.pick(0, 1)

    def add_up(a):
        return np.flip(np.flip(a, axis).cumsum(axis), axis) if reverse else a.cumsum(axis)

    return g.CumSum(x, axis, meaning=lambda a: total(add_up, a, a.shape[axis]), reverse=reverse)


def softmax_of(a, axis, log=False):
    """Softmax doesn't depend on the peak that is subtracted, so that has no error."""
    peak = Bounded(a.value.max(axis, keepdims=True, initial=-np.inf), 0.0, a.widened().dtype)
    shifted = correctly_rounded(operator.sub, a.widened(), peak)
    powers = smooth(np.exp, shifted)
    whole = summed(powers, [axis])
    whole = Bounded(np.where(a.shape[axis], whole.value, 1), whole.error, whole.dtype)
    y = shifted - smooth(np.log, whole, near=1) if log else powers * each(np.reciprocal, whole).rounded(6)
    return y.narrowed(a.dtype)


def softmax(g, x):
    axis, log = g.pick(g.axis(x), x.rank - 1), g.chance(0.3)
    if g.is_hard and g.chance(0.5):
        x = by_a_number(g, x)
    name = "LogSoftmax" if log else "Softmax"
    return g.apply(name, x, meaning=lambda a: softmax_of(a, axis, log), axis=g.spelt(axis, x))


def standardised(a, axes, epsilon):
    require(all(a.shape[axis] for axis in axes))
    centred = a.widened() - mean(a.widened(), axes)
    return (centred / smooth(np.sqrt, mean(centred * centred, axes) + epsilon)).narrowed(a.dtype)


def along_channels(vector, rank):
    return moved(lambda v: v.reshape(-1, *[1] * (rank - 2)), vector)


def layer_norm(g, x):
    require(x.rank and x.is_float)
    axis = g.pick(x.rank - 1, x.rank - 1, g.axis(x))
    scale, bias = (g.source(x.shape[axis:], x.dtype) for _ in range(2))

    def meaning(a, scale, bias):
        return standardised(a, range(axis, x.rank), 2**-5) * scale + bias

    return g.LayerNormalization(x, scale, bias, meaning=meaning, axis=axis, epsilon=2**-5)


def layer_norm_written_out(g, x):
    require(x.rank and x.is_float and least(x.shape[-1]))

    def averaged(y):
        return g.ReduceMean(y, [-1], meaning=lambda a: mean(a, [-1]))

    centred = g.Sub(x, averaged(x), meaning=operator.sub) if g.chance(0.7) else x
    variance = averaged(g.Pow(centred, g.weight(2, x.dtype), meaning=lambda a, _: a * a))
    variance = g.Add(variance, g.weight(2**-5, x.dtype), meaning=operator.add)
    return g.Div(centred, g.Sqrt(variance, meaning=lambda a: smooth(np.sqrt, a)), meaning=operator.truediv)


def channel_norm(g, x):
    require(x.rank > 1 and x.is_float and is_static(x.shape[1]))
    vectors = [g.source(x.shape[1:2], x.dtype, g.rng.standard_normal, weight=0.95) for _ in range(3)]

    def instance(a, *vectors):
        scale, bias = (along_channels(each, x.rank) for each in vectors)
        return standardised(a, range(2, x.rank), 2**-5) * scale + bias

    def batch(a, *vectors):
        scale, bias, middle, variance = (along_channels(each, x.rank) for each in vectors)
        return (a - middle) * (scale / smooth(np.sqrt, variance + 2**-5)) + bias

    if x.rank > 2 and g.chance(0.3):
        return g.InstanceNormalization(x, *vectors[:2], meaning=instance, epsilon=2**-5)
    variance = g.source(x.shape[1:2], x.dtype, lambda shape: 0.5 + g.rng.random(shape), weight=0.95)
    return g.BatchNormalization(x, *vectors, variance, meaning=batch, epsilon=2**-5)


def matrix_product(a, b):
    return products(np.matmul, a, b, a.shape[-1])


def matmul(g, x):
    require(x.rank)
    batch, size = g.pick((), (), x.shape[:-2], x.shape[-3:-2], (1,)), g.pick(*SIZES, 0, 64)
    if g.chance(0.1):
        return g.MatMul(x, g.operand(x.shape[-1:], x.dtype), meaning=matrix_product)
    if x.rank > 1 and g.chance(0.3):
        return g.MatMul(g.operand((*batch, size, x.shape[-2]), x.dtype, 0.3), x, meaning=matrix_product)
    count = g.pick(1, 1, 1, 3)  # siblings may be merged
    return [
        g.MatMul(x, g.operand((*batch, x.shape[-1], size), x.dtype, 0.3), meaning=matrix_product) for _ in range(count)
    ]


def gemm(g, x):
    require(x.rank == 2 and x.is_float)
    left, right, size, alpha, beta = g.pick(0, 0, 1), g.pick(0, 1), g.pick(*SIZES), g.pick(1.0, -0.5), g.pick(1.0, 2.0)
    weights = g.operand((x.shape[1 - left], size)[:: -1 if right else 1], x.dtype, 0.3)

    def meaning(a, b, c):
        a, b = (moved(np.transpose, y) if flipped else y for y, flipped in ((a, left), (b, right)))
        return matrix_product(a, b) * alpha + c * beta

    bias = g.operand(g.pick((size,), (x.shape[left], 1), ()), x.dtype)
    return g.Gemm(x, weights, bias, meaning=meaning, transA=left, transB=right, alpha=alpha, beta=beta)


def einsum(g, x):
    require(0 < x.rank < 5)
    own = "abcd"[: x.rank]
    other = "".join(g.rng.permutation([*(letter for letter in own if g.chance(0.5)), "z"]))
    kept = "".join(g.rng.permutation([letter for letter in own + "z" if g.chance(0.7)]))
    sizes, equation = dict(zip(own, x.shape, strict=True), z=g.pick(1, 3, 8)), f"{own},{other}->{kept}"
    terms = math.prod(int(np.max(size)) for letter, size in sizes.items() if letter not in kept)

    def meaning(a, b):
        require(a.is_finite and b.is_finite)
        return products(functools.partial(np.einsum, equation), a, b, terms)

    return g.Einsum(x, g.operand([sizes[letter] for letter in other], x.dtype), meaning=meaning, equation=equation)


def attention(g, x):
    require(x.rank > 1 and x.is_float)
    length = g.pick(x.shape[-2], x.shape[-2], g.pick(*SIZES))
    keys, values = (g.operand((*x.shape[:-2], length, x.shape[-1]), x.dtype) for _ in range(2))
    scores = g.MatMul(x, transposed(g, keys, [*range(x.rank - 2), x.rank - 1, x.rank - 2]), meaning=matrix_product)
    if g.chance(0.8):
        scores = g.Mul(scores, g.weight(g.pick(0.125, -0.25), x.dtype), meaning=operator.mul)
    if g.chance(0.5):
        scores = g.Add(scores, g.operand(g.pick((1, length), scores.shape[-2:]), x.dtype), meaning=operator.add)
    if g.is_hard and g.chance(0.5):
        fill = g.weight(g.pick(-np.inf, -1e4, ml_dtypes.finfo(x.dtype).min), x.dtype)
        scores = g.Where(g.source(g.pick((1, length), scores.shape[-2:]), "bool"), scores, fill, meaning=where)
    weights = g.Softmax(scores, meaning=lambda a: softmax_of(a, -1))
    return g.MatMul(weights, values, meaning=matrix_product)


class Window:
    """A random one that fits `x` in every trial."""

    def __init__(self, g, x, sizes=(1, 1, 2, 3, 3, 5), is_dense=False):
        require(3 <= x.rank <= 5)
        self.rank = rank = x.rank - 2
        self.sizes, self.strides, self.dilations = (
            [g.pick(*options) for _ in range(rank)] if g.chance(0.4) and not is_dense else [g.pick(*options)] * rank
            for options in ((sizes, (1,), (1,)) if is_dense else (sizes, (1, 1, 1, 2, 2, 3), (1, 1, 1, 1, 2)))
        )
        centred = g.chance(0.5)
        self.pads = [[size // 2 if centred else g.pick(*range(size)) for _ in range(2)] for size in self.sizes]
        self.reaches = [(size - 1) * step + 1 for size, step in zip(self.sizes, self.dilations, strict=True)]
        fits = zip(x.shape[2:], self.pads, self.reaches, strict=True)
        require(all(least(extent) and least(extent) + sum(pads) >= reach for extent, pads, reach in fits))
        for extent, pads, reach, stride in zip(x.shape[2:], self.pads, self.reaches, self.strides, strict=True):
            require(is_static(extent) or max(extent) + sum(pads) - reach >= stride)  # or its size is 1 by chance
        self.attributes = {"kernel_shape": self.sizes, "strides": self.strides, "dilations": self.dilations}
        self.attributes["pads"] = np.transpose(self.pads).ravel().tolist()

    def patches(self, array, fill=0):
        """The axes are batch, channel, those of the positions, and one for the places in the window."""
        padded = np.pad(array, [(0, 0), (0, 0), *self.pads], constant_values=fill)
        views = np.lib.stride_tricks.sliding_window_view(padded, self.reaches, range(2, 2 + self.rank))
        views = views[(..., *(slice(None, None, step) for step in self.strides + self.dilations))]
        return views.reshape(*views.shape[: 2 + self.rank], math.prod(self.sizes))

    def convolve(self, groups, a, w):
        patches, (filters, depth) = self.patches(a), w.shape[:2]
        batch, _, *positions, places = patches.shape
        patches = patches.reshape(batch, groups, depth, math.prod(positions), places).swapaxes(3, 4)
        rows = w.reshape(groups, filters // groups, depth * places)
        y = rows @ patches.reshape(batch, groups, depth * places, math.prod(positions))
        return y.reshape(batch, filters, *positions)


def convolution(g, x, groups=None, sizes=(1, 1, 2, 3, 3, 5), make_weights=None, is_wide=False):
    window, channels = Window(g, x, sizes, is_dense=is_wide), x.shape[1]
    require(is_static(channels) and channels and x.is_float)
    groups = groups or g.pick(*(n for n in (1, 1, 1, 2, 3) if channels % n == 0))
    filters = groups * (g.pick(1, 1, 1, 2) if groups == channels > 1 else g.pick(*SIZES))
    filters = g.pick(32, 40) if is_wide else filters
    shape = (filters, channels // groups, *window.sizes)
    terms = math.prod(shape[1:])
    weights = make_weights(shape) if make_weights else g.source(shape, x.dtype, weight=0.85, scale=terms**-0.5)

    def meaning(a, w, bias=None):
        require(w.is_finite)  # the standard doesn't say whether the padding is multiplied
        y = products(functools.partial(window.convolve, groups), a, w, terms)
        if groups == 1 and min(window.sizes) > 2 and max(window.strides) == 1:
            nearby = np.minimum(
                WINOGRAD_RATIO * window.patches(a.size.max(1, keepdims=True)).max(-1), a.size.max(initial=0)
            )
            mixed = WINOGRAD_UNITS * UNITS["float32"] * w.size.reshape(filters, -1).sum(1)
            y = Bounded(y.value, y.error + nearby * mixed.reshape(-1, *[1] * window.rank), y.dtype)
        return y + along_channels(bias, x.rank) if bias else y

    bias = g.source((filters,), x.dtype, weight=0.9) if g.chance(0.6) else None
    return g.Conv(x, weights, bias, meaning=meaning, group=groups, **window.attributes)


def wide_convolution(g, x):
    """Of a size for which Winograd's method pays."""
    require(g.is_hard and x.is_float and g.most_elements > 20_000)
    shape = g.pick((1, 32, 18, 21), (1, 64, 14, 14), (2, 32, 12, 16), (1, 64, 200))
    return convolution(g, g.source(shape, x.dtype, weight=0), 1, (3, 3, 3, 5), is_wide=True)


def depthwise(g, x):
    require(x.rank > 2 and is_static(x.shape[1]))
    return convolution(g, x, x.shape[1], (3, 3, 2, 5))


def block(g, x):
    """A light convolution and the window after it may share a kernel."""
    y = convolution(g, x, 1, (1, 1, 3))
    return g.pick(depthwise, pool)(g, activation(g, y) if g.chance(0.7) else y)


def quantised_layer(g, x):
    """Between dequantised operands, a product may be done in integers."""
    require(x.dtype == "float32" and x.rank > 1)

    def stored(shape, dtype):
        codes = g.source(shape, dtype, lambda shape: g.rng.integers(0, 256, shape), weight=dtype == "int8")
        zero = g.weight(g.pick(0, 0, 5) if dtype == "int8" else g.pick(0, 128), dtype)
        return dequantised(g, codes, g.weight(g.pick(0.01, 0.003), "float32"), zero)

    x = stored(x.shape, "uint8")
    if x.rank > 2 and g.chance(0.7):
        return convolution(g, x, make_weights=lambda shape: stored(shape, "int8"))
    return g.MatMul(x, stored((x.shape[-1], g.pick(*SIZES)), "int8"), meaning=matrix_product)


def integer_product(g, x):
    require(x.dtype in ("int8", "uint8") and x.rank > 1)
    weights = g.operand((x.shape[-1], g.pick(*SIZES)), g.pick("int8", "uint8"))

    def meaning(a, b, *zeros):
        return exact(np.matmul(*(y.value.astype("int32") - z.value for y, z in zip((a, b), zeros, strict=True))))

    return g.MatMulInteger(x, weights, g.source((), x.dtype), g.source((), weights.dtype), meaning=meaning)


def transposed_convolution(g, x):
    window = Window(g, x, (1, 2, 3))
    require(is_static(x.shape[1]) and x.is_float)
    spans = zip(x.shape[2:], window.strides, window.reaches, window.pads, strict=True)
    require(all((least(extent) - 1) * stride + reach > sum(pads) for extent, stride, reach, pads in spans))

    def spread(a, w):
        lengths = [(extent - 1) * stride + 1 for extent, stride in zip(a.shape[2:], window.strides, strict=True)]
        y = np.zeros((len(a), w.shape[1], *(np.add(lengths, window.reaches) - 1)))
        for place in np.ndindex(*window.sizes):
            starts = np.multiply(place, window.dilations)
            part = map(slice, starts, starts + lengths, window.strides)
            y[(..., *part)] += np.einsum("nc...,cf->nf...", a, w[(..., *place)])
        return y[(..., *(slice(before, -after or None) for before, after in window.pads))]

    def meaning(a, w):
        require(w.is_finite)
        return products(spread, a, w, x.shape[1] * math.prod(window.sizes))

    weights = g.source((x.shape[1], g.pick(1, 3, 8), *window.sizes), x.dtype, scale=0.3)
    return g.ConvTranspose(x, weights, meaning=meaning, **window.attributes)


def interpolate(g, x):
    require(x.rank == 4 and x.is_float and is_static(*x.shape[2:]) and all(map(least, x.shape)))
    sizes = [g.pick(1, 3, 2 * size, size + 3) for size in x.shape[2:]]

    def matrix(old, new):
        places = (np.arange(new) + 0.5) * old / new - 0.5
        return np.array([np.interp(places, range(old), row) for row in np.eye(old)])

    def meaning(a, _):
        require(a.is_finite)
        rows, columns = map(matrix, x.shape[2:], sizes)
        y = total(lambda v: rows.T @ v @ columns, a.widened(), 8)
        # Each weight is what is left of a rounded position.
        return y.rounded(8 * sum(x.shape[2:]), a.size.max((2, 3), keepdims=True)).narrowed(a.dtype)

    return g.Resize(x, None, None, g.sizes(g.size(x, 0), g.size(x, 1), *sizes), meaning=meaning, mode="linear")


def pool(g, x):
    window, counts_padding = Window(g, x, (1, 2, 2, 3, 3)), g.pick(0, 1)

    def inside(a):
        counts = window.patches(np.ones((1, 1, *a.shape[2:]))).sum(-1)
        require(counts.all())
        return counts

    def largest(a):
        inside(a)
        return each(lambda v: window.patches(v, -np.inf if a.is_float else np.iinfo(a.dtype).min).max(-1), a)

    def average(a):
        terms = math.prod(window.sizes)
        sums = total(lambda v: window.patches(v).sum(-1), a.widened(), terms)
        return (sums / Bounded(np.where(counts_padding, terms, inside(a)), 0.0, sums.dtype)).narrowed(a.dtype)

    if g.chance(0.2):
        return g.GlobalAveragePool(x, meaning=lambda a: mean(a.widened(), range(2, x.rank)).narrowed(a.dtype))
    if g.chance(0.5):
        return g.MaxPool(x, meaning=largest, **window.attributes)
    return g.AveragePool(x, meaning=average, count_include_pad=counts_padding, **window.attributes)


RULES = {reduce: 5, arg_extreme: 1, top_k: 1, running_sum: 1, softmax: 2, layer_norm: 1, layer_norm_written_out: 1}
RULES |= {channel_norm: 3, matmul: 5, gemm: 3, einsum: 1, attention: 2, convolution: 9, depthwise: 4, block: 3, pool: 5}
RULES |= {quantised_layer: 1, integer_product: 3, transposed_convolution: 2, interpolate: 2, wide_convolution: 6}
