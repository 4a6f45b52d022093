"""Runs a model in two processes on the same cores, and gives how much each is slowed."""

from __future__ import annotations

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from benchmarks import console
from benchmarks.engines import OURS
from benchmarks.models import NAMES, Model, export_missing
from benchmarks.race import PAUSE_SECONDS, Spread
from benchmarks.remote import Worker

ROUNDS = 9
BURST_SECONDS = 0.5


def slowdown(model: Model, threads: int) -> Spread:
    """By the mean time of a run, since the median would hide those in which a thread was put aside."""
    with tempfile.TemporaryDirectory() as cache, Worker(Path(cache)) as first, Worker(Path(cache)) as second:
        for worker in (first, second):
            worker.call("load", OURS, model, threads)
        ratios = []
        for _ in range(ROUNDS):
            time.sleep(PAUSE_SECONDS)
            alone = first.call("mean_time", BURST_SECONDS)
            with ThreadPoolExecutor(2) as pool:
                together = pool.map(lambda worker: worker.call("mean_time", BURST_SECONDS), (first, second))
            ratios.append(max(together) / alone)
    return Spread.of(ratios)


def main() -> None:
    parser = console.new_parser(__doc__)
    console.add_names(parser, "--models", NAMES, default=["resnet50", "mobilenetv2", "shufflenetv2", "minilm"])
    options = parser.parse_args()
    models = [Model(name) for name in options.models]
    export_missing(models)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    results = {model.name: slowdown(model, options.threads) for model in models}

    console.print_conditions(models, options.threads)
    rows = [[name, f"{r.median:.2f} ({r.lower_quartile:.2f}-{r.upper_quartile:.2f})"] for name, r in results.items()]
    console.print_table("The slower process's time / its time alone: median (quartiles)", ["model", "slowdown"], rows)
    console.write_json(options.json, {name: asdict(ratio) for name, ratio in results.items()})


if __name__ == "__main__":
    main()
