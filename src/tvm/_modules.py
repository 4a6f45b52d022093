"""How the classic module tree is put together: several names for one module, and errors for what is left out."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tilewright.errors import Error

_LEFT_OUT = {
    "script": "TVMScript",
    "hybrid": "Hybrid Script",
    "relax": "Relax",
    "dlight": "DLight",
    "micro": "microTVM",
    "graph_tuner": "tuning a model's layouts",
    "register_topi_compute": "templates for a model's operators",
    "register_topi_schedule": "templates for a model's operators",
    "auto_scheduler": "the auto-scheduler",
    "meta_schedule": "MetaSchedule",
    "Schedule": "TensorIR's schedule",
    "create_prim_func": "TensorIR",
    "ir_pass": "TVM's own set of passes",
    "vm": "the Relay virtual machine's own interface",
}


class ModuleLeftOut(Error, ModuleNotFoundError):
    pass


class NameLeftOut(Error, AttributeError):
    pass


def _explanation(name: str) -> str:
    feature = _LEFT_OUT.get(name.rpartition(".")[2])
    what = f"{name} ({feature}) is left out of" if feature else f"{name} is not in"
    return f"{what} Tilewright's classic TVM API; docs/classic-tvm.md lists what it has and what to use instead"


class _LastFinder:
    """Asked only when every other finder has failed."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name.startswith(("tvm.", "topi.", "nnvm.")):
            raise ModuleLeftOut(_explanation(name))


sys.meta_path.append(_LastFinder())


def missing_attribute(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, which imports a submodule of that name or says that there is none."""

    def find(attribute: str) -> Any:
        name = f"{module}.{attribute}"
        if "__path__" in vars(sys.modules[module]) and not attribute.startswith("__"):
            try:
                return importlib.import_module(name)
            except ModuleLeftOut as error:
                if str(error) != _explanation(name):
                    raise
        raise NameLeftOut(_explanation(name))

    return find


def alias(module: ModuleType, *names: str) -> None:
    """Makes `module` importable under more names, as it was in other releases."""
    for name in names:
        parent, _, child = name.rpartition(".")
        sys.modules[name] = module
        setattr(sys.modules[parent], child, module)


def spread(name: str, parts: str) -> None:
    """Lets programs import a module's names from the files, `parts`, that classic TVM spread them over.

    A function that has the name of a part, as `topi.nn.pad` has, stays the attribute.
    """
    module = sys.modules[name]
    for part in parts.split():
        sys.modules[f"{name}.{part}"] = module
        vars(module).setdefault(part, module)
