"""Times each step of a model, and sets it against what its device can do."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

import numpy as np

from tilewright.cli.terminal import Progress
from tilewright.cli.timing import Timing, time_runs
from tilewright.compiler import roofline
from tilewright.model import Model
from tilewright.runtime.driver.instance import Trace
from tilewright.runtime.plan import Launch, LibraryCall, Plan, Step
from tilewright.runtime.relocate import storages_of
from tilewright.runtime.sizes import evaluate_size
from tilewright.target import parse_target

_FEWEST_BYTES = 1 << 20
"""Reading less would measure the launch."""
_Visits: TypeAlias = Sequence[Mapping[str, int]]
"""The symbols at each time that a Plan is reached in one run."""


@dataclass(frozen=True)
class Roofline:
    """`gflops` is the peak for `dtype`, and `gbps` that of reading `bytes_read` over and over."""

    device: str
    dtype: str
    gflops: float
    gbps: float
    bytes_read: int

    def __str__(self) -> str:
        reading = f"{self.gbps:,.1f} GB/s in reading {self.bytes_read / 2**20:,.0f} MiB"
        return f"{self.device}: {self.gflops:,.1f} GFLOP/s in {self.dtype}, {reading}"


@dataclass(frozen=True)
class Kernel:
    """One step of the model. A copy between devices has no `device`, and so no `roofline_share` or `bound`."""

    step: int
    name: str
    nodes: tuple[str, ...]
    device: str | None
    start_ms: float
    ms: float
    flops: int
    bytes: int
    gflops: float
    gbps: float
    roofline_share: float | None
    bound: str | None


@dataclass(frozen=True)
class Profile:
    model: str
    target: str
    threads: int
    timing: Timing
    rooflines: list[Roofline]
    kernels: list[Kernel]

    @property
    def kernels_ms(self) -> float:
        return sum(kernel.ms for kernel in self.kernels)

    def part(self, ms: float) -> float:
        return ms / self.kernels_ms if ms else 0.0

    def families(self) -> dict[str, list[Kernel]]:
        """The kernels of each name, the name with the most time first."""
        named = defaultdict(list)
        for kernel in self.kernels:
            named[kernel.name].append(kernel)
        return dict(sorted(named.items(), key=lambda item: -sum(kernel.ms for kernel in item[1])))

    def as_json(self) -> dict[str, Any]:
        document = asdict(self)
        timing = document.pop("timing")
        return {**timing, "kernels_ms": self.kernels_ms, **document}


def measure(
    name: str, model: Model, timing: Timing, trace: Callable[[], Trace], runs: int | None, progress: Progress
) -> Profile:
    """`timing` is that of a whole run, and `trace` makes another like it."""
    samples = []
    progress("timing its kernels", 1, 3)
    time_runs(lambda: samples.append(trace().seconds), runs)
    milliseconds = (np.median(samples[1:], axis=0) * 1e3).tolist()
    plan, course = model._plan, trace().visits

    progress("measuring the roofline", 2, 3)
    rooflines = _rooflines(model, course)
    kernels, start = [], 0.0
    for number, (step, visits, ms) in enumerate(zip(plan.steps, course, milliseconds, strict=True)):
        if not visits:
            continue
        device = _device(plan, step)
        flops, nbytes = (sum(evaluate_size(size, each) for each in visits) for size in (step.flops, step.nbytes))
        gflops, gbps = (amount / ms / 1e6 if ms else 0.0 for amount in (flops, nbytes))
        share = bound = None
        if device:
            share, bound = max(
                (gflops / rooflines[device].gflops, "compute"), (gbps / rooflines[device].gbps, "memory")
            )
        kernels.append(
            Kernel(number, step.name, step.nodes, device, start, ms, flops, nbytes, gflops, gbps, share, bound)
        )
        start += ms
    return Profile(name, model.target, model.threads, timing, list(rooflines.values()), kernels)


def _device(plan: Plan, step: Step) -> str | None:
    for each in step.launches:
        if isinstance(each, Launch):
            return plan.kernels[each.kernel].device
        if isinstance(each, LibraryCall):
            return plan.storages[each.arrays[-1].start.storage].device
    return None


def _rooflines(model: Model, course: Sequence[_Visits]) -> dict[str, Roofline]:
    """Bandwidth is measured on as much memory as the model has on the device, so that it meets the same caches."""
    rooflines, plan, threads = {}, model._plan, model.threads
    reached = [(step, visits[-1]) for step, visits in zip(plan.steps, course, strict=True) if visits]
    sizes = {
        n: evaluate_size(plan.storages[n].nbytes, symbols) for step, symbols in reached for n in storages_of([step])
    }
    for target in map(parse_target, model.target.split(" + ")):
        device = target.kind
        steps = [step for step, _ in reached if _device(plan, step) == device]
        if not steps:
            continue
        dtype, flops = "float32", roofline.peak_flops(target, threads)
        if device != "cpu" and (narrow := _narrow_float(steps)):
            flops, dtype = max((flops, dtype), (roofline.matmul_flops(target, threads, narrow), narrow))
        footprint = sum(nbytes for n, nbytes in sizes.items() if plan.storages[n].device == device)
        nbytes = min(max(footprint, _FEWEST_BYTES), roofline.MOST_BYTES)
        bandwidth = roofline.peak_bandwidth(target, threads, nbytes)
        rooflines[device] = Roofline(device, dtype, flops / 1e9, bandwidth / 1e9, nbytes)
    return rooflines


def _narrow_float(steps: Sequence[Step]) -> str | None:
    """A type that the steps read, and that a GPU may have matrix units for."""
    dtypes = (str(port.dtype) for step in steps for port in step.reads)
    return next((dtype for dtype in dtypes if dtype in ("float16", "bfloat16")), None)
