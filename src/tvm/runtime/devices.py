"""Devices by their classic codes and names."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright.rpc import client
from tilewright.runtime import device as back_ends
from tilewright.runtime.device import DEVICE_CODES
from tvm.error import InvalidValue

_SESSION_STEP = 128
_CODES = DEVICE_CODES | {"cuda_host": 3, "rocm_host": 11, "cuda_managed": 13, "oneapi": 14, "hexagon": 16}
_CODES |= {"aocl": 32, "sdaccel": 33, "opengl": 34, "microdev": 35}
_SYNONYMS = dict.fromkeys(["llvm", "c", "stackvm", "test", "hybrid", "composite"], "cpu")
_SYNONYMS |= {"gpu": "cuda", "nvptx": "cuda", "cl": "opencl", "aocl_sw_emu": "aocl", "micro_dev": "microdev"}


def _limit(read: Callable[[back_ends.Limits], Any]) -> Any:
    """None where there is no such device."""
    return property(lambda self: read(self.native.limits) if self.exist else None)


def _compute_version(limits: back_ends.Limits) -> str:
    if not limits.arch:
        return ""
    digits = limits.arch.removeprefix("sm_").rstrip("af")
    return f"{digits[:-1]}.{digits[-1]}" if limits.arch.startswith("sm_") else limits.arch


@dataclass(frozen=True, repr=False)
class Device:
    device_type: int
    device_id: int = 0

    MASK2STR: ClassVar[dict[int, str]] = {code: name for name, code in _CODES.items()}
    STR2MASK: ClassVar[dict[str, int]] = _CODES | {name: _CODES[kind] for name, kind in _SYNONYMS.items()}

    kDLCPU, kDLCUDA, kDLCUDAHost, kDLOpenCL = range(1, 5)
    kDLVulkan, kDLMetal, kDLVPI, kDLROCM, kDLROCMHost, kDLExtDev = range(7, 13)
    kDLCUDAManaged, kDLOneAPI, kDLWebGPU, kDLHexagon = range(13, 17)
    kDLAOCL, kDLSDAccel, kOpenGL, kDLMicroDev = range(32, 36)

    @property
    def kind(self) -> str:
        return self.MASK2STR.get(self.device_type, f"device_type_{self.device_type}")

    @property
    def native(self) -> back_ends.Device:
        return back_ends.get_device(self.kind, self.device_id)

    @property
    def exist(self) -> bool:
        return self.native.exists

    device_name = _limit(lambda limits: limits.name)
    compute_version = _limit(_compute_version)
    max_threads_per_block = _limit(lambda limits: limits.max_threads)
    max_shared_memory_per_block = _limit(lambda limits: limits.max_shared_bytes)
    max_thread_dimensions = _limit(lambda limits: list(limits.max_block))
    multi_processor_count = _limit(lambda limits: limits.multiprocessors)
    total_global_memory = _limit(lambda limits: limits.memory_bytes)
    warp_size = _limit(lambda limits: limits.warp_size)
    # As in TVM, None stands for what a back end doesn't report.
    api_version = driver_version = max_clock_rate = l2_cache_size_bytes = available_global_memory = None

    def texture_spatial_limit(self) -> int | None:
        return self.native.limits.max_image or None if self.exist else None

    def create_raw_stream(self) -> ctypes.c_void_p:
        """The null stream: all of a device's work runs in the order in which it was asked for."""
        self.native.require()
        return ctypes.c_void_p()

    def set_raw_stream(self, stream: ctypes.c_void_p | int | None) -> None:
        if stream:
            raise InvalidValue(f"{self} has only the stream that create_raw_stream gives; DLPack orders others' work")

    free_raw_stream = set_raw_stream

    def sync(self, stream: ctypes.c_void_p | int | None = None) -> None:
        self.set_raw_stream(stream)
        self.native.synchronize()

    def __repr__(self) -> str:
        return f"{self.kind}({self.device_id})"


@dataclass(frozen=True, repr=False)
class RemoteDevice(Device):
    """A device of an RPC session, whose number is folded into its type."""

    remote: Any = None

    @property
    def kind(self) -> str:
        return self.remote.kind

    @property
    def native(self) -> back_ends.Device:
        return self.remote


def classic_device(native: back_ends.Device) -> Device:
    if isinstance(native, client.RemoteDevice):
        return RemoteDevice(native.place.code + _SESSION_STEP * (native.session.number + 1), native.index, native)
    return device(native.kind, native.index)


def device(dev_type: Any, dev_id: int = 0) -> Device:
    """The device for a code, a name such as "cuda" or "cuda:1", or a target."""
    if isinstance(dev_type, Device | int):
        return dev_type if isinstance(dev_type, Device) else Device(int(dev_type), int(dev_id))
    name, colon, number = (str(dev_type).split() or [""])[0].partition(":")
    if name not in Device.STR2MASK or (colon and not number.isdecimal()):
        raise InvalidValue(f"unknown device {dev_type!r}; the kinds are {', '.join(Device.STR2MASK)}")
    return Device(Device.STR2MASK[name], int(number or dev_id))


def _constructor(kind: str) -> Callable[..., Device]:
    def constructor(dev_id: int = 0) -> Device:
        return device(kind, dev_id)

    constructor.__name__ = constructor.__qualname__ = kind
    return constructor


cpu = _constructor("cpu")
cuda = gpu = _constructor("cuda")
opencl = cl = _constructor("opencl")
metal = mtl = _constructor("metal")
rocm = _constructor("rocm")
vulkan = _constructor("vulkan")
vpi = _constructor("vpi")
ext_dev = _constructor("ext_dev")
webgpu = _constructor("webgpu")
hexagon = _constructor("hexagon")
opengl = _constructor("opengl")
micro_dev = _constructor("micro_dev")


def either_device(device: Any, ctx: Any = None, dev: Any = None) -> Device:
    """The device that a caller gave under any of its keywords, or the CPU."""
    given = next((each for each in (device, ctx, dev) if each is not None), cpu())
    if not isinstance(given, Device):
        raise InvalidValue(f"expected a device, such as tvm.cpu(0), but got {given!r}")
    return given


def enabled(target: Any) -> bool:
    """Whether Tilewright has a back end for a target, whether or not this machine has the hardware."""
    name = (str(target).split() or [""])[0]
    if name == "rpc":
        return True
    if name not in Device.STR2MASK:
        return False
    return device(name).kind in back_ends.BACK_ENDS or device(name).exist


__all__ = ["Device", "cl", "cpu", "cuda", "device", "ext_dev", "gpu", "metal", "mtl", "opencl", "rocm", "vpi"]
__all__ += ["hexagon", "micro_dev", "opengl", "vulkan", "webgpu"]
