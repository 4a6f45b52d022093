"""Runs CUDA and HIP source on the CPU, one block at a time, with every access checked.

`emulator.h` defines the language's built-ins for the host's C++ compiler, and `emulator.cpp` schedules the threads.
"""

from __future__ import annotations

import ctypes
import functools
import os
import re
import shlex
import shutil
import subprocess
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tilewright.errors import Error
from tilewright.files import scratch_folder
from tilewright.runtime.cache import cached
from tilewright.runtime.cpu import host as cpu
from tilewright.runtime.cpu.device import HostDevice
from tilewright.runtime.device import Argument, Device, Limits, Memory, Program, wavefront_size
from tilewright.runtime.gpu.emulator_matrix import matrix_definitions
from tilewright.runtime.gpu.launches import Geometry, GpuProgram, Launcher, missing_index
from tilewright.runtime.plan import Kernel

_FOLDER = Path(__file__).parent
_LIMITS = {
    "cuda": Limits("emulated CUDA device", "sm_75", 32, 1024, 64 << 10, 4),
    "rocm": Limits("emulated ROCm device", "gfx90a", 64, 1024, 64 << 10, 4, (1024, 1024, 1024)),
}
_FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-pipe", "-w", "-fno-exceptions", "-fno-rtti", "-U_FORTIFY_SOURCE"]
_FLAGS += ["-fno-strict-aliasing", "-fno-math-errno", "-fno-threadsafe-statics", "-fvisibility=hidden"]
_FLAGS += ["-ffp-contract=off"]
_MOST_SHARED_BYTES = 227 << 10
_lock = threading.Lock()  # shared memory and the threads' stacks are static


def open_device(kind: str, index: int) -> Device:
    if index > 0:
        raise missing_index(1, "emulated device")
    _compiler()
    return EmulatedDevice(kind)


class EmulatedDevice(HostDevice):
    emulated = True

    def __init__(self, kind: str) -> None:
        super().__init__(kind, 0)
        self.limits = _LIMITS[kind]

    def allocate(self, nbytes: int) -> Memory:
        memory = super().allocate(nbytes)
        memory.handle.fill(0xFF)  # NaN, so that reading what was never written shows
        return memory

    def load(self, kernels: Sequence[Kernel]) -> Program:
        return _Program(self, kernels)


@functools.cache
def _compiler() -> tuple[str, ...]:
    choices = [shlex.split(os.environ["CXX"])] if os.environ.get("CXX") else [["c++"], ["g++"], ["clang++"]]
    for name, *options in choices:
        if path := shutil.which(name):
            return (path, *options)
    raise Error("the emulator needs a C++ compiler; install g++ or clang++, or name one in CXX")


@functools.lru_cache(maxsize=256)
def _library(source: bytes) -> ctypes.CDLL:
    """Compiles and loads C++."""
    source = (_FOLDER / "emulator.h").read_bytes() + source
    with scratch_folder() as folder:
        path = Path(folder) / "emulated.so"

        def build() -> bytes:
            command = [*_compiler(), *_FLAGS, "-x", "c++", "-", "-o", str(path)]
            result = subprocess.run(command, input=source, capture_output=True)
            if result.returncode:
                raise Error(f"the emulator can't compile a kernel: {result.stderr.decode(errors='replace')[:2000]}")
            return path.read_bytes()

        path.write_bytes(cached((source, _compiler(), cpu.triple()), build))
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise Error(f"the emulator can't load a kernel: {error}") from None


@functools.cache
def _scheduler() -> ctypes._NamedFuncPointer:
    run = _library((_FOLDER / "emulator.cpp").read_bytes()).tw_run
    run.restype, run.argtypes = ctypes.c_char_p, [ctypes.c_void_p] * 3
    return run


def _instructions(source: bytes) -> bytes:
    """The definitions that a source's inline PTX needs."""
    names = set(re.findall(rb"tw_ptx::(\w+)", source))
    definitions = (_FOLDER / "emulator_ptx.h").read_bytes() + matrix_definitions() if names else b""
    if unknown := names - set(re.findall(rb"\w+", definitions)):
        raise Error(f"the emulator doesn't know the inline PTX of '{min(unknown).decode()}'")
    return definitions


class _Program(GpuProgram):
    def __init__(self, device: Device, kernels: Sequence[Kernel]) -> None:
        super().__init__(device, kernels)
        self._names: dict[bytes, dict[str, None]] = {}
        for kernel in kernels:
            self._names.setdefault(kernel.source, {})[kernel.name] = None

    def limits(self, kernel: Kernel) -> Limits:
        """Code for another architecture may use as much shared memory as any has."""
        own = self.device.limits
        return own if kernel.arch == own.arch else replace(own, max_shared_bytes=_MOST_SHARED_BYTES)

    def launcher(self, kernel: Kernel, geometry: Geometry, arguments: Sequence[Argument]) -> Launcher:
        instructions = _instructions(kernel.source)
        entries = "".join(f"\nTW_ENTRY({name})" for name in sorted(self._names[kernel.source]))
        entry = _library(instructions + kernel.source + entries.encode())[f"{kernel.name}_entry"]
        warp_size = wavefront_size(kernel.arch) if self.device.kind == "rocm" else self.device.limits.warp_size
        setting = [*geometry.grid, *geometry.block, geometry.shared_bytes, warp_size, kernel.cluster]
        return _Launcher(self.device, entry, setting, arguments)


class _Launcher(Launcher):
    def __init__(
        self, device: Device, entry: ctypes._NamedFuncPointer, setting: Sequence[int], arguments: Sequence[Argument]
    ) -> None:
        self._device, self._entry = device, entry
        self._setting = np.array(setting, np.int64)
        self._words = (ctypes.c_int64 * (2 * len(arguments)))()
        for position, argument in enumerate(arguments):
            self.set(position, argument)

    def set(self, position: int, argument: Argument) -> None:
        words = (argument.address, argument.nbytes) if isinstance(argument, Memory) else (argument, 0)
        self._words[2 * position], self._words[2 * position + 1] = words

    def launch(self) -> None:
        with _lock:
            problem = _scheduler()(self._entry, self._words, self._setting.ctypes.data)
        if problem:
            raise Error(f"a kernel failed on the emulated {self._device}: {problem.decode()}")
