"""Tunes three workloads with our auto-scheduler and with classic TVM's, and races the results."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks import console
from benchmarks.auto_scheduler_cases import CASES
from benchmarks.race import Spread
from benchmarks.remote import can_isolate
from benchmarks.schedules import measure, start

WORKER = "benchmarks.auto_scheduler_cases"


def tuning_seconds(engine: subprocess.Popen[str], case: str, trials: int, log: Path) -> float:
    """Tunes, unless an earlier run has left the log and its time."""
    note = log.with_suffix(".seconds")
    if not note.exists():
        log.unlink(missing_ok=True)
        note.write_text(str(measure(engine, f"tune {case} {trials} {log}")["seconds"]))
    return float(note.read_text())


def ratio(theirs: list[float], ours: list[float]) -> str:
    spread = Spread.of([a / b for a, b in zip(theirs, ours, strict=True)])
    return f"{spread.median:.2f} ({spread.lower_quartile:.2f}-{spread.upper_quartile:.2f})"


def main() -> None:
    parser = console.new_parser(__doc__)
    parser.add_argument("--classic", metavar="PYTHON", help="an interpreter that has classic TVM")
    parser.add_argument("--target", help="by default this CPU")
    parser.add_argument("--trials", type=console.positive, default=64)
    parser.add_argument("--rounds", type=console.positive, default=9)
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="keeps the logs, so that a second run only races")
    console.add_names(parser, "--cases", CASES, list(CASES))
    options = parser.parse_args()
    if options.classic and not can_isolate():
        sys.exit("FAILED: classic TVM is only run without a network, and tools/loopback-only doesn't work here")

    rows, document = [], {}
    with ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        (folder := (options.logs or Path(cache)).resolve()).mkdir(parents=True, exist_ok=True)
        pythons = {"ours": sys.executable, **({"classic": options.classic} if options.classic else {})}
        engines = {
            name: stack.enter_context(start(python, options.threads, cache, WORKER, options.target))
            for name, python in pythons.items()
        }
        for case in options.cases:
            logs = {name: folder / f"{case}.{name}.json" for name in engines}
            tuning = {name: tuning_seconds(engines[name], case, options.trials, logs[name]) for name in engines}
            entrants = {"untuned": (engines["ours"], "-"), **{name: (engines[name], logs[name]) for name in engines}}
            times: dict[str, list[float]] = {name: [] for name in entrants}
            for _ in range(options.rounds):
                for name, (engine, log) in entrants.items():
                    times[name].append(measure(engine, f"time {case} {log}")["seconds"])
            ratios = [ratio(times["classic"], times[name]) for name in ("untuned", "ours") if options.classic]
            medians = [f"{statistics.median(each) * 1e3:.4f}" for each in times.values()]
            rows.append([case, *medians, *ratios, *(f"{seconds:.0f}" for seconds in tuning.values())])
            document[case] = {"seconds": times, "tuning_seconds": tuning}

    console.print_conditions([], options.threads)
    classic = ["classic, ms", "classic ÷ no trial", "classic ÷ tuned"] if options.classic else []
    header = ["workload", "no trial, ms", "tuned, ms", *classic, *(f"tuning {name}, s" for name in pythons)]
    console.print_table(f"After {options.trials} trials", header, rows)
    console.write_json(options.json, document)


if __name__ == "__main__":
    main()
