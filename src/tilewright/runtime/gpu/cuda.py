"""NVIDIA GPUs, through the driver's API.

Work goes to the legacy default stream of the primary context, so it is in order with PyTorch's and CuPy's. Events put
it in order with any other stream that a tensor comes from or goes to.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.device import Argument, Call, Device, Download, Job, Limits, Memory, Program, import_extra
from tilewright.runtime.gpu.cuda_graph import CudaLauncher, GraphJob
from tilewright.runtime.gpu.cuda_staging import LARGEST_STAGED, UNTIMED_EVENT, Staging
from tilewright.runtime.gpu.cuda_tensor_maps import TensorMaps
from tilewright.runtime.gpu.launches import (
    DriverError,
    Geometry,
    GpuJob,
    GpuProgram,
    Launcher,
    missing_index,
    out_of_memory,
)
from tilewright.runtime.memory import align
from tilewright.runtime.plan import Kernel

_OUT_OF_MEMORY, _NO_DEVICE = 2, 100
_CARVEOUT = 100
_SPARE_BYTES, _SPARE_SHARE = 128 << 20, 64
"""Dropped blocks are kept up to so many bytes, or one part in so many of the memory. Freeing one means a wait."""
_PAGE = 2 << 20
"""The driver takes memory in such units. One is counted for each spare block, so that there are never many."""
_BLOCKS_FOR_A_FENCE, _BYTES_FOR_A_FENCE = 16, 32 << 20
"""A fence takes time and holds us behind other streams, so it is put off until it frees this much."""


class _Spare(NamedTuple):
    """A block that may be used again, once so many fences have passed."""

    nbytes: int
    address: int
    fence: int


def open_device(kind: str, index: int) -> Device:
    driver = import_extra("cuda.bindings.driver", "cuda")
    try:
        (status,) = driver.cuInit(0)
    except (OSError, RuntimeError):
        raise Error("no NVIDIA driver is installed (TILEWRIGHT_EMULATE=cuda runs CUDA kernels on the CPU)") from None
    if status not in (0, _NO_DEVICE):
        raise Error(f"the NVIDIA driver can't start: {status.name}")
    count = 0 if status else driver.cuDeviceGetCount()[1]
    if index >= count:
        raise missing_index(count, "NVIDIA GPU")
    return CudaDevice(driver, index)


class CudaDevice(Device):
    is_local_cuda = True
    reads_later = True

    def __init__(self, driver: Any, index: int) -> None:
        super().__init__("cuda", index)
        # Stream 0 would be each thread's own, if cuda.bindings is set up so.
        self.driver, self.stream = driver, driver.CUstream(driver.CU_STREAM_LEGACY)
        self._context: Any = None
        self._process = os.getpid()
        self._spare: list[_Spare] = []  # oldest first
        self._largest_spare = 0
        self._fences_begun = self._fences_passed = 0
        self._fencing = threading.Lock()
        self._staging = Staging(self)
        self.tensor_maps = TensorMaps(self)
        self._handle = self.checked("cuDeviceGet", index)
        capability = 10 * self._attribute("COMPUTE_CAPABILITY_MAJOR") + self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.limits = Limits(
            self.checked("cuDeviceGetName", 128, self._handle).partition(b"\0")[0].decode(),
            f"sm_{capability}{'a' * (capability == 90)}",
            self._attribute("WARP_SIZE"),
            self._attribute("MAX_THREADS_PER_BLOCK"),
            self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            self._attribute("MULTIPROCESSOR_COUNT"),
            tuple(self._attribute(f"MAX_BLOCK_DIM_{axis}") for axis in "XYZ"),
            tuple(self._attribute(f"MAX_GRID_DIM_{axis}") for axis in "XYZ"),
            memory_bytes=self.checked("cuDeviceTotalMem", self._handle),
        )
        self._most_spare = max(_SPARE_BYTES, self.limits.memory_bytes // _SPARE_SHARE)

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return self.checked("cuDeviceGetAttribute", attribute, self._handle)

    def checked(self, name: str, *arguments: Any) -> Any:
        """Calls the driver in whatever context the thread has."""
        status, *results = getattr(self.driver, name)(*arguments)
        if status:
            raise DriverError(f"{name} failed on {self} with {status.name}", int(status))
        return results[0] if results else None

    def call(self, name: str, *arguments: Any) -> Any:
        """Calls the driver in this device's context, and leaves the thread with the context that it had."""
        self._push_context()
        try:
            return self.checked(name, *arguments)
        finally:
            self.driver.cuCtxPopCurrent()

    def current(self) -> _Current:
        return _Current(self)

    def _push_context(self) -> None:
        if self._context is None:
            self._context = self.checked("cuDevicePrimaryCtxRetain", self._handle)
        if os.getpid() != self._process:
            raise Error(f"{self} can't be used after fork(); start processes with the 'spawn' method")
        self.checked("cuCtxPushCurrent", self._context)

    def release_with(self, owner: object, name: str, handle: Any) -> None:
        """Calls the driver to free `handle` once `owner` is gone."""

        def release() -> None:
            with contextlib.suppress(Error):
                self.call("cuCtxSynchronize")
                self.call(name, handle)

        weakref.finalize(owner, release).atexit = False

    def allocate(self, nbytes: int) -> Memory:
        if nbytes > self.limits.memory_bytes:
            raise out_of_memory(self, nbytes)
        size = _size_class(nbytes)
        address = self._reuse(size)
        if address is None and self._is_worth_a_fence(size):
            self._fence()
            address = self._reuse(size)
        if address is None:
            address = self._allocate_anew(size)
        return Memory(self, _Block(self, size, address), address, nbytes)

    def _reuse(self, nbytes: int) -> int | None:
        for block in reversed(self._spare):
            if block.nbytes == nbytes and block.fence <= self._fences_passed and self._claim(block):
                return block.address
        return None

    def _claim(self, block: _Spare) -> bool:
        """Needs no lock, which a finaliser could not take."""
        try:
            self._spare.remove(block)
        except ValueError:
            return False
        return True

    def _is_worth_a_fence(self, nbytes: int) -> bool:
        waiting = [block.nbytes for block in self._spare if block.fence > self._fences_passed]
        return nbytes in waiting and (len(waiting) >= _BLOCKS_FOR_A_FENCE or sum(waiting) >= _BYTES_FOR_A_FENCE)

    def _fence(self) -> None:
        """Has our later work wait for what all streams hold by now, which frees the blocks that were lent.

        Which streams use such a block can't be known: PyTorch's `record_stream` ignores memory that is not its own.
        """
        with self._fencing:
            self._fences_begun += 1
            self.call("cuCtxRecordEvent", self._context, self._all_streams)
            self.call("cuStreamWaitEvent", self.stream, self._all_streams, 0)
            self._fences_passed = self._fences_begun

    @functools.cached_property
    def _all_streams(self) -> Any:
        return self.call("cuEventCreate", UNTIMED_EVENT)

    def _allocate_anew(self, nbytes: int) -> int:
        try:
            return int(self.call("cuMemAlloc", nbytes))
        except DriverError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
        if not self._spare:
            raise out_of_memory(self, nbytes)
        self._trim(0)
        return self._allocate_anew(nbytes)

    def recycle(self, nbytes: int, address: int, was_lent: bool) -> None:
        """Keeps a block for the next of its size. All our own work is in one stream, so that needs no wait."""
        self._spare.append(_Spare(nbytes, address, self._fences_begun + 1 if was_lent else 0))
        if nbytes > self._largest_spare:
            self._largest_spare = nbytes
        if len(self._spare) * (self._largest_spare + _PAGE) > self._most_spare:  # or there is no need to add them up
            self._trim(self._most_spare)

    def _trim(self, most: int) -> None:
        blocks = self._spare.copy()
        self._largest_spare = max([block.nbytes for block in blocks], default=0)
        excess = sum([block.nbytes + _PAGE for block in blocks]) - most
        for block in blocks:
            if excess > 0 and self._claim(block):
                excess -= block.nbytes + _PAGE
                self.call("cuCtxSynchronize")
                self.call("cuMemFree", block.address)

    def follow(self, stream: int) -> None:
        self._order(self.driver.CUstream(stream), self.stream)

    def precede(self, stream: int) -> None:
        self._order(self.stream, self.driver.CUstream(stream))

    def lend(self, memory: Memory) -> None:
        if isinstance(memory.handle, _Block):
            memory.handle.lent = True

    def _order(self, first: Any, then: Any) -> None:
        event = self.call("cuEventCreate", UNTIMED_EVENT)
        try:
            self.call("cuEventRecord", event, first)
            self.call("cuStreamWaitEvent", then, event, 0)
        finally:
            self.call("cuEventDestroy", event)

    def write(self, destination: Memory, source: np.ndarray) -> None:
        if 0 < source.nbytes <= LARGEST_STAGED:
            self._staging.write(destination, source)
        else:
            self.call("cuMemcpyHtoD", destination.address, source.ctypes.data, source.nbytes)

    def read(self, destination: np.ndarray, source: Memory) -> None:
        self.call("cuMemcpyDtoH", destination.ctypes.data, source.address, destination.nbytes)

    def read_all(self, downloads: Sequence[Download]) -> None:
        if len(downloads) == 1:
            self.read(*downloads[0])
        else:
            self._staging.read_all(downloads)

    def read_later(self, downloads: Sequence[Download]) -> Callable[[], None]:
        return self._staging.read_later(downloads)

    def copy(self, destination: Memory, source: Memory) -> None:
        self.call("cuMemcpyDtoDAsync", destination.address, source.address, source.nbytes, self.stream)

    def load(self, kernels: Sequence[Kernel]) -> Program:
        return CudaProgram(self, kernels)

    def synchronize(self) -> None:
        self.call("cuStreamSynchronize", self.stream)

    def time(self, work: Callable[[], object]) -> float:
        with contextlib.ExitStack() as stack:
            start, end = events = [self.call("cuEventCreate", 0) for _ in range(2)]
            for event in events:
                stack.callback(self.call, "cuEventDestroy", event)
            self.call("cuEventRecord", start, self.stream)
            work()
            self.call("cuEventRecord", end, self.stream)
            self.call("cuEventSynchronize", end)
            return self.call("cuEventElapsedTime", start, end) * 1e-3


