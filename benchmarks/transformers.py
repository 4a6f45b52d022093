"""Compiles transformers once with symbolic sizes, checks them against PyTorch, and races them against ONNX Runtime."""

from __future__ import annotations

import tempfile
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from benchmarks import console
from benchmarks.accuracy import relative_error
from benchmarks.cpu import MEANINGFUL_ROUNDS, conclude, print_engines, print_ratios
from benchmarks.decoding import TOKENS
from benchmarks.engines import BASELINE, OURS, Inputs
from benchmarks.models import TRANSFORMERS, Model, export_missing
from benchmarks.race import Entry, Race, take_turns
from benchmarks.remote import EngineError, Worker

TOLERANCES = {"float32": 1e-4, "float16": 2e-2}


@dataclass
class Check:
    """One engine beside PyTorch."""

    errors: dict[str, float] = field(default_factory=dict)  # By the inputs' sizes.
    same_tokens: int | None = None  # How many a decoder generates before its first different one.

    def passes(self, precision: str) -> bool:
        """In float16 a near tie may go the other way, and then all later tokens differ."""
        tokens_agree = self.same_tokens in (None, TOKENS) or precision != "float32"
        return tokens_agree and max(self.errors.values()) <= TOLERANCES[precision]


def read(path: Path) -> Inputs:
    with np.load(path) as arrays:
        return dict(arrays)


def check(worker: Worker, model: Model) -> Check:
    """A decoder's worker goes on to generate tokens whenever it is timed."""
    folder, result = model.file(".derived"), Check()
    for path in sorted(folder.glob("*.inputs.npz")):
        sizes = path.name.removesuffix(".inputs.npz")
        expected = list(read(folder / f"{sizes}.outputs.npz").values())
        result.errors[sizes] = relative_error(worker.call("outputs", read(path)), expected)
    if (folder / "tokens.npy").exists():
        same = worker.call("start_generating") == np.load(folder / "tokens.npy")
        result.same_tokens = int(np.cumprod(same.all(axis=0)).sum())
    return result


def measure(model: Model, threads: int, rounds: int, target: str, precision: str) -> tuple[Race, dict[str, Check]]:
    race, checks, workers = Race(model.name, model.facts()), {}, {}
    engines = {OURS: {"target": target, "precision": precision}, **({BASELINE: {}} if target == "cpu" else {})}
    with ExitStack() as stack:
        cold_cache = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name, settings in engines.items():
            worker = workers[name] = stack.enter_context(Worker(cold_cache))
            try:
                start = time.perf_counter()
                worker.call("load_symbolic", name, model, threads, settings)
                seconds = time.perf_counter() - start
                checks[name] = check(worker, model)
            except EngineError as error:
                race.remarks[name] = str(error)
                continue
            if checks[name].passes(precision):
                race.entries[name] = Entry(seconds, None, max(checks[name].errors.values()))
            else:
                race.remarks[name] = "wrong outputs"
        take_turns(race, workers, rounds)
    return race, checks


def print_checks(checks: dict[str, dict[str, Check]], engines: list[str]) -> None:
    cells: dict[str, dict[str, str]] = {}
    for model, by_engine in checks.items():
        for engine, found in by_engine.items():
            for sizes, error in found.errors.items():
                cells.setdefault(f"{model}, {sizes}", {})[engine] = f"{error:.1e}"
            if found.same_tokens is not None:
                cells.setdefault(f"{model}, same greedy tokens", {})[engine] = f"{found.same_tokens} of {TOKENS}"
    rows = [[label, *(row.get(engine, "-") for engine in engines)] for label, row in cells.items()]
    console.print_table("Relative L2 error against PyTorch, from one compilation", ["model", *engines], rows)


def main() -> None:
    parser = console.new_parser(__doc__)
    console.add_names(parser, "--models", TRANSFORMERS, default=TRANSFORMERS)
    parser.add_argument("--rounds", type=console.positive, default=MEANINGFUL_ROUNDS, help="default: %(default)s")
    parser.add_argument("--target", default="cpu", help="ONNX Runtime takes part only on the default, cpu")
    parser.add_argument("--precision", choices=TOLERANCES, default="float32")
    options = parser.parse_args()
    models = [Model(name) for name in options.models]
    export_missing(models, "benchmarks.transformer_export")

    races, checks = [], {}
    for index, model in enumerate(models, 1):
        console.progress(f"[{index}/{len(models)}] {model.name}")
        race, checks[model.name] = measure(model, options.threads, options.rounds, options.target, options.precision)
        races.append(race)

    engines = [OURS, BASELINE] if options.target == "cpu" else [OURS]
    console.print_conditions(models, options.threads, options.precision)
    print(f"Target: {options.target}. Rounds: {options.rounds}.")
    print_checks(checks, engines)
    print_engines("Seconds to start, load and compile", races, engines, lambda _, entry: f"{entry.load_seconds:.1f}")
    title = f"Median milliseconds a run; for a decoder, {TOKENS} tokens"
    print_engines(title, races, engines, lambda _, entry: f"{entry.seconds * 1e3:.1f}")
    print_ratios(races, engines)
    for race in races:
        for name, remark in race.remarks.items():
            print(f"{race.model}, {name}: {remark}")

    failed = [race.model for race in races if OURS not in race.entries]
    found = {model: {engine: asdict(each) for engine, each in engines.items()} for model, engines in checks.items()}
    conclude(races, failed, {"checks": found}, options.json)


if __name__ == "__main__":
    main()
