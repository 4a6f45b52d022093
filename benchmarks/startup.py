"""Measures time and peak memory from a model's file to its first result, each time in a fresh process."""

from __future__ import annotations

import statistics
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks import console
from benchmarks.accuracy import judge
from benchmarks.engines import BASELINE, OURS
from benchmarks.models import NAMES, Model, export_missing
from benchmarks.remote import EngineError, FirstResult, Worker


@dataclass(frozen=True)
class Start:
    seconds: float
    import_seconds: float
    peak_bytes: int | None

    @staticmethod
    def of(results: list[FirstResult]) -> Start:
        """The median times and the highest peak."""
        return Start(
            statistics.median(result.seconds for result in results),
            statistics.median(result.import_seconds for result in results),
            max((result.peak_bytes for result in results if result.peak_bytes is not None), default=None),
        )


def start_each_way(model: Model, threads: int) -> dict[str, FirstResult]:
    with tempfile.TemporaryDirectory() as folder:
        cache, unused_cache, saved = Path(folder, "cache"), Path(folder, "unused"), Path(folder, "model.tw")

        def start(engine: str, cache: Path, saved: Path | None = None) -> FirstResult:
            with Worker(cache) as worker:
                return worker.call("load", engine, model, threads, saved)

        # The baseline goes first, so that we don't pay for reading the file into the system's cache.
        baseline = start(BASELINE, unused_cache)
        results = {"cold cache": start(OURS, cache), "warm cache": start(OURS, cache)}
        with Worker(cache) as worker:
            worker.call("save", model, threads, saved)
        results["saved file"] = start(OURS, unused_cache, saved)

    for way, result in results.items():
        verdict = judge(model.onnx, model.inputs(), result.outputs, baseline.outputs)
        if not verdict.passed:
            raise EngineError(f"wrong outputs from a {way}: {verdict.remark}")
    return {**results, BASELINE: baseline}


def measure(model: Model, threads: int, rounds: int) -> dict[str, Start]:
    results = [start_each_way(model, threads) for _ in range(rounds)]
    return {way: Start.of([result[way] for result in results]) for way in results[0]}


def main() -> None:
    parser = console.new_parser(__doc__)
    console.add_names(parser, "--models", NAMES, default=["resnet50", "vit"])
    parser.add_argument("--rounds", type=console.positive, default=3, help="default: %(default)s")
    options = parser.parse_args()
    models = [Model(name) for name in options.models]
    export_missing(models)

    starts = {}
    for model in models:
        console.progress(model.name)
        try:
            starts[model.name] = measure(model, options.threads, options.rounds)
        except EngineError as error:
            sys.exit(f"FAILED: {model.name}: {error}")

    console.print_conditions(models, options.threads)
    rows = [
        [f"{name}, {way}", f"{start.seconds:.2f}", f"{start.import_seconds:.2f}", console.mebibytes(start.peak_bytes)]
        for name, ways in starts.items()
        for way, start in ways.items()
    ]
    header = ["start", "file to first result, s", "imports before that, s", "peak memory rise, MiB"]
    console.print_table(f"Median times and highest peak; rounds: {options.rounds}", header, rows)
    document = {name: {way: asdict(start) for way, start in ways.items()} for name, ways in starts.items()}
    console.write_json(options.json, {"cpu": console.cpu_name(), "threads": options.threads, "starts": document})


if __name__ == "__main__":
    main()
