"""Dependent launch, from sm_90 on: each kernel starts, and fetches its weights, while the one before it still runs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilewright.graph.nodes import typical
from tilewright.ir import Buffer, Builder, Function, Var, all_of, gpu
from tilewright.ir.expr import address
from tilewright.ir.shapes import ceil_div
from tilewright.ir.stmt import Block
from tilewright.kernels.nvidia import instructions as ptx
from tilewright.target import GpuTarget


def is_available(target: GpuTarget) -> bool:
    return target.capability >= 90


def wait(b: Builder, target: GpuTarget) -> None:
    """Comes before a thread first touches any global memory but constants."""
    wait_for_inputs(b, target)
    start_next(b, target)


def wait_for_inputs(b: Builder, target: GpuTarget) -> None:
    if is_available(target):
        ptx.wait_for_earlier_kernels(b)


def start_next(b: Builder, target: GpuTarget) -> None:
    """The next kernel starts once all blocks have come here. It still waits for the end of this one."""
    if is_available(target):
        ptx.let_next_kernel_start(b)


def wait_briefly(b: Builder, target: GpuTarget) -> None:
    """For a kernel that is too short to hide the loading of the next one's weights, which then begins earlier."""
    start_next(b, target)
    wait_for_inputs(b, target)


def leaving(function: Function) -> Block:
    """For a block with no work. The next kernel waits only for this one, which must so outlast the one before it.

    One block sees to that. The others make room at once.
    """
    loops, b = gpu.split_launch(function)[0], Builder()
    with b.if_(all_of(*(loop.var.equal(0) for axis, loop in loops.items() if axis in gpu.BLOCK_AXES))):
        ptx.let_next_kernel_start(b)
        ptx.wait_for_earlier_kernels(b)
    return b.block()


def overlapping(function: Function, target: GpuTarget, is_fixed: Callable[[Buffer], bool]) -> Function:
    """The kernel, fit to be launched early: it asks for its small constants, and waits unless it does so itself."""
    if not is_available(target):
        return function
    (loops, body), b = gpu.split_launch(function), Builder()
    fixed = {n: param for n, param in enumerate(function.params) if isinstance(param, Buffer) and is_fixed(param)}
    if (threads := loops.get("threadIdx.x")) is not None:
        for constant in fixed.values():
            _prefetch(b, constant, threads.var, typical(threads.extent))
    if not function.attributes.starts_early:
        wait(b, target)
    body = b.block() + body
    for loop in reversed(loops.values()):
        body = (replace(loop, body=body),)
    return replace(function, body=body, attributes=replace(function.attributes, starts_early=True, fixed=tuple(fixed)))


def _prefetch(b: Builder, constant: Buffer, thread: Var, threads: int) -> None:
    elements = ptx.LINE // constant.dtype.bytes
    lines = ceil_div(typical(constant.span), elements)
    if lines <= 2 * threads:
        with b.unroll(ceil_div(lines, threads)) as turn, b.if_(turn * threads + thread < lines):
            ptx.prefetch_line(b, address(constant, (turn * threads + thread) * elements))
