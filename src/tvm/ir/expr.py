"""What all of Relay's expressions have. Relay is imported late, since kernels don't need it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tvm._modules import missing_member
from tvm.error import InvalidValue
from tvm.ir._node import Node
from tvm.ir.type import Type
from tvm.tir.expr import PrimExpr as PrimExpr
from tvm.tir.expr import Range as Range

if TYPE_CHECKING:
    from tvm.relay.expr import Call


def _operator(name: str) -> Any:
    from tvm.relay._operator import get

    return get(name).call


def _infix(name: str, *, swapped: bool = False) -> Callable[[RelayExpr, Any], Call]:
    def method(self: RelayExpr, other: Any) -> Call:
        if not isinstance(other, RelayExpr):
            raise TypeError(f"can't {name} an expression and a {type(other).__name__}; wrap that in relay.const()")
        return _operator(name)(other, self) if swapped else _operator(name)(self, other)

    return method


class BaseExpr(Node):
    pass


class RelayExpr(BaseExpr):
    """Expressions compare by identity."""

    _checked_type_: Type | None = None

    @property
    def children(self) -> Sequence[RelayExpr]:
        return ()

    def with_children(self, children: Sequence[Any]) -> RelayExpr:
        """A copy without a type. What has no children stays itself."""
        return self

    @property
    def checked_type(self) -> Any:
        if self._checked_type_ is None:
            raise InvalidValue("this expression has no type yet; run relay.transform.InferType on its module")
        return self._checked_type_

    def astext(self, show_meta_data: bool = True, annotate: Callable[[RelayExpr], str] | None = None) -> str:
        from tvm.relay.base import astext

        return astext(self, show_meta_data, annotate)

    def __repr__(self) -> str:
        from tvm.relay.base import pretty_print

        return pretty_print(self)

    if not TYPE_CHECKING:  # which would then let any attribute pass
        __getattr__ = missing_member("tvm.relay.expr.Expr")

    def __call__(self, *args: RelayExpr) -> Call:
        from tvm.relay.expr import Call

        return Call(self, args)

    def astype(self, dtype: str) -> Call:
        return _operator("cast")(self, dtype)

    def __neg__(self) -> Call:
        return _operator("negative")(self)

    __add__, __radd__ = _infix("add"), _infix("add", swapped=True)
    __sub__, __rsub__ = _infix("subtract"), _infix("subtract", swapped=True)
    __mul__, __rmul__ = _infix("multiply"), _infix("multiply", swapped=True)
    __truediv__, __rtruediv__ = _infix("divide"), _infix("divide", swapped=True)
    __lt__, __le__ = _infix("less"), _infix("less_equal")
    __gt__, __ge__ = _infix("greater"), _infix("greater_equal")


class GlobalVar(RelayExpr):
    """It stands for a module's function of that name, so two of one name are equal."""

    _fields = ("name_hint",)

    def __init__(self, name_hint: str, type_annot: Type | None = None) -> None:
        self.name_hint, self._checked_type_ = name_hint, type_annot

    def same_as(self, other: object) -> bool:
        return self == other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GlobalVar) and other.name_hint == self.name_hint

    def __hash__(self) -> int:
        return hash(self.name_hint)
