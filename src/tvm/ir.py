"""Modules of functions that have not been built yet."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tvm import transform as transform
from tvm._modules import missing_attribute
from tvm.error import InvalidValue
from tvm.tir.expr import PrimExpr as PrimExpr
from tvm.tir.expr import Range as Range


class IRModule:
    """Functions by name: those that `tvm.lower` gives, or Relay's."""

    def __init__(self, functions: Mapping[Any, Any] | None = None) -> None:
        self.functions: dict[str, Any] = {}
        self.update(functions or {})

    def __getitem__(self, var: Any) -> Any:
        if var not in self:
            raise InvalidValue(f"the module has no function {_name(var)!r}; it has {list(self.functions)}")
        return self.functions[_name(var)]

    def __setitem__(self, var: Any, val: Any) -> None:
        self.functions[_name(var)] = val

    def __contains__(self, var: Any) -> bool:
        return _name(var) in self.functions

    def update(self, other: IRModule | Mapping[Any, Any]) -> None:
        for var, function in (other.functions if isinstance(other, IRModule) else other).items():
            self[var] = function

    def astext(self, show_meta_data: bool = True) -> str:
        return "\n\n".join(map(str, self.functions.values()))

    def script(self) -> str:
        return self.astext()

    def show(self) -> None:
        print(self)

    def __repr__(self) -> str:
        return self.astext(show_meta_data=False)


def _name(var: Any) -> str:
    return getattr(var, "name_hint", var)


__getattr__ = missing_attribute(__name__)
