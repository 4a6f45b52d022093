"""Tuples of tensors, as a program takes and gives them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from tilewright.dtype import as_dtype
from tilewright.runtime.array import Array
from tvm.error import InvalidValue
from tvm.runtime.ndarray import NDArray, as_numpy

Form: TypeAlias = "str | tuple[Form, ...] | None"
"""A value's tuples, with the dtype of each tensor. None is a part that has no declared type."""
Tensor: TypeAlias = np.ndarray | Array
Tensors: TypeAlias = "Tensor | tuple[Tensors, ...]"
_NARROWED = {"int64": "int32", "float64": "float32"}


def each_leaf(function: Callable[[Any], object], tree: object, make: Callable[[Iterable[Any]], object] = tuple) -> Any:
    return make([each_leaf(function, field, make) for field in tree]) if isinstance(tree, tuple) else function(tree)


def flat(tree: object) -> Iterator[Any]:
    return itertools.chain.from_iterable(map(flat, tree)) if isinstance(tree, tuple) else iter([tree])


def as_tensors(value: object, form: Form, name: str) -> Tensors:
    """Python's numbers and NumPy's 64-bit ones take the declared type, or without one, 32 bits."""
    if isinstance(form, tuple):
        if not isinstance(value, tuple | list) or len(value) != len(form):
            raise InvalidValue(f"{name!r} takes a tuple of {len(form)} fields")
        return tuple(as_tensors(*pair, f"{name}.{n}") for n, pair in enumerate(zip(value, form, strict=True)))
    if form is None and isinstance(value, tuple):
        return as_tensors(value, (None,) * len(value), name)
    if isinstance(value, NDArray):
        holds_bits = (value.dtype, form) == ("uint16", "bfloat16")
        return value.native.view(value.shape, form) if holds_bits else value.native
    data = as_numpy(value)
    dtype = as_dtype(form or _NARROWED.get(data.dtype.name, data.dtype))
    if data.dtype == np.uint16 and dtype == "bfloat16":
        return data.view(dtype.numpy)
    if not (isinstance(value, int) or (data.dtype.name in _NARROWED and (data.dtype.kind == "f") == dtype.is_float)):
        return data
    converted = data.astype(dtype.numpy, copy=False)
    if converted is not data and not dtype.is_float and (converted != data).any():
        raise InvalidValue(f"{name!r} is {dtype}, and its values don't fit in that")
    return converted
