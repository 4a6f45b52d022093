"""Measures whole processes, from before Python starts to a model's first result: time and peak memory."""

from __future__ import annotations

import json
import statistics
import sys
import tempfile
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from benchmarks import console
from benchmarks.accuracy import judge
from benchmarks.engines import BASELINE, OURS
from benchmarks.models import NAMES, Model, export_missing
from benchmarks.remote import EngineError, Worker

COLD, WARM, WITHOUT_WEIGHTS, SAVED = "cold cache", "warm cache", "cached Plan, no weights", "saved file"


@dataclass(frozen=True)
class Start:
    seconds: float
    peak_bytes: int

    @staticmethod
    def of(starts: list[Start]) -> Start:
        """The median time and the highest peak."""
        return Start(statistics.median(each.seconds for each in starts), max(each.peak_bytes for each in starts))


def measure(model: Model, threads: int, rounds: int, repeats: int) -> dict[str, Start]:
    starts = defaultdict(list)
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            for way, start in start_each_way(model, threads, repeats, Path(folder)):
                starts[way].append(start)
    return {way: Start.of(starts[way]) for way in (COLD, WITHOUT_WEIGHTS, WARM, SAVED, BASELINE)}


def start_each_way(model: Model, threads: int, repeats: int, folder: Path) -> list[tuple[str, Start]]:
    """The quick ways take turns, `repeats` times."""
    cache, saved, inputs, outputs = (folder / name for name in ("cache", "model.tw", "inputs", "outputs.npz"))
    with open(inputs, "wb") as file:  # one after another, since reading an .npz imports zipfile
        for array in (list(model.inputs()), *model.inputs().values()):
            np.save(file, array)
    sizes, starts, results = json.dumps(model.facts().sizes), [], {}

    with Worker(cache) as worker:

        def start(way: str) -> tuple[str, Start]:
            engine, path = BASELINE if way == BASELINE else OURS, saved if way == SAVED else model.onnx
            measured = worker.call("first_result", engine, path, threads, sizes, inputs, outputs)
            with np.load(outputs) as arrays:
                results[way] = list(arrays.values())
            return way, Start(*measured)

        start(BASELINE)  # so that no one pays for reading the file into the system's cache
        starts.append(start(COLD))
        for weights in cache.glob("*.weights"):
            weights.unlink()
        starts.append(start(WITHOUT_WEIGHTS))
        with Worker(cache) as saver:
            saver.call("save", model, threads, saved)
        starts += [start(way) for _ in range(repeats) for way in (BASELINE, WARM, SAVED)]

    for way, result in results.items():
        verdict = judge(model.onnx, model.inputs(), result, results[BASELINE])
        if not verdict.passed:
            raise EngineError(f"wrong outputs from a {way}: {verdict.remark}")
    return starts


def main() -> None:
    parser = console.new_parser(__doc__)
    console.add_names(parser, "--models", NAMES, default=["resnet50", "vit"])
    parser.add_argument("--rounds", type=console.positive, default=3, help="cold starts; default: %(default)s")
    parser.add_argument("--repeats", type=console.positive, default=5, help="warm ones in each; default: %(default)s")
    options = parser.parse_args()
    models = [Model(name) for name in options.models]
    export_missing(models)

    starts = {}
    for model in models:
        console.progress(model.name)
        try:
            starts[model.name] = measure(model, options.threads, options.rounds, options.repeats)
        except EngineError as error:
            sys.exit(f"FAILED: {model.name}: {error}")

    console.print_conditions(models, options.threads)
    rows = [
        [
            f"{name}, {way}",
            f"{start.seconds:.3f}",
            f"{start.seconds / ways[BASELINE].seconds:.2f}",
            console.mebibytes(start.peak_bytes),
        ]
        for name, ways in starts.items()
        for way, start in ways.items()
    ]
    header = ["start", "nothing to first result, s", f"÷ {BASELINE}", "peak memory, MiB"]
    console.print_table(f"Median times and highest peak; rounds: {options.rounds}", header, rows)
    document = {name: {way: asdict(start) for way, start in ways.items()} for name, ways in starts.items()}
    console.write_json(options.json, {"cpu": console.cpu_name(), "threads": options.threads, "starts": document})


if __name__ == "__main__":
    main()
