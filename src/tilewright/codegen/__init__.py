"""From the loop IR to machine code. Internal."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.codegen.gpu import kernel as for_gpu
from tilewright.codegen.llvm import kernel as for_cpu
from tilewright.ir import Function
from tilewright.runtime.plan import Kernel
from tilewright.target import CpuTarget, Target


def compile_kernel(function: Function, target: Target) -> Kernel:
    return compile_kernels([function], target)[0]


def compile_kernels(functions: Sequence[Function], target: Target) -> list[Kernel]:
    """A kernel for each function. For a GPU this is much quicker than one at a time."""
    if isinstance(target, CpuTarget):
        return [for_cpu.compile_kernel(function, target) for function in functions]
    return for_gpu.compile_kernels(functions, target)


def kernel_source(function: Function, target: Target) -> str:
    """The text that the target's compiler is given, with the function's own names."""
    if isinstance(target, CpuTarget):
        return for_cpu.kernel_source(function, target)
    return for_gpu.kernel_source(function, target)
