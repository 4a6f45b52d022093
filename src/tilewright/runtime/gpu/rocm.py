"""AMD GPUs, through HIP. Work goes to the default stream."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.device import Argument, Device, Limits, Memory, Program
from tilewright.runtime.gpu import hip
from tilewright.runtime.gpu.launches import (
    Allocation,
    DriverError,
    Geometry,
    GpuProgram,
    Launcher,
    Parameters,
    missing_index,
    out_of_memory,
)
from tilewright.runtime.plan import Kernel


def open_device(kind: str, index: int) -> Device:
    api = hip.Hip(hip.find_library("amdhip64"))
    try:
        count = api("hipGetDeviceCount")
    except DriverError as error:
        if error.status != hip.NO_DEVICE:
            raise
        count = 0
    if index >= count:
        raise missing_index(count, "AMD GPU")
    return RocmDevice(api, index)


class RocmDevice(Device):
    def __init__(self, api: hip.Hip, index: int) -> None:
        super().__init__("rocm", index)
        self._api = api
        properties = api("hipGetDevicePropertiesR0600", index)
        found = {name: api("hipDeviceGetAttribute", number, index) for name, number in hip.ATTRIBUTES.items()}
        self.limits = Limits(
            properties.name.decode(errors="replace"),
            properties.gcnArchName.decode().partition(":")[0],  # features follow, as in "gfx90a:xnack-"
            found["WarpSize"],
            found["MaxThreadsPerBlock"],
            found["MaxSharedMemoryPerBlock"],
            found["MultiprocessorCount"],
            tuple(found[f"MaxBlockDim{axis}"] for axis in "XYZ"),
            tuple(found[f"MaxGridDim{axis}"] for axis in "XYZ"),
            memory_bytes=properties.totalGlobalMem,
        )

    def call(self, name: str, *arguments: Any) -> Any:
        """Calls HIP on this device, and leaves the thread with the device that it had."""
        if self._api("hipGetDevice") == self.index:
            return self._api(name, *arguments)
        with self.current():
            return self._api(name, *arguments)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        previous = self._api("hipGetDevice")
        self._api("hipSetDevice", self.index)
        try:
            yield
        finally:
            self._api("hipSetDevice", previous)

    def release_with(self, owner: object, name: str, handle: int) -> None:
        def release() -> None:
            with contextlib.suppress(Error):
                self.synchronize()
                self.call(name, handle)

        weakref.finalize(owner, release).atexit = False

    def allocate(self, nbytes: int) -> Memory:
        if nbytes > self.limits.memory_bytes:
            raise out_of_memory(self, nbytes)
        owner = Allocation()
        try:
            address = self.call("hipMalloc", max(nbytes, 1))
        except DriverError as error:
            raise (out_of_memory(self, nbytes) if error.status == hip.OUT_OF_MEMORY else error) from None
        self.release_with(owner, "hipFree", address)
        return Memory(self, owner, address, nbytes)

    def write(self, destination: Memory, source: np.ndarray) -> None:
        self.call("hipMemcpyHtoD", destination.address, source.ctypes.data, source.nbytes)

    def read(self, destination: np.ndarray, source: Memory) -> None:
        self.call("hipMemcpyDtoH", destination.ctypes.data, source.address, destination.nbytes)

    def copy(self, destination: Memory, source: Memory) -> None:
        self.call("hipMemcpyDtoDAsync", destination.address, source.address, source.nbytes, None)

    def load(self, kernels: Sequence[Kernel]) -> Program:
        return _Program(self, kernels)

    def synchronize(self) -> None:
        self.call("hipDeviceSynchronize")

    def time(self, work: Callable[[], object]) -> float:
        start, end = self.call("hipEventCreate"), self.call("hipEventCreate")
        try:
            self.call("hipEventRecord", start, None)
            work()
            self.call("hipEventRecord", end, None)
            self.call("hipEventSynchronize", end)
            return self.call("hipEventElapsedTime", start, end) * 1e-3
        finally:
            self.call("hipEventDestroy", start)
            self.call("hipEventDestroy", end)


class _Program(GpuProgram):
    device: RocmDevice

    def __init__(self, device: RocmDevice, kernels: Sequence[Kernel]) -> None:
        super().__init__(device, kernels)
        # HIP may read a code object for as long as its module is loaded, so the keys stay alive.
        self._modules: dict[bytes, int] = {}
        for kernel in kernels:
            if kernel.arch != device.limits.arch or not kernel.code:
                built = kernel.arch if kernel.code else "the emulator"
                raise Error(f"code that was compiled for {built} can't run on {device}, a {device.limits.arch}")
            if kernel.code not in self._modules:
                self._modules[kernel.code] = module = device.call("hipModuleLoadData", kernel.code)
                device.release_with(self, "hipModuleUnload", module)

    def launcher(self, kernel: Kernel, geometry: Geometry, arguments: Sequence[Argument]) -> Launcher:
        if any(blocks * threads >= 2**32 for blocks, threads in zip(geometry.grid, geometry.block, strict=True)):
            raise Error(f"a kernel needs 2**32 or more threads along one axis, and {self.device} allows fewer")
        function = self.device.call("hipModuleGetFunction", self._modules[kernel.code], kernel.name.encode())
        return _Launcher(self.device, (function, *geometry.grid, *geometry.block, geometry.shared_bytes), arguments)


class _Launcher(Parameters, Launcher):
    def __init__(self, device: RocmDevice, setting: Sequence[int], arguments: Sequence[Argument]) -> None:
        super().__init__(arguments)
        self._device, self._setting = device, setting

    def launch(self) -> None:
        self._device.call("hipModuleLaunchKernel", *self._setting, None, self.address, None)
