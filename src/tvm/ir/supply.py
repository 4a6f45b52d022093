"""Names that have not been used yet."""

from __future__ import annotations

from tvm._views import Object
from tvm.error import InvalidValue
from tvm.ir.expr import GlobalVar
from tvm.ir.module import IRModule


class NameSupply(Object):
    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._counts: dict[str, int] = {}

    def _whole(self, name: str, add_prefix: bool) -> str:
        return f"{self._prefix}_{name}" if add_prefix and self._prefix else name

    def fresh_name(self, name: str, add_prefix: bool = True, add_underscore: bool = True) -> str:
        fresh = stem = self._whole(name, add_prefix).replace(".", "_")
        while fresh in self._counts:
            self._counts[stem] += 1
            fresh = f"{stem}{'_' if add_underscore else ''}{self._counts[stem]}"
        return self.reserve_name(fresh, add_prefix=False)

    def reserve_name(self, name: str, add_prefix: bool = True) -> str:
        self._counts.setdefault(self._whole(name, add_prefix), 0)
        return self._whole(name, add_prefix)

    def contains_name(self, name: str, add_prefix: bool = True) -> bool:
        return self._whole(name, add_prefix) in self._counts


class GlobalVarSupply(Object):
    def __init__(self, value: NameSupply | IRModule | list[IRModule] | None = None) -> None:
        modules = [value] if isinstance(value, IRModule) else value if isinstance(value, list | tuple) else []
        prefix = (modules[0].get_attr("mod_name") or "tvmgen_default") if modules else ""
        self._names = value if isinstance(value, NameSupply) else NameSupply(prefix)
        self._globals: dict[str, GlobalVar] = {}
        for module in modules:
            for var in module.get_global_vars():
                self.reserve_global(var, allow_conflict=True)

    def fresh_global(self, name: str, add_prefix: bool = True) -> GlobalVar:
        return self.unique_global_for(self._names.fresh_name(name, add_prefix), add_prefix=False)

    def unique_global_for(self, name: str, add_prefix: bool = True) -> GlobalVar:
        name = self._names.reserve_name(name, add_prefix)
        return self._globals.setdefault(name, GlobalVar(name))

    def reserve_global(self, global_var: GlobalVar, allow_conflict: bool = False) -> None:
        if global_var.name_hint in self._globals and not allow_conflict:
            raise InvalidValue(f"the name {global_var.name_hint!r} is taken")
        self._globals[self._names.reserve_name(global_var.name_hint, add_prefix=False)] = global_var
