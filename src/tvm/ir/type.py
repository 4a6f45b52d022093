"""Types. They compare by value, but for type variables, and print as in Relay's text."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass

from tilewright.dtype import DType, as_dtype
from tvm.ir._node import Identity, Node


class TypeKind(enum.IntEnum):
    Type = 0
    ShapeVar = 1
    BaseType = 2
    Constraint = 4
    AdtHandle = 5
    TypeData = 6


class Type(Node):
    def astext(self, show_meta_data: bool = True) -> str:
        return repr(self)


class TypeConstraint(Type):
    pass


@dataclass(frozen=True, repr=False)
class IncompleteType(Type):
    """A type that inference will fill in."""

    kind: int = TypeKind.Type
    _fields = ("kind",)

    def __repr__(self) -> str:
        return "?"


@dataclass(eq=False, repr=False)
class TypeVar(Type):
    """Stands for any type, in a function that is compiled anew for each call."""

    name_hint: str
    kind: int = TypeKind.Type
    _fields = ("name_hint", "kind")
    _identity = Identity.VARIABLE

    def _compared(self) -> Iterable[tuple[str, object]]:
        return [("kind", self.kind)]

    def __repr__(self) -> str:
        return self.name_hint


@dataclass(unsafe_hash=True, repr=False)
class TupleType(Type):
    fields: tuple[Type, ...]
    _fields = ("fields",)

    def __init__(self, fields: Iterable[Type]) -> None:
        self.fields = tuple(fields)

    def __repr__(self) -> str:
        return f"({', '.join(map(repr, self.fields))}{',' * (len(self.fields) == 1)})"


@dataclass(unsafe_hash=True, repr=False)
class FuncType(Type):
    arg_types: tuple[Type, ...]
    ret_type: Type
    type_params: tuple[TypeVar, ...]
    type_constraints: tuple[TypeConstraint, ...]
    _fields = ("arg_types", "ret_type", "type_params", "type_constraints")
    _binds = ("type_params",)

    def __init__(
        self,
        arg_types: Iterable[Type],
        ret_type: Type,
        type_params: Iterable[TypeVar] | None = None,
        type_constraints: Iterable[TypeConstraint] | None = None,
    ) -> None:
        self.arg_types, self.ret_type = tuple(arg_types), ret_type
        self.type_params, self.type_constraints = tuple(type_params or ()), tuple(type_constraints or ())

    def _compared(self) -> Iterable[tuple[str, object]]:
        return ((name, getattr(self, name)) for name in ("type_params", "arg_types", "ret_type", "type_constraints"))

    def __repr__(self) -> str:
        generic = f"[{', '.join(map(repr, self.type_params))}]" if self.type_params else ""
        return f"fn {generic}({', '.join(map(repr, self.arg_types))}) -> {self.ret_type}"


@dataclass(frozen=True, repr=False)
class RelayRefType(Type):
    value: Type
    _fields = ("value",)

    def __repr__(self) -> str:
        return f"ref({self.value})"


@dataclass(unsafe_hash=True, repr=False)
class PrimType(Type):
    dtype: DType
    _fields = ("dtype",)

    def __init__(self, dtype: str) -> None:
        self.dtype = as_dtype(dtype)

    def __repr__(self) -> str:
        return str(self.dtype)


@dataclass(frozen=True, repr=False)
class PointerType(Type):
    element_type: Type
    storage_scope: str = ""
    _fields = ("element_type", "storage_scope")

    def __repr__(self) -> str:
        return f"Pointer({f'{self.storage_scope} ' if self.storage_scope else ''}{self.element_type})"
