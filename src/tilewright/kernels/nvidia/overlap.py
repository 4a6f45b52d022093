"""Dependent launch, from sm_90 on: each kernel starts, and fetches its weights, while the one before it still runs."""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir import Builder, Function, gpu
from tilewright.kernels.nvidia import instructions as ptx
from tilewright.target import GpuTarget


def is_available(target: GpuTarget) -> bool:
    return target.capability >= 90


def wait(b: Builder, target: GpuTarget) -> None:
    """Comes before a thread first touches any global memory but constants."""
    if is_available(target):
        ptx.wait_for_earlier_kernels(b)
        ptx.let_next_kernel_start(b)


def overlapping(function: Function, target: GpuTarget) -> Function:
    """The kernel, fit to be launched early. Unless it has its own waits, it begins with one."""
    if not is_available(target) or function.attributes.get("starts_early"):
        return function
    loops, body = gpu.split_launch(function)
    b = Builder()
    wait(b, target)
    body = b.block() + body
    for loop in reversed(loops.values()):
        body = (replace(loop, body=body),)
    return replace(function, body=body, attributes={**function.attributes, "starts_early": True})
