"""Compiles a function of the loop IR to a CPU kernel."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilewright.codegen.llvm import machine
from tilewright.codegen.llvm.functions import Module
from tilewright.codegen.llvm.pool import compile_host
from tilewright.codegen.llvm.scratch import place_in_scratch
from tilewright.codegen.sizes import kernel_size
from tilewright.dtype import BFLOAT16, FLOAT16
from tilewright.ir import Buffer, Dim
from tilewright.ir.expr import Call
from tilewright.ir.fingerprint import fingerprint
from tilewright.ir.intrinsics import CHECKED_INDEX, GUARD
from tilewright.ir.passes.approximate import approximate_maths
from tilewright.ir.passes.contract import contract_sums
from tilewright.ir.passes.division import lower_divisions
from tilewright.ir.passes.guard import guard_accesses
from tilewright.ir.passes.narrow_floats import widen_narrow_floats
from tilewright.ir.passes.simplify import simplify_function
from tilewright.ir.passes.vectorize import vectorize_loops
from tilewright.ir.stmt import For, Function, Loop
from tilewright.ir.traverse import block_nodes
from tilewright.ir.verify import verify
from tilewright.runtime.cache import cached
from tilewright.runtime.plan import Kernel
from tilewright.target import CpuTarget


def lower(function: Function, target: CpuTarget) -> Function:
    """The passes, in their order."""
    verify(function)
    function = place_in_scratch(function)
    function = simplify_function(function)
    function = contract_sums(function)
    function = vectorize_loops(function)
    function = guard_accesses(function)
    function = lower_divisions(function)
    function = widen_narrow_floats(function, [BFLOAT16, FLOAT16], [] if target.converts_float16 else [FLOAT16])
    return approximate_maths(function)


def compile_kernel(function: Function, target: CpuTarget) -> Kernel:
    """If the body is one parallel loop, its iterations are the kernel's tasks; other parallel loops run serially.

    LLVM unrolls and vectorizes further, unless the function has the attribute `tiled`. The attribute `imports`
    holds modules of LLVM text whose functions it may call.
    """
    key = (fingerprint(function), str(target), machine.TOOLCHAIN)
    return cached(key, lambda: _compile(function, target, "tw_" + hashlib.sha256(repr(key).encode()).hexdigest()[:20]))


def compile_kernels(functions: Sequence[Function], target: CpuTarget) -> Iterator[Kernel]:
    """The thread pool, which every Plan needs and which is kept once made, is compiled beside them."""
    jobs: list[Callable[[], Any]] = [functools.partial(compile_host, target)]
    jobs += [functools.partial(compile_kernel, function, target) for function in functions]
    return itertools.islice(machine.in_parallel(jobs), 1, None)


def kernel_source(function: Function, target: CpuTarget, *, assembly: bool = False) -> str:
    """What is given to LLVM for a kernel, or the assembly that it makes of it."""
    module = Module(target)
    module.add_kernel(lower(function, target), "kernel")
    if not assembly:
        return module.text()
    return _emit(module, function, assembly=True)


def _emit(module: Module, function: Function, *, assembly: bool = False) -> Any:
    tiled, imports = function.attributes.tiled, function.attributes.imports
    return machine.emit(module.text(), module.target, transform_loops=not tiled, assembly=assembly, imports=imports)


def _compile(function: Function, target: CpuTarget, name: str) -> Kernel:
    lowered, module = lower(function, target), Module(target)
    module.add_kernel(lowered, name)
    scratch = lowered.params[-1]
    assert isinstance(scratch, Buffer)
    return Kernel(
        name,
        "cpu",
        _emit(module, function),
        grid=(kernel_size(_tasks(lowered), function),),
        scratch_bytes=kernel_size(scratch.shape[0], function),
        checks_indices=any(
            isinstance(node, Call) and node.intrinsic in (CHECKED_INDEX, GUARD) for node in block_nodes(lowered.body)
        ),
        strays=lowered.attributes.strays,
    )


def _tasks(function: Function) -> Dim:
    match function.body:
        case (For(extent=extent, kind=Loop.PARALLEL),):
            return extent
    return 1
