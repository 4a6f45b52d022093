"""Rules for operators that rearrange and index."""

import functools
import operator

import numpy as np

from random_graphs.bounded import Bounded, exact, moved, require, total
from random_graphs.graph import is_static, least, replaced


def moving(function):
    return functools.partial(moved, function)


def transposed(g, x, order):
    return g.Transpose(x, meaning=moving(lambda a: a.transpose(order)), perm=order)


def transpose(g, x):
    require(x.rank > 1)
    return transposed(g, x, g.rng.permutation(x.rank).tolist())


def reshaped(g, x, first, stop, *sizes):
    """With `sizes` in place of these axes."""
    wanted = g.sizes(*(g.size(x, n) for n in range(first)), *sizes, *(g.size(x, n) for n in range(stop, x.rank)))
    return g.Reshape(x, wanted, meaning=lambda a, to: moved(lambda v: v.reshape(to.value), a), allowzero=1)


def merge_axes(g, x):
    axis = g.pick(*range(x.rank - 1))
    if all(map(least, x.shape)) and g.chance(0.6):
        return reshaped(g, x, axis, axis + 2, -1)
    return reshaped(g, x, axis, axis + 2, g.Mul(g.size(x, axis), g.size(x, axis + 1), meaning=operator.mul))


def split_axis(g, x):
    axis = g.axis(x)
    size = x.shape[axis]
    require(is_static(size) and x.rank < 5)
    factor = g.pick(*(n for n in range(1, size + 1) if size % n == 0))
    return reshaped(g, x, axis, axis + 1, factor, size // factor)


def shuffle_channels(g, x):
    require(x.rank > 1 and is_static(x.shape[1]) and x.shape[1] % 2 == 0)
    y = transposed(g, reshaped(g, x, 1, 2, 2, x.shape[1] // 2), [0, 2, 1, *range(3, x.rank + 1)])
    return reshaped(g, y, 1, 3, x.shape[1])


def change_rank(g, x):
    ones, axis = [n for n, size in enumerate(x.shape) if size == 1], g.pick(*range(x.rank + 1))
    if ones and g.chance(0.6):
        axis = g.pick(*ones)
        return g.Squeeze(x, [g.spelt(axis, x)], meaning=moving(lambda a: a.squeeze(axis)))
    if g.chance(0.3):
        flatten = moving(lambda a: a.reshape(np.prod(a.shape[:axis], dtype=int), np.prod(a.shape[axis:], dtype=int)))
        return g.Flatten(x, meaning=flatten, axis=axis)
    require(x.rank < 5)
    return g.Unsqueeze(x, [axis], meaning=moving(lambda a: np.expand_dims(a, axis)))


def cut(g, x):
    axis, step = g.axis(x), g.pick(1, 1, 1, 2, 3, -1, -3)
    size = int(np.max(x.shape[axis]))
    start, stop = g.pick(0, -1, *range(-size, size + 1)), g.pick(step * 2**40, step * 2**40, -1, 1, size // 2)

    def pick(a):
        first = max(start, -a.shape[axis]) if step < 0 else start  # ONNX clamps it to the first element
        return a.take(np.arange(a.shape[axis])[first:stop:step], axis)

    y = g.Slice(x, [start], [stop], [g.spelt(axis, x)], [step], meaning=moving(pick))
    require(np.max(y.shape[axis]) or g.chance(0.2))
    # A size that is 1 only by chance is not broadcast.
    require(is_static(x.shape[axis]) or y.shape[axis] != 1 or (start, step) == (-1, 1) or (start, stop) == (0, 1))
    return y


def split(g, x):
    axis = g.axis(x)
    require(is_static(x.shape[axis]))
    ends = sorted(g.rng.integers(0, x.shape[axis] + 1, g.pick(1, 2)).tolist())
    ends = ends if g.chance(0.5) else [x.shape[axis] // 2]
    lengths = np.diff([0, *ends, x.shape[axis]])

    def meaning(a):
        return [moved(lambda v, n=n: np.split(v, ends, axis)[n], a) for n in range(len(lengths))]

    return g.Split(x, lengths, meaning=meaning, axis=g.spelt(axis, x))


def concatenate(g, x):
    axis = g.axis(x)
    alike = [y for y in g.pool if (y.rank, y.dtype) == (x.rank, x.dtype)]
    alike = [y for y in alike if replaced(y.shape, axis) == replaced(x.shape, axis)]
    parts = [x] + [
        g.pick(*alike) if g.chance(0.6) else g.source(replaced(x.shape, axis, g.pick(0, 1, 3, 4, 8)), x.dtype)
        for _ in range(g.pick(0, 1, 1, 1, 2, 4))
    ]
    join = moving(lambda *arrays: np.concatenate(arrays, axis))
    return g.Concat(*parts[:: g.pick(1, -1)], meaning=join, axis=g.spelt(axis, x))


def pad(g, x):
    axes, mode = sorted({g.axis(x), g.axis(x)}), g.pick("constant", "constant", "edge", "reflect", "wrap")
    widths = g.rng.integers(0, 3, (x.rank, 2)) * np.isin(range(x.rank), axes)[:, None]
    require(mode == "constant" or all(least(x.shape[axis]) > widths[axis].max() for axis in axes))
    fill = g.source((), x.dtype) if mode == "constant" and g.chance(0.5) else None

    def meaning(a, fill=None):
        if fill is None:
            return moved(lambda v: np.pad(v, widths, mode), a)
        inside = np.pad(np.ones(a.shape, bool), widths)
        return moved(lambda v, number: np.where(inside, np.pad(v, widths), number), a, fill)

    return g.Pad(x, widths[axes].T.ravel(), fill, axes, meaning=meaning, mode=mode)


def repeat(g, x):
    axis = g.axis(x)
    counts = replaced([1] * x.rank, axis, g.pick(2, 3))
    return g.apply("Expand" if x.shape[axis] == 1 else "Tile", x, counts, meaning=moving(lambda a: np.tile(a, counts)))


def resize(g, x):
    require(x.rank == 4 and all(map(least, x.shape)) and is_static(*x.shape[2:]))
    rows, columns = g.pick(1, 2, 3), g.pick(1, 2)
    sizes = g.sizes(g.size(x, 0), g.size(x, 1), rows * least(x.shape[2]), columns * least(x.shape[3]))

    def meaning(a, _):
        return moved(lambda v: v.repeat(rows, 2).repeat(columns, 3), a)

    return g.Resize(x, None, None, sizes, meaning=meaning, coordinate_transformation_mode="half_pixel")


def depth_to_space(g, x):
    require(x.rank == 4 and is_static(x.shape[1]) and x.shape[1] % 4 == 0)

    def spread(a):
        n, c, h, w = a.shape
        return a.reshape(n, 2, 2, c // 4, h, w).transpose(0, 3, 4, 1, 5, 2).reshape(n, c // 4, 2 * h, 2 * w)

    return g.DepthToSpace(x, meaning=moving(spread), blocksize=2)


def triangle(g, x):
    require(x.rank > 1)
    upper, diagonal = g.pick(0, 1), g.pick(0, 0, 1, -2)
    return g.Trilu(x, diagonal, meaning=moving(lambda a: (np.triu if upper else np.tril)(a, diagonal)), upper=upper)


def positions(g, x):
    """A mask or a ramp from a size, as transformers make them."""
    require(x.rank and x.dtype != "bool")
    size = g.Squeeze(g.size(x, x.rank - 1), meaning=moving(np.squeeze))
    ramp = g.Range(0, size, 1, meaning=lambda n: exact(np.arange(n.value)))
    mask = g.Less(ramp, 2, meaning=lambda a: exact(a.value < 2))

    def meaning(mask, a, b):
        return moved(lambda a, b: np.where(mask.value, a, b), a, b)

    return g.Where(mask, x, g.source((), x.dtype), meaning=meaning)


def indices(g, shape, size, dtype=None):
    require(least(size))
    dtype = dtype or g.pick("int64", "int32")
    return g.source(shape, dtype, lambda shape: g.rng.integers(-least(size), least(size), shape))


def gather(g, x):
    axis = g.axis(x)
    at = indices(g, g.pick((), (1,), (3,), (9,), (2, 2), (0,), x.shape[:1]), x.shape[axis])
    require(x.rank + at.rank < 7)
    return g.Gather(x, at, meaning=lambda a, at: moved(lambda v: v.take(at.value, axis), a), axis=g.spelt(axis, x))


def look_up(g, x):
    """The indices are computed."""
    require(x.dtype in ("int32", "int64") and x.rank < 4)
    at = g.Mod(x, g.weight(5, x.dtype), meaning=lambda a, n: exact(a.value % n.value))
    table = g.source((5, g.pick(1, 3, 8)), g.pick(*g.types))
    return g.Gather(table, at, meaning=lambda a, at: moved(lambda v: v[at.value], a))


def gather_elements(g, x):
    axis = g.axis(x)
    at = indices(g, replaced(x.shape, axis, g.pick(1, 2, 5)), x.shape[axis])

    def meaning(a, at):
        return moved(lambda v: np.take_along_axis(v, at.value, axis), a)

    return g.GatherElements(x, at, meaning=meaning, axis=axis)


def gather_nd(g, x):
    depth = g.pick(*range(1, x.rank + 1))
    at = indices(g, (g.pick(1, 4), depth), min(map(least, x.shape[:depth])), "int64")
    return g.GatherND(x, at, meaning=lambda a, at: moved(lambda v: v[tuple(at.value.T)], a))


def scatter(g, x):
    """Indices repeat only where the updates are added."""
    require(x.rank and least(x.shape[0]) and x.dtype != "bool")
    size, adds = least(x.shape[0]), g.chance(0.5)
    count = g.pick(1, 2, size, 2 * size if adds else size) if size > 1 else 1
    at = g.source((count, 1), "int64", lambda shape: g.rng.choice(size, shape, replace=adds))
    updates = g.operand((count, *x.shape[1:]), x.dtype)

    def scattered(at, both):
        result, updates = both[:-count].copy(), both[-count:]
        np.add.at(result, at, updates) if adds else result.__setitem__(at, updates)
        return result

    def meaning(a, at, updates):
        both, place = (
            moved(lambda *arrays: np.concatenate(arrays), a, updates),
            functools.partial(scattered, at.value[:, 0]),
        )
        return total(place, both, count).rounded(count, place(both.size)) if adds else moved(place, both)

    return g.ScatterND(x, at, updates, meaning=meaning, reduction="add" if adds else "none")


def one_hot(g, x):
    require(x.dtype in ("int32", "int64") and 0 < x.rank < 4)
    values = g.source((2,), g.pick("float32", "int32"))

    def meaning(a, values):
        hot = (a.value[..., None] == np.arange(5)) | (a.value[..., None] == np.arange(-5, 0))
        return Bounded(values.value[hot.astype(int)], 0.0, values.dtype)

    return g.OneHot(x, 5, values, meaning=meaning)


RULES = {transpose: 5, merge_axes: 2, split_axis: 2, shuffle_channels: 1, change_rank: 2, cut: 5, split: 2, pad: 2}
RULES |= {concatenate: 5, repeat: 2, resize: 1, depth_to_space: 1, triangle: 1, positions: 1, gather: 2, look_up: 2}
RULES |= {gather_elements: 1, gather_nd: 1, scatter: 1, one_hot: 1}
