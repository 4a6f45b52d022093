"""OpenCL devices, through pyopencl. They are numbered across all platforms, GPUs first."""

from __future__ import annotations

import contextlib
import functools
import os
import struct
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.device import Argument, Device, Limits, Memory, Program, import_extra
from tilewright.runtime.gpu.launches import Geometry, GpuProgram, Launcher, missing_index, out_of_memory
from tilewright.runtime.plan import Image, Kernel
from tilewright.runtime.textures import image_bytes

_WORD = struct.Struct("=Q")


def open_device(kind: str, index: int) -> Device:
    cl = import_extra("pyopencl", "opencl")
    found = []
    with contextlib.suppress(cl.Error):
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                found += platform.get_devices()
    if not found:
        raise Error("no OpenCL driver is installed; install your GPU's, or PoCL (pocl-opencl-icd) for the CPU")
    if index >= len(found):
        raise missing_index(len(found), "OpenCL device")
    found.sort(key=lambda device: not device.type & cl.device_type.GPU)
    return OpenClDevice(cl, found[index], index)


class OpenClDevice(Device):
    def __init__(self, cl: Any, device: Any, index: int) -> None:
        super().__init__("opencl", index)
        self.cl, self.handle, self._process = cl, device, os.getpid()
        self.limits = Limits(
            device.name.strip(),
            "",
            1,
            min(device.max_work_group_size, 1024),
            device.local_mem_size,
            device.max_compute_units,
            tuple(device.max_work_item_sizes[:3]),
            (2**31 - 1,) * 3,
            device.max_parameter_size // 16 - 1,  # a pointer is a buffer and an offset
            device.global_mem_size,
            device.max_mem_alloc_size,
            min(device.image2d_max_width, device.image2d_max_height) if device.image_support else 0,
        )

    @functools.cached_property
    def queue(self) -> Any:
        return self.cl.CommandQueue(self.cl.Context([self.handle]))

    @contextlib.contextmanager
    def translating_errors(self) -> Iterator[None]:
        if os.getpid() != self._process:  # the driver's threads are gone, so a call would never return
            raise Error(f"{self} can't be used after fork(); start processes with the 'spawn' method")
        try:
            yield
        except self.cl.MemoryError as error:
            raise Error(f"out of memory on {self}: {error}") from None
        except self.cl.Error as error:
            raise Error(f"OpenCL failed on {self} ({self.limits.name}): {error}") from None

    def allocate(self, nbytes: int) -> Memory:
        if nbytes > self.limits.max_allocation:
            raise out_of_memory(self, nbytes)
        with self.translating_errors():
            buffer = self.cl.Buffer(self.queue.context, self.cl.mem_flags.READ_WRITE, max(nbytes, 1))
        return Memory(self, buffer, 0, nbytes)

    def allocate_image(self, image: Image, within: Memory | None = None) -> Memory:
        pixels = within.handle.pixels if within else self._create_image(image)
        return Memory(self, _Texture(pixels, image), 0, image_bytes(image))

    def _create_image(self, image: Image) -> Any:
        cl, size = self.cl, (image.width, image.height)
        channels = {"float32": cl.channel_type.FLOAT, "float16": cl.channel_type.HALF_FLOAT}
        if image.dtype not in channels or max(size) > self.limits.max_image:
            raise Error(
                f"{self} ({self.limits.name}) can't hold a {image.height} by {image.width} texture of {image.dtype}; "
                "compile with a lower -texture_spatial_limit, or without -device=adreno"
            )
        with self.translating_errors():
            layout = cl.ImageFormat(cl.channel_order.RGBA, channels[image.dtype])
            return cl.create_image(self.queue.context, cl.mem_flags.READ_WRITE, layout, size)

    def write(self, destination: Memory, source: np.ndarray) -> None:
        with self.translating_errors():
            place = _place(destination, source.nbytes, "dst_offset")
            self.cl.enqueue_copy(self.queue, _object(destination), _octets(source), **place)

    def read(self, destination: np.ndarray, source: Memory) -> None:
        with self.translating_errors():
            place = _place(source, destination.nbytes, "src_offset")
            self.cl.enqueue_copy(self.queue, _octets(destination), _object(source), **place)

    def copy(self, destination: Memory, source: Memory) -> None:
        if destination.handle is source.handle and destination.address == source.address:
            return
        if isinstance(destination.handle, _Texture) or isinstance(source.handle, _Texture):
            self.read(staging := np.empty(source.nbytes, np.uint8), source)
            self.write(destination, staging)
            return
        with self.translating_errors():
            offsets = {"src_offset": source.address, "dst_offset": destination.address}
            self.cl.enqueue_copy(self.queue, destination.handle, source.handle, byte_count=source.nbytes, **offsets)

    def load(self, kernels: Sequence[Kernel]) -> Program:
        return _Program(self, kernels)

    def synchronize(self) -> None:
        with self.translating_errors():
            self.queue.finish()

    def build(self, source: bytes) -> Any:
        if b"cl_khr_fp64" in source and not self.handle.double_fp_config:
            raise Error(f"the type float64 is not supported on {self} ({self.limits.name})")
        exact = self.handle.single_fp_config & self.cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        with self.translating_errors(), warnings.catch_warnings():
            warnings.simplefilter("ignore", self.cl.CompilerWarning)
            options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(exact)]
            # Drivers have their own caches, and pyopencl's would unpickle files.
            return self.cl.Program(self.queue.context, source.decode()).build(options, cache_dir=False)


