"""The tasks of a network: its kernels that have several candidates. They are tuned by the tuner of models."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

from tilewright.compiler.choices import Choices, Site
from tilewright.compiler.flow import compile_model
from tilewright.compiler.work import flops
from tilewright.files import atomic_write, scratch_folder
from tilewright.graph import Graph
from tilewright.graph.dependence import is_straight
from tilewright.graph.nodes import typical
from tilewright.ir.shapes import size_vars
from tilewright.options import Options
from tilewright.runtime.cpu.host import thread_count
from tilewright.runtime.plan import Plan
from tilewright.tuning import log
from tilewright.tuning.campaign import BUILD_SECONDS, Campaign
from tilewright.tuning.excerpt import Excerpt
from tilewright.tuning.ledger import Ledger, LoggedChoices
from tilewright.tuning.measure import Builders
from tilewright.tuning.report import Tuning
from tvm._graph.build import placement_for
from tvm._postproc import registered_callbacks
from tvm.auto_scheduler.measure_record import Path, RecordToFile, kernel_key, key_of
from tvm.auto_scheduler.search_policy import SearchPolicy
from tvm.auto_scheduler.search_task import HardwareParams, SearchTask, TuningOptions
from tvm.error import InvalidValue, refuse_options
from tvm.ir import IRModule
from tvm.relay import Function
from tvm.relay.backend._compile import fallback_device
from tvm.relay.build_module import lowered
from tvm.runtime.threads import requested_threads
from tvm.target import Target
from tvm.transform import PassContext

_SECONDS_A_TRIAL = 10
"""The tuner plans by time. This is ample, so that the number of trials ends it."""


@dataclass(frozen=True, eq=False)
class Network:
    graph: Graph
    options: Options

    def compile(self, choices: Choices) -> Plan:
        with registered_callbacks():
            return compile_model(self.graph, self.options, choices=choices)

    def tune(self, policies: Sequence[SearchPolicy], options: TuningOptions, trials: int) -> Tuning:
        """The policies' tasks are some of its kernels. Their records are resumed from, as are those in the log."""
        by_key = {policy.search_task.workload_key: policy for policy in policies}
        sites = [policy.search_task.site for policy in policies if isinstance(policy.search_task, KernelTask)]
        file = next((each for each in options.measure_callbacks if isinstance(each, RecordToFile)), None)

        def report(records: Sequence[log.Record]) -> None:
            for record in records:
                by_key[key_of(record)].records.append(record)
                options.report(by_key[key_of(record)], record, skipping=file)

        def progress(text: str, seconds: int, budget: int) -> None:
            if options.verbose:
                print(f"\r{text.rpartition(',')[0]}, {seconds} s".ljust(80), end="", flush=True)

        with contextlib.ExitStack() as stack:
            path = os.fspath(file.filename) if file else os.path.join(stack.enter_context(scratch_folder()), "log")
            ledger = Ledger(path, report)
            ledger.adopt(each for key, policy in by_key.items() for each in policy.records if key_of(each) == key)
            stations = stack.enter_context(options.runner.stations(sites[0].target))
            builders = Builders(options.builder.n_parallel, BUILD_SECONDS, [Excerpt.__module__])
            stack.callback(builders.close)
            budget, keys = (1 + trials) * _SECONDS_A_TRIAL, {site.key for site in sites}
            campaign = Campaign(self.compile, stations, builders, ledger, progress, budget, trials, only=keys)
            symbols = size_vars(size for value in self.graph.inputs for size in value.shape)
            result = campaign.run({}, {symbol.name: typical(symbol) for symbol in symbols})
        if options.verbose:
            tuned = f"{result.default_ms / result.speedup:.3f} ms tuned"
            print(f"\r{result.trials} trials: {result.default_ms:.3f} ms untuned, {tuned}".ljust(80))
        return result


@dataclass(frozen=True)
class KernelDAG:
    """What a kernel's task has for its `compute_dag`."""

    text: str
    flop_ct: float

    def __str__(self) -> str:
        return self.text


class KernelTask(SearchTask):
    compute_dag: KernelDAG  # type: ignore[assignment]

    def __init__(self, network: Network, site: Site, target: Target, hardware_params: HardwareParams | None) -> None:
        operators = [node.op.name for node in site.group.nodes]
        self._describe(kernel_key(site.key), target, hardware_params, "_".join(["fused", *operators]))
        self.network, self.site = network, site
        text = f"{' -> '.join(operators)}: {site.key.shapes}, with {len(site.candidates)} candidates\n"
        self.compute_dag = KernelDAG(text, float(typical(flops(site.group))))

    def search(self, options: TuningOptions, policy: SearchPolicy, trials: int) -> None:
        if trials:
            self.network.tune([policy], options, trials)

    def apply_best(
        self, log_file: Path, include_compatible: bool = False, layout_rewrite_option: int | None = None
    ) -> NoReturn:
        raise InvalidValue("a network's kernel has no schedule; build the network inside `with ApplyHistoryBest(log)`")

    def __reduce__(self) -> NoReturn:
        raise InvalidValue("a network's tasks can't be pickled; call extract_tasks again, which takes one compilation")

    def print_best(self, log_file: Path, print_mode: str = "schedule") -> str:
        """The settings of the candidate that the log gives it."""
        return f"# {LoggedChoices(log.read(log_file)).by_key.get(self.site.key) or self.site.candidates[0]}\n"


def extract_tasks(
    mod: IRModule | Function,
    params: Mapping[str, object] | None,
    target: Target | str,
    target_host: Target | str | None = None,
    hardware_params: HardwareParams | None = None,
    include_simple_tasks: bool = False,
    dump_workload_to_dag_log: Path | None = None,
    opt_level: int = 3,
    other_targets: Sequence[Target] | None = None,
) -> tuple[list[SearchTask], list[int]]:
    """The tasks in the network's order, and how often each occurs. A simple operator has nothing to choose from."""
    refuse_options("extract_tasks", other_targets=other_targets)
    classic = Target(target, target_host)
    graph, devices = lowered(mod, classic, params)
    placement = placement_for(classic, None, devices, fallback_device(PassContext.current()))
    options = Options(placement, thread_count(requested_threads()), opt_level, late_weights=is_straight(graph))
    network, choices = Network(graph, options), Choices()
    network.compile(choices)
    sites = [site for site in choices.sites.values() if len(site.candidates) > 1]
    tasks: list[SearchTask] = [KernelTask(network, site, classic, hardware_params) for site in sites]
    if dump_workload_to_dag_log is not None:
        with atomic_write(dump_workload_to_dag_log) as file:
            file.write(json.dumps({task.workload_key: str(task.compute_dag) for task in tasks}).encode())
    return tasks, [len(site.steps) for site in sites]


def is_auto_scheduler_enabled() -> bool:
    return bool(PassContext.current().config.get("relay.backend.use_auto_scheduler"))
