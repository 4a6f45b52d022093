"""The tuners: each is one of Tilewright's searches over a task's configurations."""

from __future__ import annotations

import contextlib
import logging
import math
import statistics
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tilewright.tuning.guided import GuidedSearch
from tilewright.tuning.history import hardware
from tilewright.tuning.search import GeneticSearch, RandomSearch, Search
from tvm._config import require_known
from tvm.autotvm.callback import Callback
from tvm.autotvm.env import GLOBAL_SCOPE
from tvm.autotvm.measure import MeasureInput, MeasureResult, as_result, measuring
from tvm.autotvm.task.dispatcher import records_in
from tvm.autotvm.task.space import ConfigEntity
from tvm.autotvm.task.task import Task
from tvm.error import InvalidValue

_SMALLEST_BATCH = 8
_MODEL_OPTIONS = ("feature_type", "loss_type", "num_threads", "optimizer", "diversity_filter_ratio", "log_interval")
_logger = logging.getLogger("autotvm")


@contextlib.contextmanager
def _tuning() -> Iterator[None]:
    before, GLOBAL_SCOPE.in_tuning = GLOBAL_SCOPE.in_tuning, True
    try:
        yield
    finally:
        GLOBAL_SCOPE.in_tuning = before


class Tuner:
    """A subclass sets `search`, or has a `has_next`, `next_batch` and `update` of its own."""

    search: Search
    error_ct_threshold = 150

    def __init__(self, task: Task, **kwargs: Any) -> None:
        self.param = kwargs
        self.task, self.space, self.is_finished = task, task.config_space, False
        self.reset()

    def reset(self) -> None:
        self.best_config: ConfigEntity | None = None
        self.best_measure_pair: tuple[MeasureInput, MeasureResult] | None = None
        self.best_flops, self.best_iter = 0.0, 0

    def has_next(self) -> bool:
        return not self.search.is_exhausted

    def next_batch(self, batch_size: int) -> list[ConfigEntity]:
        """A model's kernel tries its default first, so that there is something to beat."""
        chosen: list[int] = []
        while proposed := self.search.propose(batch_size - len(chosen), first=[0] * self.task.is_kernel):
            chosen += filter(self.space.is_index_valid, proposed)
        return [self.space.get(index) for index in chosen]

    def update(self, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]) -> None:
        if hasattr(self, "search"):
            for each, result in zip(inputs, results, strict=True):
                self.search.learn(each.config.index, result.outcome.seconds)

    def load_history(self, data_set: Any, min_seed_records: int = 0) -> None:
        """Resumes: this task's trials on like hardware are learnt from, and are not made again."""
        space, own = self.space.native, hardware(str(self.task.target))
        for record in records_in(data_set):
            is_ours = record.workload == self.task.workload and own.is_like(hardware(record.target))
            if is_ours and (index := space.find(record.settings)) is not None and self.space.is_index_valid(index):
                self._note(MeasureInput(self.task.target, self.task, self.space.get(index)), as_result(record.outcome))

    def set_error_threshold(self, threshold: int) -> None:
        """After more failures than this in a row, there is a warning."""
        self.error_ct_threshold = threshold

    def flops_of(self, result: MeasureResult) -> float:
        return self.task.flop / max(result.outcome.seconds, 1e-12)

    def _note(self, tried: MeasureInput, result: MeasureResult) -> bool:
        """Whether it is the best so far."""
        self.update([tried], [result])
        is_best = result.outcome.seconds < (
            self.best_measure_pair[1].outcome.seconds if self.best_measure_pair else math.inf
        )
        if is_best:
            self.best_config, self.best_measure_pair = tried.config, (tried, result)
            self.best_flops = self.flops_of(result)
        return is_best

    def tune(
        self,
        n_trial: int,
        measure_option: Mapping[str, Any],
        early_stopping: int | None = None,
        callbacks: Iterable[Callback] = (),
        si_prefix: str = "G",
    ) -> None:
        """Makes `n_trial` trials, or stops once `early_stopping` in a row have brought no gain."""
        callbacks, done, failures = list(callbacks), 0, Counter[str]()
        failed_in_a_row = 0
        self.best_iter, self.is_finished = 0, n_trial < 1 or not self.has_next()
        if self.is_finished:
            return
        with _tuning(), measuring(self.task, measure_option) as (measure, builders):
            size = max(builders, _SMALLEST_BATCH)
            while not self.is_finished and (configs := self.next_batch(min(size, n_trial - done))):
                for config, result in zip(configs, measure(configs), strict=True):
                    tried = MeasureInput(self.task.target, self.task, config)
                    if self._note(tried, result):
                        self.best_iter = done
                    if result.error_no:
                        failures[str(result.costs[0])] += 1
                    failed_in_a_row = failed_in_a_row + 1 if result.error_no else 0
                    if failed_in_a_row == self.error_ct_threshold + 1:
                        _logger.warning(
                            "%d trials in a row have failed, the last with: %s", failed_in_a_row, result.costs
                        )
                    is_stale = bool(early_stopping and done - self.best_iter >= early_stopping)
                    done += 1
                    self.is_finished = is_stale or done >= n_trial or (config is configs[-1] and not self.has_next())
                    for callback in callbacks:
                        callback(self, [tried], [result])
                    speeds = self.flops_of(result) / 1e9, self.best_flops / 1e9
                    _logger.debug("trial %d: %.2f GFLOPS (best %.2f) %s %s", done, *speeds, result, config)
                    if self.is_finished:
                        break
        if failures and self.best_config is None:
            reason = failures.most_common(1)[0][0]
            warnings.warn(f"all {done} trials of {self.task.name} failed, most often with: {reason}", stacklevel=2)


