"""Comparisons, the targets to test on, and pytest's marks and fixtures in their classic spellings."""

from __future__ import annotations

import copy
import functools
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm.error import InvalidValue, TVMError
from tvm.runtime.devices import Device, device, enabled
from tvm.testing._gradients import check_numerical_grads as check_numerical_grads

DEFAULT_TEST_TARGETS = ["llvm", "cuda", "opencl", "vulkan", "metal", "rocm"]
GPUS = ("cuda", "opencl", "vulkan", "metal", "rocm")


def _pytest() -> Any:
    return importlib.import_module("pytest")


def assert_allclose(actual: Any, desired: Any, rtol: float = 1e-7, atol: float = 1e-7, verbose: bool = True) -> None:
    """The shapes must match, unless one side is a single number."""
    actual, desired = np.asanyarray(actual), np.asanyarray(desired)
    if actual.shape != desired.shape and actual.ndim and desired.ndim:
        raise AssertionError(f"the shape is {actual.shape}, but it should be {desired.shape}")
    np.testing.assert_allclose(actual, desired, rtol=rtol, atol=atol, verbose=verbose)


def device_test(dev: Device, device_type: int, device_id: int) -> Device:
    if dev != Device(device_type, device_id):
        raise TVMError(f"{dev} is not the device with the type {device_type} and the number {device_id}")
    return dev


context_test = device_test


def listed_targets() -> list[str]:
    """Those of TVM_TEST_TARGETS, whether or not they can run here."""
    listed = [target.strip() for target in os.environ.get("TVM_TEST_TARGETS", "").split(";")]
    return list(dict.fromkeys(filter(None, listed))) or DEFAULT_TEST_TARGETS


def target_kind(target: Any) -> str:
    return (str(target).split() or [""])[0]


def device_enabled(target: Any) -> bool:
    kind = target_kind(target)
    return kind in map(target_kind, listed_targets()) and kind in Device.STR2MASK and device(kind).exist


def enabled_targets() -> list[tuple[str, Device]]:
    return [(target, device(target)) for target in listed_targets() if device_enabled(target)]


@dataclass(frozen=True)
class Feature:
    """A decorator that marks a test, and skips it where the feature is not `present`."""

    names: tuple[str, ...]
    present: Callable[[], bool] = lambda: True

    def marks(self, support_required: str = "compile-and-run") -> list[Any]:
        mark = _pytest().mark
        absent = support_required == "compile-and-run" and not self.present()
        return [*(getattr(mark, name) for name in self.names), mark.skipif(absent, reason=f"no {self.names[0]} here")]

    def __call__(self, func: Any = None, *, support_required: str = "compile-and-run") -> Any:
        marks = _Marks(self.marks(support_required))
        return marks if func is None else marks(func)


class _Marks(list[Any]):
    """What calling a feature with no test gives: a list of marks in some releases, and a decorator in others."""

    def __call__(self, func: Any) -> Any:
        return functools.reduce(lambda marked, mark: mark(marked), self, func)


def _on(kind: str, *names: str) -> Feature:
    return Feature((*names, kind, *["gpu"] * (kind in GPUS)), lambda: device_enabled(kind))


uses_gpu = Feature(("gpu",))
requires_gpu = Feature(("gpu",), lambda: any(device(kind).exist for kind in GPUS))
requires_llvm = _on("llvm")
requires_cuda = _on("cuda")
requires_opencl = _on("opencl")
requires_vulkan = _on("vulkan")
requires_metal = _on("metal")
requires_rocm = _on("rocm")
requires_cudnn = _on("cuda", "cudnn")
requires_cublas = _on("cuda", "cublas")
requires_cudagraph = _on("cuda", "cudagraph")
requires_rpc = Feature(("rpc",), lambda: enabled("rpc"))


def requires_package(*packages: str) -> Any:
    missing = [name for name in packages if importlib.util.find_spec(name.partition(".")[0]) is None]
    return _pytest().mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def parametrize_targets(*args: Any) -> Any:
    """Runs a test on these targets. Used bare, it leaves the choice to the plugin."""
    if len(args) == 1 and callable(args[0]):
        return args[0]
    return _pytest().mark.parametrize("target", args)


def exclude_targets(*args: str) -> Any:
    return _pytest().mark.exclude_targets(*args)


def known_failing_targets(*args: str) -> Any:
    return _pytest().mark.known_failing_targets(*args)


def parameter(*values: Any, ids: Any = None, by_dict: Mapping[str, Any] | None = None) -> Any:
    """A fixture with these values, named by the variable that it is assigned to."""
    if by_dict is not None:
        if values or ids:
            raise InvalidValue("give parameter() either by_dict, or values and ids")
        values, ids = tuple(by_dict.values()), list(by_dict)
    return _pytest().fixture(lambda *_, request: request.param, params=values, ids=ids, scope="session")


@dataclass(frozen=True, eq=False)
class Table:
    """Fixtures, one for each column of the rows, that the plugin varies together."""

    fixtures: list[Any]
    rows: Sequence[Any]
    ids: Any


TABLES: list[Table] = []


def parameters(*value_sets: Any, ids: Any = None) -> list[Any]:
    widths = {len(row.values if hasattr(row, "marks") else row) for row in value_sets}
    if len(widths) != 1:
        raise InvalidValue("the rows given to parameters() must all have one length")
    fixtures = [_pytest().fixture(lambda *_, request: request.param) for _ in range(widths.pop())]
    TABLES.append(Table(fixtures, value_sets, ids))
    return fixtures


def fixture(func: Any = None, *, cache_return_value: bool = False) -> Any:
    """With `cache_return_value`, it runs once for each set of arguments, and each test gets a copy of the result."""
    if func is None:
        return functools.partial(fixture, cache_return_value=cache_return_value)
    results: dict[Any, Any] = {}
    is_method = next(iter(inspect.signature(func).parameters), "") == "self"

    @functools.wraps(func)
    def cached(*args: Any, **kwargs: Any) -> Any:
        key = tuple(map(_key, [*args[is_method:], *kwargs.values()]))
        if key not in results:
            results[key] = func(*args, **kwargs), args, kwargs  # arguments that are known by their ids must live on
        return copy.deepcopy(results[key][0])

    return _pytest().fixture(cached if cache_return_value else func)


def _key(argument: Any) -> Any:
    try:
        hash(argument)
    except TypeError:
        return id(argument)
    return type(argument), argument


def main() -> None:
    """Runs pytest, with the plugin, on the file that calls this."""
    caller = sys._getframe(1).f_code.co_filename
    sys.exit(_pytest().main([caller, "-p", "tvm.testing.plugin", *sys.argv[1:]]))
