"""The CPU behind the interface of all devices."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np

from tilewright.runtime import memory
from tilewright.runtime.cpu import host
from tilewright.runtime.cpu.program import CpuJob, CpuProgram, Scratch
from tilewright.runtime.device import Call, Device, Job, Limits, Memory, Program
from tilewright.runtime.plan import Host, Kernel


class HostDevice(Device):
    """A device whose memory is this process's."""

    def allocate(self, nbytes: int) -> Memory:
        block = memory.allocate(nbytes)
        return Memory(self, block, block.ctypes.data, nbytes)

    def write(self, destination: Memory, source: np.ndarray) -> None:
        ctypes.memmove(destination.address, source.ctypes.data, source.nbytes)

    def read(self, destination: np.ndarray, source: Memory) -> None:
        ctypes.memmove(destination.ctypes.data, source.address, destination.nbytes)

    def copy(self, destination: Memory, source: Memory) -> None:
        ctypes.memmove(destination.address, source.address, source.nbytes)

    def synchronize(self) -> None:
        pass


class CpuDevice(HostDevice):
    def __init__(self, index: int) -> None:
        super().__init__("cpu", index)
        self.limits = Limits(host.cpu_name(), host.architecture(host.triple()), 1, 1, 0, host.available_cores())

    def load(self, kernels: Sequence[Kernel], host: Host | None = None) -> Program:
        assert host is not None
        return _Program(CpuProgram(host, kernels))


def open_device(kind: str, index: int) -> Device:
    return CpuDevice(index)


class _Program(Program):
    def __init__(self, program: CpuProgram) -> None:
        self._program = program

    def job(self, calls: Sequence[Call], threads: int = 1, scratch: Scratch | None = None) -> Job:
        return CpuJob(self._program, _as_words(calls), scratch or Scratch(threads))


def _as_words(calls: Sequence[Call]) -> list[tuple[Kernel, list[int]]]:
    return [(kernel, [x.address if isinstance(x, Memory) else x for x in arguments]) for kernel, arguments in calls]
