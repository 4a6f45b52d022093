"""What a token of DistilGPT-2 costs at each length: in a session, and in ONNX Runtime with and without I/O binding."""

from __future__ import annotations

import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks import console
from benchmarks.decoding import DECODERS, LONGEST, TOKENS, time_lengths
from benchmarks.engines import OURS
from benchmarks.models import Model, export_missing
from benchmarks.race import PAUSE_SECONDS, Spread
from benchmarks.remote import Worker

LENGTHS = (10, 100, 500, 1000)
AROUND = 7  # A length's time is the median of the tokens that are this near to it.
TURNS = 9
ALL = f"mean to {LONGEST}"


def summary(seconds: list[float]) -> dict[str, float]:
    near = {f"at {length}": statistics.median(seconds[length - AROUND : length + AROUND + 1]) for length in LENGTHS}
    return near | {ALL: statistics.mean(seconds)}


def spread(numerators: list[float], denominators: list[float]) -> str:
    ratios = Spread.of(np.divide(numerators, denominators).tolist())
    return f"{ratios.median:.2f} ({ratios.lower_quartile:.2f}-{ratios.upper_quartile:.2f})"


def main() -> None:
    parser = console.new_parser(__doc__)
    parser.add_argument("--rounds", type=console.positive, default=5, help="default: %(default)s")
    parser.add_argument("--target", choices=("cpu", "cuda"), default="cpu", help="on a GPU, ours runs alone")
    parser.add_argument("--precision", choices=("float32", "float16"), default="float32")
    options = parser.parse_args()
    model = Model("distilgpt2", options.precision)
    peers = [name for name in DECODERS if name != OURS and options.target == "cpu"]
    export_missing([model], "benchmarks.transformer_export")
    expected = np.load(model.file(".derived") / "tokens.npy")[0].tolist()

    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in (OURS, *peers)}
    with ExitStack() as stack:
        cache = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workers = {name: stack.enter_context(Worker(cache)) for name in rounds}
        workers[OURS].call("load_decoder", OURS, model, options.threads, options.target)
        for name in peers:
            workers[name].call("load_decoder", name, model, options.threads)
        for number in range(options.rounds):
            console.progress(f"[{number + 1}/{options.rounds}]")
            for name, worker in workers.items():
                time.sleep(PAUSE_SECONDS)
                tokens, seconds = worker.call("time_tokens")
                if tokens[:TOKENS] != expected:
                    raise SystemExit(f"{name} doesn't generate PyTorch's {TOKENS} greedy tokens")
                rounds[name].append(summary(seconds))

    def times(name: str, column: str) -> list[float]:
        return [each[column] for each in rounds[name]]

    columns = list(rounds[OURS][0])
    rows = [[name, *(f"{statistics.median(times(name, c)) * 1e3:.2f}" for c in columns)] for name in rounds]
    if peers:
        fastest = {c: min((times(peer, c) for peer in peers), key=statistics.median) for c in columns}
        rows.append(["the faster of those two / ours", *(spread(fastest[c], times(OURS, c)) for c in columns)])
    console.print_conditions([model], options.threads, options.precision)
    print(f"All generate PyTorch's {TOKENS} greedy tokens. Rounds: {options.rounds}.")
    console.print_table("Milliseconds a token, by the length of the cache", ["engine", *columns], rows)
    short, long = time_lengths(model, options.threads, options.target, (LENGTHS[0], LENGTHS[-1]), AROUND, TURNS)
    print(f"\nOurs {columns[-2]} / ours {columns[0]}, taking turns: {spread(long, short)}")
    console.write_json(options.json, rounds)


if __name__ == "__main__":
    main()
