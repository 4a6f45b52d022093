"""The module that `tvm.build` gives."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.runtime.module import Module as Built
from tvm._views import plain
from tvm.error import TVMError
from tvm.runtime.module import Module, SourceModule
from tvm.runtime.ndarray import NDArray
from tvm.runtime.registry import PackedFunc
from tvm.runtime.threads import requested_threads


class KernelFunction(PackedFunc):
    def __init__(self, built: Built) -> None:
        self.built = built
        built.threads = requested_threads()
        self._bfloats = [n for n, port in enumerate(built.plan.inputs) if port.dtype == "bfloat16"]

    def _arguments(self, args: Sequence[Any]) -> list[Any]:
        arguments = [arg.native if type(arg) is NDArray else self._scalar(arg) for arg in args]
        for position in self._bfloats:  # which programs keep in arrays of uint16
            if position < len(args) and type(args[position]) is NDArray and args[position].dtype == "uint16":
                arguments[position] = arguments[position].view(args[position].shape, "bfloat16")
        return arguments

    def _scalar(self, arg: Any) -> Any:
        if isinstance(arg, np.ndarray):
            raise TVMError(f"'{self.built.name}' takes no NumPy arrays; put each on a device with tvm.nd.array first")
        return plain(arg)

    def __call__(self, *args: Any) -> None:
        self.built(*self._arguments(args))

    def timer(self, *args: Any) -> Callable[[int], float]:
        return self.built.timer(*self._arguments(args))


class KernelModule(Module):
    type_key = "llvm"
    name: str | None = None

    def __init__(self, built: Mapping[str, Built], triple: str | None = None) -> None:
        self.built, self.triple = dict(built), triple
        super().__init__({name: KernelFunction(function) for name, function in built.items()})
        for kind in dict.fromkeys(function.device for function in built.values() if function.device != "cpu"):
            source = "\n".join(dict.fromkeys(each.source() for each in built.values() if each.device == kind))
            self.imported_modules.append(SourceModule("hip" if kind == "rocm" else kind, source))

    @staticmethod
    def from_module(mod: KernelModule, **kwargs: object) -> KernelModule:
        """The same functions, with these attributes."""
        module = copy.copy(mod)
        vars(module).update(kwargs)
        return module

    def get_source(self, fmt: str = "") -> str:
        """LLVM's text or, for "asm" or "s", assembly. A GPU's function has no host code, so this gives the device's."""
        return "\n".join(function.source(fmt) for function in self.built.values())

    def state(self) -> Any:
        return [[[name, function.record()] for name, function in self.built.items()], self.triple]

    @classmethod
    def from_state(cls, state: Any, imported: list[Module]) -> Module:
        functions, triple = state
        return cls({name: Built.from_record(record) for name, record in functions}, triple)
