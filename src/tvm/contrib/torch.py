"""Built models as PyTorch modules. They are Python's, so TorchScript can't save them, and they have no gradient."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from tilewright.files import write_atomically
from tvm import autotvm, relay
from tvm.contrib import graph_executor
from tvm.contrib.debugger import debug_executor
from tvm.error import InvalidValue, TVMError
from tvm.runtime import NDArray, devices, load_module, save_param_dict, vm
from tvm.runtime.ndarray import from_dlpack
from tvm.transform import PassContext

_FILES = ("mod.so", "graph.json", "params")


class _Built(torch.nn.Module):
    """It has a model for each list of input shapes that `init` was given."""

    def __init__(self, num_inputs: int, num_outputs: int, device: str | torch.device | None = None) -> None:
        super().__init__()
        self.num_inputs, self.num_outputs, self._where = num_inputs, num_outputs, torch.device(device or "cpu")
        self._models: dict[tuple[tuple[int, ...], ...], Any] = {}

    @property
    def device(self) -> str:
        return str(self._where)

    @property
    def _classic_device(self) -> devices.Device:
        return devices.device(self._where.type, self._where.index or 0)

    def _run(self, model: Any, inputs: Sequence[NDArray]) -> Sequence[NDArray]:
        raise NotImplementedError

    def forward(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        shapes = _key([each.shape for each in inputs])
        if len(inputs) != self.num_inputs or shapes not in self._models:
            raise InvalidValue(f"the module was built for inputs of the shapes {list(self._models)}, not {shapes}")
        outputs = self._run(self._models[shapes], [from_dlpack(each.detach().contiguous()) for each in inputs])
        if len(outputs) < self.num_outputs:
            raise InvalidValue(f"the model has {len(outputs)} outputs, not {self.num_outputs}")
        return [torch.from_dlpack(each).clone() for each in outputs[: self.num_outputs]]


def _key(shapes: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(map(int, shape)) for shape in shapes)


class GraphModule(_Built):
    def init(self, input_shapes: Sequence[Sequence[int]], lib_path: str, graph_path: str, params_path: str) -> None:
        executor = graph_executor.create(Path(graph_path).read_text(), load_module(lib_path), self._classic_device)
        executor.load_params(Path(params_path).read_bytes())
        self._models[_key(input_shapes)] = executor

    def _run(self, model: graph_executor.GraphModule, inputs: Sequence[NDArray]) -> Sequence[NDArray]:
        for number, value in enumerate(inputs):
            model.set_input(number, value)
        model.run()
        return [model.get_output(number) for number in range(model.get_num_outputs())]


class VMModule(_Built):
    def init(self, input_shapes: Sequence[Sequence[int]], lib_path: str, code_path: str) -> None:
        executable = vm.Executable.load_exec(Path(code_path).read_bytes(), load_module(lib_path))
        self._models[_key(input_shapes)] = vm.VirtualMachine(executable, self._classic_device)

    def _run(self, model: vm.VirtualMachine, inputs: Sequence[NDArray]) -> Sequence[NDArray]:
        result = model.run(*inputs)
        return [result] if isinstance(result, NDArray) else list(result)


class TraceTvmModule(torch.nn.Module):
    """Takes its inputs one by one, and gives a single output as itself."""

    def __init__(self, tvm_module: torch.nn.Module) -> None:
        super().__init__()
        self.tvm_module = tvm_module

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
        outputs = self.tvm_module(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


class PyTorchTVMModule:
    """The steps from a traced module to a `GraphModule`."""

    def __init__(self, target: Any = "cuda", device: devices.Device | None = None) -> None:
        self.target, self.dev = target, device or devices.device(target)
        self.mod: Any = None
        self.params: Any = None
        self.input_infos: Any = None
        self.log_file = self.export_dir = ""

    def from_pytorch(self, script_module: Any, input_infos: Any, default_dtype: str = "float32") -> None:
        self.input_infos = input_infos
        self.mod, self.params = relay.frontend.from_pytorch(script_module, input_infos, default_dtype=default_dtype)

    def tune_tvm(self, log_file: str = "tuning.log", n_trial: int = 200) -> None:
        measuring = autotvm.measure_option(autotvm.LocalBuilder(), autotvm.LocalRunner())
        for task in autotvm.task.extract_from_program(self.mod["main"], self.params, self.target):
            trials, callbacks = min(n_trial, len(task.config_space)), [autotvm.callback.log_to_file(log_file)]
            autotvm.tuner.RandomTuner(task).tune(trials, measuring, callbacks=callbacks)
            self.log_file = log_file

    def build_tvm(self, export_dir: str | os.PathLike[str], debug_runtime: bool = False) -> graph_executor.GraphModule:
        tuned = autotvm.apply_history_best(self.log_file) if self.log_file else contextlib.nullcontext()
        with tuned, PassContext(opt_level=3):
            graph, library, params = relay.build(self.mod, self.target, params=self.params)
        Path(export_dir).mkdir(parents=True, exist_ok=True)
        library_path, graph_path, params_path = (Path(export_dir, name) for name in _FILES)
        library.export_library(str(library_path))
        write_atomically(graph_path, graph.encode())
        write_atomically(params_path, bytes(save_param_dict(params)))
        self.export_dir = os.fspath(export_dir)
        executor = (debug_executor if debug_runtime else graph_executor).create(graph, library, self.dev)
        executor.set_input(**params)
        return executor

    def load_tvm(self, export_dir: str | os.PathLike[str]) -> graph_executor.GraphModule:
        self.export_dir = os.fspath(export_dir)
        library, graph, params = (Path(export_dir, name) for name in _FILES)
        executor = graph_executor.create(graph.read_text(), load_module(str(library)), self.dev)
        executor.load_params(params.read_bytes())
        return executor

    def build_pytorch_module(self, num_inputs: int, num_outputs: int, input_infos: Any = None) -> GraphModule:
        infos = input_infos or self.input_infos
        if not (self.export_dir and infos):
            raise TVMError("call build_tvm first, or load_tvm and give input_infos")
        shapes = [given[0] if given and isinstance(given[-1], str) else given for _, given in infos]
        module = GraphModule(num_inputs, num_outputs, f"{self.dev.kind}:{self.dev.device_id}")
        module.init(shapes, *(os.path.join(self.export_dir, name) for name in _FILES))
        return module


def compile(script_module: Any, option: Mapping[str, Any]) -> GraphModule:
    steps = PyTorchTVMModule(option.get("target", "cuda"), option.get("device"))
    steps.from_pytorch(script_module, option["input_infos"], option.get("default_dtype", "float32"))
    if trials := option.get("tuning_n_trials", 20):
        steps.tune_tvm(option.get("tuning_log_file", "tuning.log"), trials)
    steps.build_tvm(option.get("export_dir", "pytorch_compiled"))
    return steps.build_pytorch_module(len(option["input_infos"]), option.get("num_outputs", 1))
