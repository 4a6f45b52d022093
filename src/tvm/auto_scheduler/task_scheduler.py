"""Shares a number of trials among tasks."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.tuning.ledger import ALONE
from tvm.auto_scheduler.measure import SCHEDULE
from tvm.auto_scheduler.measure_record import Path, fastest, key_of, read_log
from tvm.auto_scheduler.relay_integration import KernelTask, Network
from tvm.auto_scheduler.search_policy import SearchPolicy, SketchPolicy
from tvm.auto_scheduler.search_task import SearchTask, TuningOptions
from tvm.error import InvalidValue


class TaskSchedulerCallback:
    """Called around the tuning of each task. Those of a network are tuned together, under the first one's number."""

    def pre_tune(self, task_scheduler: TaskScheduler, task_id: int) -> None:
        pass

    def post_tune(self, task_scheduler: TaskScheduler, task_id: int) -> None:
        pass


class PrintTableInfo(TaskSchedulerCallback):
    def post_tune(self, task_scheduler: TaskScheduler, task_id: int) -> None:
        if task_scheduler.tune_option.verbose:
            print(f"{'task':>4} {'ms':>9} {'GFLOP/s':>9} {'trials':>6}")
            for number, task in enumerate(task_scheduler.tasks):
                seconds, trials = task_scheduler.best_costs[number], task_scheduler.task_cts[number]
                speed = max(task.compute_dag.flop_ct, 0) / max(seconds, 1e-12) / 1e9
                figures = f"{seconds * 1e3:9.3f} {speed:9.1f}" if seconds < math.inf else f"{'-':>9} {'-':>9}"
                print(f"{number:4} {figures} {trials:6}  {task.desc or task.workload_key}")


@dataclass
class LogEstimatedLatency(TaskSchedulerCallback):
    log_file: Path

    def post_tune(self, task_scheduler: TaskScheduler, task_id: int) -> None:
        seconds, latency = time.time() - task_scheduler.tic, task_scheduler.cur_score * 1e3
        with open(self.log_file, "a", encoding="utf-8") as file:
            file.write(
                f"ElapsedTime(s)\t{seconds:.0f}\tEstimatedLatency(ms)\t{latency:.3f}\tTrials\t{task_scheduler.ct}\n"
            )


class TaskScheduler:
    """A network's kernels get time by their shares of its measured profile. Other tasks get trials by their weighted
    work, or equally if the strategy is "round-robin". The settings of TVM's "gradient" change nothing."""

    tune_option: TuningOptions

    def __init__(
        self,
        tasks: Sequence[SearchTask],
        task_weights: Sequence[float] | None = None,
        objective_func: Callable[[Sequence[float]], float] | None = None,
        strategy: str = "gradient",
        load_model_file: Path | None = None,
        load_log_file: Path | None = None,
        alpha: float = 0.2,
        beta: float = 2,
        gamma: float = 0.5,
        backward_window_size: int = 3,
        callbacks: Sequence[TaskSchedulerCallback] | None = None,
    ) -> None:
        self.tasks = list(tasks)
        self.task_weights = [1.0] * len(self.tasks) if task_weights is None else list(map(float, task_weights))
        if strategy not in ("gradient", "round-robin"):
            raise InvalidValue(f'strategy must be "gradient" or "round-robin", not {strategy!r}')
        if not all(isinstance(task, SearchTask) for task in self.tasks):
            raise InvalidValue("a TaskScheduler takes SearchTasks, such as the first result of extract_tasks")
        # Programs often tune the first few tasks with the weights of all.
        if len(self.task_weights) < len(self.tasks):
            raise InvalidValue(f"there are {len(self.tasks)} tasks, but {len(self.task_weights)} weights")
        del self.task_weights[len(self.tasks) :]
        self.objective_func = objective_func or (lambda costs: float(np.dot(costs, self.task_weights)))
        self.strategy, self.load_log_file = strategy, load_log_file
        self.callbacks = [PrintTableInfo()] if callbacks is None else list(callbacks)
        self.search_policies: list[SearchPolicy] = []
        self.best_costs, self.task_cts = np.full(len(self.tasks), math.inf), [0] * len(self.tasks)
        self.ct, self.cur_score, self.tic = 0, math.inf, time.time()

    def tune(
        self,
        tune_option: TuningOptions,
        search_policy: str | Sequence[SearchPolicy] = "default",
        search_policy_params: Mapping[str, object] | None = None,
        adaptive_training: bool = False,
        per_task_early_stopping: int | None = None,
    ) -> None:
        self.tune_option, self.tic = tune_option, time.time()
        self.search_policies = self._policies(search_policy)
        groups = defaultdict[Network | int, list[int]](list)
        for number, task in enumerate(self.tasks):
            groups[task.network if isinstance(task, KernelTask) else number].append(number)
        shares = self._shares(list(groups.values()), tune_option.num_measure_trials)
        for (owner, numbers), trials in zip(groups.items(), shares, strict=True):
            policies = [self.search_policies[number] for number in numbers]
            for callback in self.callbacks:
                callback.pre_tune(self, numbers[0])
            if not isinstance(owner, Network):
                self.tasks[owner].search(tune_option, policies[0], trials)
            elif trials:
                owner.tune(policies, tune_option, trials)
            self._take_stock()
            for callback in self.callbacks:
                callback.post_tune(self, numbers[0])

    def _policies(self, given: str | Sequence[SearchPolicy]) -> list[SearchPolicy]:
        if given in ("default", "sketch.xgb", "sketch.random"):
            policies: list[SearchPolicy] = [SketchPolicy(task) for task in self.tasks]
        elif not isinstance(given, str) and len(given) == len(self.tasks):
            policies = list(given)
        else:
            raise InvalidValue(f'search_policy must be "default", or a policy for each task, not {given!r}')
        earlier = defaultdict(list)
        for record in read_log(self.load_log_file) if self.load_log_file else ():
            earlier[key_of(record)].append(record)
        for policy in policies:
            policy.records += earlier[policy.search_task.workload_key]
        return policies

    def _shares(self, groups: Sequence[Sequence[int]], trials: int) -> list[int]:
        """One for each group while they last, and the rest by weight."""
        work = [
            max(task.compute_dag.flop_ct, 1) * weight
            for task, weight in zip(self.tasks, self.task_weights, strict=True)
        ]
        weights = [sum(work[n] for n in group) if self.strategy == "gradient" else len(group) for group in groups]
        ends = np.round(np.cumsum([0, *weights]) / (sum(weights) or 1) * max(trials - len(groups), 0))
        return [int(share) + (number < trials) for number, share in enumerate(np.diff(ends))]

    def _take_stock(self) -> None:
        for number, (task, policy) in enumerate(zip(self.tasks, self.search_policies, strict=True)):
            trials = [record for record in policy.records if record.workload[0] in (SCHEDULE, ALONE)]
            best = fastest(trials, task.workload_key, None)
            self.best_costs[number] = math.inf if best is None else best.outcome.seconds
            self.task_cts[number] = sum(key_of(x) == task.workload_key and x.outcome.duration > 0 for x in trials)
        self.ct, self.cur_score = sum(self.task_cts), self.objective_func(self.best_costs.tolist())
