"""From a user's model to a log of the kernels that are fastest for it."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import onnx

from tilewright.api import read_model
from tilewright.compiler.flow import compile_model
from tilewright.compiler.stages import Progress
from tilewright.errors import Error
from tilewright.files import as_path
from tilewright.graph import Graph
from tilewright.graph.nodes import typical
from tilewright.ir.shapes import size_vars
from tilewright.options import Options, parse_precision
from tilewright.runtime.cpu.host import thread_count
from tilewright.target import parse_target
from tilewright.target.placement import Placement
from tilewright.tuning.campaign import BUILD_SECONDS, Campaign
from tilewright.tuning.cluster import cluster_stations
from tilewright.tuning.excerpt import Excerpt
from tilewright.tuning.ledger import Ledger
from tilewright.tuning.measure import Builders
from tilewright.tuning.report import Tuning
from tilewright.tuning.stations import LocalStation, Stations

if TYPE_CHECKING:
    import torch

_UNITS = {"h": 3600, "m": 60, "min": 60, "s": 1}
_PART = r"(\d+\.?\d*|\.\d+)\s*(h|min|m|s)\s*"


def tune(
    model: str | os.PathLike[str] | onnx.ModelProto | torch.nn.Module | torch.export.ExportedProgram,
    target: str = "cpu",
    *,
    budget: str | float = "5m",
    log: str | os.PathLike[str] | None = None,
    example_inputs: Any = None,
    threads: int | None = None,
    shapes: Mapping[str, Sequence[int | str | None]] | None = None,
    precision: str = "float32",
    inputs: Mapping[str, Any] | None = None,
    trials: int | None = None,
    cluster: str | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> Tuning:
    """Measures other candidates for a model's kernels, and logs those that make it faster, for `compile(log=...)`.

    `budget` is in seconds, or such as "90s", "5m" or "1h30m". `trials` ends it sooner, after so many candidates.
    `log` is added to, and what it holds is not measured again. By default it is beside the model, as NAME.tune.log.
    `inputs` are made up if they aren't given, at typical values of any symbolic sizes.
    `cluster` is the address of a Ray cluster, whose devices then run the trials.
    `progress` is told what is going on, the seconds so far, and the budget. The other options are those of `compile`.
    """
    read, stations = (
        functools.partial(read_model, model, shapes, example_inputs),
        open_stations(target, threads, cluster),
    )
    return tune_on(stations, read, log_path(model, log), budget, precision, inputs, trials, progress)


def tune_on(
    opened: AbstractContextManager[Stations],
    read: Callable[[], Graph],
    log: str,
    budget: str | float,
    precision: str = "float32",
    inputs: Mapping[str, Any] | None = None,
    trials: int | None = None,
    progress: Progress | None = None,
    start: int = 0,
) -> Tuning:
    """With a `start` of -1, each kernel starts from the candidate that is predicted to be slowest."""
    seconds = parse_budget(budget)
    if trials is not None and (isinstance(trials, bool) or not isinstance(trials, int) or trials < 1):
        raise Error(f"trials must be a positive whole number, not {trials!r}")
    if not isinstance(inputs or {}, Mapping):
        raise Error(f"inputs must map names to arrays, not be a {type(inputs).__name__}")
    graph, ledger = read(), Ledger(log)
    sizes = {symbol.name: typical(symbol) for symbol in size_vars(size for x in graph.inputs for size in x.shape)}
    with opened as stations, contextlib.closing(Builders(None, BUILD_SECONDS, [Excerpt.__module__])) as builders:
        target, narrow = parse_precision(precision, stations.target)
        campaign = Campaign(
            lambda choices: compile_model(
                graph, Options(Placement.on(target), stations.threads, narrow=narrow), choices=choices
            ),
            stations,
            builders,
            ledger,
            progress or (lambda stage, done, total: None),
            seconds,
            trials or math.inf,
            start,
        )
        return campaign.run(inputs or {}, sizes)


@contextlib.contextmanager
def open_stations(target: str, threads: int | None, cluster: str | None = None) -> Iterator[Stations]:
    count = thread_count(threads)
    if cluster is not None:
        with cluster_stations(cluster, target, threads) as stations:
            yield stations
    else:
        parsed = parse_target(target)
        with contextlib.closing(Stations([LocalStation(parsed)], parsed, count)) as stations:
            yield stations


def log_path(model: Any, log: str | os.PathLike[str] | None) -> str:
    if log is not None:
        return as_path(log)
    if not isinstance(model, str | os.PathLike):
        raise Error("the model is not a file that a log could lie beside, so name one with log=")
    return f"{os.path.splitext(as_path(model))[0]}.tune.log"


def parse_budget(budget: object) -> float:
    text = str(budget).strip().lower()
    seconds = math.nan
    if re.fullmatch(f"({_PART})+", text):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))
    with contextlib.suppress(ValueError):
        seconds = float(text)
    if not 0 < seconds < math.inf:
        raise Error(f"the budget must be a time such as 90s, 5m or 1h30m, not {budget!r}")
    return seconds
