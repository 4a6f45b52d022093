"""The one interface to everything that runs kernels."""

from __future__ import annotations

import abc
import contextlib
import ctypes
import functools
import importlib
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.plan import Image, Kernel

# Each kind's module, whose `open_device(kind, index)` gives a device or raises an `Error` that says what is missing.
BACK_ENDS = {
    "cpu": "cpu.device",
    "cuda": "gpu.cuda",
    "rocm": "gpu.rocm",
    "opencl": "gpu.opencl",
    "vulkan": "gpu.webgpu",
    "metal": "gpu.webgpu",
}
EMULATED_KINDS = ("cuda", "rocm")
DEVICE_CODES = {"cpu": 1, "cuda": 2, "opencl": 4, "vulkan": 7, "metal": 8, "vpi": 9, "rocm": 10, "ext_dev": 12}
DEVICE_CODES |= {"webgpu": 15}
"""As DLPack and classic TVM number the kinds."""


@dataclass(frozen=True)
class Limits:
    name: str
    arch: str
    warp_size: int
    max_threads: int
    max_shared_bytes: int
    multiprocessors: int
    max_block: tuple[int, ...] = (1024, 1024, 64)
    max_grid: tuple[int, ...] = (2**31 - 1, 65535, 65535)
    max_arguments: int = 500
    memory_bytes: int = 0
    max_allocation: int = 2**63 - 1
    max_image: int = 0
    """The longest side of an image, in pixels."""


def wavefront_size(arch: str) -> int:
    """The lanes of an AMD architecture's warp: 32 from gfx10 (RDNA) on."""
    return 32 if len(arch) == len("gfx1000") else 64


class Memory:
    """Some bytes of an allocation, which lasts as long as its `handle`.

    `address` is a pointer on CPUs, CUDA and ROCm, and elsewhere only the offset from the allocation's start.
    """

    __slots__ = ("__weakref__", "address", "device", "handle", "nbytes")

    def __init__(self, device: Device, handle: Any, address: int, nbytes: int) -> None:
        self.device, self.handle, self.address, self.nbytes = device, handle, address, nbytes

    def view(self, offset: int, nbytes: int | None = None) -> Memory:
        return Memory(
            self.device, self.handle, self.address + offset, self.nbytes - offset if nbytes is None else nbytes
        )


Argument: TypeAlias = Memory | int
"""A scalar is a 64-bit word: an integer itself, or a float's bits at the low end."""


