"""Tuples of runtime values."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tvm._views import Object


class ADT(tuple[Any, ...], Object):
    """Fields, and the tag of the constructor that made them."""

    tag: int

    def __new__(cls, tag: int, fields: Iterable[Any]) -> ADT:
        value = super().__new__(cls, fields)
        value.tag = tag
        return value


def tuple_object(fields: Iterable[Any] | None = None) -> ADT:
    return ADT(0, () if fields is None else fields)


class ShapeTuple(tuple[int, ...], Object):
    def __new__(cls, shape: Iterable[int]) -> ShapeTuple:
        return super().__new__(cls, map(int, shape))


String = str
Array = list
Map = dict
