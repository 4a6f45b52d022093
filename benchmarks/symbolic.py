"""Compiles MiniLM once and checks it against ONNX Runtime at several batch sizes and lengths, and times it."""

from __future__ import annotations

import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np

from benchmarks import console
from benchmarks.accuracy import Verdict, judge
from benchmarks.engines import BASELINE, OURS, Inputs
from benchmarks.models import Model, export_missing
from benchmarks.race import BURST_SECONDS, PAUSE_SECONDS, Spread
from benchmarks.remote import EngineError, Worker

# Sizes of one, sizes that leave a tail in every tile, the longest allowed, and a small one after large ones.
SIZES = ((1, 128), (1, 1), (1, 7), (2, 16), (3, 33), (5, 61), (8, 128), (2, 257), (1, 512), (4, 2))


def sentences(batch: int, length: int) -> Inputs:
    """Random tokens. As in a real batch, the first sentence fills its row and the others are padded."""
    random = np.random.default_rng([batch, length])
    lengths = np.array([length, *random.integers(1, length + 1, batch - 1)])
    mask = (np.arange(length) < lengths[:, np.newaxis]).astype(np.int64)
    return {
        "input_ids": random.integers(1000, 30000, mask.shape) * mask,
        "attention_mask": mask,
        "token_type_ids": random.integers(0, 2, mask.shape) * mask,
    }


def check(model: Model, threads: int) -> dict[str, Verdict]:
    verdicts = {}
    with tempfile.TemporaryDirectory() as cache, Worker(Path(cache)) as ours, Worker(Path(cache)) as baseline:
        ours.call("load_symbolic", OURS, model, threads)
        baseline.call("load_symbolic", BASELINE, model, threads)
        for batch, length in SIZES:
            inputs = sentences(batch, length)
            outputs, expected = ours.call("outputs", inputs), baseline.call("outputs", inputs)
            verdicts[f"{batch} x {length}"] = judge(model.onnx, inputs, outputs, expected)
    return verdicts


def slowdown(model: Model, threads: int) -> Spread:
    """The time of the symbolic build over that of a build for the benchmark's own shapes, round by round."""
    with tempfile.TemporaryDirectory() as cache, Worker(Path(cache)) as symbolic, Worker(Path(cache)) as static:
        symbolic.call("load_symbolic", OURS, model, threads)
        static.call("load", OURS, model, threads)
        ratios = []
        for _ in range(9):
            seconds = []
            for worker in (symbolic, static):
                time.sleep(PAUSE_SECONDS)
                seconds.append(worker.call("time", BURST_SECONDS))
            ratios.append(seconds[0] / seconds[1])
    return Spread.of(ratios)


def main() -> None:
    options = console.new_parser(__doc__).parse_args()
    model = Model("minilm")
    export_missing([model])
    try:
        verdicts, ratio = check(model, options.threads), slowdown(model, options.threads)
    except EngineError as error:
        sys.exit(f"FAILED: {error}")

    console.print_conditions([model], options.threads)
    rows = [
        [size, f"{verdict.error:.1e}", f"{'ok' if verdict.passed else 'WRONG'} {verdict.remark}".strip()]
        for size, verdict in verdicts.items()
    ]
    console.print_table("Relative L2 error against ONNX Runtime", ["batch x length", "error", "verdict"], rows)
    quartiles = f"{ratio.lower_quartile:.2f}-{ratio.upper_quartile:.2f}"
    print(f"\nAt 1 x 128 it takes {ratio.median:.2f} ({quartiles}) of a static build's time.")
    console.write_json(options.json, {size: asdict(verdict) for size, verdict in verdicts.items()})
    if failed := [size for size, verdict in verdicts.items() if not verdict.passed]:
        sys.exit(f"FAILED: {', '.join(failed)}")


if __name__ == "__main__":
    main()
