"""The CPU behind the interface of all devices."""

from __future__ import annotations

import ctypes

import numpy as np

from tilewright.runtime import memory
from tilewright.runtime.cpu import host
from tilewright.runtime.device import Device, Limits, Memory, host_address


class HostDevice(Device):
    """A device whose memory is this process's."""

    def allocate(self, nbytes: int) -> Memory:
        block = memory.allocate(nbytes)
        return Memory(self, block, block.ctypes.data, nbytes)

    def write(self, destination: Memory, source: np.ndarray) -> None:
        ctypes.memmove(destination.address, source.ctypes.data, source.nbytes)

    def read(self, destination: np.ndarray, source: Memory) -> None:
        ctypes.memmove(host_address(destination), source.address, destination.nbytes)

    def copy(self, destination: Memory, source: Memory) -> None:
        ctypes.memmove(destination.address, source.address, source.nbytes)

    def synchronize(self) -> None:
        pass


class CpuDevice(HostDevice):
    def __init__(self, index: int) -> None:
        super().__init__("cpu", index)
        self.limits = Limits(host.cpu_name(), host.architecture(host.triple()), 1, 1, 0, host.available_cores())

    def reserve(self, nbytes: int) -> Memory:
        block = memory.allocate(nbytes, is_sparse=True)
        return Memory(self, block, block.ctypes.data, nbytes)


def open_device(kind: str, index: int) -> Device:
    return CpuDevice(index)
