"""Has a GPU kernel read bounded sizes from memory, so that one launch serves all their values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilewright.dtype import INT64
from tilewright.ir import gpu
from tilewright.ir.arith import as_dim, prove
from tilewright.ir.buffer import Buffer
from tilewright.ir.builder import Builder
from tilewright.ir.expr import Dim, Expr, Var, address, as_index, const, maximum, minimum
from tilewright.ir.shapes import round_up, size_vars
from tilewright.ir.stmt import Alias, Allocate, Block, Function, If, Let
from tilewright.ir.traverse import statements
from tilewright.ir.upper_bounds import upper_bound


@dataclass(frozen=True)
class Reading:
    """A kernel that reads its sizes."""

    function: Function
    sizes: Buffer
    """Its new parameter, with an int64 for each size, in their order."""
    wholes: dict[Buffer, Buffer]
    """For each parameter that was at an offset, the one that stands in its place and starts without that offset."""


def read_sizes(
    function: Function, bounds: Mapping[Var, int], offsets: Mapping[Buffer, Dim], leaving: Block = ()
) -> Reading | None:
    """The kernel with a grid for the bounds. None if it can't do without knowing those sizes when it is launched.

    `offsets` are the bytes, which depend on those sizes, that the kernel is to add to some of its pointers itself.
    A block beyond the true grid runs only `leaving`. All its threads agree on that, so none misses a barrier, and so
    do the blocks of a cluster, since the true grid is made of whole ones.
    """
    loops, body = gpu.split_launch(function)
    fixed_at_launch: list[Dim] = [loop.extent for axis, loop in loops.items() if axis in gpu.THREAD_AXES]
    fixed_at_launch += [stmt.buffer.span for stmt in statements(body) if isinstance(stmt, Allocate)]
    if not bounds.keys().isdisjoint(size_vars(fixed_at_launch)):
        return None
    if not all(prove(as_index(offset % part.dtype.bytes).equal(0)) for part, offset in offsets.items()):
        return None

    is_wanted: Expr = const(True)
    for axis, loop in loops.items():
        if not loop.extent.free_vars.isdisjoint(bounds):
            most = upper_bound(loop.extent, bounds)
            if most is None:
                return None
            most = round_up(most, function.attributes.cluster if axis == gpu.BLOCK_AXES[0] else 1)
            loops[axis], is_wanted = replace(loop, extent=as_index(most)), is_wanted & (loop.var < loop.extent)

    variables = size_vars([*function.params, *offsets.values()])
    b, sizes = Builder(), Buffer("sizes", INT64, [len(bounds)])
    wholes: dict[Buffer, Buffer] = {}
    for position, (var, bound) in enumerate(bounds.items()):
        if var in variables:
            # The value is within these limits anyway. They show the back end that indices fit 32 bits.
            b.emit(Let(var, minimum(maximum(sizes[position], 0), bound)))
    for part, offset in offsets.items():
        first = as_dim(offset // part.dtype.bytes)
        wholes[part] = Buffer(f"{part.name}_whole", part.dtype, [first + part.span])
        b.emit(Alias(part, address(wholes[part], first)))
    b.emit(If(is_wanted, body, leaving))
    body = b.block()
    for loop in reversed(loops.values()):
        body = (replace(loop, body=body),)

    # Attributes go by position, and buffers come first.
    buffers = [wholes.get(param, param) for param in function.params if isinstance(param, Buffer)]
    params: tuple[Buffer | Var, ...] = (*buffers, sizes, *(var for var in variables if var not in bounds))
    attributes = function.attributes
    if attributes.fixed is not None:
        attributes = replace(attributes, fixed=(*attributes.fixed, len(buffers)))
    return Reading(replace(function, params=params, body=body, attributes=attributes), sizes, wholes)
