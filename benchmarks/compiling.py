"""Times compiling two large models with symbolic sizes and an empty cache. Fails if either is wrong or too slow."""

from __future__ import annotations

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import numpy as np

import tilewright as tw
from benchmarks import console
from benchmarks.accuracy import relative_error
from benchmarks.engines import Inputs
from benchmarks.models import Model, export_missing

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from benchmarks.transformer_export import Transformer

TOLERANCE = 1e-4
FEWEST_TOKENS = 4  # PyTorch exports for a past of two and a length of two at least, and bounds their sum by that.


@dataclass(frozen=True)
class Cost:
    seconds: float
    processor_seconds: float  # With those of LLVM's processes.
    error: float
    export_seconds: float | None  # PyTorch's own, before ours begin.


def compile_and_check(
    source: os.PathLike[str] | ExportedProgram,
    cases: Sequence[tuple[Inputs, Sequence[np.ndarray]]],
    threads: int,
    export_seconds: float | None = None,
) -> Cost:
    compile_model = tw.compile
    start, used = time.perf_counter(), sum(os.times()[:4])
    model = compile_model(source, threads=threads)
    seconds, processor_seconds = time.perf_counter() - start, sum(os.times()[:4]) - used
    error = max(relative_error(list(model(*inputs.values())), wanted) for inputs, wanted in cases)
    return Cost(seconds, processor_seconds, error, export_seconds)


def detr(threads: int) -> Cost:
    """From an ONNX file, with any batch, height and width."""
    model, cases = Model("detr"), []
    for path in sorted(model.file(".derived").glob("*.inputs.npz")):
        with np.load(path) as inputs, np.load(str(path).replace(".inputs.", ".outputs.")) as outputs:
            cases.append((dict(inputs), list(outputs.values())))
    return compile_and_check(model.onnx, cases, threads)


def smollm2(threads: int) -> Cost:
    """From an exported program, with its key-value cache and any batch, length and past."""
    import torch

    from benchmarks import transformer_export

    torch.manual_seed(0)
    with torch.no_grad():
        transformer = transformer_export.smollm2()
        cases = [
            (transformer_export.arrays(case), [y.numpy() for y in transformer.forward(**case)])
            for case in transformer.cases.values()
            if case["attention_mask"].shape[1] >= FEWEST_TOKENS
        ]
        start = time.perf_counter()
        program = export(transformer)
    return compile_and_check(program, cases, threads, time.perf_counter() - start)


def export(transformer: Transformer) -> ExportedProgram:
    import torch

    from benchmarks.transformer_export import Flat

    *_, traced = transformer.cases.values()
    open_axes = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in transformer.axes.values()]
    return torch.export.export(Flat(transformer).eval(), (list(traced.values()),), dynamic_shapes=(open_axes,))


MODELS: dict[str, tuple[Callable[[int], Cost], float]] = {"detr": (detr, 8), "smollm2-135m": (smollm2, 10)}
"""Each with the most seconds that it may take on two cores."""


def with_cache(folder: str, name: str, threads: int) -> Cost:
    os.environ["TILEWRIGHT_CACHE"] = folder
    return MODELS[name][0](threads)


def measure(name: str, threads: int) -> Cost:
    with (
        tempfile.TemporaryDirectory() as empty,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(with_cache, empty, name, threads).result()


def main() -> None:
    parser = console.new_parser(__doc__)
    console.add_names(parser, "--models", MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=console.positive, default=3, help="default: %(default)s")
    options = parser.parse_args()
    if "detr" in options.models:
        export_missing([Model("detr")], "benchmarks.transformer_export")

    costs, rows, failed = {}, [], []
    for name in options.models:
        console.progress(name)
        rounds = costs[name] = [measure(name, options.threads) for _ in range(options.rounds)]
        seconds, limit = statistics.median(cost.seconds for cost in rounds), MODELS[name][1]
        processor_seconds = statistics.median(cost.processor_seconds for cost in rounds)
        exports = [cost.export_seconds for cost in rounds if cost.export_seconds is not None]
        exporting = f"{statistics.median(exports):.1f}" if exports else "-"
        error = max(cost.error for cost in rounds)
        rows.append([name, f"{seconds:.1f}", str(limit), f"{processor_seconds:.1f}", exporting, f"{error:.0e}"])
        if seconds > limit or not error <= TOLERANCE:
            failed.append(name)

    header = ["model", "compile, s", "limit, s", "processor time, s", "torch.export before that, s", "error"]
    console.print_table(f"{console.cpu_name()}. Medians; rounds: {options.rounds}", header, rows)
    console.write_json(options.json, {name: list(map(asdict, rounds)) for name, rounds in costs.items()})
    if failed:
        sys.exit(f"FAILED: {', '.join(failed)}")


if __name__ == "__main__":
    main()
