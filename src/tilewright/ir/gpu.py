"""What only GPUs have: a grid of blocks of threads, warp shuffles, matrix instructions and inline PTX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.dtype import INT32
from tilewright.errors import Error
from tilewright.ir.buffer import Buffer
from tilewright.ir.builder import Builder
from tilewright.ir.expr import Dim, Expr, ExprLike, Intrinsic, call, cast, load, ramp
from tilewright.ir.stmt import Block, For, Function, Loop
from tilewright.ir.traverse import statements
from tilewright.matrix_instructions import MatrixInstruction
from tilewright.runtime.plan import TensorMap

BLOCK_AXES = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
THREAD_AXES = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
WARP = 0
"""For `Instruction.threads`: as many as a warp has on the target."""


@dataclass(frozen=True)
class Instruction(Intrinsic):
    """An instruction of a GPU, whose operands keep their types through every pass.

    If several `threads` execute it together, `meaning` takes a list for each operand, with each thread's value, and
    gives a list of results.

    In `ptx`, `$r` stands for the registers of the result, and `$0`, `$1`, ... for those of each operand, with commas
    between. The lanes of a vector of narrow types are packed into 32-bit registers, an address in shared memory is a
    32-bit one, and an integer constant is written in place. The result starts as the operand that `updates` names.
    """

    lanewise: bool = False
    has_effects: bool = True
    threads: int = 1
    ptx: str = ""
    updates: int | None = None
    builtin: str = ""
    """In place of `ptx`: HIP's function for a matrix instruction, whose operands are the sums and the two factors."""
    tensor_map: TensorMap | None = None
    """What `$m` is the address of. `$o` is the origin of all such maps."""


def _shuffle(name: str, source: Callable[[int, int], int]) -> Instruction:
    def meaning(values: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
        lanes = [source(lane, int(operand)) for lane, operand in enumerate(operands)]
        return [values[other if 0 <= other < len(values) else lane] for lane, other in enumerate(lanes)]

    return Instruction(name, meaning, threads=WARP)


SHUFFLE = _shuffle("shuffle", lambda _, lane: lane)
SHUFFLE_XOR = _shuffle("shuffle_xor", lambda lane, mask: lane ^ mask)
SHUFFLES = (SHUFFLE, SHUFFLE_XOR)


def shuffle(value: Expr, lane: ExprLike) -> Expr:
    """The `value` of that lane of the warp. All of a warp's threads must reach a shuffle together.

    Warps are runs of threads, counted along x, then y, then z. A lane that the block lacks gives any value.
    """
    return call(SHUFFLE, value.dtype, value, cast(lane, INT32))


def shuffle_xor(value: Expr, mask: ExprLike) -> Expr:
    return call(SHUFFLE_XOR, value.dtype, value, cast(mask, INT32))


def run_of(registers: Buffer, *first: Dim, count: int) -> Expr:
    """`count` neighbouring elements as one vector, to read or to store to."""
    start = registers.offset(first)
    return load(registers, ramp(start, 1, count) if count > 1 else start)


def multiply_fragments(b: Builder, instruction: MatrixInstruction, sums: Expr, left: Expr, right: Expr) -> None:
    """A warp adds a product to sums. Each argument is this thread's share, laid out as the instruction says."""
    b.store(sums, call(_warp_multiply(instruction), sums.dtype, sums, left, right))


@functools.cache
def _warp_multiply(instruction: MatrixInstruction) -> Instruction:
    def meaning(*fragments: Sequence[np.ndarray]) -> list[np.ndarray]:
        return list(instruction.apply(*(np.stack(each).reshape(instruction.lanes, -1) for each in fragments)))

    common = Instruction(instruction.name, meaning, threads=instruction.lanes, updates=0)
    if instruction.spelling.startswith("__builtin"):
        return replace(common, builtin=instruction.spelling)
    return replace(common, ptx=instruction.spelling + " {$r}, {$1}, {$2}, {$0};")


def split_launch(function: Function) -> tuple[dict[str, For], Block]:
    """The loops of a GPU kernel that are bound to blocks and threads, by axis, and what each thread runs."""
    loops: dict[str, For] = {}
    body = function.body
    while len(body) == 1 and isinstance(body[0], For) and body[0].kind is Loop.THREAD:
        loop = body[0]
        if loop.thread in loops or loop.thread not in BLOCK_AXES + THREAD_AXES:
            raise Error(f"kernel '{function.name}' can't bind loop '{loop.var.name}' to {loop.thread}")
        loops[loop.thread], body = loop, loop.body
    for stmt in statements(body):
        if isinstance(stmt, For) and stmt.kind is Loop.THREAD:
            raise Error(f"in kernel '{function.name}', the loop bound to {stmt.thread} must enclose all other code")
    return loops, body
