"""Which of a module's functions use which."""

from __future__ import annotations

from tvm._views import Object
from tvm.error import InvalidValue
from tvm.ir import IRModule
from tvm.relay.expr import GlobalVar, post_order


class CallGraph(Object):
    """A function that uses another several times counts once."""

    def __init__(self, module: IRModule) -> None:
        self.module = module
        self._callees = {
            name: list({part.name_hint: None for part in post_order(function) if isinstance(part, GlobalVar)})
            for name, function in module.by_name.items()
        }

    def _name(self, var: str | GlobalVar) -> str:
        name = var.name_hint if isinstance(var, GlobalVar) else var
        if name not in self._callees:
            raise InvalidValue(f"the module has no function {name!r}")
        return name

    def ref_count(self, var: str | GlobalVar) -> int:
        name = self._name(var)
        return sum(name in callees for callees in self._callees.values())

    def global_call_count(self, var: str | GlobalVar) -> int:
        return len(self._callees[self._name(var)])

    def is_recursive(self, var: str | GlobalVar) -> bool:
        """As in TVM, only a function that calls itself directly is."""
        return self._name(var) in self._callees[self._name(var)]

    def print_var(self, var: str | GlobalVar) -> str:
        name = self._name(var)
        calls = "".join(f"  calls {callee}\n" for callee in self._callees[name])
        return f"{name}, used by {self.ref_count(name)}\n{calls}"

    def __str__(self) -> str:
        return "\n".join(map(self.print_var, sorted(self._callees, key=self.ref_count)))
