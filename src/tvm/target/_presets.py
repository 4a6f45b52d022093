"""The functions that make a target for a family of hardware."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from tilewright.target import TargetSpec, parse_spec
from tvm.error import InvalidValue
from tvm.target._target import Target

__all__ = ["adreno", "arm_cpu", "bifrost", "cuda", "hexagon", "intel_graphics", "mali", "rasp", "riscv_cpu", "rocm"]


def _preset(text: str) -> Callable[..., Target]:
    def constructor(model: str = "unknown", options: str | Iterable[str] | None = None) -> Target:
        base = parse_spec(text)
        words = options if isinstance(options, str) else " ".join(options or ())
        given = Target(f"{base.kind} {words}").spec.options
        return Target(TargetSpec(base.kind, {**base.options, "model": model, **given}))

    return constructor


rocm = _preset("rocm")
mali = _preset("opencl -device=mali")
bifrost = _preset("opencl -device=bifrost")
adreno = _preset("opencl -device=adreno")
intel_graphics = _preset("opencl -device=intel_graphics -thread_warp_size=16")

_ARM_BOARDS = {
    "aarch64-linux-gnu": ("rasp4b64", "rk3399"),
    "arm64-linux-android": ("mate10", "mate10pro", "p20", "p20pro", "pixel2"),
    "armv7l-linux-gnueabihf": ("pynq", "rasp3b", "rasp4b"),
}


def arm_cpu(model: str = "unknown", options: str | Iterable[str] | None = None) -> Target:
    """The name of a board also says which system to compile for."""
    system = "".join(f" -mtriple={triple} -mattr=+neon" for triple, boards in _ARM_BOARDS.items() if model in boards)
    return _preset(f"llvm -device=arm_cpu{system}")(model, options)


def rasp(options: str | Iterable[str] | None = None) -> Target:
    return arm_cpu("rasp3b", options)


def cuda(model: str = "unknown", arch: Any = None, options: Any = None) -> Target:
    if arch is not None and not (isinstance(arch, str) and arch.startswith("sm_")):
        arch, options = None, arch  # where the options stood before there was an architecture
    return _preset(f"cuda -arch={arch}" if arch else "cuda")(model, options)


def riscv_cpu(model: str = "sifive-u54", options: str | Iterable[str] | None = None) -> Target:
    bits, abi = (32, "ilp32") if model.startswith("sifive-e") else (64, "lp64d")
    machine = f"-mtriple=riscv{bits}-unknown-linux-gnu -mcpu={model} -mabi={abi}"
    return _preset(f"llvm -device=arm_cpu {machine}")(model, options)


def hexagon(cpu_ver: str = "v68", **kwargs: object) -> Target:
    """It has its name, though nothing can be built for it."""
    if not (cpu_ver.startswith("v") and cpu_ver[1:3].isdecimal()):
        raise InvalidValue(f"a Hexagon's version is a name such as 'v68', not {cpu_ver!r}")
    length = kwargs.pop("hvx", 128)
    vectors = [f"+hvx{cpu_ver[:3]}", f"+hvx-length{length}b"] if length else ["-hvx"]
    vectors += [f"+hvx-{name}" for name in ("qfloat", "ieee-fp") if kwargs.pop(f"use_{name.replace('-', '_')}", False)]
    options = {key.replace("_", "-"): value for key, value in kwargs.items()}
    return Target({"kind": "hexagon", "mtriple": "hexagon", "mcpu": f"hexagon{cpu_ver}", "mattr": vectors, **options})
