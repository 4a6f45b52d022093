"""Races Tilewright against ONNX Runtime, OpenVINO and ncnn on the CPU. Fails if our outputs are wrong."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks import console
from benchmarks.engines import BASELINE, ENGINES, OURS
from benchmarks.models import NAMES, SUITES, Model, export_missing
from benchmarks.race import Entry, Race, Spread, geometric_means, run_race
from tilewright.compiler.roofline import peak_flops
from tilewright.target import host_cpu

MEANINGFUL_ROUNDS = 9
PRECISIONS = ("float32", "bfloat16")


def print_engines(title: str, races: list[Race], engines: list[str], cell: Callable[[Race, Entry], str]) -> None:
    rows = [
        [race.model, *(cell(race, race.entries[name]) if name in race.entries else "-" for name in engines)]
        for race in races
    ]
    console.print_table(title, ["model", *engines], rows)


def print_ratios(races: list[Race], engines: list[str]) -> None:
    def cell(ratio: Spread | None) -> str:
        return f"{ratio.median:.2f} ({ratio.lower_quartile:.2f}-{ratio.upper_quartile:.2f})" if ratio else "-"

    means = geometric_means(races)
    peers = [name for name in (*engines, "fastest") if name in means]
    if peers:
        rows = [[race.model, *(cell(race.ratios().get(peer)) for peer in peers)] for race in races]
        rows.append(["geometric mean", *(f"{means[peer][0]:.2f} ({means[peer][1]} models)" for peer in peers)])
        console.print_table("The peer's time / ours: median (quartiles). Above 1, we win.", ["model", *peers], rows)


def print_results(races: list[Race], engines: list[str], peak: float) -> None:
    print_engines("Relative L2 error against ONNX Runtime", races, engines, lambda _, entry: f"{entry.error:.1e}")
    print_engines(
        "Seconds to load and compile with a cold cache (MiB of peak memory for that and one run)",
        races,
        engines,
        lambda _, entry: f"{entry.load_seconds:.2f} ({console.mebibytes(entry.peak_bytes)})",
    )
    print_engines(
        f"Median milliseconds a run (share of the measured FMA peak, {peak / 1e9:.0f} GFLOP/s)",
        races,
        engines,
        lambda race, entry: f"{entry.seconds * 1e3:.2f} ({race.facts.flops / entry.seconds / peak:4.0%})",
    )
    print_ratios(races, engines)
    print()
    for race in races:
        for name, remark in race.remarks.items():
            print(f"{race.model}, {name}: {remark}")


def conclude(races: list[Race], failed: list[str], facts: dict[str, Any], path: Path | None) -> None:
    """Writes the races with those facts, and fails if any model has."""
    results = {
        "races": [{**asdict(race), "ratios": {k: asdict(v) for k, v in race.ratios().items()}} for race in races],
        "geometric_means": {peer: mean for peer, (mean, _) in geometric_means(races).items()},
        "failed": failed,
    }
    console.write_json(path, facts | results)
    if failed:
        sys.exit(f"FAILED: {', '.join(failed)}")


def main() -> None:
    parser = console.new_parser(__doc__)
    parser.add_argument("--suite", choices=SUITES, default="main", help="the models to race, unless --models is given")
    console.add_names(parser, "--models", NAMES)
    console.add_names(parser, "--engines", ENGINES, default=list(ENGINES))
    parser.add_argument("--rounds", type=console.positive, default=MEANINGFUL_ROUNDS, help="default: %(default)s")
    parser.add_argument("--precision", choices=PRECISIONS, default="float32", help="default: %(default)s")
    options = parser.parse_args()
    if options.precision != "float32":
        options.engines = [name for name in options.engines if name in (OURS, "openvino")]

    # ONNX Runtime always takes part, since its outputs are the ones to match.
    versions = {name: ENGINES[name].version for name in ENGINES if name in (*options.engines, BASELINE)}
    for name in (OURS, BASELINE):
        if name in versions and not versions[name]:
            sys.exit(f"{name} is not installed: pip install -e '.[bench]'")
    engines = [name for name, version in versions.items() if version]
    models = [Model(name, options.precision) for name in options.models or SUITES[options.suite]]
    export_missing(models)

    # Measured before each model, because a shared machine's speed comes and goes.
    peak, races = 0.0, []
    for index, model in enumerate(models, 1):
        console.progress(f"[{index}/{len(models)}] {model.name}")
        peak = max(peak, peak_flops(host_cpu(), options.threads))
        races.append(run_race(model, engines, options.threads, options.rounds))

    console.print_conditions(models, options.threads, options.precision)
    print(f"Engines: {', '.join(f'{name} ' + (version or 'NOT INSTALLED') for name, version in versions.items())}.")
    print(f"Rounds: {options.rounds}{'' if options.rounds >= MEANINGFUL_ROUNDS else ', too few to quote'}.")
    print_results(races, engines, peak)

    failed = [race.model for race in races if OURS in engines and OURS not in race.entries]
    conditions = {"cpu": console.cpu_name(), "threads": options.threads, "versions": versions, "fma_peak": peak}
    conclude(races, failed, conditions, options.json)


if __name__ == "__main__":
    main()
