"""Random chains of tensor expressions, for the tests of schedules."""

import random

import numpy as np

from schedules import argmax
from tilewright import te


class Computation:
    """Matrices, each with its value by NumPy. Those are small whole numbers, so that any order of sums is exact."""

    def __init__(self, seed, extents=(1, 2, 3, 5, 6, 7, 8, 12, 13, 16)):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.dtype = self.random.choice(["float32", "int32"])
        self.inputs, self.values = [], {}
        sizes = [self.random.choice(extents) for _ in range(2)]
        shape = [te.var(name) if self.random.random() < 0.2 else size for name, size in zip("nm", sizes, strict=True)]
        self.last = self.placeholder(shape, sizes)
        steps = [self.combine, self.combine, self.stencil, self.transpose, self.reshape, self.resample, self.gather]
        steps += [self.matmul, self.matmul, self.window, self.centre, self.prefix, self.best, self.total, self.scan]
        for number in range(self.random.randint(1, 4)):
            self.name = f"T{number}"
            tensor, value = self.random.choice(steps)(self.last, self.values[self.last])
            self.last, self.values[tensor] = tensor, np.asarray(value, self.dtype)

    def placeholder(self, shape, sizes):
        tensor = te.placeholder(shape, self.dtype, f"in{len(self.inputs)}")
        self.inputs.append(tensor)
        self.values[tensor] = self.numbers.integers(-3, 4, sizes).astype(self.dtype)
        return tensor

    def compute(self, shape, element):
        return te.compute(shape, element, self.name)

    def combine(self, x, a):
        y = self.random.choice([each for each in self.values if each.shape == x.shape])
        return self.compute(x.shape, lambda i, j: x[i, j] - y[i, j] * 2 + 1), a - self.values[y] * 2 + 1

    def stencil(self, x, a):
        def element(i, j):
            return te.if_then_else(i > 0, x[i - 1, j], 0) + x[i, te.minimum(j + 2, x.shape[1] - 1)]

        columns = np.minimum(np.arange(a.shape[1]) + 2, a.shape[1] - 1)
        return self.compute(x.shape, element), np.pad(a, ((1, 0), (0, 0)))[:-1] + a[:, columns]

    def transpose(self, x, a):
        return self.compute(x.shape[::-1], lambda i, j: x[x.shape[0] - 1 - j, i]), a[::-1].T

    def reshape(self, x, a):
        n, m = x.shape
        return self.compute((m, n), lambda i, j: x[(i * n + j) // m, (i * n + j) % m]), a.reshape(a.shape[::-1])

    def resample(self, x, a):
        shape = (x.shape[0] * 2, (x.shape[1] + 1) // 2)
        return self.compute(shape, lambda i, j: x[i // 2, j * 2]), a.repeat(2, axis=0)[:, ::2]

    def gather(self, x, a):
        rows = self.placeholder(x.shape[:1], a.shape[:1])
        picked = self.values[rows].astype(int) % len(a)
        return self.compute(x.shape, lambda i, j: x[rows[i].astype("int64") % x.shape[0], j]), a[picked]

    def matmul(self, x, a):
        columns = self.random.choice([1, 4, 6, 8, 9])
        w, k = self.placeholder((x.shape[1], columns), (a.shape[1], columns)), te.reduce_axis(x.shape[1], "k")
        return self.compute((x.shape[0], columns), lambda i, j: te.sum(x[i, k] * w[k, j], k)), a @ self.values[w]

    def window(self, x, a):
        r, c = te.reduce_axis(3, "r", -1), te.reduce_axis(2, "c")

        def element(i, j):
            inside = te.all_of(i + r >= 0, i + r < x.shape[0], j + c < x.shape[1])
            return te.max(x[i + r, j + c], [r, c], where=inside)

        padded = np.pad(a, ((1, 1), (0, 1)), constant_values=-(10**8))
        return self.compute(x.shape, element), np.lib.stride_tricks.sliding_window_view(padded, (3, 2)).max((2, 3))

    def centre(self, x, a):
        k = te.reduce_axis(x.shape[1], "k")
        if self.random.random() < 0.3:
            return self.compute(x.shape, lambda i, j: x[i, j] - te.min(x[i, k], k)), a - a.min(1, keepdims=True)
        top = te.compute(x.shape[:1], lambda i: te.max(x[i, k], k), self.name + "top")
        return self.compute(x.shape, lambda i, j: x[i, j] - top[i]), a - a.max(1, keepdims=True)

    def prefix(self, x, a):
        def element(i, j):
            k = te.reduce_axis(j + 1, "k")
            return te.sum(x[i, k], k)

        return self.compute(x.shape, element), a.cumsum(1)

    def best(self, x, a):
        k = te.reduce_axis(x.shape[1], "k")
        place, top = te.compute(x.shape[:1], lambda i: argmax((k.astype("int32"), x[i, k]), k), self.name + "best")
        value = a + (a.argmax(1) - a.max(1))[:, None]
        return self.compute(x.shape, lambda i, j: x[i, j] + place[i].astype(self.dtype) - top[i]), value

    def total(self, x, a):
        r, c = (te.reduce_axis(size, name) for size, name in zip(x.shape, "rc", strict=True))
        low = te.compute((), lambda: te.min(x[r, c], [r, c], init=-2), self.name + "low")
        return self.compute(x.shape, lambda i, j: x[i, j] - low[()]), a - min(a.min(), -2)

    def scan(self, x, a):
        state = te.placeholder(x.shape, self.dtype, "state")
        first = te.compute((1, x.shape[1]), lambda _, j: x[0, j], "first")
        flipped = te.compute(x.shape, lambda t, j: state[t - 1, x.shape[1] - 1 - j], "flipped")
        step = te.compute(x.shape, lambda t, j: flipped[t, j] + x[t, j], "step")
        value = a.copy()
        for t in range(1, len(a)):
            value[t] += value[t - 1, ::-1]
        return te.scan(first, step, state, name=self.name), value
