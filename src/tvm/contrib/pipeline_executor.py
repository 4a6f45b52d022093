"""Runs a pipeline of built models. Each has a thread, so that it can begin the next batch while later ones work."""

from __future__ import annotations

import collections
import json
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.files import write_atomically
from tilewright.parsing import parse_json
from tvm.contrib.graph_executor import GraphModule
from tvm.error import InvalidValue, TVMError
from tvm.runtime.devices import Device, device
from tvm.runtime.module import Module, load_module
from tvm.runtime.ndarray import NDArray, array, empty

_FORMAT, _VERSION = "tilewright-pipeline", 1


def pipeline_executor_enabled() -> bool:
    return True


@dataclass(frozen=True)
class Connection:
    """It ends in an "input", an "output" or a "param" group. The module -1 is the pipeline itself."""

    kind: str
    from_module: int
    from_name: str
    to_module: int
    to_name: str

    def __str__(self) -> str:
        ends = (self.from_module, self.from_name), (self.to_module, self.to_name)
        return " -> ".join(f"mod{module}.{name}" if module >= 0 else name for module, name in ends)


@dataclass(frozen=True)
class Stage:
    library: Module
    device: Device
    export_options: Mapping[str, Any] = field(default_factory=dict)


class PipelineExecutorFactoryModule:
    """What `pipeline_executor_build.build` gives: the modules in order, and their connections."""

    def __init__(self, pipeline_mods: Sequence[Stage], mods_config: Sequence[Connection]) -> None:
        self.pipeline_mods, self.mods_config = list(pipeline_mods), list(mods_config)

    def get_pipeline_executor_module(self) -> PipelineExecutorFactoryModule:
        return self

    def graph_executor_create(
        self, pipeline_mods: Sequence[Stage], mod_config: Sequence[Connection]
    ) -> tuple[list[Module], str]:
        executors = [stage.library["default"](stage.device) for stage in pipeline_mods]
        return executors, json.dumps(list(map(astuple, mod_config)))

    def export_library(self, directory_path: str | os.PathLike[str]) -> str:
        """The path of the file that `PipelineModule.load_library` takes."""
        folder = Path(directory_path)
        folder.mkdir(parents=True, exist_ok=True)
        for number, stage in enumerate(self.pipeline_mods):
            stage.library.export_library(str(folder / f"lib{number}.so"), **stage.export_options)
        content = {
            "format": _FORMAT,
            "version": _VERSION,
            "devices": [[stage.device.kind, stage.device.device_id] for stage in self.pipeline_mods],
            "connections": list(map(astuple, self.mods_config)),
        }
        write_atomically(folder / "config", json.dumps(content).encode())
        return str(folder / "config")


class PipelineModule:
    """`run` starts a batch with the inputs as they are, and `get_output` gives the oldest batch's results."""

    def __init__(self, module: PipelineExecutorFactoryModule) -> None:
        self.module, self._connections = module, module.mods_config
        self._executors = list(map(GraphModule, module.graph_executor_create(module.pipeline_mods, [])[0]))
        self._workers = [ThreadPoolExecutor(1, "pipeline") for _ in self._executors]
        self._inputs: dict[str, NDArray] = {}
        self._batches: collections.deque[list[Future[list[NDArray]]]] = collections.deque()
        self._outputs = sorted((x for x in self._connections if x.kind == "output"), key=lambda x: int(x.to_name))

    @staticmethod
    def load_library(config_file_name: str | os.PathLike[str]) -> PipelineModule:
        path = Path(config_file_name)
        try:
            content = parse_json(path.read_text())
            if (content["format"], content["version"]) != (_FORMAT, _VERSION):
                raise ValueError(f"its version is {content['version']}, not {_VERSION}")
            devices = [device(*each) for each in content["devices"]]
            connections = [Connection(*each) for each in content["connections"]]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InvalidValue(f"{path} is no pipeline that Tilewright's export_library wrote: {error!r}") from None
        stages = [Stage(load_module(str(path.with_name(f"lib{n}.so"))), each) for n, each in enumerate(devices)]
        return PipelineModule(PipelineExecutorFactoryModule(stages, connections))

    def _fed_by(self, kind: str, name: str) -> list[Connection]:
        own = [each for each in self._connections if each.kind == kind and each.from_module < 0]
        if found := [each for each in own if each.from_name == name]:
            return found
        what = "input" if kind == "input" else "group of parameters"
        raise InvalidValue(f"the pipeline has no {what} {name!r}; it has {sorted({x.from_name for x in own})}")

    def get_input_pipeline_map(self, name: str) -> list[str]:
        first = self._fed_by("input", name)[0]
        return [str(first.to_module), first.to_name]

    def get_params_group_pipeline_map(self, name: str) -> int:
        return self._fed_by("param", name)[0].to_module

    def set_input(self, key: str, value: Any) -> None:
        """It is copied, so batches that have begun keep theirs."""
        first = self._fed_by("input", key)[0]
        shapes, types = self._executors[first.to_module].get_input_info()
        where = self.module.pipeline_mods[first.to_module].device
        self._inputs[key] = empty(shapes[first.to_name], types[first.to_name], where).copyfrom(value)

    def get_input(self, key: str) -> NDArray:
        self._fed_by("input", key)
        if key not in self._inputs:
            raise TVMError(f"the input {key!r} has not been set")
        return array(np.asarray(self._inputs[key]), self._inputs[key].device)

    def set_params(self, params_group_name: str, params_data: Mapping[str, Any]) -> None:
        """They hold from the next batch on."""
        for each in self._fed_by("param", params_group_name):
            for name, value in params_data.items():
                self._workers[each.to_module].submit(self._executors[each.to_module].set_input, name, value).result()

    def run(self) -> None:
        if unset := sorted(self._input_names() - self._inputs.keys()):
            raise TVMError(f"can't run: no value was given for {', '.join(map(repr, unset))}")
        batch: list[Future[list[NDArray]]] = []
        for number, worker in enumerate(self._workers):
            batch.append(worker.submit(self._run_module, number, dict(self._inputs), tuple(batch)))
        self._batches.append(batch)

    def _run_module(
        self, number: int, inputs: Mapping[str, NDArray], earlier: Sequence[Future[list[NDArray]]]
    ) -> list[NDArray]:
        executor = self._executors[number]
        for each in self._connections:
            if each.kind == "input" and each.to_module == number:
                is_outside = each.from_module < 0
                value = (
                    inputs[each.from_name] if is_outside else earlier[each.from_module].result()[int(each.from_name)]
                )
                executor.set_input(each.to_name, value)
        executor.run()
        outputs = map(executor.get_output, range(executor.get_num_outputs()))
        return [output.copyto(output.device) for output in outputs]

    def get_output(self, synchronize: bool = True, sleep_interval: float = 0.001) -> list[NDArray]:
        """Without `synchronize`, an empty list until the batch is done. Waiting needs no polling."""
        if not synchronize and not (self._batches and all(future.done() for future in self._batches[0])):
            return []
        if not self._batches:
            raise TVMError("no batch is under way: set the inputs and call run()")
        results = [future.result() for future in self._batches.popleft()]
        return [results[each.from_module][int(each.from_name)] for each in self._outputs]

    def _input_names(self) -> set[str]:
        return {each.from_name for each in self._connections if each.kind == "input" and each.from_module < 0}

    @property
    def num_executing_pipeline(self) -> int:
        return len(self._batches)

    @property
    def num_outputs(self) -> int:
        return len(self._outputs)

    @property
    def num_inputs(self) -> int:
        return len(self._input_names())
