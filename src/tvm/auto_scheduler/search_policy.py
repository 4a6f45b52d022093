"""Policies: what a search starts from."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from tilewright.tuning.log import Record
from tvm.auto_scheduler.cost_model import CostModel
from tvm.auto_scheduler.measure_record import read_log
from tvm.error import InvalidValue

if TYPE_CHECKING:
    from tvm.auto_scheduler.search_task import SearchTask


@dataclass
class PreloadMeasuredStates:
    filename: str | os.PathLike[str]


@dataclass
class PreloadCustomSketchRule:
    """A rule transforms TVM's own states, so it is not used. The generated schedules compute the same."""

    PASS, APPLY, APPLY_AND_SKIP_REST = range(3)

    meet_condition_func: Callable[..., int]
    apply_func: Callable[..., object]
    rule_name: str = "CustomSketchRule"


SearchCallback = PreloadMeasuredStates | PreloadCustomSketchRule


class SearchPolicy:
    most_trials: ClassVar[int | None] = None

    def __init__(self, task: SearchTask, init_search_callbacks: Sequence[SearchCallback] | None = None) -> None:
        self.search_task, self.records = task, list[Record]()
        for callback in init_search_callbacks or ():
            if isinstance(callback, PreloadMeasuredStates):
                self.records += read_log(callback.filename)
            elif isinstance(callback, PreloadCustomSketchRule):
                warnings.warn(
                    f"the sketch rule {callback.rule_name!r} is not used: Tilewright has its own", stacklevel=3
                )
            else:
                raise InvalidValue(f"a policy's callbacks are such as PreloadMeasuredStates(log), not {callback!r}")

    def set_verbose(self, verbose: int) -> None:
        """The options of `tune` say what is printed."""


class EmptyPolicy(SearchPolicy):
    """Measures the first candidate only."""

    most_trials = 1


class SketchPolicy(SearchPolicy):
    """`params` and `seed` steer TVM's own evolution, and change nothing."""

    DEFAULT_PARAMS: ClassVar[dict[str, object]] = {}

    def __init__(
        self,
        task: SearchTask,
        program_cost_model: CostModel | None = None,
        params: Mapping[str, object] | None = None,
        seed: int | None = None,
        verbose: int = 1,
        init_search_callbacks: Sequence[SearchCallback] | None = None,
    ) -> None:
        super().__init__(task, init_search_callbacks)
        if program_cost_model is not None:
            self.records += program_cost_model.records
