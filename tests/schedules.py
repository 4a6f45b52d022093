"""Builds and runs schedules."""

import numpy as np

from tilewright import te
from tilewright.compiler.build import build
from tilewright.runtime.array import Array
from tilewright.runtime.device import get_device


def numbers(*shape, dtype="float32", low=-9, high=10):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def check(schedule, inputs, outputs, target="cpu", **options):
    """`inputs` and `outputs` map tensors to their values. Gives the module."""
    function, device = build(schedule, [*inputs, *outputs], target, **options), get_device(target)
    results = [np.full(np.shape(value), 99, tensor.dtype.numpy) for tensor, value in outputs.items()]
    arguments = [
        Array.from_numpy(value, device) if isinstance(value, np.ndarray) else value
        for value in [*inputs.values(), *results]
    ]
    function(*arguments)
    for result, expected in zip(arguments[len(inputs) :], outputs.values(), strict=True):
        np.testing.assert_array_equal(result.numpy(), expected)
    return function


class Matmul:
    def __init__(self, n, m, depth):
        self.A, self.B = te.placeholder((n, depth), name="A"), te.placeholder((depth, m), name="B")
        self.k = te.reduce_axis(depth, "k")
        self.C = te.compute((n, m), lambda i, j: te.sum(self.A[i, self.k] * self.B[self.k, j], self.k), "C")
        self.s = te.create_schedule(self.C)
        self.stage, (self.i, self.j) = self.s[self.C], self.C.op.axis

    def check(self, target="cpu"):
        a, b = numbers(*self.A.shape), numbers(*self.B.shape)
        return check(self.s, {self.A: a, self.B: b}, {self.C: a @ b}, target)


def row_reduction(reducer, shape, dtype="float32"):
    A, k = te.placeholder(shape, dtype, "A"), te.reduce_axis(shape[1], "k")
    B = te.compute(shape[:1], lambda i: reducer(A[i, k], k), "B")
    return te.create_schedule(B), A, B, k


argmax = te.comm_reducer(
    lambda x, y: [
        te.if_then_else((x[1] > y[1]) | (x[1].equal(y[1]) & (x[0] < y[0])), *pair) for pair in zip(x, y, strict=True)
    ],
    lambda index, value: (te.const(10**6, index), te.const(-(10**9), value)),
    "argmax",
)
