"""Races this checkout against another one of Tilewright, on the CPU's ten models or on a GPU's five."""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from benchmarks import console
from benchmarks.accuracy import relative_error
from benchmarks.engines import Inputs
from benchmarks.models import NAMES, ROOT, SUITES, Model, export_missing
from benchmarks.race import BURST_SECONDS, PAUSE_SECONDS, Spread
from benchmarks.remote import Worker

GPU_MODELS = ("resnet18", "resnet50", "mobilenetv2", "vit", "bert")
TOLERANCES = {"float32": 1e-4, "float16": 1e-2}


def export_for_gpu(case: str, path: Path) -> Inputs:
    from benchmarks import gpu  # it imports PyTorch, which only the exporters' processes need

    gpu.export(case, path)
    return {name: tensor.numpy() for name, tensor in gpu.build(case).inputs.items()}


def files_for(names: list[str], target: str, folder: Path) -> list[tuple[Path, Inputs]]:
    if target == "cpu":
        export_missing(models := list(map(Model, names)))
        return [(model.onnx, model.inputs()) for model in models]
    paths = [folder / f"{name}.onnx" for name in names]
    with ProcessPoolExecutor(len(names), multiprocessing.get_context("spawn")) as exporters:
        return list(zip(paths, exporters.map(export_for_gpu, names, paths), strict=True))


def race(sources: list[Path], path: Path, inputs: Inputs, options: argparse.Namespace) -> list[list[float]]:
    """The seconds of each checkout in each round."""
    with ExitStack() as stack:
        cache = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workers = [stack.enter_context(Worker(cache, source)) for source in sources]
        request = ("load_file", path, inputs, options.target, options.threads, options.precision)
        with ThreadPoolExecutor() as pool:
            outputs = list(pool.map(lambda worker: worker.call(*request), workers))
        if not relative_error(*outputs) <= TOLERANCES[options.precision]:
            sys.exit(f"FAILED: the outputs of {path.name} differ by {relative_error(*outputs):.1e}")
        seconds: list[list[float]] = [[], []]
        for number in range(options.rounds):
            for side in (number % 2, 1 - number % 2):
                time.sleep(PAUSE_SECONDS)
                seconds[side].append(workers[side].call("time", BURST_SECONDS))
        return seconds


def main() -> None:
    parser = console.new_parser(__doc__)
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    parser.add_argument("--target", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--precision", choices=TOLERANCES, default="float32")
    console.add_names(parser, "--models", dict.fromkeys([*NAMES, *GPU_MODELS]))
    parser.add_argument("--rounds", type=console.positive, default=15, help="default: %(default)s")
    options = parser.parse_args()
    names = options.models or list(SUITES["main"] if options.target == "cpu" else GPU_MODELS)
    sources = [options.other.resolve() / "src", ROOT / "src"]
    if not (sources[0] / "tilewright").is_dir():
        sys.exit(f"{options.other} is not a checkout of Tilewright")

    rows, medians, measured = [], [], {}
    with tempfile.TemporaryDirectory() as folder:
        for name, (path, inputs) in zip(names, files_for(names, options.target, Path(folder)), strict=True):
            other, this = measured[name] = race(sources, path, inputs, options)
            ratio = Spread.of([new / old for old, new in zip(other, this, strict=True)])
            times = [f"{statistics.median(side) * 1e3:.3f}" for side in (other, this)]
            rows.append([name, *times, f"{ratio.median:.3f} ({ratio.lower_quartile:.3f}-{ratio.upper_quartile:.3f})"])
            medians.append(ratio.median)
            console.progress(" ".join(rows[-1]))
    rows.append(["geometric mean", "", "", f"{statistics.geometric_mean(medians):.3f}"])
    header = ["model", "the other, ms", "this, ms", "this ÷ the other"]
    console.print_table("Median times, and the median ratio with its quartiles. Below 1, this is faster.", header, rows)
    console.write_json(options.json, {"cpu": console.cpu_name(), "target": options.target, "seconds": measured})


if __name__ == "__main__":
    main()
