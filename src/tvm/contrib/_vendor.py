"""Calling a vendor's library from an extern tensor, or Tilewright's own kernel where that library is absent."""

from __future__ import annotations

import contextlib
import ctypes
import ctypes.util
import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tvm
from tilewright.runtime.device import Device, Memory
from tvm import te
from tvm.error import TVMError
from tvm.runtime.ndarray import NDArray, empty
from tvm.runtime.registry import register_func


class Session:
    """A loaded library on one device. Its functions return zero for success, unless they return nothing."""

    def __init__(self, name: str, library: ctypes.CDLL, device: Device) -> None:
        self.name, self.library, self.device = name, library, device
        self.handle: Any = None
        self.plans: dict[Any, Any] = {}
        """What the library has found out about each problem, such as its fastest algorithm."""

    def call(self, function: str, *arguments: Any, checked: bool = True) -> None:
        """Python integers go as C ints, and arrays and memory as their addresses."""
        if not hasattr(self.library, function):
            raise TVMError(f"the {self.name} that was found has no function {function}; is it too old?")
        if any(isinstance(argument, int) and abs(argument) >= 2**31 for argument in arguments):
            raise TVMError(f"a size is too large for {function}, which takes 32-bit integers")
        status = getattr(self.library, function)(*map(_c_value, arguments))
        if checked and status:
            raise TVMError(f"{function} of {self.name} failed with the status {status}")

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


def _c_value(argument: Any) -> Any:
    memory = argument.native.memory if isinstance(argument, NDArray) else argument
    return ctypes.c_void_p(memory.address) if isinstance(memory, Memory) else argument


def real(value: float, dtype: str) -> Any:
    """A factor such as alpha: a double beside float64 tensors, and else a float."""
    return (ctypes.c_double if dtype == "float64" else ctypes.c_float)(value)


class Vendor:
    """The library `name`, for the devices of one kind. The variable TILEWRIGHT_<NAME> may give its path."""

    def __init__(self, name: str, kind: str, stems: Sequence[str] = (), create_handle: str = "") -> None:
        self.name, self.kind, self._stems, self._create_handle = name, kind, stems or [name], create_handle
        self._sessions: dict[tuple[Device, str], Session | None] = {}
        self._warned: set[str] = set()
        self._lock = threading.Lock()

    def _candidates(self) -> Iterator[str]:
        for stem in self._stems:
            yield from filter(None, [ctypes.util.find_library(stem)])
            folders = [Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")]
            folders += [folder for entry in filter(None, sys.path) for folder in Path(entry).glob("nvidia/*/lib")]
            yield from (str(path) for folder in folders for path in sorted(folder.glob(f"lib{stem}.so*")))

    def _load(self, device: Device, path: str) -> ctypes.CDLL | None:
        if path:
            try:
                return ctypes.CDLL(path)
            except OSError as error:
                raise TVMError(f"TILEWRIGHT_{self.name.upper()} names no library that loads: {error}") from None
        for candidate in () if device.emulated else self._candidates():
            with contextlib.suppress(OSError):
                return ctypes.CDLL(candidate)
        return None

    def _session(self, device: Device) -> Session | None:
        key = device, os.environ.get(f"TILEWRIGHT_{self.name.upper()}", "")
        if key not in self._sessions:
            library = self._load(*key)
            session = None if library is None else Session(self.name, library, device)
            if session and self._create_handle:
                session.handle = session.result(self._create_handle)
            self._sessions[key] = session
        return self._sessions[key]

    def operator(
        self, name: str, definition: Callable[..., Any], native_call: Callable[..., None], dtypes: Sequence[str]
    ) -> Callable[..., te.Tensor]:
        """Registers an operator, and gives the function from its tensors and its options to its extern tensor.

        `definition(*tensors, *options)` is its meaning, and `native_call(session, *arrays, result, *options)` calls
        the library, for the element types `dtypes`. An option is an integer or a string.
        """
        full_name = f"tvm.contrib.{self.name.lower()}.{name}"

        @register_func(full_name)
        def run(*arguments: Any) -> None:
            arrays = [argument for argument in arguments if isinstance(argument, NDArray)]
            options, device = arguments[len(arrays) :], arrays[0].native.device
            if any(array.native.device is not device for array in arrays) or device.kind != self.kind:
                raise TVMError(f"{full_name} takes arrays on one {self.kind} device; build for that target")
            *inputs, result = types = tuple((array.shape, array.dtype) for array in arrays)
            _check_result(full_name, definition, tuple(inputs), options, result)
            with self._lock:  # a handle serves one thread at a time
                device.synchronize()  # which also makes it this thread's current device
                session = self._session(device)
                if session and all(dtype == result[1] and dtype in dtypes and all(shape) for shape, dtype in types):
                    return native_call(session, *arguments)
            what = "was not found" if session is None else f"is not used for {inputs[0][1]} or for empty tensors"
            if what not in self._warned:
                self._warned.add(what)
                warnings.warn(f"{self.name} {what}, so Tilewright's own kernels run on {device}", stacklevel=2)
            _own_kernel(definition, tuple(inputs), options, device.kind)(*arrays)

        def tensor(inputs: Sequence[te.Tensor], *options: Any) -> te.Tensor:
            options = tuple(option if isinstance(option, str) else int(option) for option in options)
            meaning = definition(*inputs, *options)

            def call(ins: Any, outs: Any) -> Any:
                return te.call_packed(full_name, *ins, outs[0], *options)

            return te.extern([meaning.shape], list(inputs), call, name, meaning.dtype)

        return tensor


def _defined(definition: Callable[..., Any], inputs: Any, options: Any) -> list[te.Tensor]:
    tensors = [te.placeholder(shape, dtype) for shape, dtype in inputs]
    return [*tensors, definition(*tensors, *options)]


@functools.lru_cache(maxsize=256)
def _check_result(name: str, definition: Callable[..., Any], inputs: Any, options: Any, result: Any) -> None:
    """A library trusts the sizes that it is told, so these must fit the arrays."""
    wanted = _defined(definition, inputs, options)[-1]
    if (wanted.native.shape, wanted.dtype) != result:
        raise TVMError(f"{name} gives a {wanted.dtype}{wanted.shape}, not a {result[1]}{list(result[0])}")


@functools.lru_cache(maxsize=256)
def _own_kernel(definition: Callable[..., Any], inputs: Any, options: Any, kind: str) -> Callable[..., None]:
    tensors = _defined(definition, inputs, options)
    with tvm.target.Target(kind):
        return tvm.build(tvm.topi.generic.schedule_injective(tensors[-1]), tensors)


def workspace(like: NDArray, nbytes: int) -> NDArray:
    return empty((max(nbytes, 1),), np.uint8, like.device)
