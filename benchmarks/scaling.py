"""Shows how compile time and memory grow with a model. Fails if either grows much faster than the model does."""

from __future__ import annotations

import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import onnx

import tilewright as tw
from benchmarks import console, graphs
from benchmarks.accuracy import relative_error
from benchmarks.engines import onnxruntime_session
from benchmarks.memory import PeakMemory

FACTOR = 10
MOST_GROWTH = 1.5 * FACTOR
MOST_SECONDS = 60
TOLERANCE = 1e-3  # Rounding errors add up over thousands of layers.


@dataclass(frozen=True)
class Cost:
    nodes: int
    kernels: int
    compile_seconds: float
    run_seconds: float
    peak_bytes: int | None
    error: float


def compile_and_run(path: Path, threads: int) -> Cost:
    os.environ["TILEWRIGHT_CACHE"] = str(path.parent / "cache")
    compile_model, memory, start = tw.compile, PeakMemory(), time.perf_counter()
    model = compile_model(path, threads=threads)
    compile_seconds = time.perf_counter() - start
    shape = [size if isinstance(size, int) else 4 for size in model.inputs[0].shape]
    inputs, seconds = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}, []
    for _ in range(5):
        start = time.perf_counter()
        outputs = model.run(inputs)
        seconds.append(time.perf_counter() - start)
    peak = memory.rise()
    error = relative_error(outputs, onnxruntime_session(path, threads, optimised=False).run(None, inputs))
    return Cost(len(onnx.load(path).graph.node), len(model._plan.kernels), compile_seconds, min(seconds), peak, error)


def measure(model: onnx.ModelProto, threads: int) -> Cost:
    """In a new process, with a cold cache."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        onnx.save(model, path := Path(folder) / "model.onnx")
        return pool.submit(compile_and_run, path, threads).result()


def in_proportion(small: Cost, large: Cost) -> bool:
    """Below a few MiB, the growth of memory is noise."""
    fits = (large.peak_bytes or 0) <= MOST_GROWTH * max(small.peak_bytes or 0, 2**22)
    right = max(small.error, large.error) <= TOLERANCE
    return right and fits and large.compile_seconds <= MOST_GROWTH * small.compile_seconds


def main() -> None:
    parser = console.new_parser(__doc__)
    parser.add_argument("--nodes", type=console.positive, default=10_000, help="at most (default: %(default)s)")
    cases = {
        "200 kernels": lambda n: graphs.varied(n * nodes),
        **{name: lambda n, form=form: form(n * nodes) for name, form in graphs.FORMS.items()},
        "batch": lambda n: graphs.layers(8, batch=n * 1024, width=512),
        "depth": lambda n: graphs.layers(n * 8, batch=256, width=512),
        "weights": lambda n: graphs.layers(8, batch=256, width=round(1024 * n**0.5)),
    }
    console.add_names(parser, "--cases", cases, default=list(cases))
    options = parser.parse_args()
    nodes = options.nodes // FACTOR

    costs = {}
    for name in options.cases:
        console.progress(name)
        costs[name] = [measure(cases[name](n), options.threads) for n in (1, FACTOR)]
    columns = {
        "nodes": lambda cost: str(cost.nodes),
        "kernels": lambda cost: str(cost.kernels),
        "compile, s": lambda cost: f"{cost.compile_seconds:.1f}",
        "run, ms": lambda cost: f"{cost.run_seconds * 1e3:.1f}",
        "peak MiB": lambda cost: console.mebibytes(cost.peak_bytes),
        "error": lambda cost: f"{cost.error:.0e}",
    }
    rows = [[name, *(" / ".join(map(cell, pair)) for cell in columns.values())] for name, pair in costs.items()]
    console.print_table(f"Each model / one {FACTOR} times as large, with a cold cache", ["model", *columns], rows)
    console.write_json(options.json, {name: list(map(asdict, pair)) for name, pair in costs.items()})

    failed = [name for name, pair in costs.items() if not in_proportion(*pair)]
    if "200 kernels" in costs and costs["200 kernels"][-1].compile_seconds > MOST_SECONDS:
        failed.append(f"200 kernels in {MOST_SECONDS} s")
    if failed:
        sys.exit(f"FAILED: {', '.join(failed)}")


if __name__ == "__main__":
    main()
