"""Small copies between the host and an NVIDIA GPU, through page-locked memory.

The driver waits for the stream at each copy from or to ordinary memory, which a decoder would pay for each input.
"""

from __future__ import annotations

import ctypes
import threading
from typing import TYPE_CHECKING

import numpy as np

from tilewright.runtime.device import Memory
from tilewright.runtime.memory import align

if TYPE_CHECKING:
    from tilewright.runtime.gpu.cuda import CudaDevice

LARGEST_STAGED = 64 << 10
_RING_BYTES = 1 << 20


class Staging:
    """A ring, which lasts as long as the process. Only at its end must we wait for the copies that still use it."""

    def __init__(self, device: CudaDevice) -> None:
        self._device, self._lock = device, threading.Lock()
        self._start = self._used = 0

    def write(self, destination: Memory, source: np.ndarray) -> None:
        device = self._device
        with device.current(), self._lock:
            place = self._reserve(source.nbytes)
            ctypes.memmove(place, source.ctypes.data, source.nbytes)
            device.checked("cuMemcpyHtoDAsync", destination.address, place, source.nbytes, device.stream)

    def _reserve(self, nbytes: int) -> int:
        if not self._start:
            self._start = int(self._device.checked("cuMemHostAlloc", _RING_BYTES, 0))
        if self._used + nbytes > _RING_BYTES:
            self._device.checked("cuStreamSynchronize", self._device.stream)
            self._used = 0
        place = self._start + self._used
        self._used += align(nbytes)
        return place
