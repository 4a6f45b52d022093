"""From the loop IR to machine code. Internal."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from tilewright.codegen.gpu import kernel as for_gpu
from tilewright.codegen.llvm import kernel as for_cpu
from tilewright.ir import Function
from tilewright.ir.passes.guard import ask_for_guards, is_checked_mode
from tilewright.runtime.plan import Kernel
from tilewright.target import CpuTarget, GpuTarget, Target

Finish: TypeAlias = Callable[[Sequence[Kernel], GpuTarget], list[Kernel]]
_finish: contextvars.ContextVar[Finish | None] = contextvars.ContextVar("finish", default=None)


@contextlib.contextmanager
def finishing_kernels(finish: Finish) -> Iterator[None]:
    """Inside it, `finish` may replace the GPU kernels that are compiled. The cache keeps them as they were."""
    token = _finish.set(finish)
    try:
        yield
    finally:
        _finish.reset(token)


def compile_kernel(function: Function, target: Target) -> Kernel:
    return compile_kernels([function], target)[0]


def compile_kernels(
    functions: Sequence[Function], target: Target, progress: Callable[[int], None] | None = None
) -> list[Kernel]:
    """A kernel for each function, much more quickly than one at a time. `progress` is told how many are done."""
    if is_checked_mode():
        functions = list(map(ask_for_guards, functions))
    if not isinstance(target, CpuTarget):
        compiled, finish = for_gpu.compile_kernels(functions, target), _finish.get()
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
