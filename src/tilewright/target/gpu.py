"""The model of a GPU from which tiles are chosen."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace

from tilewright.errors import Error
from tilewright.matrix_instructions import MatrixInstruction, available
from tilewright.runtime.device import Limits, get_device, wavefront_size
from tilewright.target.cpu import CpuTarget
from tilewright.target.spec import KINDS, TargetSpec

# For each compute capability: KiB of shared memory that a block may ask for, and a typical card's multiprocessors.
_NVIDIA = {70: (96, 80), 75: (64, 40), 80: (163, 108), 86: (99, 82), 87: (163, 16), 89: (99, 128), 90: (227, 132)}
_NVIDIA |= {100: (227, 148), 103: (227, 148), 120: (99, 170)}
_AMD = {"cdna": "gfx90a|gfx94.", "cdna2": "gfx90a", "cdna3": "gfx94.", "rdna3": "gfx11..", "rdna4": "gfx120."}
"""The architectures of each family that has matrix cores."""
_DEFAULT_ARCH = {"cuda": "sm_75", "rocm": "gfx90a"}
_ARCH_PATTERN = {"cuda": (r"sm_\d{2,3}[af]?", "sm_80"), "rocm": (r"gfx[0-9a-f]{3,4}", "gfx942")}


@dataclass(frozen=True)
class GpuTarget:
    kind: str
    """The kind of device: "cuda", "rocm", "opencl", "vulkan" or "metal"."""
    arch: str
    """Such as "sm_90a" or "gfx942". Empty where the driver compiles source."""
    warp_size: int
    """How many threads can shuffle values among themselves: 1 where there are no shuffles."""
    max_threads: int
    """In a block."""
    max_shared_bytes: int
    max_arguments: int
    multiprocessors: int
    host: CpuTarget
    libs: tuple[str, ...] = ()
    family: str = ""
    """What -device names, such as "mali"."""
    emulated: bool = False
    """Whether the architecture is only the emulator's, so that no binary is needed."""
    texture_limit: int = 0
    """Tensors are kept in images if both sides are shorter than this."""
    tf32: bool = False
    """Whether tensor cores may round float32 factors to 10 bits of fraction."""
    index: int = 0
    """Which device of its kind a model runs on."""

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, such as 90; zero for other makers."""
        return _capability(self.arch)

    @property
    def matrix_instructions(self) -> tuple[MatrixInstruction, ...]:
        """An architecture of NVIDIA's has those of the earlier ones, except those that need a letter in its name."""
        earlier = [f"sm_{capability}" for capability in _NVIDIA if capability <= self.capability]
        families = [family for family, pattern in _AMD.items() if re.fullmatch(pattern, self.arch)]
        return available(frozenset([self.arch, *earlier, *families, *(["tf32"] if self.tf32 else [])]))

    def __str__(self) -> str:
        arch = "" if self.emulated else self.arch
        options = {"from_device": self.index, "arch": arch, "device": self.family, "libs": ",".join(self.libs)}
        return " ".join([self.kind, *(f"-{key}={value}" for key, value in options.items() if value)])


def gpu_target(spec: TargetSpec, host: CpuTarget) -> GpuTarget:
    """What the options leave open comes from the device, or without one from the architecture."""
    kind, options = spec.device, spec.options
    arch = options.get("arch") or options.get("mcpu") or ""
    if arch and not re.fullmatch(_ARCH_PATTERN[kind][0], arch):
        raise Error(f"{arch!r} is not an architecture of {kind}, such as {_ARCH_PATTERN[kind][1]}")
    device = get_device(kind, options.get("from_device", 0))
    if "from_device" in options:
        device.require()
    if device.exists and arch.rstrip("af") in ("", device.limits.arch.rstrip("af")):
        limits = replace(device.limits, arch=arch or device.limits.arch)
    else:
        limits = _typical_limits(kind, arch or _DEFAULT_ARCH.get(kind, ""))

    def capped(limit: int, *keys: str) -> int:
        for key in keys:
            if options.get(key, limit) < 1:
                raise Error(f"the target's option -{key} must be positive, not {options[key]}")
        return min(limit, *(options.get(key, limit) for key in keys))

    textured = kind == "opencl" and options.get("device") == "adreno"
    longest_side = limits.max_image + 1 if device.exists else math.inf
    return GpuTarget(
        kind,
        limits.arch,
        limits.warp_size,
        capped(limits.max_threads, "max_num_threads", "max_threads_per_block"),
        capped(limits.max_shared_bytes, "max_shared_memory_per_block"),
        capped(limits.max_arguments, "max_function_args"),
        limits.multiprocessors,
        host,
        options.get("libs", ()),
        options.get("device", ""),
        device.emulated and not arch,
        texture_limit=int(min(spec.attributes["texture_spatial_limit"], longest_side)) if textured else 0,
        index=device.index,
    )


def _capability(arch: str) -> int:
    return int(arch[3:].rstrip("af")) if arch.startswith("sm_") else 0


def _typical_limits(kind: str, arch: str) -> Limits:
    if kind == "cuda":
        kibibytes, multiprocessors = _NVIDIA.get(_capability(arch), (48, 40))
        return Limits("", arch, 32, 1024, kibibytes << 10, multiprocessors)
    if kind == "rocm":
        return Limits("", arch, wavefront_size(arch), 1024, 64 << 10, 104)
    defaults = KINDS[kind].defaults
    shared_bytes, arguments = defaults.get("max_shared_memory_per_block", 16 << 10), 60 if kind == "opencl" else 8
    return Limits("", arch, 1, defaults["max_num_threads"], shared_bytes, 16, max_arguments=arguments)
