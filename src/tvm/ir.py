"""Modules of functions that have not been built yet."""

from __future__ import annotations

import importlib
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
        self.by_name: dict[str, Any] = {}
        self.update(functions or {})

    @staticmethod
    def from_expr(expr: Any, functions: Mapping[Any, Any] | None = None) -> IRModule:
        """A module whose "main" is a Relay function, or an expression as a function of its free variables."""
        return IRModule({**(functions or {}), "main": expr})

    @property
    def functions(self) -> dict[Any, Any]:
        return {_relay().GlobalVar(name): function for name, function in self.by_name.items()}

    def get_global_var(self, name: str) -> Any:
        self[name]
        return _relay().GlobalVar(name)

    def get_global_vars(self) -> list[Any]:
        return list(self.functions)

    def __getitem__(self, var: Any) -> Any:
        if var not in self:
            raise InvalidValue(f"the module has no function {_name(var)!r}; it has {list(self.by_name)}")
        return self.by_name[_name(var)]

    def __setitem__(self, var: Any, val: Any) -> None:
        self.by_name[_name(var)] = _relay().expr.as_function(val) if _is_relay(val) else val

    def __contains__(self, var: Any) -> bool:
        return _name(var) in self.by_name

    def update(self, other: IRModule | Mapping[Any, Any]) -> None:
        if not isinstance(other, IRModule | Mapping):
            raise InvalidValue(
                f"expected functions by name, not a {type(other).__name__}; IRModule.from_expr takes one"
            )
        for var, function in (other.by_name if isinstance(other, IRModule) else other).items():
            self[var] = function

    def astext(self, show_meta_data: bool = True) -> str:
        texts = (_relay().format_definition(name, f) if _is_relay(f) else str(f) for name, f in self.by_name.items())
        return "\n\n".join(texts)

    def script(self) -> str:
        return self.astext()

    def show(self) -> None:
        print(self)

    def __repr__(self) -> str:
        return self.astext(show_meta_data=False)


def _name(var: Any) -> str:
    return getattr(var, "name_hint", var)


def _relay() -> Any:
    """Imported late, since programs that only write kernels don't need it."""
    return importlib.import_module("tvm.relay")


def _is_relay(value: Any) -> bool:
    return any(kind.__module__.startswith("tvm.relay.") for kind in type(value).__mro__)


def structural_equal(lhs: Any, rhs: Any, map_free_vars: bool = False) -> bool:
    """Whether two modules, Relay programs or types differ at most in their variables' names."""
    if isinstance(lhs, IRModule) and isinstance(rhs, IRModule):
        same_names = lhs.by_name.keys() == rhs.by_name.keys()
        return same_names and all(structural_equal(lhs[name], rhs[name], map_free_vars) for name in lhs.by_name)
    if _is_relay(lhs) and isinstance(lhs, _relay().Expr) and isinstance(rhs, _relay().Expr):
        return bool(_relay().analysis.structural_equal(lhs, rhs, map_free_vars))
    return bool(lhs == rhs)


def assert_structural_equal(lhs: Any, rhs: Any, map_free_vars: bool = False) -> None:
    if not structural_equal(lhs, rhs, map_free_vars):
        raise InvalidValue(f"these differ:\n{lhs}\n{rhs}")


_FROM_RELAY = {"Node": "Expr", "RelayExpr": "Expr", "BaseFunc": "Function"}
_FROM_RELAY |= {
    name: name for name in ("FuncType", "GlobalVar", "IncompleteType", "Op", "TensorType", "TupleType", "Type")
}


def __getattr__(name: str) -> Any:
    return getattr(_relay(), _FROM_RELAY[name]) if name in _FROM_RELAY else missing_attribute(__name__)(name)
