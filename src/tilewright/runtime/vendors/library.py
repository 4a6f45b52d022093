"""Finding a vendor's library, and calling it on a device."""

from __future__ import annotations

import contextlib
import ctypes
import ctypes.util
import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.array import Array
from tilewright.runtime.device import Device, Memory

INT_LIMIT = 2**31
"""The libraries take sizes as C ints."""


class Session:
    """A loaded library on one device. Its functions return zero for success, unless they return nothing.

    A new handle works in the default stream, as our kernels do, so neither has to wait for the other.
    """

    def __init__(self, name: str, library: ctypes.CDLL, device: Device) -> None:
        self.name, self.library, self.device = name, library, device
        self.handle: Any = None
        self.algorithms: dict[Any, tuple[int, int]] = {}
        """For each problem, the algorithm that the library chose and the bytes of its workspace."""
        self._workspace: Memory | None = None

    def call(self, function: str, *arguments: Any, checked: bool = True) -> None:
        """Python integers go as C ints, and arrays and memory as their addresses."""
        if not hasattr(self.library, function):
            raise Error(f"the {self.name} that was found has no function {function}; is it too old?")
        if any(isinstance(argument, int) and abs(argument) >= INT_LIMIT for argument in arguments):
            raise Error(f"a size is too large for {function}, which takes 32-bit integers")
        status = getattr(self.library, function)(*map(_c_value, arguments))
        if checked and status:
            raise Error(f"{function} of {self.name} failed with the status {status}")

    def result(self, function: str, *arguments: Any, kind: Any = ctypes.c_void_p) -> Any:
        """What a function writes through its last parameter."""
        value = kind()
        self.call(function, *arguments, ctypes.byref(value))
        return value

    @contextlib.contextmanager
    def descriptor(self, create: str, describe: str, *description: Any) -> Iterator[ctypes.c_void_p]:
        descriptor = self.result(create)
        try:
            self.call(describe, descriptor, *description)
            yield descriptor
        finally:
            self.call(create.replace("Create", "Destroy"), descriptor)

    def workspace(self, nbytes: int) -> tuple[Memory, ctypes.c_size_t]:
        """As two arguments. Calls run one after another, so all share it."""
        if self._workspace is None or self._workspace.nbytes < nbytes:
            self._workspace = self.device.allocate(max(nbytes, 1))
        return self._workspace, ctypes.c_size_t(nbytes)


def _c_value(argument: Any) -> Any:
    memory = argument.memory if isinstance(argument, Array) else argument
    return ctypes.c_void_p(memory.address) if isinstance(memory, Memory) else argument


def real(value: float, dtype: str) -> Any:
    """A factor such as alpha: a double beside float64 tensors, and else a float."""
    return (ctypes.c_double if dtype == "float64" else ctypes.c_float)(value)


class Library:
    """The library `name`, for the devices of one kind. The variable TILEWRIGHT_<NAME> may give its path.

    A routine takes a session, its operands, its result, and then integers. All its arrays have one of the `dtypes`.
    """

    def __init__(
        self,
        name: str,
        kind: str,
        routines: Mapping[str, Callable[..., None]],
        dtypes: Sequence[str],
        stems: Sequence[str],
        create_handle: str = "",
    ) -> None:
        self.name, self.key, self.kind, self.routines, self.dtypes = name, name.lower(), kind, routines, dtypes
        self._variable, self._stems, self._create_handle = f"TILEWRIGHT_{name.upper()}", stems, create_handle
        self._sessions: dict[tuple[Device, ctypes.CDLL], Session] = {}
        self._named: dict[str, ctypes.CDLL] = {}
        self._warned: set[str] = set()
        self._lock = threading.Lock()

    def serves(self, device: Device) -> bool:
        """If not, it warns that our own kernels stand in."""
        if self._load(device) is None:
            self.warn("can't run on an emulator" if device.emulated else "was not found", device)
            return False
        return True

    def warn(self, what: str, device: Device) -> None:
        """Once for each cause."""
        if what not in self._warned:
            self._warned.add(what)
            warnings.warn(f"{self.name} {what}, so Tilewright's own kernels run on {device}", stacklevel=2)

    def require(self, device: Device) -> ctypes.CDLL:
        library = self._load(device)
        if library is None:
            raise Error(
                f"this model was compiled with -libs={self.key}, but there is no {self.name} for {device}; "
                f"install it, give its path in {self._variable}, or compile the model again without it"
            )
        return library

    def run(self, routine: str, arrays: Sequence[Array], options: Sequence[int]) -> None:
        """The last array is the result. The work may still be under way when this returns."""
        result, device = arrays[-1], arrays[-1].device
        if not all(result.shape):
            return
        if not all(all(array.shape) for array in arrays):  # sums of nothing, which the libraries refuse
            result.copy_from(np.zeros(result.shape, result.dtype.numpy))
            return
        with self._lock, device.current():  # a handle serves one thread at a time
            self.routines[routine](self._session(device), *arrays, *options)

    def _session(self, device: Device) -> Session:
        key = device, self.require(device)
        if key not in self._sessions:
            session = Session(self.name, key[1], device)
            if self._create_handle:
                session.handle = session.result(self._create_handle)
            self._sessions[key] = session
        return self._sessions[key]

    def _load(self, device: Device) -> ctypes.CDLL | None:
        path = os.environ.get(self._variable)
        if not path:
            return None if device.emulated else self._installed
        if path not in self._named:
            try:
                self._named[path] = ctypes.CDLL(path)
            except OSError as error:
                raise Error(f"{self._variable} names no library that loads: {error}") from None
        return self._named[path]

    @functools.cached_property
    def _installed(self) -> ctypes.CDLL | None:
        folders = [Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")]
        folders += [folder for entry in filter(None, sys.path) for folder in Path(entry).glob("nvidia/*/lib")]
        for stem in self._stems:
            packaged = [str(path) for folder in folders for path in sorted(folder.glob(f"lib{stem}.so*"))]
            for candidate in filter(None, [ctypes.util.find_library(stem), *packaged]):
                with contextlib.suppress(OSError):
                    return ctypes.CDLL(candidate)
        return None
