"""Kernels loaded on the CPU, and sequences of their launches that run in one native call."""

from __future__ import annotations

import copy
import ctypes
import itertools
from collections.abc import Sequence

import numpy as np

from tilewright.runtime import memory
from tilewright.runtime.cpu import host, layout
from tilewright.runtime.cpu.loader import Library
from tilewright.runtime.cpu.pool import pools
from tilewright.runtime.device import Job, Memory, StrayAccess
from tilewright.runtime.plan import Host, Kernel


class CpuProgram:
    def __init__(self, required: Host, kernels: Sequence[Kernel]) -> None:
        host.require(required.triple, required.features)
        self.pools = pools(required.pool)
        codes = {kernel.name: kernel.code for kernel in kernels}
        self.library = Library(codes.values(), codes) if codes else None

    def address(self, kernel: Kernel) -> int:
        assert self.library is not None
        return self.library.address(kernel.name)


class Scratch:
    """Memory for each thread. It only grows, so jobs that never run at once can share it."""

    def __init__(self, threads: int) -> None:
        self.threads, self.stride, self.address = threads, 0, 0

    def reserve(self, nbytes: int) -> None:
        if nbytes > self.stride:
            stride = memory.align(nbytes, 4096)
            self._block = memory.allocate(stride * self.threads)
            self.stride, self.address = stride, self._block.ctypes.data


class CpuJob(Job):
    """Launches, each a kernel with its arguments as 64-bit words. One thread at a time may run a job."""

    def __init__(self, program: CpuProgram, launches: Sequence[tuple[Kernel, Sequence[int]]], scratch: Scratch) -> None:
        self._program, self._scratch = program, scratch
        self._starts = [0, *itertools.accumulate(1 + len(values) for _, values in launches)]
        self._checked = {number: kernel for number, (kernel, _) in enumerate(launches) if kernel.checks_indices}
        self.arguments = _words([word for _, values in launches for word in (0, *values)])
        rows: list[int] = []
        for (kernel, values), start in zip(launches, self._starts, strict=False):
            tasks = max(0, kernel.evaluate(kernel.grid[0], values))
            rows += (program.address(kernel), ctypes.addressof(self.arguments) + 8 * start, tasks)
            scratch.reserve(kernel.evaluate(kernel.scratch_bytes, values) if tasks else 0)
        self._table = _words(rows)
        self._job = _words([0] * layout.JOB_WORDS)
        self._job[layout.JOB_LAUNCHES], self._job[layout.JOB_COUNT] = ctypes.addressof(self._table), len(launches)
        self._address = ctypes.addressof(self._job)

    def with_arguments(self, words: np.ndarray, tasks: np.ndarray, scratch_bytes: int) -> CpuJob:
        """The same kernels with other `arguments`, and so many tasks each."""
        other = copy.copy(self)
        other.arguments = type(self.arguments).from_buffer_copy(words.data)
        other._table, other._job = (type(old).from_buffer_copy(old) for old in (self._table, self._job))
        rows = np.frombuffer(memoryview(other._table), np.int64).reshape(-1, layout.LAUNCH_WORDS)
        rows[:, layout.LAUNCH_ARGUMENTS] += ctypes.addressof(other.arguments) - ctypes.addressof(self.arguments)
        rows[:, layout.LAUNCH_TASKS] = tasks
        other._job[layout.JOB_LAUNCHES], other._address = ctypes.addressof(other._table), ctypes.addressof(other._job)
        self._scratch.reserve(scratch_bytes)
        return other

    def point(self, launch: int, position: int, memory: Memory) -> None:
        self.arguments[self._starts[launch] + 1 + position] = memory.address

    def run(self) -> int | None:
        """Runs all launches. Gives the number of the first that met an index out of range, if any did."""
        job, scratch = self._job, self._scratch
        job[layout.JOB_SCRATCH], job[layout.JOB_SCRATCH_STRIDE] = scratch.address, scratch.stride
        self._program.pools.run(scratch.threads, self._address)
        faulted, word = None, 0
        for launch in reversed(self._checked):
            if self.arguments[self._starts[launch]]:
                faulted, word = launch, self.arguments[self._starts[launch]]
                self.arguments[self._starts[launch]] = 0
        if faulted is not None and word > 1:
            raise StrayAccess(faulted, self._checked[faulted], word)
        return faulted

    def time(self) -> list[float]:
        """Runs all launches, and gives the seconds that each took."""
        stamps = (ctypes.c_long * (2 * len(self._starts)))()
        self._job[layout.JOB_TIMES] = ctypes.addressof(stamps)
        try:
            self.run()
        finally:
            self._job[layout.JOB_TIMES] = 0
        nanoseconds = [stamps[n] * 10**9 + stamps[n + 1] for n in range(0, len(stamps), 2)]
        return [(end - start) * 1e-9 for start, end in itertools.pairwise(nanoseconds)]


def _words(values: Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(values))(*values)
