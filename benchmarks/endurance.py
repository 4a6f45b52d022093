"""Whether a process stays the same size over many runs, shapes, loads and compilations of a tiny model. Needs Linux.

python -m benchmarks.endurance [--target opencl] [--brief]
"""

from __future__ import annotations

import argparse
import ctypes
import gc
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tilewright as tw
from benchmarks.memory import status_bytes
from tilewright.graph import nodes

_WEIGHTS = np.random.default_rng(0).standard_normal((16, 24), np.float32) / 4
Turn = Callable[[int], None]


@dataclass(frozen=True)
class Footprint:
    kibibytes: int
    objects: int
    mappings: int
    files: int
    threads: int

    @classmethod
    def now(cls) -> Footprint:
        nodes._define.cache_clear()  # it is bounded, but would take thousands of compilations to fill
        while gc.collect():  # an interned expression lets go of its operands only once it is gone
            pass
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
        mappings = Path("/proc/self/maps").read_bytes().count(b"\n")
        listed = (len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task"))
        return cls(status_bytes("RssAnon") >> 10, len(gc.get_objects()), mappings, *listed)


FLAT = Footprint(kibibytes=1024, objects=100, mappings=8, files=0, threads=0)
"""The most growth that counts as none."""


def is_flat(growth: Footprint) -> bool:
    return all(grown <= limit for grown, limit in zip(astuple(growth), astuple(FLAT), strict=True))


def _layer() -> onnx.ModelProto:
    steps = [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Tanh", ["h"], ["y"])]
    x, y = (
        helper.make_tensor_value_info(name, 1, ("n", size)) for name, size in zip("xy", _WEIGHTS.shape, strict=True)
    )
    graph = helper.make_graph(steps, "layer", [x], [y], [numpy_helper.from_array(_WEIGHTS, "w")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def _check(model: tw.Model, rows: int) -> None:
    x = np.linspace(-1, 1, rows * len(_WEIGHTS), dtype=np.float32).reshape(rows, -1)
    if not np.abs(model(x) - np.tanh(x @ _WEIGHTS)).max() < 1e-5:
        raise AssertionError(f"the result for {rows} rows is wrong")


def trials(target: str, threads: int, folder: Path, brief: bool) -> dict[str, tuple[Turn, int, int]]:
    """For each, one turn, how many fill the caches that are bounded, and how many are then watched."""
    model = tw.compile(_layer(), target, threads=threads)
    model.save(folder / "layer.tw")

    def compile_one(turn: int) -> None:
        _check(tw.compile(_layer(), target, threads=threads, shapes={"x": (turn + 1, None)}), turn + 1)

    return {
        "inferences": (lambda turn: _check(model, 3), 100, 2000 if brief else 100_000),
        "shapes": (lambda turn: _check(model, 2000 - turn), *((100, 200) if brief else (1000, 1000))),
        "loads": (lambda turn: _check(tw.load(folder / "layer.tw", threads=threads), 3), 20, 200),
        "compilations": (compile_one, *((10, 16) if brief else (200, 200))),
    }


def growth(turn: Turn, first: int, count: int) -> Footprint:
    for number in range(first):
        turn(number)
    before = Footprint.now()
    for number in range(first, first + count):
        turn(number)
    return Footprint(*np.subtract(astuple(Footprint.now()), astuple(before)).tolist())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", help="inferences, shapes, loads or compilations; by default all")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--brief", action="store_true", help="fewer turns, for the tests")
    options, results = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILEWRIGHT_CACHE"] = folder
        os.environ["TILEWRIGHT_CACHE_MODELS"] = "0"  # or only the first compilation would be one
        for name, (turn, first, count) in trials(options.target, options.threads, Path(folder), options.brief).items():
            if name in (options.trials or [name]):
                results.append(grown := growth(turn, first, count))
                changes = ", ".join(f"{change:+,} {what}" for what, change in vars(grown).items())
                print(f"{count:7,} {name:12} {'flat ' if is_flat(grown) else 'GROWS'} {changes}", flush=True)
    return not (results and all(map(is_flat, results)))


if __name__ == "__main__":
    sys.exit(main())
