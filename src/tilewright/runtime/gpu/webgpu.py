"""Vulkan and Metal devices, through wgpu. How a kernel takes its arguments is told in the WGSL generator."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.device import Argument, Call, Device, Job, Limits, Memory, Program, import_extra
from tilewright.runtime.gpu.launches import Geometry, GpuJob, GpuProgram, Launcher, missing_index, out_of_memory
from tilewright.runtime.memory import align
from tilewright.runtime.plan import Kernel

_ADVICE = {
    "vulkan": "no Vulkan driver is installed; install your GPU's, or lavapipe (mesa-vulkan-drivers) for the CPU",
    "metal": "Metal needs macOS",
}
_FEATURES = {"shader-int64": (rb"\b[iu]64\b|\dl[iu]\b", "int64"), "shader-f64": (rb"\bf64\b|\dlf\b", "float64")}
_ADAPTER_ORDER = {"DiscreteGPU": 0, "IntegratedGPU": 1, "CPU": 3}
_MULTIPROCESSORS = {"DiscreteGPU": 72, "CPU": 2}  # WebGPU doesn't tell, and too many cost less than too few
_BINDING_ALIGNMENT = 256
_PADDING = 16  # so that every view can be bound as whole elements, even an empty one

# lavapipe silently ends every loop once a thread has made 65,535 iterations. A last short loop shows whether it has.
_WATCH_BINDING = 999
_WATCH = f"""\
  var turns = 0u;
  for (; turns < 3u + atomicLoad(&cut_short); turns++) {{}}
  if (turns < 3u) {{ atomicStore(&cut_short, 1u); }}
}}
@group(0) @binding({_WATCH_BINDING}) var<storage, read_write> cut_short: atomic<u32>;
"""


@functools.cache
def _adapters() -> list[Any]:
    found = import_extra("wgpu", "webgpu").gpu.enumerate_adapters_sync()
    return sorted(found, key=lambda adapter: _ADAPTER_ORDER.get(adapter.info["adapter_type"], 2))


def open_device(kind: str, index: int) -> Device:
    found = [adapter for adapter in _adapters() if adapter.info["backend_type"].lower() == kind]
    if index >= len(found):
        raise missing_index(len(found), f"{kind.title()} device") if found else Error(_ADVICE[kind])
    return WebGpuDevice(kind, index, found[index])


class WebGpuDevice(Device):
    def __init__(self, kind: str, index: int, adapter: Any) -> None:
        super().__init__(kind, index)
        self._wgpu, self._adapter, limits = import_extra("wgpu", "webgpu"), adapter, adapter.limits
        self._lock = threading.RLock()
        self.cuts_loops = "llvmpipe" in adapter.info["device"]
        self.most_groups = limits["max-compute-workgroups-per-dimension"]
        self.limits = Limits(
            adapter.info["device"],
            "",
            1,
            limits["max-compute-invocations-per-workgroup"],
            limits["max-compute-workgroup-storage-size"],
            _MULTIPROCESSORS.get(adapter.info["adapter_type"], 32),
            tuple(limits[f"max-compute-workgroup-size-{axis}"] for axis in "xyz"),
            (2**31 - 1,) * 3,
            min(limits["max-storage-buffers-per-shader-stage"] - self.cuts_loops, 500),
            max_allocation=min(limits["max-buffer-size"], limits["max-storage-buffer-binding-size"]) - 2 * _PADDING,
        )

    @functools.cached_property
    def _handle(self) -> Any:
        limits = {name: value for name, value in self._adapter.limits.items() if re.search("compute|buffer", name)}
        features = [name for name in _FEATURES if name in self._adapter.features]
        return self._adapter.request_device_sync(required_features=features, required_limits=limits)

    @contextlib.contextmanager
    def using(self) -> Iterator[Any]:
        """wgpu's device, for one thread at a time, with its errors as ours."""
        try:
            with self._lock:
                yield self._handle
        except self._wgpu.GPUOutOfMemoryError as error:
            raise Error(f"out of memory on {self}: {error}") from None
        except (self._wgpu.GPUError, self._wgpu.GPUPipelineError) as error:
            raise Error(f"wgpu failed on {self} ({self.limits.name}): {error}") from None

    def allocate(self, nbytes: int) -> Memory:
        if nbytes > self.limits.max_allocation:
            most = self.limits.max_allocation / 2**20
            raise Error(f"{out_of_memory(self, nbytes)}, which binds at most {most:,.0f} MiB at once")
        with self.using() as gpu:
            buffer = gpu.create_buffer(size=align(nbytes, _PADDING) + _PADDING, usage="STORAGE|COPY_SRC|COPY_DST")
        return Memory(self, buffer, 0, nbytes)

    # wgpu moves whole 32-bit words only.

    def _fetch(self, memory: Memory, nbytes: int) -> np.ndarray:
        """The words that cover the first `nbytes` of `memory`, as bytes."""
        skip = memory.address % 4
        with self.using() as gpu:
            return np.frombuffer(
                gpu.queue.read_buffer(memory.handle, memory.address - skip, align(skip + nbytes, 4)), "u1"
            )

    def read(self, destination: np.ndarray, source: Memory) -> None:
        words = self._fetch(source, destination.nbytes)
        destination.reshape(-1).view(np.uint8)[:] = words[source.address % 4 :][: destination.nbytes]

    def write(self, destination: Memory, source: np.ndarray) -> None:
        octets, skip = source.reshape(-1).view(np.uint8), destination.address % 4
        with self.using() as gpu:
            if skip or len(octets) % 4:
                words = self._fetch(destination, len(octets)).copy()
                words[skip : skip + len(octets)], octets = octets, words
            gpu.queue.write_buffer(destination.handle, destination.address - skip, octets)

    def copy(self, destination: Memory, source: Memory) -> None:
        if (destination.address | source.address | source.nbytes) % 4:
            self.write(destination, self._fetch(source, source.nbytes)[source.address % 4 :][: source.nbytes])
        elif destination.handle is source.handle:
            between = self.allocate(source.nbytes)
            self.copy(between, source)
            self.copy(destination, between)
        else:
            with self.using() as gpu:
                encoder = gpu.create_command_encoder()
                encoder.copy_buffer_to_buffer(
                    source.handle, source.address, destination.handle, destination.address, source.nbytes
                )
                gpu.queue.submit([encoder.finish()])

    def load(self, kernels: Sequence[Kernel]) -> Program:
        for feature, (pattern, dtype) in _FEATURES.items():
            if feature not in self._adapter.features and any(re.search(pattern, kernel.source) for kernel in kernels):
                raise Error(f"the type {dtype} is not supported on {self} ({self.limits.name})")
        return _Program(self, kernels)

    def synchronize(self) -> None:
        self._fetch(self.flag, 4)  # a read waits for all that came before it

    @functools.cached_property
    def flag(self) -> Memory:
        return self.allocate(4)

    def submit(self, launchers: Iterable[Any]) -> None:
        with self.using() as gpu:
            encoder = gpu.create_command_encoder()
            commands = encoder.begin_compute_pass()
            for launcher in launchers:
                launcher.record(gpu, commands)
            commands.end()
            gpu.queue.submit([encoder.finish()])
            if self.cuts_loops and self._fetch(self.flag, 4).any():
                self.write(self.flag, np.zeros(4, np.uint8))
                raise Error(f"a thread made more than 65,535 loop iterations, which lavapipe ({self}) can't run")


