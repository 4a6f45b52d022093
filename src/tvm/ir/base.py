"""Places in a source, and what can be asked of any node."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, ParamSpec, TypeVar

from tvm._views import Object
from tvm.error import InvalidValue
from tvm.ir import _structure
from tvm.ir._node import Node as Node
from tvm.runtime.registry import PackedFunc, get_global_func

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class SourceName(Node):
    name: str
    _fields = ("name",)


@dataclass(unsafe_hash=True)
class Span(Node):
    """Lines and columns count from 1. An importer's span has line 0, and a layer's name as its source."""

    source_name: SourceName | None
    line: int
    end_line: int
    column: int
    end_column: int
    _fields: ClassVar[tuple[str, ...]] = ("source_name", "line", "end_line", "column", "end_column")


class SequentialSpan(Span):
    """Of an expression that was made from several."""

    _fields = ("spans",)

    def __init__(self, spans: Iterable[Span]) -> None:
        super().__init__(None, 0, 0, 0, 0)
        self.spans = [each for span in spans for each in getattr(span, "spans", [span])]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SequentialSpan) and self.spans == other.spans

    def __hash__(self) -> int:
        return hash(tuple(self.spans))


class SourceMap(Object):
    """The texts that spans point into."""

    def __init__(self) -> None:
        self.source_map: dict[SourceName, str] = {}

    def add(self, name: str, content: str) -> SourceName:
        self.source_map[SourceName(name)] = content
        return SourceName(name)


class EnvFunc(Node):
    """A registered function, which is saved by its name."""

    _fields = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name
        self.func: PackedFunc = get_global_func(name)

    @staticmethod
    def get(name: str) -> EnvFunc:
        return EnvFunc(name)

    def __call__(self, *args: object) -> object:
        return self.func(*args)


def structural_equal(lhs: object, rhs: object, map_free_vars: bool = False) -> bool:
    """Whether two modules, programs or types differ at most in their spans and their bound variables' names."""
    return _structure.first_difference(lhs, rhs, map_free_vars) is None


def get_first_structural_mismatch(lhs: object, rhs: object, map_free_vars: bool = False) -> tuple[str, str] | None:
    path = _structure.first_difference(lhs, rhs, map_free_vars)
    return None if path is None else (path, path)


def assert_structural_equal(lhs: object, rhs: object, map_free_vars: bool = False) -> None:
    if (path := _structure.first_difference(lhs, rhs, map_free_vars)) is not None:
        raise InvalidValue(f"these differ at {path}:\n{lhs}\n{rhs}")


def structural_hash(node: object, map_free_vars: bool = False) -> int:
    """Equal for nodes that are structurally equal."""
    return _structure.digest(node, map_free_vars)


def save_json(node: object) -> str:
    """A module, an expression or a type, or a list or a dictionary of them, in a format that only `load_json` reads."""
    from tvm.relay import _json

    return _json.save(node)


def load_json(json_str: str | bytes) -> Any:
    from tvm.relay import _json

    return _json.load(json_str)


def deprecated(
    method_name: str, new_method_name: str
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            warnings.warn(f"{method_name} is now {new_method_name}", DeprecationWarning, stacklevel=2)
            return function(*args, **kwargs)

        return call

    return decorate
