"""Random computations under random legal schedules equal NumPy, and stay inside their buffers.

TILEWRIGHT_TEST_SCHEDULES sets how many.
"""

import contextlib
import os
import random
import re

import numpy as np
import pytest

from schedules import argmax
from tilewright import te
from tilewright.compiler.build import build, lower
from tilewright.ir import Loop
from tilewright.runtime.array import Array
from tilewright.runtime.device import get_device
from tilewright.te.tensor import ComputeOp

COUNT = int(os.environ.get("TILEWRIGHT_TEST_SCHEDULES", 0))
FACTORS = [1, 2, 2, 3, 4, 4, 5, 8]


class Computation:
    """Matrices, each with its value by NumPy. Those are small whole numbers, so that any order of sums is exact."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.dtype = self.random.choice(["float32", "int32"])
        self.inputs, self.values = [], {}
        sizes = [self.random.choice([1, 2, 3, 5, 6, 7, 8, 12, 13, 16]) for _ in range(2)]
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


class Scheduler:
    """Makes random calls. Those that are refused are taken back, which leaves a legal schedule."""

    def __init__(self, computation, gpu):
        self.random, self.log = computation.random, []
        self.schedule = te.create_schedule(computation.last)
        moves = [self.split] * 5 + [self.fuse, self.reorder] * 2 + [self.cache_read, self.cache_write, self.rfactor] * 2
        for _ in range(self.random.randint(0, 10)):
            self.attempt(self.random.choice(moves), self.random.choice(self.stages()))
        for stage in reversed(self.stages()):
            for move in (self.place, self.mark, self.mark, *[self.bind] * (3 if gpu else 0), self.tune):
                self.attempt(move, stage)
        if self.random.random() < 0.3:
            self.attempt(self.random.choice([self.split, self.fuse]), self.random.choice(self.stages()))

    def stages(self):
        return [stage for stage in self.schedule.stages if isinstance(stage.op, ComputeOp)]

    def attempt(self, move, stage):
        with contextlib.suppress(te.ScheduleError):
            if stage.leaves and (done := move(stage)):
                self.log.append(f"{stage.name}: {move.__name__} {done}")

    def build(self, args, target):
        for _ in range(4 * len(self.stages())):
            try:
                return build(self.schedule, args, target)
            except te.ScheduleError as error:
                self.log.append(str(error))
                self.take_back(str(error))
        raise AssertionError("\n".join(self.log))

    def take_back(self, refusal):
        verb, name = re.search(r"(?:can't (\w+).*?)?stage '(.*?)'", refusal).groups()
        for stage in (stage for stage in self.stages() if stage.name == name):
            if verb in ("vectorize", "unroll"):
                stage.kinds = {leaf: kind for leaf, kind in stage.kinds.items() if kind is Loop.PARALLEL}
            elif verb in ("bind", "reduce"):
                stage.threads.clear()
                stage.leaves.sort(key=lambda leaf: leaf.is_reduction)
            else:
                stage.compute_root()

    def leaf(self, stage):
        return self.random.choice(stage.leaves)

    def split(self, stage):
        return stage.split(
            self.leaf(stage), **{self.random.choice(["factor", "factor", "nparts"]): self.random.choice(FACTORS)}
        )

    def fuse(self, stage):
        first = self.random.randrange(len(stage.leaves))
        return [stage.fuse(*stage.leaves[first : first + self.random.randint(2, 3)])]

    def reorder(self, stage):
        order = self.random.sample(stage.leaves, len(stage.leaves))
        stage.reorder(*order)
        return order

    def cache_read(self, stage):
        scope = self.random.choice(["shared", "shared", "local", "warp", "global"])
        return self.schedule.cache_read(self.random.choice(stage.op.input_tensors), scope, [stage.op])

    def cache_write(self, stage):
        return self.schedule.cache_write(stage.op.outputs[0], self.random.choice(["local", "local", "shared"]))

    def rfactor(self, stage):
        return self.schedule.rfactor(stage.op.outputs[0], stage.leaves[-1], self.random.randint(0, len(stage.op.axis)))

    def place(self, stage):
        draw, later = self.random.random(), self.stages()[self.stages().index(stage) + 1 :]
        if draw < 0.15 and later:
            stage.compute_inline()
            return "inline"
        readers = [each for each in later if set(stage.origin_op.outputs) & set(each.op.input_tensors)] or later
        if draw > 0.85 or not readers:
            return None
        parent = readers[-1]
        while parent.attachment and self.random.random() < 0.4:
            parent = parent.attachment[0]
        if parent.leaves:
            stage.compute_at(parent, self.leaf(parent))
        return stage.attachment

    def mark(self, stage):
        leaf, verb = self.leaf(stage), self.random.choice(["vectorize", "unroll", "parallel", None])
        unrolled = sum(kind is Loop.UNROLLED for each in self.stages() for kind in each.kinds.values())
        if verb is None or (verb == "unroll" and (unrolled > 1 or not is_short(leaf, 8))):
            return None
        getattr(stage, verb)(leaf)
        return verb, leaf

    def bind(self, stage):
        tag = self.random.choice(
            ["blockIdx.x", "blockIdx.y", "threadIdx.x", "threadIdx.x", "threadIdx.y", "vthread", None]
        )
        leaf = self.leaf(stage)
        if tag is None or not is_short(leaf, {"threadIdx.x": 32, "threadIdx.y": 8, "vthread": 3}.get(tag, np.inf)):
            return None
        if stage.attachment and tag.startswith("block"):
            return None
        stage.bind(leaf, te.thread_axis(tag))
        return leaf, tag

    def tune(self, stage):
        draw = self.random.random()
        if draw < 0.2:
            stage.double_buffer()
        elif draw < 0.3 and stage.op.axis:
            stage.storage_align(stage.op.axis[0], 4, 1)
        elif draw < 0.35:
            stage.pragma(self.leaf(stage), "auto_unroll_max_step", 8)
        return draw < 0.35 and draw


def is_short(axis, most):
    return axis.extent <= most if isinstance(axis.extent, int) else most == np.inf


def check(seed, target):
    computation = Computation(seed)
    scheduler = Scheduler(computation, gpu=target != "cpu")
    schedule, args = scheduler.schedule, [*computation.inputs, computation.last]
    function = scheduler.build(args, target)
    expected, device = computation.values[computation.last], get_device(target)
    arrays = [Array.from_numpy(computation.values[tensor], device) for tensor in computation.inputs]
    result = Array.from_numpy(np.full_like(expected, 77), device)
    function(*arrays, result)
    assert np.array_equal(result.numpy(), expected), "\n".join(
        [f"seed {seed}", *scheduler.log, str(lower(schedule, args))]
    )


@pytest.fixture(autouse=True)
def checked_mode(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CHECKED", "1")


def test_on_a_cpu():
    for seed in range(COUNT or 30):
        check(seed, "cpu")


@pytest.mark.slow
def test_on_a_gpu(gpu):
    for seed in range(COUNT or 5):
        check(seed, gpu)
