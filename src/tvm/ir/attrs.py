"""The attributes of calls, functions and modules."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from tvm import tir
from tvm._views import Object, plain
from tvm.error import InvalidValue, TVMError


class Integer(int):
    """An attribute's number, which classic programs also read as `.value`."""

    @property
    def value(self) -> int:
        return int(self)


class MissingAttribute(TVMError, KeyError):
    __str__ = TVMError.__str__


@dataclass(frozen=True)
class AttrFieldInfo:
    name: str
    type_info: str
    description: str = ""


class Attrs(Mapping[str, Any], Object):
    """Read by item or by attribute. `given` leaves out those that took their default."""

    def __init__(self, given: Mapping[str, object], defaults: Mapping[str, object] | None = None) -> None:
        self.given: dict[str, Any] = dict(given)
        self._all = {**(defaults or {}), **given}

    def __getitem__(self, name: str) -> Any:
        if name not in self._all:
            raise MissingAttribute(f"there is no attribute {name!r}, only {list(self._all)}")
        return self._all[name]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_all", ()):
            raise AttributeError(f"there is no attribute {name!r}")
        return self._all[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def __repr__(self) -> str:
        return repr(self._all)

    def keys(self) -> list[str]:  # type: ignore[override]
        return list(self._all)

    def list_field_info(self) -> list[AttrFieldInfo]:
        return [AttrFieldInfo(name, type(value).__name__) for name, value in self.items()]

    def get_int(self, key: str) -> int:
        return int(self[key])

    def get_int_tuple(self, key: str) -> tuple[int, ...]:
        return tuple(map(int, self[key]))

    def get_str(self, key: str) -> str:
        return str(self[key])


class DictAttrs(Attrs):
    """Those of a function or a module, which may have any names."""

    def __init__(self, given: Mapping[str, object] | None = None) -> None:
        super().__init__({str(name): _boxed(value) for name, value in (given or {}).items()})


def _boxed(value: object) -> object:
    value = plain(value) if isinstance(value, tir.IntImm) else value
    return Integer(value) if type(value) is int else value


_Owner = TypeVar("_Owner", bound="WithAttrs")


class WithAttrs:
    """Each method gives a changed copy."""

    attrs: DictAttrs

    def with_attr(self: _Owner, attr_key_or_dict: str | Mapping[str, object], attr_value: object = None) -> _Owner:
        if isinstance(attr_key_or_dict, Mapping):
            return self.with_attrs(attr_key_or_dict)
        return self.with_attrs({attr_key_or_dict: attr_value})

    def with_attrs(self: _Owner, attr_map: Mapping[str, object]) -> _Owner:
        result = copy.copy(self)
        result.attrs = DictAttrs({**self.attrs, **attr_map})
        return result

    def without_attr(self: _Owner, attr_key: str) -> _Owner:
        result = copy.copy(self)
        result.attrs = DictAttrs({name: value for name, value in self.attrs.items() if name != attr_key})
        return result


def make_node(type_key: str, **kwargs: object) -> object:
    """Attributes, or a constant, by the name that classic TVM has for its class."""
    if type_key == "DictAttrs":
        return DictAttrs(kwargs)
    if type_key.endswith("Attrs"):
        return Attrs({name: plain(value) for name, value in kwargs.items()})
    if type_key in ("IntImm", "FloatImm"):
        return getattr(tir, type_key)(kwargs["dtype"], kwargs["value"])
    raise InvalidValue(f"make_node makes attributes, IntImm and FloatImm; call the class of {type_key!r} instead")
