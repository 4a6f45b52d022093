"""A small task, and a runner that runs nothing, for testing tuners."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm import autotvm, te
from tvm.autotvm.measure import MeasureInput, MeasureResult, Runner
from tvm.target import Target


class DummyRunner(Runner):
    """Its times are random."""

    def __init__(self) -> None:
        super().__init__(1, 1)

    def run(self, measure_inputs: Sequence[MeasureInput], build_results: Sequence[object]) -> list[MeasureResult]:
        return [MeasureResult((np.random.random(),), 0, 0.2, time.time()) for _ in measure_inputs]


def _tiled_product(rows: int, depth: int, columns: int, dtype: str, error: int = 0) -> tuple[te.Schedule, list[Any]]:
    left, right = te.placeholder((rows, depth), dtype, "A"), te.placeholder((depth, columns), dtype, "B")
    k = te.reduce_axis((0, depth - error), "k")
    product = te.compute((rows, columns), lambda i, j: te.sum(left[i, k] * right[k, j], k), "C")
    schedule, config = te.create_schedule(product.op), autotvm.get_config()
    loops = []
    for name, axis in zip(("tile_y", "tile_x"), product.op.axis, strict=True):
        config.define_split(name, axis, num_outputs=2)
        loops.append(config[name].apply(schedule, product, axis))
    outer, inner = zip(*loops, strict=True)
    schedule[product].reorder(*outer, k, *inner)
    return schedule, [left, right, product]


@autotvm.template("testing/matmul")
def matmul(N: int, L: int, M: int, dtype: str) -> tuple[te.Schedule, list[Any]]:
    return _tiled_product(N, L, M, dtype)


@autotvm.template("testing/bad_matmul")
def bad_matmul(N: int, L: int, M: int, dtype: str) -> tuple[te.Schedule, list[Any]]:
    """Wrong on a target with the key "bad_device"."""
    target = Target.current()
    return _tiled_product(N, L, M, dtype, error=bool(target and "bad_device" in target.keys))


def get_sample_task(n: int = 128) -> tuple[autotvm.task.Task, Target]:
    return autotvm.task.create("testing/matmul", (n, n, n, "float32"), "llvm"), Target("llvm")


def get_sample_records(n: int) -> list[tuple[MeasureInput, MeasureResult]]:
    """Of the first `n` configurations, each slower than the last."""
    task, target = get_sample_task()
    inputs = [MeasureInput(target, task, task.config_space.get(index)) for index in range(n)]
    return [(each, MeasureResult((index + 1,), 0, index, time.time())) for index, each in enumerate(inputs)]
