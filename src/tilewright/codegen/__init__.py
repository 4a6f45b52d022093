"""From the loop IR to machine code. Internal."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.codegen.gpu import kernel as for_gpu
from tilewright.codegen.llvm import kernel as for_cpu
from tilewright.environment import current_finish
from tilewright.ir import Function
from tilewright.ir.passes.guard import ask_for_guards, is_checked_mode
from tilewright.runtime.plan import Kernel
from tilewright.target import CpuTarget, Target


def compile_kernel(function: Function, target: Target) -> Kernel:
    return compile_kernels([function], target)[0]


def compile_kernels(
    functions: Sequence[Function], target: Target, progress: Callable[[int], None] | None = None
) -> list[Kernel]:
    """A kernel for each function, much more quickly than one at a time. `progress` is told how many are done."""
    if is_checked_mode():
        functions = list(map(ask_for_guards, functions))
    if not isinstance(target, CpuTarget):
        compiled, finish = for_gpu.compile_kernels(functions, target), current_finish.get()
        return finish(compiled, target) if finish else compiled
    kernels: list[Kernel] = []
    for kernel in for_cpu.compile_kernels(functions, target):
        kernels.append(kernel)
        if progress:
            progress(len(kernels))
    return kernels


def kernel_source(function: Function, target: Target) -> str:
    """The text that the target's compiler is given, with the function's own names."""
    if isinstance(target, CpuTarget):
        return for_cpu.kernel_source(function, target)
    return for_gpu.kernel_source(function, target)
