"""Races each model's standalone library against the same model in this process."""

from __future__ import annotations

import ctypes
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks import console
from benchmarks.models import NAMES, Model, export_missing
from benchmarks.race import BURST_SECONDS, PAUSE_SECONDS, Spread


def median_time(run: Callable[[], object]) -> float:
    time.sleep(PAUSE_SECONDS)
    stamps = [time.perf_counter()]
    while stamps[-1] - stamps[0] < BURST_SECONDS:
        run()
        stamps.append(time.perf_counter())
    return statistics.median(np.diff(stamps))


def slowdown(model: Model, threads: int, rounds: int, folder: Path) -> Spread:
    inputs = model.inputs()
    compiled = tw.compile(model.onnx, threads=threads, shapes={name: x.shape for name, x in inputs.items()})
    compiled.save(folder / "model.so")
    library, instance = ctypes.CDLL(str(folder / "model.so")), ctypes.c_void_p()
    expected = compiled.run(inputs)
    outputs = list(map(np.zeros_like, expected))
    pointers = [
        (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
        for arrays in ([inputs[spec.name] for spec in compiled.inputs], outputs)
    ]

    def run() -> int:
        return library.model_run(instance, None, *pointers)

    if (
        library.model_create(threads, ctypes.byref(instance))
        or run()
        or not all(map(np.array_equal, outputs, expected))
    ):
        sys.exit(f"{model.name}: the library's outputs differ from the model's")
    ratios = [median_time(run) / median_time(lambda: compiled.run(inputs)) for _ in range(rounds)]
    library.model_destroy(instance)
    return Spread.of(ratios)


def main() -> None:
    parser = console.new_parser(__doc__)
    console.add_names(parser, "--models", NAMES, default=["resnet18", "alexnet", "shufflenetv2", "minilm"])
    parser.add_argument("--rounds", type=console.positive, default=9)
    options = parser.parse_args()
    models = [Model(name) for name in options.models]
    export_missing(models)
    results = {}
    for model in models:
        # The system's loader would give the first library again for a second of the same path.
        with tempfile.TemporaryDirectory() as folder:
            results[model.name] = slowdown(model, options.threads, options.rounds, Path(folder))

    print(f"{console.cpu_name()}, {options.threads} threads, float32.")
    rows = [[name, f"{r.median:.2f} ({r.lower_quartile:.2f}-{r.upper_quartile:.2f})"] for name, r in results.items()]
    console.print_table("The library's time / the model's: median (quartiles)", ["model", "ratio"], rows)
    console.write_json(options.json, {name: asdict(ratio) for name, ratio in results.items()})


if __name__ == "__main__":
    main()
