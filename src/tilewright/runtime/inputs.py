"""Checks a caller's inputs against a Plan's, and finds the symbolic sizes from their shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.dtype import as_dtype
from tilewright.errors import Error
from tilewright.runtime.array import Array
from tilewright.runtime.device import Device, as_bytes
from tilewright.runtime.exchange import borrow
from tilewright.runtime.plan import Check, Port
from tilewright.runtime.sizes import evaluate_size, format_size


def describe(port: Port) -> str:
    return f"'{port.name}' ({port.dtype}[{', '.join(map(format_size, port.shape))}])"


def is_plain(port: Port) -> bool:
    """Whether it is one tensor."""
    return not (port.symbol or port.sequence or port.optional)


def input_symbols(ports: Sequence[Port]) -> list[str]:
    """Those that a caller gives, as numbers or by the shapes of tensors."""
    sizes = [size for port in ports for size in (port.shape if is_plain(port) else [port.symbol])]
    return list(dict.fromkeys(size for size in sizes if size and isinstance(size, str)))


def in_order(ports: Sequence[Port], inputs: Mapping[str, Any]) -> list[Any]:
    """The value for each port."""
    if type(inputs) is not dict and not isinstance(inputs, Mapping):  # the second test is slow
        raise Error(f"expected a dictionary from input names to arrays, not a {type(inputs).__name__}")
    values = [inputs[port.name] for port in ports if port.name in inputs]
    if len(values) == len(inputs) == len(ports):
        return values
    if absent := [port.name for port in ports if port.optional and port.name not in inputs]:
        return in_order(ports, {**inputs, **dict.fromkeys(absent)})
    names = [port.name for port in ports]
    problems = [f"there is no input named {name!r}" for name in inputs if name not in names]
    problems += [f"input {name!r} is missing" for name in names if name not in inputs]
    raise Error(f"{'; '.join(problems)}. The model takes {', '.join(map(describe, ports)) or 'no inputs'}")


def as_input(port: Port, value: Any, likely: Device | None = None) -> np.ndarray | Array:
    """`value` as a host array of the port's type, or as an `Array` if it lies on a GPU, such as the `likely` one."""
    if hasattr(value, "is_neg") and value.is_neg():  # DLPack knows nothing of a sign that PyTorch has only noted
        value = value.resolve_neg()
    if type(value) is not np.ndarray and (
        (lent := borrow(value, likely)) or isinstance(value, Array) or _eludes_numpy(port, value)
    ):
        try:
            array = lent or Array.from_dlpack(value.detach() if hasattr(value, "detach") else value)
        except Error as error:
            raise Error(f"input {describe(port)} can't be used: {error}") from None
        if array.dtype != port.dtype:
            raise Error(f"input {describe(port)} was given {array.dtype} values; convert them to {port.dtype}")
        if array.device.kind != "cpu":
            return array
        value = as_bytes(array.memory).view(array.dtype.numpy).reshape(array.shape)
    return as_host_array(port, value)


def _eludes_numpy(port: Port, value: Any) -> bool:
    """Through DLPack, NumPy takes neither a GPU's tensors nor bfloat16 and float8."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return False
    try:
        return port.dtype.startswith(("bfloat16", "float8")) or value.__dlpack_device__()[0] != 1
    except (BufferError, RuntimeError, TypeError, ValueError):
        return False  # and reading it on the host will say what is wrong


def as_host_array(port: Port, value: Any) -> np.ndarray:
    """`value` as a row-major array of the port's type, with no copy if it is one already."""
    dtype = as_dtype(port.dtype).numpy
    array = value if type(value) is np.ndarray else _to_numpy(port, value, dtype)
    if array.dtype != dtype and array.dtype.newbyteorder("=") != dtype:
        raise Error(f"input {describe(port)} was given {array.dtype.name} values; convert them to {port.dtype}")
    if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    return np.array(array, dtype, order="C")


def _to_numpy(port: Port, value: Any, dtype: np.dtype[Any]) -> np.ndarray:
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            return np.from_dlpack(value.detach() if hasattr(value, "detach") else value)
        array = np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"input {describe(port)} can't be read as an array on the CPU: {error}") from None
    # Python's numbers have no width, so they take the input's if their values allow.
    if isinstance(value, list | tuple | int | float) and array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        return converted if as_dtype(port.dtype).is_float or np.array_equal(converted, array) else array
    return array


def bind_symbols(
    ports: Sequence[Port],
    checks: Sequence[Check],
    shapes: Sequence[tuple[int, ...]],
    numbers: Mapping[str, int] | None = None,
) -> dict[str, int]:
    """The symbols' values for inputs of these shapes, given those of the inputs that are numbers."""
    symbols = dict(numbers or {})
    origins = {port.symbol: port.name for port in ports}
    distinct: dict[Any, tuple[Port, tuple[int, ...]]] = {}  # a decoder's many caches are all alike
    for port, shape in zip(ports, shapes, strict=True):
        distinct.setdefault((port.shape, tuple(shape)), (port, shape))
    for port, shape in distinct.values():
        fixed_differ = any(isinstance(a, int) and a != b for a, b in zip(port.shape, shape, strict=False))
        if len(shape) != len(port.shape) or fixed_differ:
            raise Error(f"input {describe(port)} was given an array of shape {shape}")
        for symbol, size in zip(port.shape, shape, strict=True):
            if isinstance(symbol, str) and symbols.setdefault(symbol, size) != size:
                raise Error(
                    f"the size '{symbol}' is {symbols[symbol]} in input '{origins[symbol]}', "
                    f"but {size} in input '{port.name}'"
                )
            origins.setdefault(str(symbol), port.name)
    sizes = ", ".join(f"{symbol} = {size}" for symbol, size in symbols.items())
    for port, shape in distinct.values():
        if any(
            isinstance(a, tuple) and max(0, evaluate_size(a, symbols)) != b
            for a, b in zip(port.shape, shape, strict=True)
        ):
            raise Error(f"input {describe(port)} was given an array of shape {shape}, but {sizes}")
    for check in checks:
        if not evaluate_size(check.condition, symbols):
            raise Error(f"can't run with {sizes}: {check.message}")
    return symbols