class _Program(GpuProgram):
    device: WebGpuDevice

    def __init__(self, device: WebGpuDevice, kernels: Sequence[Kernel]) -> None:
        super().__init__(device, kernels)
        self._pipelines: dict[tuple[str, str], tuple[Any, Any]] = {}

    def launcher(self, kernel: Kernel, geometry: Geometry, arguments: Sequence[Argument]) -> Launcher:
        constants = f"const tw_block = vec3{geometry.block};\nconst tw_shared_bytes = {geometry.shared_bytes};\n"
        key = (kernel.name, constants)
        if key not in self._pipelines:
            self._pipelines[key] = self._build(constants + kernel.source.decode(), arguments)
        return _Launcher(self.device, *self._pipelines[key], geometry.grid, arguments)

    def _build(self, source: str, arguments: Sequence[Argument]) -> tuple[Any, Any]:
        # All buffers are writable, since wgpu refuses one that is bound both ways, as parts of an arena would be.
        kinds = {0: "uniform"} | {n: "storage" for n, x in enumerate(arguments, start=1) if isinstance(x, Memory)}
        if self.device.cuts_loops:
            source, kinds[_WATCH_BINDING] = source.removesuffix("}\n") + _WATCH, "storage"
        with self.device.using() as gpu:
            entries = [{"binding": n, "visibility": "COMPUTE", "buffer": {"type": kind}} for n, kind in kinds.items()]
            layout = gpu.create_bind_group_layout(entries=entries)
            stage = {"module": gpu.create_shader_module(code=source), "entry_point": "main"}
            whole = gpu.create_pipeline_layout(bind_group_layouts=[layout])
            return gpu.create_compute_pipeline(layout=whole, compute=stage), layout

    def job(self, calls: Sequence[Call]) -> Job:
        return _Job(self, calls)