@functools.lru_cache(maxsize=256)
def _size_class(nbytes: int) -> int:
    """Blocks that creep up in size, as a decoder's caches do, can be used again if they are a little too large.

    All are whole in 16 bytes, to which NVIDIA's assembler may widen an aligned load.
    """
    return align(max(int(nbytes), 1), min(max(1 << int(nbytes).bit_length() >> 3, 16), _PAGE))


class _Current:
    """Has a thread work in a device's context. A decoder pays for this at each copy, and a generator is slower."""

    def __init__(self, device: CudaDevice) -> None:
        self._device = device

    def __enter__(self) -> None:
        self._device._push_context()

    def __exit__(self, *details: object) -> None:
        self._device.driver.cuCtxPopCurrent()


class _Block:
    """An allocation. Once it was `lent` to another library, that may still be using it when it is dropped."""

    def __init__(self, device: CudaDevice, nbytes: int, address: int) -> None:
        self._device, self._nbytes, self._address, self.lent = device, nbytes, address, False

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():
            return
        try:  # noqa: SIM105, since this is quicker
            self._device.recycle(self._nbytes, self._address, self.lent)
        except Error:
            pass


class CudaProgram(GpuProgram):
    device: CudaDevice

    def __init__(self, device: CudaDevice, kernels: Sequence[Kernel]) -> None:
        super().__init__(device, kernels)
        modules: dict[bytes, Any] = {}
        self._functions: dict[str, Any] = {}
        for kernel in kernels:
            if kernel.code not in modules:
                modules[kernel.code] = self._load(kernel)
            self._functions[kernel.name] = self._function(modules[kernel.code], kernel)

    def _function(self, module: Any, kernel: Kernel) -> Any:
        device, names = self.device, self.device.driver.CUfunction_attribute
        function = device.call("cuModuleGetFunction", module, kernel.name.encode())
        if kernel.scratch_bytes:
            most = device.limits.max_shared_bytes
            device.call("cuFuncSetAttribute", function, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most)
        if kernel.starts_early:
            # Kernels can share a multiprocessor only if they agree on how much of its cache is shared memory.
            attribute = names.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            device.call("cuFuncSetAttribute", function, attribute, _CARVEOUT)
        return function

    def _load(self, kernel: Kernel) -> Any:
        device = self.device
        if not kernel.code:
            raise Error(f"this code was compiled for the emulator alone; compile it again for {device}")
        try:
            module = device.call("cuModuleLoadData", kernel.code)
        except DriverError as error:
            raise Error(
                f"code that was compiled for {kernel.arch} can't be loaded on {device} ({device.limits.name}, "
                f"{device.limits.arch}); compile it here, with an NVRTC no newer than the driver ({error})"
            ) from None
        device.release_with(self, "cuModuleUnload", module)
        return module

    def launcher(self, kernel: Kernel, geometry: Geometry, arguments: Sequence[Argument]) -> Launcher:
        return CudaLauncher(self.device, kernel, self._functions[kernel.name], geometry, arguments)

    def job(self, calls: Sequence[Call]) -> Job:
        return (GraphJob if self.uses_graphs else GpuJob)(self, calls)
