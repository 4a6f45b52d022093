"""Races Tilewright against LiteRT, with XNNPACK, on TFLite files. Fails if our outputs are wrong."""

from __future__ import annotations

import sys
import tempfile
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import numpy as np

from benchmarks import console
from benchmarks.engines import OURS, Inputs, Run
from benchmarks.race import Entry, Race, geometric_means, take_turns
from benchmarks.remote import Worker

PEER = "litert"
TOLERANCE = 1e-4
"""Of a float output's largest magnitude. An integer one may be one step from that of LiteRT's reference kernels."""


def load_litert(path: Path, threads: int, kernels: str = "AUTO") -> tuple[Run, Inputs]:
    """With seeded inputs of the file's own shapes."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(str(path), num_threads=threads, experimental_op_resolver_type=OpResolverType[kernels])
    interpreter.allocate_tensors()
    given, wanted, rng = interpreter.get_input_details(), interpreter.get_output_details(), np.random.default_rng(0)

    def run(inputs: Inputs) -> list[np.ndarray]:
        for x in given:
            interpreter.set_tensor(x["index"], inputs[x["name"]])
        interpreter.invoke()
        return [interpreter.get_tensor(y["index"]) for y in wanted]

    def seeded(shape: np.ndarray, dtype: np.dtype) -> np.ndarray:
        return (rng.random(shape) if dtype.kind == "f" else rng.integers(0, 256, shape)).astype(dtype)

    return run, {x["name"]: seeded(x["shape"], np.dtype(x["dtype"])) for x in given}


def error(outputs: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """In steps, or as a part of the largest magnitude."""
    pairs = zip(outputs, expected, strict=True)
    return max(
        float(np.abs(a.astype(float) - b).max() / (np.abs(b).max() if b.dtype.kind == "f" else 1)) for a, b in pairs
    )


def race_on(path: Path, threads: int, rounds: int) -> tuple[Race, bool]:
    """Also whether our outputs are right."""
    race = Race(path.stem, None)
    with ExitStack() as stack:
        cache = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workers = {name: stack.enter_context(Worker(cache)) for name in (OURS, PEER)}
        inputs, theirs = workers[PEER].call("load_litert", path, threads)
        try:
            reference = load_litert(path, 1, "BUILTIN_REF")[0](inputs)
        except RuntimeError:  # only XNNPACK has MediaPipe's transposed convolution
            reference = theirs
        ours = workers[OURS].call("load_file", path, inputs, "cpu", threads, "float32")
        race.entries = {name: Entry(0, None, error(y, reference)) for name, y in ((OURS, ours), (PEER, theirs))}
        take_turns(race, workers, rounds)
    limits = [TOLERANCE if y.dtype.kind == "f" else 1 for y in reference]
    return race, all(error([a], [b]) <= limit for a, b, limit in zip(ours, reference, limits, strict=True))


def main() -> int:
    parser = console.new_parser(__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--rounds", type=console.positive, default=9)
    options, races, rows, failed = parser.parse_args(), [], [], False
    for path in options.files:
        console.progress(path.name)
        race, is_right = race_on(path.resolve(), options.threads, options.rounds)
        races.append(race)
        entries, ratio, failed = race.entries.values(), race.ratios()[PEER], failed or not is_right
        errors = [f"{entry.error:.2g}" for entry in entries]
        speed = f"{ratio.median:.2f} ({ratio.lower_quartile:.2f}-{ratio.upper_quartile:.2f})" if is_right else "WRONG"
        rows.append([race.model, *errors, *(f"{entry.seconds * 1e3:.2f}" for entry in entries), speed])
    rows.append(["geometric mean", "", "", "", "", f"{geometric_means(races)[PEER][0]:.2f}"])
    header = ["model", "our error", "LiteRT's", "ours, ms", "LiteRT, ms", "LiteRT / ours"]
    console.print_table(f"{console.cpu_name()}, {options.threads} threads", header, rows)
    console.write_json(options.json, {"races": list(map(asdict, races))})
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
