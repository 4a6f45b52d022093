"""A built model: graph JSON, library and parameters together."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tvm._graph.debug import DebugExecutor
from tvm._graph.executor import GraphExecutor
from tvm.runtime.devices import Device
from tvm.runtime.module import Module
from tvm.runtime.ndarray import NDArray
from tvm.runtime.params import load_param_dict, save_param_dict, tensor_bytes

if TYPE_CHECKING:
    from tvm._export.blob import Factory


class GraphExecutorFactoryModule(Module):
    """`factory["default"](device)` is an executor with the parameters set. It also unpacks as the three parts."""

    type_key = "GraphExecutorFactory"

    def __init__(
        self,
        ir_mod: object,
        target: object,
        executor: object,
        graph_json_str: str,
        libmod: Module,
        libmod_name: str,
        params: Mapping[str, NDArray],
        function_metadata: object,
    ) -> None:
        super().__init__()
        self.ir_mod, self.target, self.executor, self.function_metadata = ir_mod, target, executor, function_metadata
        self.graph_json, self.lib, self.params, self.libmod_name = graph_json_str, libmod, dict(params), libmod_name
        self.triple, self.imported_modules = libmod.triple, [libmod]

    @classmethod
    def of(cls, graph_json: str, lib: Module, params: Mapping[str, NDArray], name: str) -> GraphExecutorFactoryModule:
        """With nothing about what it was built from."""
        return cls(None, None, None, graph_json, lib, name, params, None)

    def _find(self, name: str, query_imports: bool) -> Callable[..., Any] | None:
        own: dict[str, Callable[..., Any]] = {
            "get_graph_json": self.get_graph_json,
            "get_graph_params": self.get_params,
            "remove_params": lambda: self.of(self.graph_json, self.lib, {}, self.libmod_name),
            "debug_create": lambda _, *devices: self._create(DebugExecutor, devices),
            "cuda_graph_create": lambda *devices: self._create(GraphExecutor, devices),
            self.libmod_name: lambda *devices: self._create(GraphExecutor, devices),
        }
        return own.get(name) or super()._find(name, query_imports)

    def _create(self, kind: type[GraphExecutor], devices: tuple[Device, ...]) -> GraphExecutor:
        executor = kind(self.graph_json, self.lib, devices)
        for name, value in self.params.items():
            executor.set_input(name, value)
        return executor

    @property
    def module(self) -> Module:
        return self

    def get_graph_json(self) -> str:
        return self.graph_json

    get_json = get_executor_config = get_graph_json

    def get_lib(self) -> Module:
        return self.lib

    def get_params(self) -> dict[str, NDArray]:
        return self.params

    def get_source(self, fmt: str = "") -> str:
        return self.lib.get_source(fmt)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.graph_json, self.lib, self.params))

    def _classic_factory(self) -> Factory:
        from tvm._export.blob import Factory

        return Factory(self.libmod_name, self.graph_json, list(self.params), tensor_bytes(self.params))

    def state(self) -> Any:
        return [self.graph_json, bytes(save_param_dict(self.params)), self.libmod_name]

    @classmethod
    def from_state(cls, state: Any, imported: list[Module]) -> Module:
        graph_json, params, name = state
        return cls.of(graph_json, imported[0], load_param_dict(params), name)


ExecutorFactoryModule = GraphExecutorFactoryModule
