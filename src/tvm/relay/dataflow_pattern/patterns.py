"""The kinds of pattern. They only describe: `matching` gives them their meaning."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from tvm._views import Object
from tvm.error import TVMError
from tvm.relay._operator import get
from tvm.relay._rewriting import region
from tvm.relay.expr import Expr, require_expr
from tvm.relay.ty import Type

__all__ = [
    "AltPattern", "AttrPattern", "CallPattern", "ConstantPattern", "DFPattern", "DataTypePattern", "DominatorPattern",
    "ExprPattern", "FunctionPattern", "IfPattern", "LetPattern", "ShapePattern", "TupleGetItemPattern", "TuplePattern",
    "TypePattern", "VarPattern", "WildcardPattern", "dominates", "has_attr", "has_dtype", "has_shape", "has_type",
    "is_constant", "is_expr", "is_if", "is_let", "is_op", "is_tuple", "is_tuple_get_item", "is_var", "wildcard",
]  # fmt: skip


class DFPattern(Object):
    """Patterns compare by identity. One that is used twice within another must match the same expression twice."""

    _parts: ClassVar[tuple[str, ...]] = ()
    """The fields that hold a pattern, a list of them, or None for any list."""

    def __post_init__(self) -> None:
        for name in self._parts:
            if isinstance(given := getattr(self, name), Iterable) and not isinstance(given, DFPattern | str):
                setattr(self, name, list(given))
        for part in self.children:
            require_pattern(part)

    @property
    def children(self) -> list[DFPattern]:
        fields = [getattr(self, name) for name in self._parts]
        return [part for field in fields if field is not None for part in (field if type(field) is list else [field])]

    def __call__(self, *args: DFPattern | None) -> CallPattern:
        """With None alone, a call may have any arguments."""
        return CallPattern(self, None if args == (None,) else args)  # type: ignore[arg-type]

    def __or__(self, other: DFPattern) -> AltPattern:
        return AltPattern(self, other)

    def __add__(self, other: DFPattern) -> CallPattern:
        return is_op("add")(self, other)

    def __sub__(self, other: DFPattern) -> CallPattern:
        return is_op("subtract")(self, other)

    def __mul__(self, other: DFPattern) -> CallPattern:
        return is_op("multiply")(self, other)

    def __truediv__(self, other: DFPattern) -> CallPattern:
        return is_op("divide")(self, other)

    def has_attr(self, attrs: Mapping[str, object]) -> DFPattern:
        return AttrPattern(self, attrs)

    def has_type(self, ttype: Type) -> DFPattern:
        return TypePattern(self, ttype)

    def has_dtype(self, dtype: str) -> DFPattern:
        return DataTypePattern(self, dtype)

    def has_shape(self, shape: Sequence[object]) -> DFPattern:
        return ShapePattern(self, shape)

    def dominates(self, parent: DFPattern, path: DFPattern | None = None) -> DFPattern:
        return DominatorPattern(parent, wildcard() if path is None else path, self)

    def optional(self, option_constructor: Callable[[DFPattern], DFPattern]) -> DFPattern:
        return self | option_constructor(self)

    def match(self, expr: Expr) -> bool:
        from tvm.relay.dataflow_pattern.matching import match

        return match(self, expr)

    def partition(
        self, expr: Expr, attrs: Mapping[str, object] | None = None, check: Callable[[Expr], bool] | None = None
    ) -> Expr:
        from tvm.relay.dataflow_pattern.rewriting import partition

        return partition(self, expr, attrs, check)

    def astext(self, show_meta_data: bool = True, annotate: Callable[[DFPattern], str] | None = None) -> str:
        """A line for each part. `annotate` gives what to add to it."""
        names = {part: f"%{n}" for n, part in enumerate(parts_of(self))}

        def shown(field: object) -> str:
            if isinstance(field, list):
                return f"[{', '.join(map(shown, field))}]"
            if isinstance(field, Expr) and field.children:
                return field.astext(show_meta_data).replace("\n", " ")
            return names[field] if isinstance(field, DFPattern) else repr(field)

        def line(part: DFPattern) -> str:
            fields = (shown(value) for name, value in vars(part).items() if not name.startswith("_"))
            return f"{names[part]} = {type(part).__name__}({', '.join(fields)}){annotate(part) if annotate else ''}"

        return "\n".join(map(line, names))

    def __repr__(self) -> str:
        return self.astext(show_meta_data=False)


def require_pattern(value: object) -> DFPattern:
    if not isinstance(value, DFPattern):
        advice = "; is_expr() makes one of an expression" if isinstance(value, Expr) else ""
        raise TVMError(f"expected a pattern, not a {type(value).__name__}{advice}")
    return value


def parts_of(pattern: DFPattern) -> list[DFPattern]:
    """Each once, after its own parts."""
    return region(pattern, ())  # type: ignore[arg-type, return-value]  # it needs only `children`


class WildcardPattern(DFPattern):
    """Anything."""

    _target: DFPattern | None = None

    def redirect_to(self, pat: DFPattern) -> None:
        """From now on it stands for `pat`, which may contain it."""
        self._target = require_pattern(pat)


class ConstantPattern(DFPattern):
    pass


class ExprPattern(DFPattern):
    """An expression that is structurally equal to this one."""

    def __init__(self, expr: Expr) -> None:
        self.expr = require_expr(expr)


class VarPattern(DFPattern):
    def __init__(self, name_hint: str = "") -> None:
        self.name = name_hint


@dataclass(eq=False, repr=False)
class CallPattern(DFPattern):
    """The operands of `add` and `multiply` may be swapped, and a product and a quotient may be in either order."""

    op: DFPattern
    args: Sequence[DFPattern] | None
    _parts = ("op", "args")


@dataclass(eq=False, repr=False)
class FunctionPattern(DFPattern):
    params: Sequence[DFPattern] | None
    body: DFPattern
    _parts = ("params", "body")


@dataclass(eq=False, repr=False)
class IfPattern(DFPattern):
    cond: DFPattern
    true_branch: DFPattern
    false_branch: DFPattern
    _parts = ("cond", "true_branch", "false_branch")


@dataclass(eq=False, repr=False)
class LetPattern(DFPattern):
    var: DFPattern
    value: DFPattern
    body: DFPattern
    _parts = ("var", "value", "body")


@dataclass(eq=False, repr=False)
class TuplePattern(DFPattern):
    fields: Sequence[DFPattern] | None
    _parts = ("fields",)

    def __getitem__(self, index: int) -> DFPattern:
        return (self.fields or ())[index]

    def __len__(self) -> int:
        return len(self.fields or ())

    def astype(self, _: str) -> DFPattern:
        raise TypeError("a tuple has no dtype")


class TupleGetItemPattern(DFPattern):
    _parts = ("tuple",)

    def __init__(self, tuple_value: DFPattern, index: int | None = None) -> None:
        self.tuple, self.index = require_pattern(tuple_value), -1 if index is None else int(index)


@dataclass(eq=False, repr=False)
class AltPattern(DFPattern):
    """The left one is tried first."""

    left: DFPattern
    right: DFPattern
    _parts = ("left", "right")


class TypePattern(DFPattern):
    _parts = ("pattern",)

    def __init__(self, pattern: DFPattern, ttype: Type) -> None:
        self.pattern, self.type = require_pattern(pattern), ttype


@dataclass(eq=False, repr=False)
class DataTypePattern(DFPattern):
    pattern: DFPattern
    dtype: str
    _parts = ("pattern",)


@dataclass(eq=False, repr=False)
class ShapePattern(DFPattern):
    pattern: DFPattern
    shape: Sequence[object]
    _parts = ("pattern",)


@dataclass(eq=False, repr=False)
class AttrPattern(DFPattern):
    """An operator, a call or a function that has these attributes."""

    pattern: DFPattern
    attrs: Mapping[str, object]
    _parts = ("pattern",)


@dataclass(eq=False, repr=False)
class DominatorPattern(DFPattern):
    """A `child`, through which go all uses of one `parent`, with only matches of `path` between the two."""

    parent: DFPattern
    path: DFPattern
    child: DFPattern
    _parts = ("parent", "path", "child")


def wildcard() -> WildcardPattern:
    return WildcardPattern()


def is_constant() -> DFPattern:
    return ConstantPattern()


def is_expr(expr: Expr) -> DFPattern:
    return ExprPattern(expr)


def is_op(op_name: str) -> DFPattern:
    return ExprPattern(get(op_name))


def is_var(name: str = "") -> DFPattern:
    return VarPattern(name)


def is_tuple(fields: Sequence[DFPattern] | None) -> DFPattern:
    return TuplePattern(fields)


def is_tuple_get_item(tuple_value: DFPattern, index: int | None = None) -> DFPattern:
    return TupleGetItemPattern(tuple_value, index)


def is_if(cond: DFPattern, true_branch: DFPattern, false_branch: DFPattern) -> DFPattern:
    return IfPattern(cond, true_branch, false_branch)


def is_let(var: DFPattern, value: DFPattern, body: DFPattern) -> DFPattern:
    return LetPattern(var, value, body)


def has_type(ttype: Type, pattern: DFPattern | None = None) -> DFPattern:
    return TypePattern(_or_anything(pattern), ttype)


def has_dtype(dtype: str, pattern: DFPattern | None = None) -> DFPattern:
    return DataTypePattern(_or_anything(pattern), dtype)


def has_shape(shape: Sequence[object], pattern: DFPattern | None = None) -> DFPattern:
    return ShapePattern(_or_anything(pattern), shape)


def has_attr(attrs: Mapping[str, object], pattern: DFPattern | None = None) -> DFPattern:
    return AttrPattern(_or_anything(pattern), attrs)


def dominates(parent: DFPattern, path: DFPattern, child: DFPattern) -> DFPattern:
    return DominatorPattern(parent, path, child)


def _or_anything(pattern: DFPattern | None) -> DFPattern:
    return wildcard() if pattern is None else pattern
