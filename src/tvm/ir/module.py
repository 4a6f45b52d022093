"""Modules of functions that have not been built yet."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, TypeAlias

from tvm.error import InvalidValue, refuse_options
from tvm.ir._node import Node
from tvm.ir.attrs import DictAttrs, WithAttrs
from tvm.ir.base import SourceMap
from tvm.ir.expr import GlobalVar, RelayExpr
from tvm.ir.function import BaseFunc

Name: TypeAlias = str | GlobalVar
Functions: TypeAlias = Mapping[str, object] | Mapping[GlobalVar, object]


class IRModule(WithAttrs, Node):
    """Functions by name: those that `tvm.lower` gives, or Relay's."""

    _fields = ("by_name", "type_definitions", "attrs")

    def __init__(
        self,
        functions: Functions | None = None,
        type_definitions: Mapping[object, object] | None = None,
        attrs: Mapping[str, object] | None = None,
        global_infos: Mapping[str, object] | None = None,
    ) -> None:
        refuse_options("IRModule", type_definitions=type_definitions, global_infos=global_infos)
        self.by_name: dict[str, Any] = {}
        self.type_definitions: dict[str, object] = {}
        self.attrs, self.source_map = DictAttrs(attrs), SourceMap()
        self.update(functions or {})

    @staticmethod
    def from_expr(
        expr: object, functions: Functions | None = None, type_defs: Mapping[object, object] | None = None
    ) -> IRModule:
        """A module whose "main" is a Relay function, or an expression as a function of its free variables."""
        module = IRModule(functions, type_defs)
        module[expr.attrs.get("global_symbol", "main") if isinstance(expr, BaseFunc) else "main"] = expr
        return module

    def with_functions(self, functions: Functions) -> IRModule:
        """A module with these functions alone, and this one's attributes."""
        module = IRModule(functions, attrs=self.attrs)
        module.source_map = self.source_map
        return module

    def clone(self) -> IRModule:
        return self.with_functions(self.by_name)

    __copy__ = clone

    @property
    def functions(self) -> dict[GlobalVar, Any]:
        return {self.get_global_var(name): function for name, function in self.by_name.items()}

    def functions_items(self) -> list[tuple[GlobalVar, Any]]:
        return sorted(self.functions.items(), key=lambda item: item[0].name_hint)

    def get_global_var(self, name: str) -> GlobalVar:
        return GlobalVar(name, getattr(self[name], "_checked_type_", None))

    @property
    def global_var_map_(self) -> dict[str, GlobalVar]:
        return {var.name_hint: var for var in self.functions}

    def get_global_vars(self) -> list[GlobalVar]:
        return list(self.functions)

    def get_global_type_vars(self) -> list[object]:
        return []

    def get_attr(self, attr_key: str) -> Any:
        return self.attrs.get(attr_key)

    def with_attr(self, attr_key: str | Mapping[str, object], attr_value: object = None) -> IRModule:
        return super().with_attr(attr_key, attr_value)

    def __getitem__(self, var: Name) -> Any:
        if var not in self:
            raise InvalidValue(f"the module has no function {_name(var)!r}; it has {list(self.by_name)}")
        return self.by_name[_name(var)]

    def __setitem__(self, var: Name, val: object) -> None:
        is_relay = isinstance(val, RelayExpr) or hasattr(val, "astuple")
        self.by_name[_name(var)] = _relay().expr.as_function(val) if is_relay else val

    def update_func(self, var: Name, func: object) -> None:
        self[var] = func

    def __delitem__(self, var: Name) -> None:
        self[var]
        del self.by_name[_name(var)]

    def __contains__(self, var: Name) -> bool:
        return _name(var) in self.by_name

    def update(self, other: IRModule | Functions) -> None:
        if not isinstance(other, IRModule | Mapping):
            raise InvalidValue(
                f"expected functions by name, not a {type(other).__name__}; IRModule.from_expr takes one"
            )
        for var, function in (other.by_name if isinstance(other, IRModule) else other).items():
            self[var] = function

    def replace_global_vars(self, replacements: Mapping[Name, Name]) -> IRModule:
        """A module in which functions have other names, in their calls too."""
        names = {_name(old): _name(new) for old, new in replacements.items()}

        def rule(old: RelayExpr, new: RelayExpr) -> RelayExpr:
            return GlobalVar(names.get(new.name_hint, new.name_hint)) if isinstance(new, GlobalVar) else new

        return self.with_functions(
            {
                names.get(name, name): _relay().expr.rewrite(f, rule) if isinstance(f, RelayExpr) else f
                for name, f in self.by_name.items()
            }
        )

    def _holds_loops(self) -> bool:
        return not all(isinstance(function, RelayExpr) for function in self.by_name.values())

    def astext(self, show_meta_data: bool = True, annotate: Callable[[RelayExpr], str] | None = None) -> str:
        return repr(self) if self._holds_loops() else str(_relay().astext(self, show_meta_data, annotate))

    def script(self, *, show_meta: bool = False, **looks: object) -> str:
        """Its own text. The other options only set the looks of TVMScript."""
        return self.astext() if show_meta else repr(self)

    def show(self, style: str | None = None, black_format: bool | None = None, **options: Any) -> None:
        print(self.script(**options))

    def __repr__(self) -> str:
        if self._holds_loops():
            return "\n\n".join(map(str, self.by_name.values()))
        return str(_relay().pretty_print(self))


def _name(var: Name) -> str:
    return var.name_hint if isinstance(var, GlobalVar) else var


def _relay() -> ModuleType:
    """Imported late, since programs that only write kernels don't need it."""
    return importlib.import_module("tvm.relay")
