"""Seeded random graphs, in which operators meet in ways that nobody planned."""

import contextlib
import math

import numpy as np

from nets import Net

SIZES = (1, 1, 2, 3, 4, 5, 8, 9, 12, 17)


class Unsuitable(Exception):
    pass


def require(condition):
    if not condition:
        raise Unsuitable


def replaced(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


class RandomNet(Net):
    """`outputs` are its results. A symbolic size is a string, and one made from others is a string of its own."""

    def __init__(self, seed, steps=8, symbolic=False, most_elements=3000):
        super().__init__(seed=seed, n=2, s=5)
        shape = [self.pick(SIZES) for _ in range(self.pick([1, 2, 3, 3, 4, 4, 4]))]
        while math.prod(shape) > most_elements // 3:
            shape[np.argmax(shape)] //= 2
        if symbolic:
            shape[0] = "n"
            shape[self.pick(range(len(shape)))] = "s"
        self.shapes = {self.input(*shape): tuple(shape)}
        moves = [getattr(self, name) for name in dir(self) if name.startswith("move_")]
        while len(self.shapes) <= steps:
            x, count = self.pick(list(self.shapes)[-self.pick([1, 1, 2, 5]) :]), len(self.nodes)
            with contextlib.suppress(Unsuitable):
                y, shape = self.pick(moves)(x, self.shapes[x])
                require(math.prod(size if isinstance(size, int) else 5 for size in shape) <= most_elements)
                self.shapes[y], count = tuple(shape), len(self.nodes)
            del self.nodes[count:]
        read = {name for node in self.nodes for name in node.input}
        self.outputs = [y for y in self.shapes if y not in read or self.rng.random() < 0.1]

    def pick(self, options):
        require(len(options))
        return options[self.rng.integers(len(options))]

    def axis(self, shape):
        return self.pick(range(len(shape)))

    def changed(self, size, formula):
        return formula(size) if isinstance(size, int) else f"?{len(self.nodes)}{size}"

    def operand(self, shape, scale=1):
        """An earlier value, a new input or a constant."""
        earlier = [y for y, known in self.shapes.items() if known == tuple(shape)]
        static = all(isinstance(size, int) for size in shape)
        if earlier and (self.rng.random() < 0.7 or not static):
            return self.pick(earlier)
        require(not any(str(size).startswith("?") for size in shape))
        return self.random(*shape) * np.float32(scale) if static and self.rng.random() < 0.7 else self.input(*shape)

    def move_unary(self, x, shape):
        return getattr(self, self.pick(["Relu", "Tanh", "Neg", "Abs", "Softsign", "Identity"]))(x), shape

    def move_binary(self, x, shape):
        other = shape if self.pick([0, 1]) else [self.pick([size, 1]) for size in shape][self.pick([0, 1, 2]) :]
        operands = [x, self.operand(other)][:: self.pick([1, -1])]
        return getattr(self, self.pick(["Add", "Add", "Mul", "Sub", "Max"]))(*operands), shape

    def move_where(self, x, shape):
        mask = self.input(*(size if isinstance(size, int) else 1 for size in shape[-2:]), dtype="bool")
        return self.Where(mask, x, self.operand(shape)), shape

    def move_transpose(self, x, shape):
        require(len(shape) > 1)
        order = self.rng.permutation(len(shape)).tolist()
        return self.Transpose(x, perm=order), [shape[axis] for axis in order]

    def move_merge_axes(self, x, shape):
        axis = self.axis(shape[1:])
        a, b = shape[axis : axis + 2]
        merged = self.changed(a, lambda a: self.changed(b, lambda b: a * b))
        sizes = [self.Shape(x, end=axis), [-1], self.Shape(x, start=axis + 2)]
        return self.Reshape(x, self.Concat(*sizes, axis=0)), (*shape[:axis], merged, *shape[axis + 2 :])

    def move_split_axis(self, x, shape):
        axis = self.axis(shape)
        require(isinstance(shape[axis], int) and len(shape) < 5)
        factor = self.pick([n for n in range(1, shape[axis] + 1) if shape[axis] % n == 0])
        parts = [factor, shape[axis] // factor]
        sizes = self.Concat(self.Shape(x, end=axis), parts, self.Shape(x, start=axis + 1), axis=0)
        return self.Reshape(x, sizes), (*shape[:axis], *parts, *shape[axis + 1 :])

    def move_slice(self, x, shape):
        axis, step = self.axis(shape), self.pick([1, 1, 2, -1, -3])
        start = self.axis(range(shape[axis])) if isinstance(shape[axis], int) else self.pick([0, -1, -(step > 0) * 2])
        size = self.changed(shape[axis], lambda size: len(range(size)[start::step]))
        return self.Slice(x, [start], [step * 2**40], [axis], [step]), replaced(shape, axis, size)

    def move_concat(self, x, shape):
        axis = self.axis(shape)
        sizes = [self.pick([shape[axis], shape[axis], 1, 3]) for _ in range(self.pick([1, 1, 2]))]
        parts = [x, *(self.operand(replaced(shape, axis, size)) for size in sizes)][:: self.pick([1, -1])]
        return self.Concat(*parts, axis=axis), replaced(
            shape, axis, self.changed(shape[axis], lambda n: n + sum(sizes))
        )

    def move_pad(self, x, shape):
        axis, widths = self.axis(shape), [self.pick([0, 1, 2]), self.pick([0, 1])]
        y = self.Pad(x, widths, self.pick([None, 0.5]), [axis], mode=self.pick(["constant", "constant", "edge"]))
        return y, replaced(shape, axis, self.changed(shape[axis], lambda size: size + sum(widths)))

    def move_gather(self, x, shape):
        axis, counts = self.axis(shape), self.pick([(), (1,), (3,), (9,), (2, 2)])
        size = shape[axis] if isinstance(shape[axis], int) else 1
        indices = np.asarray(self.rng.integers(-size, size, counts))
        y = self.Gather(x, self.feed(indices) if self.pick([0, 1]) else indices, axis=axis)
        return y, (*shape[:axis], *counts, *shape[axis + 1 :])

    def move_repeat(self, x, shape):
        axis = self.axis(shape)
        counts = replaced([1] * len(shape), axis, self.pick([2, 3]))
        y = (self.Expand if shape[axis] == 1 else self.Tile)(x, counts)
        return y, replaced(shape, axis, self.changed(shape[axis], lambda size: size * counts[axis]))

    def move_reduce(self, x, shape):
        axes, keep = sorted({self.axis(shape), self.axis(shape)}), self.pick([0, 1, 1])
        y = getattr(self, self.pick(["ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2"]))(x, axes, keepdims=keep)
        return y, [1 if axis in axes else size for axis, size in enumerate(shape) if keep or axis not in axes]

    def move_along_rows(self, x, shape):
        axis = self.axis(shape)
        if self.pick([0, 1, 1]):
            return self.pick([self.Softmax, self.LogSoftmax])(x, axis=axis), shape
        return self.CumSum(x, axis, reverse=self.pick([0, 1])), shape

    def move_layer_norm(self, x, shape):
        require(shape and isinstance(shape[-1], int))
        return self.LayerNormalization(x, self.random(shape[-1]), self.random(shape[-1]), epsilon=0.5), shape

    def move_matmul(self, x, shape):
        require(len(shape) > 1)
        batch, size = self.pick([(), (), shape[:-2], shape[-3:-2]]), self.pick(SIZES)
        if self.pick([0, 0, 1]):
            return self.MatMul(self.operand((*batch, size, shape[-2]), 0.3), x), (*shape[:-2], size, shape[-1])
        return self.MatMul(x, self.operand((*batch, shape[-1], size), 0.3)), (*shape[:-1], size)

    def move_attention(self, x, shape):
        require(len(shape) > 1)
        keys = self.Transpose(self.operand(shape), perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2])
        scores = self.Mul(self.MatMul(self.Tanh(x), keys), 0.1)
        scores = self.Add(scores, self.operand((1, shape[-2]))) if self.pick([0, 1]) else scores
        return self.MatMul(self.Softmax(scores), self.operand(shape)), shape

    def window(self, shape, dilations):
        require(3 <= len(shape) <= 5)
        attributes, positions = {"kernel_shape": [], "strides": [], "dilations": [], "pads": []}, []
        for extent in shape[2:]:
            size, stride, dilation = self.pick([1, 1, 2, 3, 3]), self.pick([1, 1, 2]), self.pick(dilations)
            pads = [self.pick(range(size)), self.pick(range(size))]
            room = sum(pads) - (size - 1) * dilation - 1
            require(room + (extent if isinstance(extent, int) else 1) >= 0)
            positions.append(self.changed(extent, lambda extent, room=room, s=stride: (extent + room) // s + 1))
            for name, value in zip(attributes, (size, stride, dilation, pads), strict=True):
                attributes[name].append(value)
        return attributes | {"pads": np.transpose(attributes["pads"]).ravel().tolist()}, positions

    def convolve(self, x, shape, groups, each):
        attributes, positions = self.window(shape, [1, 1, 1, 2])
        weights = self.operand((groups * each, shape[1] // groups, *attributes["kernel_shape"]), 0.3)
        bias = self.pick([None, self.random(groups * each)])
        return self.Conv(x, weights, bias, group=groups, **attributes), (shape[0], groups * each, *positions)

    def move_conv(self, x, shape):
        require(len(shape) > 2 and isinstance(shape[1], int))
        return self.convolve(x, shape, self.pick([n for n in (1, 1, 2, 3) if shape[1] % n == 0]), self.pick(SIZES))

    move_conv_again = move_conv

    def move_depthwise(self, x, shape):
        require(len(shape) > 2 and isinstance(shape[1], int))
        return self.convolve(x, shape, shape[1], 1)

    def move_batch_norm(self, x, shape):
        require(len(shape) > 1 and isinstance(shape[1], int))
        return self.BatchNormalization(x, *self.random(3, shape[1]), 1 + abs(self.random(shape[1]))), shape

    def move_pool(self, x, shape):
        attributes, positions = self.window(shape, [1])
        return self.pick([self.MaxPool, self.AveragePool])(x, **attributes), (*shape[:2], *positions)
