"""Describes a pipeline of Relay modules, and builds it. `pipeline_executor` runs it."""

from __future__ import annotations

import graphlib
import os
from typing import Any

from tvm import relay
from tvm.contrib.pipeline_executor import Connection, PipelineExecutorFactoryModule, Stage
from tvm.error import InvalidValue
from tvm.ir import IRModule, TupleType, Type, structural_equal
from tvm.runtime.devices import cpu


def pipeline_executor_build_enabled() -> bool:
    return True


class Binding:
    """An input, an output or the parameters, of a module or, with no `owner`, of the whole pipeline."""

    def __init__(self, owner: ModuleWrapper | None, io_type: str, name: str | int, data_type: Type | None = None):
        self.io_owner, self.io_type, self.name, self.data_type = owner, io_type, str(name), data_type
        self.bindings: list[Binding] = []
        self.parents: list[Binding] = []

    def get_name(self) -> tuple[str, str]:
        return self.io_owner.name if self.io_owner else "", self.name

    def get_owner_idx(self) -> int:
        return self.io_owner.idx if self.io_owner else -1

    def is_pipeline_executor_interface(self) -> bool:
        return self.io_owner is None

    def __str__(self) -> str:
        return f"{self.io_type} {self.name!r} of {self.io_owner.name if self.io_owner else 'the pipeline'}"

    def connect(self, binding: Binding) -> None:
        """The pipeline's input or a module's output feeds a module's input; a module's output, the pipeline's."""
        ends = tuple((each.io_type, each.io_owner is not None) for each in (self, binding))
        if ends not in _CONNECTIONS:
            raise InvalidValue(f"{self} can't feed {binding}")
        if binding.parents:
            raise InvalidValue(f"{binding} is fed by {binding.parents[0]} already")
        if self.io_owner and binding.io_owner and binding.io_owner in self.io_owner.upstream():
            raise InvalidValue(f"feeding {binding} from {self} would make a cycle")
        types = self.data_type, binding.data_type
        if None not in types and not structural_equal(*types):
            raise InvalidValue(f"{self} is a {self.data_type}, but {binding} is a {binding.data_type}")
        self.bindings.append(binding)
        binding.parents.append(self)


_CONNECTIONS = {
    (("input", False), ("input", True)),
    (("output", True), ("input", True)),
    (("output", True), ("output", False)),
    (("param", False), ("param", True)),
}


class BindingList:
    def __init__(self, owner: ModuleWrapper | None, io_type: str) -> None:
        self.io_owner, self.binding_type = owner, io_type
        self.bindings: dict[str, Binding] = {}

    def get_binding_data_type(self, key: str | int) -> Type | None:
        return self.io_owner.get_data_type(key, self.binding_type) if self.io_owner else None

    def __getitem__(self, key: str | int) -> Binding:
        if str(key) not in self.bindings:
            self.bindings[str(key)] = Binding(self.io_owner, self.binding_type, key, self.get_binding_data_type(key))
        return self.bindings[str(key)]


class ModuleWrapper:
    """A module, with how it is to be built. All modules share the CPU's threads, whatever `cpu_affinity` says."""

    def __init__(self, mod: IRModule) -> None:
        self.mod, self.idx, self.cpu_affinity = mod, 0, ""
        self.target = self.target_host = self.params = self.dev = None
        self.build_func = self.fcompile = self.export_cc = None
        main = relay.transform.InferType()(mod)["main"]
        self.input_params, self.output_type = main.params, main.checked_type.ret_type
        self.input_bindings, self.output_bindings = BindingList(self, "input"), BindingList(self, "output")
        self.param_binding = Binding(self, "param", "param")

    @property
    def name(self) -> str:
        return f"mod{self.idx}"

    def __getitem__(self, key: str) -> Any:
        parts = {"input": self.input_bindings, "output": self.output_bindings, "param": self.param_binding}
        if key not in parts:
            raise InvalidValue(f"a module has 'input', 'output' and 'param', not {key!r}")
        return parts[key]

    def get_data_type(self, key: str | int, interface_type: str) -> Type:
        if interface_type == "input":
            types = {param.name_hint: param.checked_type for param in self.input_params}
        else:
            fields = self.output_type.fields if isinstance(self.output_type, TupleType) else [self.output_type]
            types = {str(number): field for number, field in enumerate(fields)}
        if str(key) not in types:
            raise InvalidValue(f"{self.name} has no {interface_type} {key!r}; it has {', '.join(types)}")
        return types[str(key)]

    def producers(self) -> list[ModuleWrapper]:
        sources = [source for each in self.input_bindings.bindings.values() for source in each.parents]
        return [source.io_owner for source in sources if source.io_owner]

    def upstream(self) -> set[ModuleWrapper]:
        """Itself, and all that it waits for."""
        found, waiting = {self}, [self]
        while waiting:
            fresh = set(waiting.pop().producers()) - found
            found |= fresh
            waiting += fresh
        return found

    def is_root_mod(self) -> bool:
        return not self.producers()


