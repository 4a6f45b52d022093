"""Classic objects are views of Tilewright's own. `native` and `classic` go between the two."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from tilewright.dtype import INT32, INT64
from tilewright.ir import Const, Dim, Expr, cast, const
from tilewright.ir.expr import Arithmetic
from tvm._modules import refuse_member

_VIEWS: dict[type, type[View]] = {}


class Object:
    """The base of the classic API's objects."""

    def same_as(self, other: object) -> bool:
        return other is self

    @property
    def handle(self) -> Any:
        """It tells objects apart, but is no address that native code could use."""
        return ctypes.c_void_p(id(self.native if isinstance(self, View) else self))

    def legacy_repr(self) -> str:
        return repr(self)


class View(Object):
    """Two views of one object are equal. A subclass says with `of=` which class it shows."""

    native: Any
    forwarded: ClassVar[tuple[str, ...]] = ()
    """The attributes and methods that are the object's own, with arguments and results translated."""

    def __init_subclass__(cls, of: type | None = None) -> None:
        if of is not None:
            _VIEWS[of] = cls

    def __init__(self, shown: Any) -> None:
        self.native = shown

    def __getattr__(self, name: str) -> Any:
        if name not in self.forwarded:
            refuse_member(self, name)
        found = getattr(self.native, name)
        return translated(found) if callable(found) else classic(found)

    def same_as(self, other: object) -> bool:
        return isinstance(other, View) and other.native is self.native

    def __eq__(self, other: object) -> Any:
        return self.same_as(other)

    def __hash__(self) -> int:
        return id(self.native)

    def __repr__(self) -> str:
        return repr(self.native)


def native(value: Any) -> Any:
    if isinstance(value, View):
        return value.native
    if isinstance(value, Arithmetic):
        return value.as_expr()
    if isinstance(value, list | tuple):
        return [native(item) for item in value]
    if isinstance(value, Mapping):
        return {native(key): native(item) for key, item in value.items()}
    return value


def classic(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [classic(item) for item in value]
    view = next((_VIEWS[kind] for kind in type(value).__mro__ if kind in _VIEWS), None)
    return value if view is None else view(value)


def translated(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of Tilewright's, taking and giving classic objects."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return classic(function(*native(args), **native(kwargs)))

    return call


def plain(value: Any) -> Any:
    """Like `native`, but with Python numbers for constants and tuples for sequences, as attributes must be."""
    if isinstance(value, list | tuple | range):
        return tuple(map(plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, _VIEWS[Expr]) and isinstance(value.native, Const):
        return value.value
    value = native(value)
    return value.value if isinstance(value, Const) else value


def sizes(shape: Any) -> tuple[Any, ...]:
    """A shape or a list of axes, which may be given as its one entry."""
    given = plain(shape)
    return given if isinstance(given, tuple) else (given,)


def size_expr(size: Dim) -> Any:
    """A size as classic programs see it: an expression, in 32 bits unless it needs more."""
    if isinstance(size, int):
        return _VIEWS[Expr](const(size))
    return _VIEWS[Expr](size if any(var.dtype is INT64 for var in size.free_vars) else cast(size, INT32))
