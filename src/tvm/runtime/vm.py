"""Runs what `relay.vm.compile` gives. See docs/relay.md."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tvm._vm import machine
from tvm._vm.executable import ExecutableModule
from tvm._vm.listing import listing
from tvm._vm.machine import ENTRY, require_entry
from tvm._vm.program import Signature
from tvm._vm.values import as_tensors, flat
from tvm.error import InvalidValue
from tvm.runtime.container import ADT, tuple_object
from tvm.runtime.devices import Device, either_device
from tvm.runtime.module import BenchmarkResult, Module
from tvm.runtime.ndarray import NDArray, array
from tvm.runtime.params import load_param_dict_from_file, save_param_dict_to_file

RPC_SESS_MASK = 128


class Executable:
    """One compilation of a module's "main", for all the shapes that its types allow."""

    def __init__(self, mod: Module) -> None:
        if not isinstance(mod, ExecutableModule):
            raise InvalidValue(f"expected the module of an executable from relay.vm.compile, not {mod!r}")
        self.mod = self.module = mod

    def save(self) -> tuple[bytearray, Module]:
        """Bytes to write to a file, and a library to export. `load_exec` takes both."""
        return bytearray(self.mod.bytecode()), self.mod.lib

    @staticmethod
    def load_exec(bytecode: bytes | bytearray, lib: Module) -> Executable:
        """The library is native code: load only what you trust."""
        if not isinstance(bytecode, bytes | bytearray):
            raise InvalidValue(f"expected the bytecode as bytes, not a {type(bytecode).__name__}")
        return Executable(ExecutableModule.from_bytecode(bytecode, lib))

    @property
    def lib(self) -> Module:
        return self.mod.lib

    @property
    def globals(self) -> list[str]:
        return [ENTRY]

    def get_function_params(self, func_name: str) -> list[str]:
        require_entry(func_name)
        return list(self.mod.signature.names)

    @property
    def primitive_ops(self) -> list[str]:
        return list(dict.fromkeys(step.name for step in self.mod.plan.steps))

    @property
    def primitives(self) -> str:
        return _numbered("PackedFunc", self.primitive_ops)

    @property
    def constants(self) -> str:
        storages = (each for each in self.mod.plan.storages if each.kind == "constant")
        return _numbered("Const", (f"{each.nbytes} bytes on {each.device}" for each in storages))

    @property
    def virtual_devices(self) -> str:
        return _numbered("VirtualDevice", dict.fromkeys(each.device for each in self.mod.plan.storages))

    @property
    def bytecode(self) -> str:
        """The Plan's steps, branches and loops."""
        header = f"{ENTRY}({', '.join(self.mod.signature.names)})"
        return _numbered("Function", ["\n".join([header, *listing(self.mod.plan.body)])])

    @property
    def stats(self) -> str:
        constants = {each.offset: each.nbytes for each in self.mod.plan.storages if each.kind == "constant"}
        return (
            "Relay VM executable statistics:\n"
            f"  Constant sizes in bytes (#{len(constants)}): {list(constants.values())}\n"
            f"  Globals (#1): [{ENTRY}]\n"
            f"  Primitive ops (#{len(self.primitive_ops)}): [{', '.join(self.primitive_ops)}]\n"
        )

    def get_late_bound_consts(self, byte_limit: int) -> dict[str, NDArray]:
        """Takes out the constants of at least that size. They come as bytes, in the order that kernels read them."""
        taken = {name: array(data) for name, data in self.mod.large_constants(byte_limit).items()}
        self.mod.drop_constants(byte_limit)
        return taken

    def move_late_bound_consts(self, path: str | os.PathLike[str], byte_limit: int) -> None:
        save_param_dict_to_file(self.mod.large_constants(byte_limit), path)
        self.mod.drop_constants(byte_limit)

    def load_late_bound_consts_from_map(self, map: Mapping[str, NDArray]) -> None:
        self.mod.restore_constants(map)

    def load_late_bound_consts(self, path: str | os.PathLike[str]) -> None:
        self.mod.restore_constants(load_param_dict_from_file(path))


