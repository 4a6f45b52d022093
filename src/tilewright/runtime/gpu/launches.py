"""What the jobs of all GPUs have in common: checking launches against the device, faults, and timing."""

from __future__ import annotations

import abc
import array
import copy
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.device import (
    Argument,
    Call,
    Device,
    Download,
    Geometry,
    Job,
    Limits,
    Memory,
    Program,
    StrayAccess,
    download,
)
from tilewright.runtime.plan import Kernel


class DriverError(Error):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Allocation:
    """A handle, whose end frees a device's memory."""


class Launcher(abc.ABC):
    """One kernel with its geometry and arguments."""

    @abc.abstractmethod
    def set(self, position: int, argument: Argument) -> None: ...

    @abc.abstractmethod
    def launch(self) -> None: ...


class Parameters:
    """Arguments as CUDA and HIP take them: an array of pointers to the values, and then to any `structures`."""

    def __init__(self, arguments: Sequence[Argument], structures: Sequence[int] = ()) -> None:
        self._words = array.array("Q", [x.address if isinstance(x, Memory) else x % 2**64 for x in arguments])
        first = self._words.buffer_info()[0]
        self._pointers = array.array("Q", [*range(first, first + 8 * len(arguments), 8), *structures])
        self.address = self._pointers.buffer_info()[0]

    def set(self, position: int, argument: Argument) -> None:
        self._words[position] = argument.address if isinstance(argument, Memory) else argument % 2**64


class GpuProgram(Program):
    def __init__(self, device: Device, kernels: Sequence[Kernel]) -> None:
        self.device = device
        for kernel in kernels:
            if kernel.device != device.kind:
                raise Error(f"a kernel that was compiled for {kernel.device} can't run on {device}")

    @abc.abstractmethod
    def launcher(self, kernel: Kernel, geometry: Geometry, arguments: Sequence[Argument]) -> Launcher: ...

    def limits(self, kernel: Kernel) -> Limits:
        return self.device.limits

    def job(self, calls: Sequence[Call]) -> Job:
        return GpuJob(self, calls)


class GpuJob(Job):
    def __init__(self, program: GpuProgram, calls: Sequence[Call]) -> None:
        self._program, self._device = program, program.device
        self._kernels = [call.kernel for call in calls]
        self._faults: Memory | None = None
        if any(kernel.checks_indices for kernel in self._kernels):
            self._faults = self._device.allocate(4 * len(calls))
            self._device.write(self._faults, np.zeros(len(calls), np.int32))
        self._allowed: list[Geometry | None] = [None] * len(calls)  # the latest that passed the device's limits
        self._prepare(call[1:] for call in calls)

    def refitted(self, calls: Sequence[Call]) -> GpuJob:
        other = copy.copy(self)
        other._prepare(call[1:] for call in calls)
        return other

    def _prepare(self, launches: Iterable[tuple[Geometry, Sequence[Argument]]]) -> None:
        self._launchers: dict[int, Launcher] = {}
        for number, (kernel, (geometry, arguments)) in enumerate(zip(self._kernels, launches, strict=True)):
            if min(geometry.grid + geometry.block) <= 0:
                continue
            fault = [self._faults.view(4 * number, 4)] if self._faults and kernel.checks_indices else []
            if geometry != self._allowed[number]:
                limits = self._program.limits(kernel)
                _check_limits(self._device, limits, geometry, kernel.shared_bytes, len(arguments) + len(fault))
                self._allowed[number] = geometry
            for position, argument in enumerate(arguments):
                if isinstance(argument, Memory):
                    self._check_memory(kernel, position, argument)
            self._launchers[number] = self._program.launcher(kernel, geometry, [*arguments, *fault])

    def _check_memory(self, kernel: Kernel, position: int, memory: Memory) -> None:
        if memory.device is not self._device:
            raise Error(f"argument {position + 1} of a kernel on {self._device} is on {memory.device}")
        if memory.address % kernel.alignments[position]:
            raise Error(
                f"argument {position + 1} of a kernel must start at a multiple of {kernel.alignments[position]} bytes; "
                "copy it to an array of its own"
            )

    def point(self, launch: int, position: int, memory: Memory) -> None:
        if launch in self._launchers:
            self._check_memory(self._kernels[launch], position, memory)
            self._launchers[launch].set(position, memory)

    def run(self, results: Sequence[Download] = ()) -> int | None:
        self._start()
        return self._finish(results)

    def start(self, results: Sequence[Download]) -> Callable[[], int | None]:
        self._start()
        flags = np.zeros(len(self._kernels), np.int32)
        wait = self._device.read_later([*results, Download(flags, self._faults)] if self._faults else results)

        def finish() -> int | None:
            wait()
            return self._first_fault(flags)

        return finish

    def _start(self) -> None:
        for launcher in self._launchers.values():
            launcher.launch()

    def time(self) -> list[float]:
        seconds = [0.0] * len(self._kernels)
        for number, launcher in self._launchers.items():
            seconds[number] = self._device.time(launcher.launch)
        self._finish(())
        return seconds

    def _finish(self, results: Sequence[Download]) -> int | None:
        if self._faults is None:
            if results:
                download(results)
            return None
        flags = np.empty(len(self._kernels), np.int32)
        download([*results, Download(flags, self._faults)])
        return self._first_fault(flags)

    def _first_fault(self, flags: np.ndarray) -> int | None:
        if self._faults is None or not np.count_nonzero(flags):  # much quicker than any()
            return None
        self._device.write(self._faults, np.zeros_like(flags))
        faulted = int(np.flatnonzero(flags)[0])
        if flags[faulted] > 1:
            raise StrayAccess(faulted, self._kernels[faulted], int(flags[faulted]))
        return faulted


def _check_limits(device: Device, limits: Limits, geometry: Geometry, static_bytes: int, arguments: int) -> None:
    demands = [
        (math.prod(geometry.block), limits.max_threads, "threads in a block"),
        *zip(geometry.block, limits.max_block, (f"threads along threadIdx.{axis}" for axis in "xyz"), strict=True),
        *zip(geometry.grid, limits.max_grid, (f"blocks along blockIdx.{axis}" for axis in "xyz"), strict=True),
        (geometry.shared_bytes + static_bytes, limits.max_shared_bytes, "bytes of shared memory"),
        (arguments, limits.max_arguments, "arguments"),
    ]
    for wanted, most, what in demands:
        if wanted > most:
            raise Error(f"a kernel needs {wanted:,} {what}, but {device} ({limits.name}) allows {most:,}")


def out_of_memory(device: Device, nbytes: int) -> Error:
    return Error(f"out of memory: can't allocate {nbytes / 2**20:,.0f} MiB on {device}")


def missing_index(count: int, what: str) -> Error:
    return Error(f"this machine has {count or 'no'} {what}{'s' * (count != 1)}")