class _Job(GpuJob):
    _device: WebGpuDevice

    def _start(self) -> None:
        self._device.submit(self._launchers.values())


class _Launcher(Launcher):
    def __init__(
        self, device: WebGpuDevice, pipeline: Any, layout: Any, grid: Sequence[int], arguments: Sequence[Argument]
    ) -> None:
        self._device, self._pipeline, self._layout = device, pipeline, layout
        blocks = math.prod(grid)
        if blocks >= 2**31:
            raise Error(f"a kernel needs {blocks:,} blocks, but {device} allows {2**31 - 1:,}")
        rows = -(-blocks // device.most_groups)
        self._groups = (-(-blocks // rows), rows)
        self._slots = np.zeros((1 + max(len(arguments), 1), 4), np.uint32)
        self._slots[0] = (*grid, blocks)
        with device.using() as gpu:
            uniform = gpu.create_buffer(size=self._slots.nbytes, usage="UNIFORM|COPY_DST")
        self._resources: dict[int, dict[str, Any]] = {0: {"buffer": uniform}}
        if device.cuts_loops:
            self._resources[_WATCH_BINDING] = {"buffer": device.flag.handle}
        self._group: Any = None
        for position, argument in enumerate(arguments):
            self.set(position, argument)

    def set(self, position: int, argument: Argument) -> None:
        slot = position + 1
        if isinstance(argument, Memory):
            start = argument.address - argument.address % _BINDING_ALIGNMENT
            end = min(align(argument.address + argument.nbytes, _PADDING) + _PADDING, argument.handle.size)
            resource = {"buffer": argument.handle, "offset": start, "size": end - start}
            argument = argument.address - start
            if self._resources.get(slot) == resource and self._slots[slot, 0] == argument:
                return
            self._resources[slot] = resource
        self._slots[slot, :2] = argument % 2**32, (argument >> 32) % 2**32
        self._group = None

    def record(self, gpu: Any, commands: Any) -> None:
        if self._group is None:
            gpu.queue.write_buffer(self._resources[0]["buffer"], 0, self._slots)
            entries = [{"binding": slot, "resource": resource} for slot, resource in self._resources.items()]
            self._group = gpu.create_bind_group(layout=self._layout, entries=entries)
        commands.set_pipeline(self._pipeline)
        commands.set_bind_group(0, self._group)
        commands.dispatch_workgroups(*self._groups)

    def launch(self) -> None:
        self._device.submit([self])
