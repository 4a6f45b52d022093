"""Compiles functions of the loop IR to GPU kernels.

Attributes that a function may have: `alignments` (the bytes to which each parameter is aligned, if not 16),
`shared_alignment`, `min_blocks` (how many blocks must fit on one multiprocessor), and `cluster` and `starts_early`,
which are those of the `Kernel`, with `fixed` (the positions of the parameters that no kernel writes).
"""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tilewright.codegen.gpu.cuda import Cuda, Hip
from tilewright.codegen.gpu.dialect import Dialect
from tilewright.codegen.gpu.images import OpenClWithImages
from tilewright.codegen.gpu.integers import choose_integer_types
from tilewright.codegen.gpu.lanes import split_lanes
from tilewright.codegen.gpu.printer import print_kernel
from tilewright.codegen.gpu.shared import place_shared
from tilewright.codegen.gpu.source import identifier
from tilewright.codegen.gpu.wgsl import Wgsl
from tilewright.codegen.sizes import kernel_size
from tilewright.dtype import BFLOAT16, FLOAT16
from tilewright.ir import Function, gpu
from tilewright.ir.fingerprint import fingerprint
from tilewright.ir.passes.approximate import approximate_maths
from tilewright.ir.passes.contract import contract_sums
from tilewright.ir.passes.division import lower_divisions
from tilewright.ir.passes.guard import guard_accesses
from tilewright.ir.passes.narrow_floats import widen_narrow_floats
from tilewright.ir.passes.simplify import simplify_function
from tilewright.ir.passes.vectorize import vectorize_loops
from tilewright.ir.verify import verify
from tilewright.runtime.cache import cached
from tilewright.runtime.cpu import available_cores
from tilewright.runtime.plan import Kernel
from tilewright.runtime.sizes import Size
from tilewright.target import GpuTarget
from tilewright.target.compilers import compiler_for

_DIALECTS: dict[str, type[Dialect]] = {
    "cuda": Cuda,
    "rocm": Hip,
    "opencl": OpenClWithImages,
    "vulkan": Wgsl,
    "metal": Wgsl,
}


def compile_kernels(functions: Sequence[Function], target: GpuTarget) -> list[Kernel]:
    compiler, unit_size = compiler_for(target), _DIALECTS[target.kind].KERNELS_IN_A_UNIT
    setting = (target.kind, target.arch, compiler and compiler.version)
    names = ["tw_" + hashlib.sha256(repr((fingerprint(f), setting)).encode()).hexdigest()[:20] for f in functions]
    distinct = list(dict(zip(names, functions, strict=True)).items())
    if compiler:
        unit_size = max(1, min(unit_size, len(distinct) // available_cores()))

    # Only one thread runs Python at a time anyway. In turn, the first unit is compiling while the last is translated.
    translating = threading.Lock()

    def build(unit: Sequence[tuple[str, Function]]) -> tuple[Kernel, ...]:
        with translating:
            kernels, source = _translate(unit, target)
        code = compiler.compile(source, target.arch) if compiler else b""
        return tuple(replace(kernel, code=code, source=source) for kernel in kernels)

    def fetch(first: int) -> tuple[Kernel, ...]:
        unit = distinct[first : first + unit_size]
        return cached(tuple(name for name, _ in unit), lambda: build(unit))

    firsts = range(0, len(distinct), unit_size)
    with ThreadPoolExecutor(available_cores()) as pool:
        units = pool.map(fetch, firsts) if compiler and len(firsts) > 1 else map(fetch, firsts)
        kernels = {kernel.name: kernel for unit in units for kernel in unit}
    return [kernels[name] for name in names]


def kernel_source(function: Function, target: GpuTarget) -> str:
    return _translate([(f"{identifier(function.name)}_kernel", function)], target)[1].decode()


def _translate(unit: Iterable[tuple[str, Function]], target: GpuTarget) -> tuple[list[Kernel], bytes]:
    """The kernels, still without their code, and one source that defines them all."""
    helpers: dict[str, None] = {}
    kernels, definitions = [], []
    for name, function in unit:
        dialect = _DIALECTS[target.kind](target)
        kernel, definition = _translate_one(function, name, dialect)
        kernels.append(kernel)
        definitions.append(definition)
        helpers |= dialect.helpers
    return kernels, "\n".join([*helpers, *[""] * bool(helpers), *definitions]).encode()


def _translate_one(function: Function, name: str, dialect: Dialect) -> tuple[Kernel, str]:
    """The passes, in their order."""
    verify(function)
    loops, _ = gpu.split_launch(function)
    lowered, shared = place_shared(function)
    lowered = simplify_function(lowered)
    lowered = contract_sums(lowered)
    lowered = vectorize_loops(lowered)
    lowered, alignments = split_lanes(lowered, dialect.WIDEST_ACCESS)
    lowered = guard_accesses(lowered)
    lowered = lower_divisions(lowered)
    lowered = widen_narrow_floats(lowered, [BFLOAT16, FLOAT16], dialect.unconvertible)
    lowered = approximate_maths(lowered, dialect.APPROXIMATED) if dialect.APPROXIMATED else lowered
    lowered = choose_integer_types(lowered)
    definition = print_kernel(lowered, name, dialect)

    def extents(axes: Sequence[str]) -> tuple[Size, ...]:
        return tuple(kernel_size(loops[axis].extent, function) if axis in loops else 1 for axis in axes)

    kernel = Kernel(
        name,
        dialect.target.kind,
        b"",
        extents(gpu.BLOCK_AXES),
        extents(gpu.THREAD_AXES),
        scratch_bytes=kernel_size(shared.dynamic_bytes, function),
        checks_indices=dialect.checks_indices,
        arch=dialect.target.arch,
        shared_bytes=shared.static_bytes,
        alignments=alignments[: len(function.params)],
        cluster=function.attributes.cluster,
        starts_early=function.attributes.starts_early,
        strays=lowered.attributes.strays,
        tensor_maps=tuple(dialect.tensor_maps),
    )
    return kernel, definition
