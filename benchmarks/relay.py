"""Races networks built through Relay beside the same ones through ONNX, and beside untuned classic TVM."""

from __future__ import annotations

import json
import statistics
import sys
import tempfile
from contextlib import ExitStack

import numpy as np

from benchmarks import console
from benchmarks.engines import onnxruntime_session
from benchmarks.race import Spread
from benchmarks.relay_networks import IMAGE, NETWORKS, as_onnx
from benchmarks.remote import can_isolate
from benchmarks.schedules import measure, start
from tilewright.target import host_cpu


def race(
    name: str, engines: dict[str, tuple[str, str]], threads: int, rounds: int, any_batch: bool
) -> dict[str, list[dict[str, float]]]:
    """Each engine is an interpreter and a target, and has a process and a cold cache of its own."""
    with ExitStack() as stack:
        folders = {engine: stack.enter_context(tempfile.TemporaryDirectory()) for engine in engines}
        reference = f"{folders['Relay']}/expected.npy"
        np.save(reference, onnxruntime_session(as_onnx(name).SerializeToString()).run(None, {"data": IMAGE})[0])
        processes = {
            engine: stack.enter_context(start(python, threads, folders[engine], "benchmarks.relay_networks"))
            for engine, (python, _) in engines.items()
        }
        results: dict[str, list[dict[str, float]]] = {engine: [] for engine in engines}
        for _ in range(rounds):
            for engine, (_, target) in engines.items():
                case = json.dumps([name, target, threads, any_batch, reference])
                results[engine].append(measure(processes[engine], case))
    return results


def main() -> None:
    parser = console.new_parser(__doc__)
    parser.add_argument("--classic", metavar="PYTHON", help="an interpreter that has classic TVM")
    parser.add_argument("--mcpu", default=f"{host_cpu().name},core-avx2", help="the processors to try classic TVM with")
    parser.add_argument("--vm", action="store_true", help="compile for any batch size, and run Relay in relay.vm")
    parser.add_argument("--rounds", type=console.positive, default=9)
    console.add_names(parser, "--models", NETWORKS, list(NETWORKS))
    options = parser.parse_args()
    if not can_isolate():
        sys.exit("FAILED: the engines are only run without a network, and tools/loopback-only doesn't work here")

    engines = {"Relay": (sys.executable, "llvm"), "ONNX": (sys.executable, "onnx")}
    for cpu in options.mcpu.split(",") if options.classic else ():
        engines[f"classic TVM, {cpu}"] = (options.classic, f"llvm -mcpu={cpu}")
    document = {name: race(name, engines, options.threads, options.rounds, options.vm) for name in options.models}
    rows = []
    for name, results in document.items():
        for engine, rounds in results.items():
            ratio = Spread.of([a["seconds"] / b["seconds"] for a, b in zip(rounds, results["Relay"], strict=True)])
            spread = f"{ratio.median:.2f} ({ratio.lower_quartile:.2f}-{ratio.upper_quartile:.2f})"
            milliseconds = statistics.median(each["seconds"] for each in rounds) * 1e3
            rows.append([name, engine, f"{milliseconds:.1f}", spread, f"{rounds[0]['build']:.1f}"])

    console.print_conditions([], options.threads)
    header = ["network", "through", "ms", "its time ÷ Relay's", "build, s"]
    console.print_table("An inference from Python, and a build with a cold cache", header, rows)
    console.write_json(options.json, document)


if __name__ == "__main__":
    main()
