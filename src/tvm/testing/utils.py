"""Comparisons, the targets to test on, and pytest's marks and fixtures in their classic spellings."""

from __future__ import annotations

import copy
import functools
import importlib
import importlib.util
import inspect
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm.error import InvalidValue, TVMError
from tvm.runtime.devices import Device
from tvm.testing._checks import *  # noqa: F403
from tvm.testing._features import *  # noqa: F403
from tvm.testing._gradients import check_numerical_grads as check_numerical_grads
from tvm.testing._targets import *  # noqa: F403
from tvm.transform import PassContext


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


def strtobool(val: str) -> int:
    is_true = val.lower() in ("y", "yes", "t", "true", "on", "1")
    if not is_true and val.lower() not in ("n", "no", "f", "false", "off", "0"):
        raise InvalidValue(f"{val!r} is neither true nor false")
    return int(is_true)


def identity_after(x: object, sleep: float) -> object:
    time.sleep(sleep)
    return x


def terminate_self() -> None:
    sys.exit(-1)


def install_request_hook(depth: int) -> None:
    """Tutorials begin with this. As in TVM, it has no effect outside TVM's own CI, whose mirrors it is for."""


def main() -> None:
    """Runs pytest, with the plugin, on the file that calls this."""
    caller = sys._getframe(1).f_code.co_filename
    sys.exit(_pytest().main([caller, "-p", "tvm.testing.plugin", *sys.argv[1:]]))


def enable_span_filling() -> PassContext:
    return PassContext(config={"relay.frontend.fill_span": True})


def disable_span_filling() -> PassContext:
    return PassContext(config={"relay.frontend.fill_span": False})
