"""How the classic module tree is put together: modules where TVM had them, and errors for what is left out.

One finder imports every module of `tvm`, `topi` and `nnvm`. It follows the tables in `_places` and `_left_out`.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any, NoReturn

from tilewright.errors import Error
from tvm._left_out import LEFT_OUT, LeftOut
from tvm._places import ALIASES, PARTS

_HOMES = ALIASES | {f"{home}.{part}": home for home, parts in PARTS.items() for part in parts.split()}
_PARENTS = {place.rpartition(".")[0] for place in _HOMES}


class ModuleLeftOut(Error, ModuleNotFoundError):
    module = ""  # Not `name`, with which `from tvm import relax` would drop this error for a bare one.


class NameLeftOut(Error, AttributeError):
    pass


@functools.cache
def _patterns() -> tuple[dict[str, LeftOut], list[tuple[str, LeftOut]]]:
    patterns = [
        (f"{scope}.{name}", reason)
        for reason in LEFT_OUT
        for module, names in reason.names.items()
        for scope in {module.removesuffix(".*"), module}
        for name in names.split()
    ]
    return dict(patterns), [(pattern, reason) for pattern, reason in patterns if "*" in pattern]


@functools.lru_cache(maxsize=4096)
def left_out(name: str) -> LeftOut | None:
    """The reason that the table gives for a full name, whether or not it is absent."""
    exact, wild = _patterns()
    return exact.get(name) or next((reason for pattern, reason in wild if fnmatchcase(name, pattern)), None)


def _explanation(owner: str, attribute: str) -> str:
    name = f"{owner}.{attribute}"
    owners = [owner, *(place for place, home in _HOMES.items() if home == owner)]
    reason = next(filter(None, (left_out(f"{each}.{attribute}") for each in owners)), None)
    if reason is None:
        return f"{name} is not in Tilewright's classic TVM API; docs/classic-tvm.md says what it has"
    return f"{name} ({reason.what}) is left out of Tilewright's classic TVM API. {reason.instead}"


def missing_attribute(module: str) -> Callable[[str], Any]:
    """Every module's `__getattr__`, which imports a submodule of that name or says why there is none."""

    def find(attribute: str) -> Any:
        name = f"{module}.{attribute}"
        if attribute.startswith("__"):
            raise AttributeError(f"module '{module}' has no attribute '{attribute}'")
        if "__path__" in vars(sys.modules[module]):
            try:
                return importlib.import_module(name)
            except ModuleLeftOut as error:
                if error.module != name:
                    raise
        raise NameLeftOut(_explanation(module, attribute))

    return find


def missing_member(classic_name: str) -> Callable[[object, str], NoReturn]:
    """A class's `__getattr__`, for the members that the table lists under the class's full name in TVM."""

    def refuse(self: object, attribute: str) -> NoReturn:
        if left_out(f"{classic_name}.{attribute}"):
            raise NameLeftOut(_explanation(classic_name, attribute))
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{attribute}'")

    return refuse


def refuse_member(self: object, attribute: str) -> NoReturn:
    """The same, for a class that has its classic name, or whose base has."""
    names = [f"{cls.__module__}.{cls.__name__}" for cls in type(self).__mro__]
    missing_member(next((name for name in names if left_out(f"{name}.{attribute}")), names[0]))(self, attribute)


def complete(module: ModuleType) -> None:
    """Gives a module its errors and its parts. Only one that is made without an import needs this called."""
    name, members = module.__name__, vars(module)
    members.setdefault("__getattr__", missing_attribute(name))
    if name in _PARENTS:
        members.setdefault("__path__", [])
    for part in PARTS.get(name, "").split():
        # Importing the part later would replace a function of its name, such as `topi.nn.pad`.
        if not isinstance(members.get(part.rpartition(".")[2], module), ModuleType):
            sys.modules.setdefault(f"{name}.{part}", module)
    for place, home in ALIASES.items():
        parent, _, child = place.rpartition(".")
        if parent == name and home in sys.modules and not isinstance(members.get(child, module), ModuleType):
            sys.modules.setdefault(place, sys.modules[home])


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        complete(module)


class _Redirection:
    """Loads a name as a module that has another."""

    def __init__(self, home: str) -> None:
        self.home = home

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules[module.__name__]
        sys.modules[module.__name__] = importlib.import_module(self.home)


class _Emptiness:
    """Loads a module of which all members are left out. Programs import many that they never use."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        module.__path__ = []
        complete(module)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(("tvm.", "topi.", "nnvm.")):
            return None
        parent, _, child = name.rpartition(".")
        owner = sys.modules[parent].__name__
        if owner != parent and name not in _HOMES:
            return self._through_alias(name, owner, child)
        if owner == parent and (spec := PathFinder.find_spec(name, path)):
            if isinstance(spec.loader, SourceFileLoader):
                spec.loader = _Loader(name, spec.loader.path)
            return spec
        if name in _HOMES:
            return self._redirect(name, _HOMES[name])
        if f"{name}.*" in _patterns()[0]:
            return ModuleSpec(name, _Emptiness())  # type: ignore[arg-type]
        raise self._absent(name, owner, child)

    def _through_alias(self, name: str, owner: str, child: str) -> ModuleSpec:
        home = f"{owner}.{child}"
        try:
            importlib.import_module(home)
        except ModuleLeftOut as error:
            if error.module == home:
                error.module = name
            raise
        return self._redirect(name, home)

    def _redirect(self, name: str, home: str) -> ModuleSpec:
        return ModuleSpec(name, _Redirection(home))  # type: ignore[arg-type]

    def _absent(self, name: str, owner: str, child: str) -> ModuleLeftOut:
        error = ModuleLeftOut(_explanation(owner, child))
        error.module = name
        return error


sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder())


def alias(module: ModuleType, *names: str) -> None:
    """Makes a module that no file holds importable."""
    for name in names:
        parent, _, child = name.rpartition(".")
        sys.modules[name] = module
        setattr(sys.modules[parent], child, module)


def spread(name: str, parts: str) -> None:
    """As an entry of `PARTS`."""
    module = sys.modules[name]
    for part in parts.split():
        sys.modules[f"{name}.{part}"] = module
        vars(module).setdefault(part, module)
