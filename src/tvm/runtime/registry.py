"""Functions by name, which Python and kernels can both call."""

from __future__ import annotations

import importlib
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilewright.runtime.array import Array
from tilewright.runtime.callbacks import FUNCTIONS
from tvm._views import Object
from tvm.error import InvalidValue, TVMError
from tvm.runtime.ndarray import NDArray
from tvm.tir.arithmetic import const

_LIBRARIES = ("cblas", "cublas", "cudnn", "dnnl", "hipblas", "miopen", "mkl", "random", "rocblas", "sort")


class PackedFunc(Object):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Any:
        return self.function(*[NDArray(arg) if isinstance(arg, Array) else arg for arg in args])


class ObjectGeneric:
    """A subclass stands for what its `asobject` gives."""

    def asobject(self) -> object:
        raise NotImplementedError


ObjectTypes = (Object, PackedFunc)


def convert(value: Any) -> Any:
    """Numbers become constants and functions packed ones, inside lists and dictionaries too."""
    if isinstance(value, ObjectGeneric):
        return value.asobject()
    if isinstance(value, numbers.Real | np.bool_):
        return const(value)  # type: ignore[arg-type]
    if isinstance(value, list | tuple):
        return list(map(convert, value))
    if isinstance(value, Mapping):
        return {key: convert(item) for key, item in value.items()}
    is_python_function = callable(value) and not type(value).__module__.startswith("tvm.")
    return PackedFunc(value) if is_python_function else value


convert_to_object = convert


def register_func(func_name: Any, f: Callable[..., Any] | None = None, override: bool = False) -> Any:
    """A call, a decorator with a name, or a bare decorator."""
    name, f = (func_name.__name__, func_name) if callable(func_name) else (func_name, f)
    if not isinstance(name, str):
        raise InvalidValue(f"a function is registered under a string, not under {name!r}")

    def register(function: Callable[..., Any]) -> PackedFunc:
        if name in FUNCTIONS and not override:
            raise TVMError(f"a function is registered as {name!r} already; pass override=True to replace it")
        FUNCTIONS[name] = packed = PackedFunc(function)
        return packed

    return register if f is None else register(f)


def register_libraries() -> None:
    """Registers the functions of `tvm.contrib`, which programs probe for without importing them."""
    for library in _LIBRARIES:
        importlib.import_module(f"tvm.contrib.{library}")


def get_global_func(name: str, allow_missing: bool = False) -> Any:
    register_libraries()
    if name not in FUNCTIONS and not allow_missing:
        raise InvalidValue(f"no function is registered as {name!r}")
    return FUNCTIONS.get(name)


def remove_global_func(name: str) -> None:
    FUNCTIONS.pop(name, None)


def list_global_func_names() -> list[str]:
    register_libraries()
    return list(FUNCTIONS)
