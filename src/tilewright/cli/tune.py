"""The command `tune`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

from tilewright import tuner
from tilewright.api import read_model
from tilewright.cli import arrays
from tilewright.cli.commands import SAVED_SUFFIX, Settings
from tilewright.cli.terminal import brief_target, progress_bar, report
from tilewright.errors import Error
from tilewright.model import TensorSpec
from tilewright.remote_tuning import remote_stations
from tilewright.tuning.report import Tuning

_MOST_LINES = 10


def tune(
    path: Path,
    input_files: list[str],
    settings: Settings,
    *,
    budget: str,
    trials: int | None,
    cluster: str | None,
    as_json: bool,
) -> None:
    if path.suffix.lower() == SAVED_SUFFIX:
        raise Error(f"{path} is already compiled: tune its ONNX file.")
    if cluster is not None and settings.remote:
        raise Error("trials run either on a --cluster or on a --remote server, not on both.")
    given, graph = arrays.read_inputs(input_files), read_model(path, settings.shapes or None)
    inputs = arrays.name_inputs(given, [TensorSpec(x.name, x.dtype, ()) for x in graph.inputs])
    if settings.remote:
        stations = remote_stations(settings.remote, settings.target, settings.threads)
    else:
        stations = tuner.open_stations(settings.target or "cpu", settings.threads, cluster)
    log, precision = tuner.log_path(path, settings.log), settings.precision or "float32"
    try:
        with progress_bar("starting") as progress:
            result = tuner.tune_on(stations, lambda: graph, log, budget, precision, inputs, trials, progress)
    except KeyboardInterrupt:
        raise Error(f"stopped. {log} keeps the finished trials, and the same command resumes.") from None
    report(_lines(result), asdict(result), as_json)


def _lines(result: Tuning) -> list[tuple[str, str]]:
    where = f" on {result.devices} devices" * (result.devices > 1)
    lines = [
        ("target", brief_target(result.target, result.threads)),
        ("tried", f"{result.trials} candidates of {result.kernels} kernels in {result.seconds:.0f} s{where}"),
        *(("failed", f"{count}: {reason}") for reason, count in list(result.failures.items())[:_MOST_LINES]),
        *(("faster", str(change)) for change in result.changes[:_MOST_LINES]),
    ]
    if len(result.changes) > _MOST_LINES:
        lines.append(("faster", f"and {len(result.changes) - _MOST_LINES} more, which --json lists"))
    if 0 < result.trials < result.kernels:
        lines.append(("note", "there were fewer trials than kernels; the same command goes on from here"))
    gain = f"{result.default_ms / result.speedup:.3f} ms tuned: {result.speedup - 1:.1%} faster"
    verdict = gain if result.changes else "and nothing beat that by more than the noise"
    return [*lines, ("time", f"{result.default_ms:.3f} ms untuned, {verdict}"), ("log", result.log)]
