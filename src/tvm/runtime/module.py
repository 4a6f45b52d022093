"""Modules: built functions by name, which can be timed, saved and loaded."""

from __future__ import annotations

import importlib
import os
import statistics
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilewright.files import as_path, atomic_write, scratch_folder
from tilewright.runtime.cpu.host import thread_count
from tilewright.runtime.timing import time_batches
from tvm._views import Object
from tvm.contrib import cc, tar
from tvm.error import InvalidValue, TVMError
from tvm.runtime import archive
from tvm.runtime.devices import Device, either_device
from tvm.runtime.devices import enabled as enabled
from tvm.runtime.pauses import Pauses
from tvm.runtime.registry import register_libraries
from tvm.runtime.threads import requested_threads

if TYPE_CHECKING:
    from tvm._export.blob import Factory

# The classes that a file may ask for, each with the Python module that defines it.
_SAVED_CLASSES = {
    "ExecutableModule": "tvm._vm.executable",
    "GraphExecutorFactoryModule": "tvm._graph.factory",
    "KernelLibrary": "tvm._vm.executable",
    "KernelModule": "tvm.runtime.kernels",
    "SourceModule": __name__,
}
_SOURCE_KINDS = {"cu": "cuda", "ptx": "cuda", "cl": "opencl", "hip": "hip", "hsaco": "hip", "wgsl": "webgpu"}


class BenchmarkResult:
    """Seconds for one run, as each batch of runs measured it."""

    def __init__(self, results: Iterable[float]) -> None:
        self.results = tuple(results)
        self.mean, self.median = statistics.fmean(self.results), statistics.median(self.results)
        self.min, self.max, self.std = min(self.results), max(self.results), statistics.pstdev(self.results)

    def _figures(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in ("mean", "median", "max", "min", "std")}

    def __repr__(self) -> str:
        return f"BenchmarkResult({', '.join(f'{k}={v}' for k, v in self._figures().items())}, results={self.results})"

    def __str__(self) -> str:
        names = "".join(f"{name + ' (ms)':>13}" for name in self._figures())
        return f"Execution time summary:\n{names}\n" + "".join(f"{s * 1e3:13.4f}" for s in self._figures().values())


class Timed:
    """A function that `time_evaluator` times through `timer`."""

    def __init__(self, function: Callable[..., Any], timer: Callable[..., Callable[[int], float]]) -> None:
        self._function, self.timer = function, timer

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)


class ModulePropertyMask:
    BINARY_SERIALIZABLE, RUNNABLE, DSO_EXPORTABLE = 1, 2, 4