def _numbered(kind: str, entries: Iterable[str]) -> str:
    return "".join(f"VM {kind}[{n}]: {entry}\n" for n, entry in enumerate(entries))


def convert(args: Iterable[object]) -> list[NDArray | ADT]:
    """As arrays on the CPU, and tuples of them."""

    def converted(value: object) -> NDArray | ADT:
        if isinstance(value, tuple | list):
            return tuple_object(map(converted, value))
        if isinstance(value, int | float) and not isinstance(value, np.generic):
            return array(np.array(value, "int32" if isinstance(value, int) else "float32"))
        return value if isinstance(value, NDArray) else array(value)

    return list(map(converted, args))


class VirtualMachine:
    """Takes an `Executable`, or its module, which may have been loaded here or on a server.

    A "pooled" allocator keeps the memory of one run for the next, and a "naive" one frees it.
    """

    NAIVE_ALLOCATOR, POOLED_ALLOCATOR = machine.NAIVE_ALLOCATOR, machine.POOLED_ALLOCATOR

    def __init__(
        self,
        exe: Executable | Module,
        device: Device | Sequence[Device] | None = None,
        memory_cfg: str | Mapping[Device, str] | None = None,
        *,
        ctx: Device | Sequence[Device] | None = None,
    ) -> None:
        module = exe.mod if isinstance(exe, Executable) else exe
        if not isinstance(module, Module) or not module.implements_function("vm_load_executable", True):
            raise InvalidValue(f"expected an executable from relay.vm.compile, or its module, not {exe!r}")
        given = ctx if device is None else device
        devices = list(map(either_device, given if isinstance(given, list | tuple) and given else [given]))
        self.module: Module = module["vm_load_executable"]()
        self._device = devices[0]
        self._copies: dict[tuple[int, int], NDArray] = {}
        self.module["init"](*(n for each in devices for n in (*self._place(each), _allocator(memory_cfg, each))))
        names, params, result = json.loads(self.module["get_signature"]())
        self._signature = Signature(tuple(names), _tuples(params), _tuples(result))

    def _place(self, device: Device) -> tuple[int, int]:
        if self.module.type_key == "rpc":
            return self.module._place(device)  # type: ignore[attr-defined, no-any-return]
        return device.device_type, device.device_id

    def _arrays(self, index: int, value: object) -> list[NDArray]:
        """One parameter's tensors. NumPy's are copied to the device, and others are used where they are."""
        tensors = flat(as_tensors(value, self._signature.params[index], self._signature.names[index]))
        return [self._copy(x, (index, n)) if isinstance(x, np.ndarray) else NDArray(x) for n, x in enumerate(tensors)]

    def _copy(self, values: np.ndarray, place: tuple[int, int]) -> NDArray:
        """Into the last input's memory if it fits, since new pages take longer than the copy."""
        last = self._copies.get(place)
        if last is not None and (last.shape, last.native.dtype.numpy) == (values.shape, values.dtype):
            return last.copyfrom(values)
        self._copies[place] = array(values, self._device)
        return self._copies[place]

    def _all_arrays(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[NDArray]:
        """As in TVM, other names are passed over, so the weights that were compiled in may be given again."""
        names = self._signature.names
        unnamed = [name for name in names if name not in kwargs]
        if len(args) != len(unnamed):
            problem = f"{unnamed[len(args)]!r} is missing" if len(args) < len(unnamed) else "more were given"
            raise InvalidValue(f"{ENTRY} has {len(names)} parameters, but {problem}")
        positional = iter(args)
        values = [kwargs[name] if name in kwargs else next(positional) for name in names]
        return [each for index, value in enumerate(values) for each in self._arrays(index, value)]

    def set_input(self, func_name: str, *args: object, **kwargs: object) -> None:
        """Sets all the inputs. Those by position go to the parameters that are not named."""
        require_entry(func_name)
        self.module["set_input"](func_name, *self._all_arrays(args, kwargs))

    def set_one_input(self, func_name: str, *args: object, **kwargs: object) -> None:
        """Takes a parameter's name or index and its value, or one keyword."""
        given = [*args, *itertools.chain.from_iterable(kwargs.items())]
        if len(given) != 2:
            raise InvalidValue("set_one_input takes a name or an index and a value, or else one keyword")
        key, value = given
        index = self.get_input_index(key, func_name) if isinstance(key, str) else key
        if not isinstance(index, int) or index not in range(len(self._signature.names)):
            raise InvalidValue(f"{func_name} has no parameter {key!r}; it has {list(self._signature.names[:8])}")
        for position, each in enumerate(self._arrays(index, value), len(list(flat(self._signature.params[:index])))):
            self.module["set_one_input"](func_name, position, each)

    def get_input_index(self, input_name: str, func_name: str = ENTRY) -> int:
        require_entry(func_name)
        return self._signature.names.index(input_name) if input_name in self._signature.names else -1

    def invoke_stateful(self, func_name: str, *args: object, **kwargs: object) -> None:
        """With no arguments, it runs on the inputs that were last set. `get_outputs` gives the results."""
        if args or kwargs:
            self.set_input(func_name, *args, **kwargs)
        self.module["invoke_stateful"](func_name)

    def get_outputs(self) -> list[NDArray]:
        """All the tensors of the last result, in order. Later runs leave them as they are."""
        return list(map(self.module["get_output"], range(self.module["get_num_outputs"]())))

    def invoke(self, func_name: str, *args: object, **kwargs: object) -> NDArray | ADT:
        self.invoke_stateful(func_name, *args, **kwargs)
        return self._signature.grouped(self.get_outputs())

    def run(self, *args: object, **kwargs: object) -> NDArray | ADT:
        return self.invoke(ENTRY, *args, **kwargs)

    def invoke_with_outputs(
        self, func_name: str, input_args: Mapping[str, object] | None, output_args: Sequence[NDArray]
    ) -> None:
        """Copies the results into these arrays, which must have their shapes and types."""
        self.invoke_stateful(func_name, **(input_args or {}))
        results = self.get_outputs()
        theirs, ours = ([(x.dtype, x.shape) for x in arrays] for arrays in (output_args, results))
        if theirs != ours:
            raise InvalidValue(f"the results are {ours}, but the arrays for them are {theirs}")
        for output, result in zip(output_args, results, strict=True):
            output.copyfrom(result)

    def benchmark(
        self,
        device: Device,
        *args: object,
        func_name: str = ENTRY,
        repeat: int = 5,
        number: int = 5,
        min_repeat_ms: float | None = None,
        limit_zero_time_iterations: int = 100,
        end_to_end: bool = False,
        cooldown_interval_ms: int = 0,
        repeats_to_cooldown: int = 1,
        **kwargs: object,
    ) -> BenchmarkResult:
        """`end_to_end` also counts copying the arguments from the host, and the results to it."""
        timed, arrays = "invoke_stateful", []
        if end_to_end:
            timed, arrays = "invoke_end_to_end", self._all_arrays(args, kwargs)
        elif args or kwargs:
            self.set_input(func_name, *args, **kwargs)
        pauses = limit_zero_time_iterations, cooldown_interval_ms, repeats_to_cooldown
        evaluator = self.module.time_evaluator(timed, device, number, repeat, min_repeat_ms or 0, *pauses)
        return evaluator(func_name, *arrays)


def _allocator(memory_cfg: str | Mapping[Device, str] | None, device: Device) -> int:
    name = memory_cfg.get(device) if isinstance(memory_cfg, Mapping) else memory_cfg
    if name not in (None, "pooled", "naive"):
        raise InvalidValue(f'memory_cfg must be "pooled" or "naive", or one of those for each device, not {name!r}')
    return machine.NAIVE_ALLOCATOR if name == "naive" else machine.POOLED_ALLOCATOR


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
