"""Relay's types. They compare by value."""

from __future__ import annotations

import typing
from collections.abc import Iterable
from dataclasses import dataclass

from tilewright.dtype import as_dtype
from tilewright.ir import Dim, as_dim
from tvm._views import size_expr, sizes
from tvm.error import TVMError


@dataclass(frozen=True)
class Any:
    """A size that is known only when the program runs."""

    def __repr__(self) -> str:
        return "?"


class Type:
    def astext(self, show_meta_data: bool = True) -> str:
        return repr(self)


@dataclass(frozen=True, repr=False)
class IncompleteType(Type):
    """A type that inference will fill in."""

    kind: int = 0

    def __repr__(self) -> str:
        return "?"


class TensorType(Type):
    def __init__(self, shape: typing.Any, dtype: str = "float32") -> None:
        self.dims: tuple[Dim | Any, ...] = tuple(map(_dim, sizes(shape)))
        self.dtype = as_dtype(dtype)

    @property
    def shape(self) -> list[typing.Any]:
        return [size if isinstance(size, Any) else size_expr(size) for size in self.dims]

    @property
    def concrete_shape(self) -> tuple[int, ...]:
        if not all(isinstance(size, int) for size in self.dims):
            raise TVMError(f"{self} has sizes that are not known yet")
        return typing.cast("tuple[int, ...]", self.dims)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorType) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"Tensor[({', '.join(map(str, self.dims))}), {self.dtype}]" if self.dims else str(self.dtype)


def _dim(size: typing.Any) -> Dim | Any:
    if isinstance(size, Any):
        return size
    if size is None or isinstance(size, float | str) or (isinstance(size, int) and size < 0):
        raise TVMError(f"a size must be a whole number that is not negative, or relay.Any(), but it is {size!r}")
    return as_dim(size)


@dataclass(unsafe_hash=True, repr=False)
class TupleType(Type):
    fields: tuple[Type, ...]

    def __init__(self, fields: Iterable[Type]) -> None:
        self.fields = tuple(fields)

    def __repr__(self) -> str:
        return f"({', '.join(map(repr, self.fields))}{',' * (len(self.fields) == 1)})"


@dataclass(unsafe_hash=True, repr=False)
class FuncType(Type):
    arg_types: tuple[Type, ...]
    ret_type: Type

    def __init__(self, arg_types: Iterable[Type], ret_type: Type) -> None:
        self.arg_types, self.ret_type = tuple(arg_types), ret_type

    def __repr__(self) -> str:
        return f"fn ({', '.join(map(repr, self.arg_types))}) -> {self.ret_type}"


def scalar_type(dtype: str) -> TensorType:
    return TensorType((), dtype)


def is_dynamic(tensor_type: Type) -> bool:
    if isinstance(tensor_type, TupleType):
        return any(map(is_dynamic, tensor_type.fields))
    return isinstance(tensor_type, TensorType) and not all(isinstance(size, int) for size in tensor_type.dims)