class PipelineConfig:
    """`config[mod]` is a module's entry; "input", "output" and "param_group" are the pipeline's own."""

    Binding, BindingList, ModuleWrapper = Binding, BindingList, ModuleWrapper

    def __init__(self) -> None:
        self.mod_wrapper: dict[IRModule, ModuleWrapper] = {}
        self.input_bindings, self.output_bindings = BindingList(None, "input"), BindingList(None, "output")
        self.param_group_bindings = BindingList(None, "param")

    def __getitem__(self, key: IRModule | str) -> Any:
        if isinstance(key, IRModule):
            if key not in self.mod_wrapper:
                self.mod_wrapper[key] = ModuleWrapper(key)
                self.mod_wrapper[key].idx = len(self.mod_wrapper) - 1
            return self.mod_wrapper[key]
        parts = {"input": self.input_bindings, "output": self.output_bindings, "param_group": self.param_group_bindings}
        if key not in parts:
            raise InvalidValue(f"a pipeline is indexed by a module, 'input', 'output' or 'param_group', not {key!r}")
        return parts[key]

    def pipe_input(self, name: str) -> Any:
        return self.input_bindings[name]

    def pipe_output(self, idx: int | str) -> Any:
        return self.output_bindings[idx]

    def get_mod_idx(self, mod: IRModule) -> int:
        return self[mod].idx

    def dag_topology_sort(self) -> None:
        """Numbers the modules so that each comes after those that feed it."""
        order = graphlib.TopologicalSorter({each: each.producers() for each in self.mod_wrapper.values()})
        self.mod_wrapper = {each.mod: each for each in order.static_order()}
        for number, each in enumerate(self.mod_wrapper.values()):
            each.idx = number

    def _connections(self) -> list[Connection]:
        self.dag_topology_sort()
        lists = [self.input_bindings, self.param_group_bindings]
        lists += [each.output_bindings for each in self.mod_wrapper.values()]
        return [
            Connection(end.io_type, source.get_owner_idx(), source.name, end.get_owner_idx(), end.name)
            for each in lists
            for source in each.bindings.values()
            for end in source.bindings
        ]

    def get_config(self) -> dict[str, Any]:
        links = self._connections()

        def destination(link: Connection) -> dict[str, Any]:
            if link.kind == "output":
                return {"global_output_index": int(link.to_name)}
            return {"mod_idx": link.to_module, "input_name": link.to_name}

        def described(each: ModuleWrapper) -> dict[str, Any]:
            own = [link for link in links if link.from_module == each.idx]
            outputs = [
                {"output_idx": int(name), "dependencies": [destination(x) for x in own if x.from_name == name]}
                for name in dict.fromkeys(link.from_name for link in own)
            ]
            pipeline = {"mod_idx": each.idx, "cpu_affinity": each.cpu_affinity, "output": outputs}
            options = ("target_host", "params", "target", "fcompile", "dev", "export_cc")
            given = {name: getattr(each, name) for name in options}
            return {"pipeline": pipeline, "mod_name": "default", "build": each.build_func, **given}

        outside = [link for link in links if link.from_module < 0]
        return {
            "module_connection": {mod: described(each) for mod, each in self.mod_wrapper.items()},
            "input_connection": [
                {"global_interface_name": x.from_name, "mod_idx": x.to_module, "module_interface_name": x.to_name}
                for x in outside
                if x.kind == "input"
            ],
            "param_connection": [
                {"global_param_name": x.from_name, "mod_idx": x.to_module} for x in outside if x.kind == "param"
            ],
        }

    def __str__(self) -> str:
        return "\n".join(map(str, self._connections()))


def build(pipe_configs: PipelineConfig) -> PipelineExecutorFactoryModule:
    connections = pipe_configs._connections()
    names = sorted((each.to_name for each in connections if each.kind == "output"), key=lambda name: (len(name), name))
    if not names or names != list(map(str, range(len(names)))):
        raise InvalidValue(f"a pipeline's outputs are numbered from 0, but those that are connected are {names}")

    def built(each: Any) -> Stage:
        library = (each.build_func or relay.build)(
            each.mod, each.target, params=each.params, target_host=each.target_host, mod_name="default"
        )
        options = {"fcompile": each.fcompile, "cc": each.export_cc}
        return Stage(library, each.dev or cpu(), {name: value for name, value in options.items() if value})

    return PipelineExecutorFactoryModule(list(map(built, pipe_configs.mod_wrapper.values())), connections)


def export_library(factory: PipelineExecutorFactoryModule, directory_path: str | os.PathLike[str]) -> str:
    return factory.export_library(directory_path)