def _within(task: Task, range_idx: Sequence[int] | None) -> range | None:
    if range_idx is None:
        return None
    first, last = range_idx
    size = task.config_space.native.size
    if not 0 <= first <= last <= size:
        raise InvalidValue(f"range_idx must be a first and a last index below {size}, not {range_idx}")
    return range(first, min(last + 1, size))


class IndexBaseTuner(Tuner):
    """It goes through the indices in `range_idx`, or all."""

    def __init__(self, task: Task, range_idx: Sequence[int] | None = None) -> None:
        super().__init__(task)
        self.search = Search(self.space.native, within=_within(task, range_idx))


class GridSearchTuner(IndexBaseTuner):
    pass


class RandomTuner(IndexBaseTuner):
    def __init__(self, task: Task, range_idx: Sequence[int] | None = None, *, seed: int | None = None) -> None:
        super().__init__(task)
        self.search = RandomSearch(self.space.native, seed, _within(task, range_idx))


class GATuner(Tuner):
    """The whole population is the fastest so far, so `elite_num` changes nothing."""

    def __init__(
        self,
        task: Task,
        pop_size: int = 100,
        elite_num: int = 3,
        mutation_prob: float = 0.1,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(task)
        self.search = GeneticSearch(self.space.native, seed, pop_size, mutation_prob)


class DropletTuner(Tuner):
    """From `start_position`, it tries the neighbours of the fastest so far, and stops when none is faster.

    A neighbour counts as faster if chance would explain its lead with a probability below `pvalue`.
    """

    def __init__(self, task: Task, start_position: Sequence[int] | None = None, pvalue: float = 0.05) -> None:
        super().__init__(task)
        self.pvalue, self._costs = pvalue, dict[int, Sequence[float]]()
        self._centre = self.space.knob2point(start_position or [0] * len(self.space.dims))

    def _untried(self) -> list[int]:
        digits = self.space.point2knob(self._centre)
        steps = [(n, digit + step) for n, digit in enumerate(digits) for step in (1, -1)]
        moves = [[*digits[:n], digit, *digits[n + 1 :]] for n, digit in steps if 0 <= digit < self.space.dims[n]]
        around = [self._centre, *map(self.space.knob2point, moves)]
        return [index for index in around if index not in self._costs and self.space.is_index_valid(index)]

    def has_next(self) -> bool:
        return bool(self._untried())

    def next_batch(self, batch_size: int) -> list[ConfigEntity]:
        return [self.space.get(index) for index in self._untried()[:batch_size]]

    def update(self, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]) -> None:
        for each, result in zip(inputs, results, strict=True):
            self._costs[each.config.index] = costs = result.outcome.costs
            if _is_faster(costs, self._costs.get(self._centre, ()), self.pvalue):
                self._centre = each.config.index


def _is_faster(costs: Sequence[float], others: Sequence[float], pvalue: float) -> bool:
    """A failure has no costs."""
    if not (costs and others):
        return bool(costs)
    noise = math.sqrt(sum(statistics.pvariance(each) / len(each) for each in (costs, others)))
    return statistics.fmean(others) - statistics.fmean(costs) > noise * statistics.NormalDist().inv_cdf(1 - pvalue)


class XGBTuner(Tuner):
    """The first `plan_size` trials, but 32 at most, are random. TVM's options for its own model change nothing."""

    def __init__(self, task: Task, plan_size: int = 64, *hints: Any, seed: int | None = None, **more: Any) -> None:
        super().__init__(task)
        require_known(more, _MODEL_OPTIONS, "XGBTuner")
        self.search = GuidedSearch(self.space.native, seed, min(plan_size, 32))
