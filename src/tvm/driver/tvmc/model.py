"""What tvmc's steps hand to one another: a model, a compiled package, and the results of a run."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO, TypeAlias

import numpy as np

import tvm
from tilewright.files import atomic_write
from tvm._graph.factory import GraphExecutorFactoryModule
from tvm.contrib import cc, tar
from tvm.contrib.utils import TempDirectory, tempdir
from tvm.error import TVMError
from tvm.ir import IRModule
from tvm.runtime.module import BenchmarkResult
from tvm.runtime.ndarray import NDArray
from tvm.runtime.params import load_param_dict_from_file, save_param_dict_to_file
from tvm.runtime.vm import Executable

FilePath: TypeAlias = str | os.PathLike[str]
Linker: TypeAlias = str | Callable[..., object]

TVMCException = TVMError
"""Every error of Tilewright's is one."""


class TVMCImportError(TVMCException):
    pass


def _unpacked(path: FilePath) -> TempDirectory:
    folder = tempdir()
    tar.untar(os.fspath(path), str(folder.temp_dir))
    return folder


class TVMCModel:
    def __init__(
        self,
        mod: IRModule | None = None,
        params: Mapping[str, NDArray] | None = None,
        model_path: FilePath | None = None,
    ) -> None:
        self._folder = tempdir()
        if model_path is not None:
            self.load(model_path)
        elif mod is None:
            raise TVMCException("a TVMCModel needs a Relay module, or the model_path of one that was saved")
        else:
            self.mod, self.params = mod if isinstance(mod, IRModule) else IRModule.from_expr(mod), dict(params or {})

    def default_tuning_records_path(self) -> str:
        """Where `tune` logs unless told otherwise, and where `compile` then looks. It lasts as long as the model."""
        return self._folder.relpath("tuning_records")

    def default_package_path(self) -> str:
        return self._folder.relpath("model_package.tar")

    def save(self, model_path: FilePath) -> None:
        """With the records and the package that lie at its default paths."""
        folder = tempdir()
        module, params = folder.relpath("model.json"), folder.relpath("model.params")
        Path(module).write_text(tvm.ir.save_json(self.mod), encoding="utf-8")
        save_param_dict_to_file(self.params, params)
        others = filter(os.path.exists, [self.default_tuning_records_path(), self.default_package_path()])
        tar.tar(os.fspath(model_path), [module, params, *others])

    def load(self, model_path: FilePath) -> None:
        folder = _unpacked(model_path)
        if not {"model.json", "model.params"} <= set(folder.listdir()):
            raise TVMCException(f"'{model_path}' is not a saved TVMCModel: it lacks model.json or model.params")
        mod = tvm.ir.load_json(Path(folder.relpath("model.json")).read_text(encoding="utf-8", errors="replace"))
        self.mod, self.params, self._folder = mod, load_param_dict_from_file(folder.relpath("model.params")), folder

    def export_package(
        self,
        executor_factory: GraphExecutorFactoryModule | Executable,
        package_path: FilePath | None = None,
        cross: Linker | None = None,
        cross_options: str | None = None,
        output_format: str = "so",
    ) -> str:
        """A tar of the library, and for the graph executor of its graph and parameters. Gives the path."""
        if output_format not in ("so", "tar"):
            raise TVMCException(f'output_format must be "so" or "tar", not {output_format!r}')
        if cross_options and not cross:
            raise TVMCException("options for a cross compiler need that compiler to be named too")
        link = cross and cc.cross_compiler(cross, shlex.split(cross_options or ""))
        folder, path = tempdir(), os.fspath(package_path or self.default_package_path())
        if isinstance(executor_factory, Executable):
            executor_factory.mod.export_library(folder.relpath(f"lib.{output_format}"), link)
        else:
            executor_factory.get_lib().export_library(folder.relpath(f"mod.{output_format}"), link)
            Path(folder.relpath("mod.json")).write_text(executor_factory.get_graph_json(), encoding="utf-8")
            save_param_dict_to_file(executor_factory.get_params(), folder.relpath("mod.params"))
        tar.tar(path, map(folder.relpath, sorted(folder.listdir())))
        return path

    def export_classic_format(
        self,
        executor_factory: GraphExecutorFactoryModule,
        package_path: FilePath | None = None,
        cross: Linker | None = None,
        cross_options: str | None = None,
        lib_format: str = "so",
    ) -> str:
        return self.export_package(executor_factory, package_path, cross, cross_options, lib_format)

    def export_vm_format(
        self, vm_exec: Executable, package_path: FilePath | None = None, lib_format: str = "so"
    ) -> str:
        return self.export_package(vm_exec, package_path, output_format=lib_format)

    def summary(self, file: TextIO | None = None) -> None:
        print(self.mod, file=file)


class TVMCPackage:
    """A compiled model. Its library is native code: run only what you trust."""

    def __init__(self, package_path: FilePath) -> None:
        self.import_package(package_path)

    def import_package(self, package_path: FilePath) -> None:
        folder = _unpacked(package_path)
        names = set(folder.listdir())
        library = next((name for name in ("mod.so", "mod.tar", "lib.so", "lib.tar") if name in names), "")
        has_graph = library.startswith("mod")
        if not library or (has_graph and not {"mod.json", "mod.params"} <= names):
            raise TVMCException(f"'{package_path}' is not a package from tvmc compile: it holds {sorted(names)[:8]}")
        self._folder, self.package_path = folder, os.fspath(package_path)
        self.lib_name, self.lib_path = library, folder.relpath(library)
        self.type, self.executor_type = ("classic", "graph") if has_graph else ("vm", "vm")
        self.graph = Path(folder.relpath("mod.json")).read_text("utf-8", "replace") if has_graph else None
        self.params = bytearray(Path(folder.relpath("mod.params")).read_bytes()) if has_graph else None


@dataclass
class TVMCResult:
    outputs: dict[str, np.ndarray]
    """Named "output_0" and so on."""
    times: BenchmarkResult | list[float]
    """Empty unless the run was benchmarked."""

    def format_times(self) -> str:
        return str(self.times)

    def get_output(self, name: str) -> np.ndarray:
        if name not in self.outputs:
            raise TVMCException(f"there is no output {name!r}, only {list(self.outputs)}")
        return self.outputs[name]

    def save(self, output_path: FilePath) -> None:
        """As a .npz file, which gets that ending if it lacks it."""
        with atomic_write(f"{os.fspath(output_path).removesuffix('.npz')}.npz") as file:
            np.savez(file, **self.outputs)  # type: ignore[arg-type]

    def __str__(self) -> str:
        return f"{self.format_times()}\nOutput Names:\n {list(self.outputs)}"