class Module(Object):
    """A subclass that can be exported has `state` and `from_state`, and a line in `_SAVED_CLASSES`."""

    type_key = "library"
    entry_name = "__tvm_main__"
    triple: str | None = None
    """The processor that an exported file is for; None means this machine's."""

    def __init__(self, functions: Mapping[str, Callable[..., Any]] | None = None) -> None:
        self.functions = dict(functions or {})
        self.imported_modules: list[Module] = []

    def state(self) -> Any:
        """All that `from_state` needs, as strings, numbers, bytes and lists."""
        raise TVMError(f"a module of the kind {self.type_key!r} can't be saved")

    @classmethod
    def from_state(cls, state: Any, imported: list[Module]) -> Module:
        """The module, given those that it imported; they are put into `imported_modules` afterwards."""
        raise NotImplementedError

    @property
    def is_binary_serializable(self) -> bool:
        return type(self).__name__ in _SAVED_CLASSES

    @property
    def is_dso_exportable(self) -> bool:
        return hasattr(self, "built")

    @property
    def is_device_module(self) -> bool:
        return isinstance(self, SourceModule)

    @property
    def is_runnable(self) -> bool:
        return not self.is_device_module

    def get_property_mask(self) -> int:
        flags = self.is_binary_serializable, self.is_runnable, self.is_dso_exportable
        return sum(flag << bit for bit, flag in enumerate(flags))

    @property
    def format(self) -> str:
        """The suffix for a file of its source."""
        return next((suffix for suffix, kind in _SOURCE_KINDS.items() if kind == self.type_key), "ll")

    def _find(self, name: str, query_imports: bool) -> Callable[..., Any] | None:
        if name == self.entry_name and self.functions:
            return next(iter(self.functions.values()))
        found = (each._find(name, True) for each in (self.imported_modules if query_imports else ()))
        return self.functions.get(name) or next(filter(None, found), None)

    def implements_function(self, name: str, query_imports: bool = False) -> bool:
        return self._find(name, query_imports) is not None

    def get_function(self, name: str, query_imports: bool = False) -> Callable[..., Any]:
        function = self._find(name, query_imports)
        if function is None:
            raise MissingFunction(f"the module has no function {name!r}; it has {list(self.functions)}")
        return function

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return self.get_function(name, query_imports=True)

    @property
    def entry_func(self) -> Callable[..., Any]:
        return self.get_function(self.entry_name)

    def __call__(self, *args: Any) -> Any:
        return self.entry_func(*args)

    def import_module(self, module: Module) -> None:
        if not isinstance(module, Module):
            raise InvalidValue(f"expected a module to import, not a {type(module).__name__}")
        if module._reaches(self):
            raise TVMError("a module can't import itself, or one that imports it")
        self.imported_modules.append(module)

    def clear_imports(self) -> None:
        self.imported_modules.clear()

    def _reaches(self, other: Module) -> bool:
        return self is other or any(each._reaches(other) for each in self.imported_modules)

    def get_source(self, fmt: str = "") -> str:
        raise TVMError(f"a module of the kind {self.type_key!r} has no source")

    def time_evaluator(
        self,
        func_name: str,
        dev: Device | None = None,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
        *later: Any,
        ctx: Device | None = None,
        device: Device | None = None,
        **named: Any,
    ) -> Callable[..., BenchmarkResult]:
        """After one run to warm up, `repeat` batches of `number` runs, or of as many as last `min_repeat_ms`."""
        function, place, pauses = self[func_name], either_device(dev, ctx, device), Pauses.of(*later, **named)
        if min(number, repeat) < 1:
            raise InvalidValue(f"number and repeat must be positive, not {number} and {repeat}")

        def evaluator(*args: Any) -> BenchmarkResult:
            def from_python(runs: int) -> float:
                return place.native.time(lambda: [function(*args) for _ in range(runs)])

            batch = function.timer(*args) if hasattr(function, "timer") else from_python
            return BenchmarkResult(time_batches(pauses.around(batch, args), number, repeat, min_repeat_ms))

        return evaluator

    def _description(self) -> list[Any]:
        return [type(self).__name__, self.state(), [each._description() for each in self.imported_modules]]

    def save(self, file_name: str | os.PathLike[str], fmt: str = "") -> None:
        """An object file (.o) holds all of the module, device code included; any other format is its source."""
        fmt = fmt or Path(file_name).suffix[1:]
        is_object = fmt in ("o", "obj")
        content = archive.object_file(self._description(), self.triple) if is_object else self.get_source(fmt).encode()
        with atomic_write(file_name) as file:
            file.write(content)

    def export_library(
        self,
        file_name: str | os.PathLike[str],
        fcompile: Any = None,
        addons: Iterable[str] | None = None,
        workspace_dir: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """One .so or .tar, which a classic runtime can load too. `fcompile(output, objects, **kwargs)` links it."""
        from tilewright.deploy.linker import write_objects
        from tvm._export import object_files

        link = fcompile or (tar.tar if os.fspath(file_name).endswith(".tar") else cc.linker_for(self.triple))
        factory = self._classic_factory()
        record = archive.object_file(self._description(), self.triple, factory.tensors if factory else b"")
        with scratch_folder() as folder:
            paths = write_objects(
                workspace_dir or folder, [record, *object_files(self._all_built(), self.triple, factory)]
            )
            return link(os.fspath(file_name), [*paths, *(addons or ())], **kwargs)

    def _classic_factory(self) -> Factory | None:
        """What a classic runtime is to offer beside the compiled functions."""
        return None

    def _all_built(self) -> dict[str, Any]:
        """The compiled functions of this module and of its imports. Of two with one name, the first counts."""
        found = dict(getattr(self, "built", {}))
        for each in self.imported_modules:
            found |= {name: function for name, function in each._all_built().items() if name not in found}
        return found

    def __repr__(self) -> str:
        return f"Module({self.type_key}, functions={list(self.functions)})"


class MissingFunction(TVMError, AttributeError):
    pass


class SourceModule(Module):
    """Device code to read. What runs is kept by the module that imports it."""

    def __init__(self, type_key: str, source: str) -> None:
        super().__init__()
        self.type_key, self._source = type_key, source

    def get_source(self, fmt: str = "") -> str:
        return self._source

    def state(self) -> Any:
        return [self.type_key, self._source]

    @classmethod
    def from_state(cls, state: Any, imported: list[Module]) -> Module:
        return cls(*state)


def _restore(description: Any) -> Module:
    name, state, imports = description
    imported = list(map(_restore, imports))
    module = getattr(importlib.import_module(_SAVED_CLASSES[name]), name).from_state(state, imported)
    module.imported_modules = imported
    return module


def load_module(path: str | os.PathLike[str], fmt: str = "") -> Module:
    """Loads what `export_library` or `save` wrote. Its kernels are native code: load only what you trust."""
    kind = _SOURCE_KINDS.get(fmt or Path(as_path(path)).suffix[1:])
    if kind is not None and os.path.isfile(path):
        return SourceModule(kind, Path(path).read_text(errors="replace"))
    register_libraries()
    descriptions = archive.read_descriptions(path)
    try:
        first, *others = map(_restore, descriptions)
    except (KeyError, TypeError, ValueError):
        raise TVMError(f"can't load '{path}': it describes a module that this release doesn't know") from None
    first.imported_modules += others
    return first


load = load_module
_system_library = Module()


def system_lib(symbol_prefix: str = "") -> Module:
    """The functions that this process has built for a target with --system-lib. Their prefix may be left off."""
    if not symbol_prefix:
        return _system_library
    functions = _system_library.functions
    prefixed = {
        name.removeprefix(symbol_prefix): functions[name] for name in functions if name.startswith(symbol_prefix)
    }
    return Module(functions | prefixed)


def num_threads() -> int:
    return thread_count(requested_threads())
