"""Random computations under random legal schedules equal NumPy, and stay inside their buffers.

TILEWRIGHT_TEST_SCHEDULES sets how many.
"""

import contextlib
import os
import re

import numpy as np
import pytest

from computations import Computation
from tilewright import te
from tilewright.compiler.build import build, lower
from tilewright.ir import Loop
from tilewright.runtime.array import Array
from tilewright.runtime.device import get_device
from tilewright.te.tensor import ComputeOp

COUNT = int(os.environ.get("TILEWRIGHT_TEST_SCHEDULES", 0))
FACTORS = [1, 2, 2, 3, 4, 4, 5, 8]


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
        count = {self.random.choice(["factor", "factor", "nparts"]): self.random.choice(FACTORS)}
        return stage.split(self.leaf(stage), **count, shift=self.random.random() < 0.3)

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
        elif draw < 0.6:
            stage.reorder_storage(*self.random.sample(stage.op.axis, len(stage.op.axis)))
        return draw < 0.6 and draw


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
