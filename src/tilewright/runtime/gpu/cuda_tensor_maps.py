"""Tensor maps, by which TMA copies boxes. One serves any pointer, so no run has to encode another.

Beside a box's columns and rows, a map has two axes whose coordinates are the low and the high part of the distance
from its origin, modulo 2**64. The origin is real memory, since TMA touches it for a box that is wholly out of bounds.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tilewright.runtime.plan import TensorMap

if TYPE_CHECKING:
    from tilewright.runtime.gpu.cuda import CudaDevice

_PART = 1 << 30
"""The values of each part. With the four bits that are zero in an aligned address, they make 64."""
_ORIGIN_BYTES = 4096


class TensorMaps:
    """A device's, which live as long as it does."""

    def __init__(self, device: CudaDevice) -> None:
        self._device, self._lock, self._origin = device, threading.Lock(), ctypes.c_uint64()
        self._encoded: dict[TensorMap, Any] = {}

    def parameters(self, layouts: Sequence[TensorMap]) -> list[int]:
        """Where the values of a kernel's last parameters are: the origin, and then its maps."""
        if not layouts:
            return []
        with self._lock:
            if not self._origin.value:
                self._origin.value = int(self._device.call("cuMemAlloc", _ORIGIN_BYTES))
            self._encoded |= {each: self._encode(each) for each in layouts if each not in self._encoded}
        return [ctypes.addressof(self._origin), *(self._encoded[each].getPtr() for each in layouts)]

    def _encode(self, layout: TensorMap) -> Any:
        driver, nbytes = self._device.driver, layout.element_bytes
        return self._device.call(
            "cuTensorMapEncodeTiled",
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * nbytes}"),
            4,
            self._origin.value,
            list(map(driver.cuuint64_t, (layout.width, layout.box_rows, _PART, _PART))),
            list(map(driver.cuuint64_t, (layout.stride * nbytes, 16, 16 * _PART))),
            list(map(driver.cuuint32_t, (layout.box_columns, layout.box_rows, 1, 1))),
            list(map(driver.cuuint32_t, (1, 1, 1, 1))),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{layout.box_columns * nbytes}B"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
