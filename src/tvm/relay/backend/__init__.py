"""What compiled Relay runs on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from tvm._config import require_known
from tvm.error import InvalidValue
from tvm.ir import Node

_BOOL, _INT = "runtime.BoxBool", "runtime.BoxInt"


class _Choice(Node):
    """A name, with options that are read like a dictionary's."""

    flag_registry_name: ClassVar[str]
    _options: ClassVar[Mapping[str, Mapping[str, str]]]

    def __init__(self, name: str, options: Mapping[str, object] | None = None) -> None:
        self.name, self.attrs = name, dict(options or {})
        require_known(self.attrs, list(self._options_of(name)), f"the {self.flag_registry_name} {name!r}")

    @classmethod
    def _options_of(cls, name: str) -> dict[str, str]:
        if name not in cls._options:
            raise InvalidValue(f"there is no {cls.flag_registry_name} {name!r}; there are {cls.list_registered()}")
        return dict(cls._options[name])

    @classmethod
    def list_registered(cls) -> list[str]:
        return list(cls._options)

    def __contains__(self, name: str) -> bool:
        return name in self.attrs

    def __getitem__(self, name: str) -> object:
        return self.attrs[name]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and (self.name, self.attrs) == (other.name, other.attrs)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"{self.name}{self.attrs or ''}"


class Executor(_Choice):
    """The `executor` argument of `relay.build`. A factory always holds its parameters, as "link-params" asks."""

    flag_registry_name = "executor"
    _options: ClassVar = {
        "graph": {"link-params": _BOOL},
        "aot": {
            "link-params": _BOOL,
            "unpacked-api": _BOOL,
            "interface-api": "runtime.String",
            "workspace-byte-alignment": _INT,
            "constant-byte-alignment": _INT,
        },
    }

    @classmethod
    def list_registered_options(cls, executor: str) -> dict[str, str]:
        return cls._options_of(executor)


class Runtime(_Choice):
    """The `runtime` argument of `relay.build` and `tvm.build`."""

    flag_registry_name = "runtime"
    _options: ClassVar = {"cpp": {"system-lib": _BOOL}, "crt": {"system-lib": _BOOL}}

    @classmethod
    def list_registered_options(cls, runtime: str) -> dict[str, str]:
        return cls._options_of(runtime)
