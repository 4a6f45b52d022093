"""Races a hand-written wmma schedule beside the same product without tensor cores: `python -m benchmarks.wmma`."""

from __future__ import annotations

import sys

import numpy as np

import tvm
from benchmarks.models import ROOT

sys.path.insert(0, str(ROOT / "tests"))
import tensor_cores

SIZE = (4096, 4096, 4096)
ROWS_CHECKED = 64


def main() -> None:
    device, rng = tvm.cuda(), np.random.default_rng(0)
    a, b = (rng.standard_normal(shape, "float32").astype("float16") for shape in (SIZE[::2], SIZE[:0:-1]))
    arrays = [tvm.nd.array(each, device) for each in (a, b, np.zeros(SIZE[:2], "float32"))]
    rows = rng.choice(SIZE[0], ROWS_CHECKED)
    expected = a[rows].astype("float64") @ b.astype("float64")
    schedules = {"plain": tensor_cores.plain_matmul(SIZE), "wmma": tensor_cores.matmul(SIZE, tiles=4)}
    for name, (schedule, args) in schedules.items():
        function = tvm.build(schedule, args, "cuda")
        arrays[2].copyfrom(np.zeros(SIZE[:2], "float32"))
        seconds = function.time_evaluator(function.entry_name, device, number=5, repeat=9)(*arrays).median
        error = np.abs(arrays[2].numpy()[rows] - expected).max() / np.abs(expected).max()
        print(f"{name}: {seconds * 1e3:.2f} ms, {2e-12 * np.prod(SIZE) / seconds:.0f} TFLOP/s, error {error:.1e}")


if __name__ == "__main__":
    main()