@dataclass(frozen=True)
class _Texture:
    """The `corner` of an OpenCL image."""

    pixels: Any
    corner: Image


def _object(memory: Memory) -> Any:
    return memory.handle.pixels if isinstance(memory.handle, _Texture) else memory.handle


def _place(memory: Memory, nbytes: int, offset: str) -> dict[str, Any]:
    """How to tell `enqueue_copy` where the memory is."""
    if not isinstance(memory.handle, _Texture):
        return {offset: memory.address}
    corner = memory.handle.corner
    if memory.address or nbytes != image_bytes(corner):
        raise Error("a texture can only be copied whole")
    return {"origin": (0, 0), "region": (corner.width, corner.height)}


def _octets(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


class _Program(GpuProgram):
    device: OpenClDevice

    def __init__(self, device: OpenClDevice, kernels: Sequence[Kernel]) -> None:
        super().__init__(device, kernels)
        # Built at first use, after the launch has been checked against the device's limits.
        self._build = functools.cache(device.build)

    def launcher(self, kernel: Kernel, geometry: Geometry, arguments: Sequence[Argument]) -> Launcher:
        return _Launcher(self.device, self._build(kernel.source), kernel, geometry, arguments)


class _Launcher(Launcher):
    def __init__(
        self, device: OpenClDevice, program: Any, kernel: Kernel, geometry: Geometry, arguments: Sequence[Argument]
    ) -> None:
        self._device, self._block = device, geometry.block
        self._threads = tuple(blocks * threads for blocks, threads in zip(geometry.grid, geometry.block, strict=True))
        self._slots = [0]
        with device.translating_errors():
            self._kernel = device.cl.Kernel(program, kernel.name)
            for position, argument in enumerate(arguments):
                self._slots.append(self._slots[-1] + 1 + isinstance(argument, Memory))
                self.set(position, argument)
            if kernel.scratch_bytes != 0:
                self._kernel.set_arg(self._slots[-1], device.cl.LocalMemory(max(geometry.shared_bytes, 1)))

    def set(self, position: int, argument: Argument) -> None:
        slot = self._slots[position]
        if isinstance(argument, Memory):
            self._kernel.set_arg(slot, _object(argument))
            slot, argument = slot + 1, argument.address
        self._kernel.set_arg(slot, _WORD.pack(argument % 2**64))

    def launch(self) -> None:
        with self._device.translating_errors():
            self._device.cl.enqueue_nd_range_kernel(self._device.queue, self._kernel, self._threads, self._block)