class Geometry(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    """What the launch gives each block."""


class Call(NamedTuple):
    """A launch on a GPU."""

    kernel: Kernel
    geometry: Geometry
    arguments: Sequence[Argument]


class Download(NamedTuple):
    destination: np.ndarray
    source: Memory


class StrayAccess(Error):
    """A launch in checked mode left a buffer. `word` is what its kernel reported."""

    def __init__(self, launch: int, kernel: Kernel, word: int) -> None:
        super().__init__(f"checked mode: {kernel.strays[word - 2]}")
        self.launch = launch


class Job(abc.ABC):
    """A GPU's launches, ready to run in order. It keeps no memory alive. One thread at a time may use it."""

    @abc.abstractmethod
    def refitted(self, calls: Sequence[Call]) -> Job:
        """The same kernels with other geometries and arguments. The two jobs must never run at once."""

    @abc.abstractmethod
    def point(self, launch: int, position: int, memory: Memory) -> None:
        """Changes an argument that is a pointer."""

    @abc.abstractmethod
    def run(self, results: Sequence[Download] = ()) -> int | None:
        """Starts all launches. If some check their indices, waits, and gives the number of the first that faulted.

        If that one was stopped by a guard of checked mode, it raises `StrayAccess` instead. The same wait serves to
        download `results`.
        """

    @abc.abstractmethod
    def start(self, results: Sequence[Download]) -> Callable[[], int | None]:
        """Like `run`, but leaves the wait to the function that it gives. More work may be asked for meanwhile."""

    @abc.abstractmethod
    def time(self) -> list[float]:
        """Runs all launches, and gives the seconds that each took."""


class Program(abc.ABC):
    """Kernels that are loaded on a GPU."""

    uses_graphs = True
    """Whether a job may be recorded, and replayed as a whole, where the device can do that."""

    @abc.abstractmethod
    def job(self, calls: Sequence[Call]) -> Job:
        """Checks the launches against the device's limits."""


class Device(abc.ABC):
    """Work runs in the order in which it is asked for. Host arrays are contiguous, and free again on return."""

    exists = True
    emulated = False
    is_local_cuda = False
    """Whether it is a real NVIDIA GPU of this machine, on which other libraries' tensors may lie."""
    reads_later = False
    """Whether `read_later` returns before the work so far is done."""
    limits: Limits

    def __init__(self, kind: str, index: int) -> None:
        self.kind, self.index = kind, index

    def __repr__(self) -> str:
        return f"{self.kind}({self.index})"

    def require(self) -> Device:
        """The device, if it exists."""
        return self

    @abc.abstractmethod
    def allocate(self, nbytes: int) -> Memory:
        """Uninitialised memory."""

    def reserve(self, nbytes: int) -> Memory:
        """Uninitialised memory of which much may never be used, as that of a cache with room to grow."""
        return self.allocate(nbytes)

    def allocate_image(self, image: Image, within: Memory | None = None) -> Memory:
        """Memory that kernels take as an image: a new one, or the corner of another. It is copied whole, row by row."""
        self.require()
        raise Error(f"{self} has no textures")

    @abc.abstractmethod
    def write(self, destination: Memory, source: np.ndarray) -> None: ...

    @abc.abstractmethod
    def read(self, destination: np.ndarray, source: Memory) -> None: ...

    def read_all(self, downloads: Sequence[Download]) -> None:
        """With only one wait, where the device can do that."""
        for destination, source in downloads:
            self.read(destination, source)

    def read_later(self, downloads: Sequence[Download]) -> Callable[[], None]:
        """Gives a function that waits for these downloads, and not for work that is asked for after them."""
        self.read_all(downloads)
        return lambda: None

    @abc.abstractmethod
    def copy(self, destination: Memory, source: Memory) -> None:
        """Copies all of `source`, within this device."""

    def load(self, kernels: Sequence[Kernel]) -> Program:
        """For a GPU. The driver itself calls a CPU's kernels."""
        raise Error(f"{self} takes no jobs")

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Waits for all work."""

    def current(self) -> contextlib.AbstractContextManager[None]:
        """Within it, other libraries that this thread calls work on this device."""
        return contextlib.nullcontext()

    def follow(self, stream: int) -> None:
        """Has later work wait for what another library has put in a stream of its own."""
        raise Error(f"{self} can't take tensors from other streams")

    def precede(self, stream: int) -> None:
        """Has another library's stream wait for the work so far."""
        self.synchronize()

    def lend(self, memory: Memory) -> None:  # noqa: B027
        """Notes that another library has the memory, and may have work for it in any stream when it lets go."""

    def time(self, work: Callable[[], object]) -> float:
        """The seconds that the device takes over what `work` asks of it."""
        self.synchronize()
        start = time.perf_counter()
        work()
        self.synchronize()
        return time.perf_counter() - start


class AbsentDevice(Device):
    """A device that can be named, but not used."""

    exists = False

    def __init__(self, kind: str, index: int, problem: str) -> None:
        super().__init__(kind, index)
        self.problem = problem

    def _refuse(self, *arguments: Any, **named: Any) -> Any:
        raise Error(f"there is no device {self}: {self.problem}")

    require = allocate = write = read = copy = load = synchronize = _refuse
    limits = property(_refuse)  # type: ignore[assignment]


_devices: dict[tuple[str, int, bool], Device] = {}
_lock = threading.RLock()


def get_device(kind: str, index: int = 0) -> Device:
    """The one object for a device. It never fails for want of hardware: see `exists`."""
    key = (kind, index, kind in EMULATED_KINDS and kind in _emulated_kinds(os.environ.get("TILEWRIGHT_EMULATE", "")))
    if key not in _devices:
        with _lock:
            if key not in _devices:
                _devices[key] = _open(*key)
    return _devices[key]


def target_device(target: str, kind: str) -> Device:
    """The device of a kind that a Plan's target asks for: the first, unless it has -from_device."""
    named = re.search(rf"(?:^| \+ ){re.escape(kind)} -from_device=(\d{{1,9}})", target)
    return get_device(kind, int(named[1]) if named else 0)


@functools.lru_cache(maxsize=8)
def _emulated_kinds(setting: str) -> list[str]:
    kinds = setting.replace(",", " ").split()
    if not set(kinds) <= set(EMULATED_KINDS):
        raise Error(f"TILEWRIGHT_EMULATE may name {' and '.join(EMULATED_KINDS)}, not {','.join(kinds)!r}")
    return kinds


def _open(kind: str, index: int, emulated: bool) -> Device:
    if kind not in BACK_ENDS and not emulated:
        return AbsentDevice(kind, index, f"Tilewright has no back end for {kind}")
    if index < 0:
        return AbsentDevice(kind, index, "devices are numbered from zero")
    module = importlib.import_module(f"tilewright.runtime.{'gpu.emulator' if emulated else BACK_ENDS[kind]}")
    try:
        return module.open_device(kind, index)
    except Error as error:
        return AbsentDevice(kind, index, str(error))


def host_address(array: np.ndarray) -> int:
    """`array.ctypes.data`, which takes five times as long as the buffer protocol does."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # it is read-only or empty, or has a type that buffers can't describe
        return array.ctypes.data


def host_memory(array: np.ndarray) -> Memory:
    """The memory of a contiguous array."""
    return Memory(get_device("cpu"), array, host_address(array), array.nbytes)


def transfer(destination: Memory, source: Memory) -> None:
    """Copies all of `source`, between any two devices."""
    if source.nbytes == 0:
        return
    if destination.device is source.device:
        source.device.copy(destination, source)
    elif source.device.kind == "cpu":
        destination.device.write(destination, as_bytes(source))
    elif destination.device.kind == "cpu":
        source.device.read(as_bytes(destination)[: source.nbytes], source)
    else:
        staging = np.empty(source.nbytes, np.uint8)
        source.device.read(staging, source)
        destination.device.write(destination, staging)


def download(downloads: Sequence[Download]) -> None:
    """From any devices."""
    for device in dict.fromkeys([each.source.device for each in downloads]):
        device.read_all([each for each in downloads if each.source.device is device])


class _Exposed:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.__array_interface__ = {"data": (memory.address, False), "shape": (memory.nbytes,), "typestr": "|u1"}


def as_bytes(memory: Memory) -> np.ndarray:
    """An array at the memory's address, which keeps it alive. Only the host's own memory may be touched so."""
    return np.asarray(_Exposed(memory)) if memory.nbytes else np.empty(0, np.uint8)


def import_extra(module: str, extra: str) -> Any:
    """A module that an optional back end needs."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise Error(f"{module} can't be imported ({error}); run: pip install 'tilewright[{extra}]'") from None
