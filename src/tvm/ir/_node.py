"""The base of expressions, types and modules."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar

from tvm._modules import refuse_member
from tvm._views import Object

if TYPE_CHECKING:
    from tvm.ir.base import Span


class Identity(enum.Enum):
    """What two uses of one node have in common, beyond its fields."""

    NONE = enum.auto()
    SHARED = enum.auto()
    """It is computed once, so two equal nodes are another program than one that is used twice."""
    VARIABLE = enum.auto()


class Node(Object):
    _fields: ClassVar[tuple[str, ...]] = ()
    """The attributes that its constructor takes, in that order, but for the span."""
    _binds: ClassVar[tuple[str, ...]] = ()
    """Those of them that bind variables."""
    _identity: ClassVar[Identity] = Identity.NONE
    span: Span | None = None

    def _compared(self) -> Iterable[tuple[str, object]]:
        """What structural equality looks at."""
        return ((name, getattr(self, name)) for name in self._fields)

    if not TYPE_CHECKING:  # which would let any name pass
        __getattr__ = refuse_member
