"""Small copies between the host and an NVIDIA GPU, through page-locked memory.

The driver waits for the stream at each copy from or to ordinary memory, which a decoder would pay for each input.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from tilewright.runtime.device import Download, Memory, host_address
from tilewright.runtime.memory import align

if TYPE_CHECKING:
    from tilewright.runtime.gpu.cuda import CudaDevice

LARGEST_STAGED = 64 << 10
UNTIMED_EVENT = 2
_RING_BYTES = 1 << 20
_Staged: TypeAlias = tuple[np.ndarray, int]
"""Where a download is to go, and where it arrives."""


class Staging:
    """Writes go round a ring, and wait only at its end. Each reader borrows a block. None is ever freed."""

    def __init__(self, device: CudaDevice) -> None:
        self._device, self._lock = device, threading.Lock()
        self._start = self._used = 0
        self._idle_blocks: list[int] = []
        self._events: dict[int, object] = {}

    def write(self, destination: Memory, source: np.ndarray) -> None:
        device = self._device
        with device.current(), self._lock:
            place = self._reserve(source.nbytes)
            ctypes.memmove(place, host_address(source), source.nbytes)
            device.checked("cuMemcpyHtoDAsync", destination.address, place, source.nbytes, device.stream)

    def read_all(self, downloads: Sequence[Download]) -> None:
        device = self._device
        with device.current():
            block, staged = self._start_reading(downloads)
            device.checked("cuStreamSynchronize", device.stream)
        self._deliver(block, staged)

    def read_later(self, downloads: Sequence[Download]) -> Callable[[], None]:
        """The function must be called once, or the block is never used again."""
        device = self._device
        with device.current():
            block, staged = self._start_reading(downloads)
            if block not in self._events:
                self._events[block] = device.checked("cuEventCreate", UNTIMED_EVENT)
            device.checked("cuEventRecord", self._events[block], device.stream)

        def wait() -> None:
            device.call("cuEventSynchronize", self._events[block])
            self._deliver(block, staged)

        return wait

    def _start_reading(self, downloads: Sequence[Download]) -> tuple[int, list[_Staged]]:
        """Those that fit a block are started first, so that they are done when the wait for the others ends."""
        device, staged, direct = self._device, [], []
        place = block = self._borrow_block()
        for destination, source in downloads:
            if place + destination.nbytes <= block + LARGEST_STAGED:
                device.checked("cuMemcpyDtoHAsync", place, source.address, destination.nbytes, device.stream)
                staged.append((destination, place))
                place += align(destination.nbytes)
            else:
                direct.append((destination, source))
        for destination, source in direct:
            device.checked("cuMemcpyDtoH", destination.ctypes.data, source.address, destination.nbytes)
        return block, staged

    def _deliver(self, block: int, staged: Sequence[_Staged]) -> None:
        for destination, place in staged:
            ctypes.memmove(host_address(destination), place, destination.nbytes)
        self._idle_blocks.append(block)

    def _borrow_block(self) -> int:
        try:
            return self._idle_blocks.pop()
        except IndexError:
            return self._allocate(LARGEST_STAGED)

    def _allocate(self, nbytes: int) -> int:
        return int(self._device.checked("cuMemHostAlloc", nbytes, 0))

    def _reserve(self, nbytes: int) -> int:
        if not self._start:
            self._start = self._allocate(_RING_BYTES)
        if self._used + nbytes > _RING_BYTES:
            self._device.checked("cuStreamSynchronize", self._device.stream)
            self._used = 0
        place = self._start + self._used
        self._used += align(nbytes)
        return place
