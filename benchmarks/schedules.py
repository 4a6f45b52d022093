"""Races hand-written schedules beside classic TVM, which runs the same program in an environment of its own."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

from benchmarks import console
from benchmarks.models import ROOT
from benchmarks.race import BURST_SECONDS, Spread
from benchmarks.remote import LOOPBACK_ONLY, can_isolate
from benchmarks.schedule_cases import CASES
from tilewright.target import host_cpu

TOLERANCE = 1e-5
PAUSE_SECONDS = 0.5  # Classic TVM's idle threads spin for longer than other engines'.


def start(
    python: str, threads: int, cache: str, module: str = "benchmarks.schedule_cases", target: str | None = None
) -> subprocess.Popen[str]:
    settings = {"TVM_NUM_THREADS": str(threads), "TOPHUB_LOCATION": "NONE", "TILEWRIGHT_CACHE": cache}
    if python != sys.executable:
        settings["PYTHONPATH"] = ""  # it could lead to our own `tvm`
    program = ["-m", module, target or f"llvm -mcpu={host_cpu().name}", str(BURST_SECONDS)]
    isolation = [LOOPBACK_ONLY] if python != sys.executable or can_isolate() else []
    return subprocess.Popen(
        [*isolation, python, *program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=ROOT,
        env={**os.environ, **settings, "OPENBLAS_NUM_THREADS": "1"},
    )


def measure(process: subprocess.Popen[str], case: str) -> dict[str, float]:
    time.sleep(PAUSE_SECONDS)
    print(case, file=process.stdin, flush=True)
    answer = process.stdout.readline() if process.stdout else ""
    if not answer:
        sys.exit(f"FAILED: an engine's process ended during '{case}'")
    result = json.loads(answer)
    if not result.get("error", 0) <= TOLERANCE:
        sys.exit(f"FAILED: '{case}' is {result['error']:.1e} from NumPy")
    return result


def main() -> None:
    parser = console.new_parser(__doc__)
    parser.add_argument("--classic", required=True, metavar="PYTHON", help="an interpreter that has classic TVM")
    parser.add_argument("--rounds", type=console.positive, default=9)
    console.add_names(parser, "--cases", CASES, list(CASES))
    options = parser.parse_args()
    if not can_isolate():
        sys.exit("FAILED: classic TVM is only run without a network, and tools/loopback-only doesn't work here")

    rows, document = [], {}
    with ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        engines = [
            stack.enter_context(start(each, options.threads, cache)) for each in (sys.executable, options.classic)
        ]
        for case in options.cases:
            rounds = [[measure(engine, case) for engine in engines] for _ in range(options.rounds)]
            ratio = Spread.of([classic["seconds"] / ours["seconds"] for ours, classic in rounds])
            times = [
                f"{statistics.median(x['seconds'] for x in side) * 1e6:,.1f}" for side in zip(*rounds, strict=True)
            ]
            spread = f"{ratio.median:.2f} ({ratio.lower_quartile:.2f}-{ratio.upper_quartile:.2f})"
            rows.append([case, *times, spread, *(f"{side['build']:.2f}" for side in rounds[0])])
            document[case] = rounds

    console.print_conditions([], options.threads)
    header = ["schedule", "ours, µs", "classic, µs", "classic ÷ ours", "our build, s", "its build, s"]
    console.print_table("A call from Python, and a build with a cold cache", header, rows)
    console.write_json(options.json, document)


if __name__ == "__main__":
    main()
