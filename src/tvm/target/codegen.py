"""What the code generator knows of processors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from tilewright.runtime.cpu import host
from tilewright.target import CpuTarget, parse_target
from tvm.error import InvalidValue
from tvm.target._target import Target

if TYPE_CHECKING:
    from tvm.ir import IRModule
    from tvm.runtime import Module


def build_module(mod: IRModule, target: Target | str) -> Module:
    from tvm.driver import build

    return build(mod, target=target)


def llvm_version_major(allow_none: bool = False) -> int:
    from llvmlite import binding

    return int(binding.llvm_version_info[0])


llvm_get_system_triple, llvm_get_system_cpu = host.triple, host.cpu_name


def llvm_get_system_x86_vendor() -> str:
    if host.architecture(host.triple()) != "x86_64":
        return "unimplemented"
    return "amd" if "sse4a" in host.features() else "intel"


def llvm_get_cpu_features(target: Target | str | None = None) -> list[str]:
    """Those that Tilewright's code for the target may use."""
    cpu = parse_target(Target(Target.target_or_current(target)).spec)
    if not isinstance(cpu, CpuTarget):
        raise InvalidValue(f"'{target}' is no CPU")
    return sorted(cpu.features | ({"sse", "sse2"} if cpu.architecture == "x86_64" else set()))


def llvm_cpu_has_features(cpu_features: str | Iterable[str], target: Target | str | None = None) -> bool:
    wanted = {cpu_features} if isinstance(cpu_features, str) else set(cpu_features)
    return wanted <= set(llvm_get_cpu_features(target))


target_has_features = llvm_cpu_has_features


def get_simd_32bit_lanes() -> int:
    """Of the enclosing target."""
    features = llvm_get_cpu_features()
    return 16 if "avx512f" in features else 8 if "avx2" in features else 4
