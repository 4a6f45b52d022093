"""tvmc run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

import tvm
from tilewright.dtype import as_dtype
from tvm import rpc
from tvm._graph.description import read_description
from tvm.contrib import graph_executor
from tvm.contrib.debugger import debug_executor
from tvm.driver.tvmc.model import TVMCException, TVMCPackage, TVMCResult
from tvm.runtime.devices import Device
from tvm.runtime.module import BenchmarkResult, Module
from tvm.runtime.params import read_params
from tvm.runtime.vm import VirtualMachine

DEVICES = ("cpu", "cuda", "cl", "metal", "vulkan", "rocm")
FILL_MODES = ("zeros", "ones", "random")


def get_input_info(graph_str: str, params: bytes | bytearray) -> tuple[dict[str, Sequence[int]], dict[str, str]]:
    """The shapes and the types of the inputs that aren't parameters."""
    graph, weights = read_description(graph_str), read_params(params)
    nodes = [graph.nodes[number] for number in graph.arguments]
    entries = {node.name: graph.entries[node.outputs[0]] for node in nodes if node.name not in weights}
    return {name: x.shape for name, x in entries.items()}, {name: x.dtype for name, x in entries.items()}


def generate_tensor_data(shape: Sequence[int], dtype: str, fill_mode: str) -> np.ndarray:
    """Random floats are from -1 to 1. Random integers are 0 or 1, since they may be indices."""
    if fill_mode not in FILL_MODES:
        raise TVMCException(f"fill_mode must be one of {', '.join(FILL_MODES)}, not {fill_mode!r}")
    element, random = as_dtype(dtype), np.random.default_rng()
    if fill_mode != "random":
        return np.full(shape, fill_mode == "ones", element.numpy)
    return np.asarray(
        random.uniform(-1, 1, shape) if element.is_float else random.integers(2, size=shape), element.numpy
    )


def make_inputs_dict(
    shape_dict: Mapping[str, Sequence[int]],
    dtype_dict: Mapping[str, str],
    inputs: Mapping[str, np.ndarray] | None = None,
    fill_mode: str = "random",
) -> dict[str, np.ndarray]:
    """The given inputs, and the others filled."""
    given = dict(inputs or {})
    if unknown := [name for name in given if name not in shape_dict]:
        raise TVMCException(f"the model has no input {unknown[0]!r}, only {list(shape_dict)}")
    return {
        name: given[name] if name in given else generate_tensor_data(shape, dtype_dict[name], fill_mode)
        for name, shape in shape_dict.items()
    }


def run_module(
    tvmc_package: TVMCPackage,
    device: str,
    hostname: str | None = None,
    port: int | str = 9090,
    rpc_key: str | None = None,
    inputs: Mapping[str, np.ndarray] | None = None,
    fill_mode: str = "random",
    benchmark: bool = False,
    repeat: int = 10,
    number: int = 10,
    profile: bool = False,
    end_to_end: bool = False,
) -> TVMCResult:
    """With a `hostname` it runs on that RPC server, or with an `rpc_key` too on one that the tracker there lends."""
    if not isinstance(tvmc_package, TVMCPackage):
        raise TVMCException(f"run takes the TVMCPackage that compile gives, not a {type(tvmc_package).__name__}")
    if device not in DEVICES:
        raise TVMCException(f"the device must be one of {', '.join(DEVICES)}, not {device!r}")
    if min(repeat, number) < 1:
        raise TVMCException(f"repeat and number must be positive, not {repeat} and {number}")
    kind, values = "opencl" if device == "cl" else device, dict(inputs or {})
    with _loaded(tvmc_package, kind, hostname, int(port), rpc_key) as (library, place):
        if tvmc_package.graph is None or tvmc_package.params is None:
            if profile:
                raise TVMCException("only a package for the graph executor can be profiled")
            machine = VirtualMachine(library, place)
            machine.set_input("main", **values)
            machine.invoke_stateful("main")
            outputs = machine.get_outputs()
            timer: Callable[..., BenchmarkResult] = machine.benchmark
        else:
            values = make_inputs_dict(*get_input_info(tvmc_package.graph, tvmc_package.params), values, fill_mode)
            executor = (debug_executor if profile else graph_executor).create(tvmc_package.graph, library, place)
            executor.load_params(tvmc_package.params)
            for name, value in values.items():
                executor.set_input(name, value)
            if profile:
                print(executor.profile())
            executor["run"]()
            outputs = [executor.get_output(n) for n in range(executor.get_num_outputs())]
            timer = executor.benchmark
        named = {f"output_{n}": output.numpy() for n, output in enumerate(outputs)}
        if not benchmark:
            return TVMCResult(named, [])
        # Inputs are passed only when their copies are timed, since one may be named like an option.
        options = {"repeat": repeat, "number": number, "end_to_end": end_to_end}
        return TVMCResult(named, timer(place, **options, **(values if end_to_end else {})))


@contextlib.contextmanager
def _loaded(
    package: TVMCPackage, device: str, host: str | None, port: int, key: str | None
) -> Iterator[tuple[Module, Device]]:
    if key and not host:
        raise TVMCException("the key of a device needs the address of a tracker too")
    if not host:
        yield tvm.runtime.load_module(package.lib_path), tvm.device(device)
        return
    with rpc.connect_tracker(host, port).request(key) if key else rpc.connect(host, port) as session:
        session.upload(package.lib_path)
        yield session.load_module(package.lib_name), session.device(device)
