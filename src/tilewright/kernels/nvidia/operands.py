"""Finds operands in memory in a form that can be copied chunk by chunk, or puts them there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright import ops
from tilewright.ir import Buffer, Dim, Expr, Load, as_dim, as_index, simplify
from tilewright.ir.shapes import is_one, round_up, same_size
from tilewright.kernels.gpu import nest
from tilewright.kernels.nvidia.instructions import CHUNK
from tilewright.kernels.operand import Arrange, Array, Indices, Operand
from tilewright.kernels.recorder import Recorder
from tilewright.target import GpuTarget


@dataclass(frozen=True)
class Strided:
    """A tensor within a buffer. Along one axis its elements are neighbours, and each such run starts a chunk."""

    buffer: Buffer
    first: Dim
    strides: Sequence[Dim]

    def offset(self, indices: Indices) -> Expr:
        """Axes past the given indices count as zero."""
        return as_index(self.first + sum(index * step for index, step in zip(indices, self.strides, strict=False)))


def is_multiple(size: Dim, factor: int) -> bool:
    return same_size(as_dim(size % factor), 0)


def in_place(recorder: Recorder, operand: Operand, axis: int) -> Strided | None:
    """The operand where it is, if it has runs along `axis`."""
    strides, first = operand.strides(), simplify(operand[[0] * len(operand.shape)])
    if strides is None or not isinstance(first, Load) or recorder.alignment(first.buffer) % CHUNK:
        return None
    others = [as_dim(first.index), *(stride for n, stride in enumerate(strides) if n != axis % len(strides))]
    aligned = all(is_multiple(offset, CHUNK // operand.dtype.bytes) for offset in others)
    runs = is_one(strides[axis]) or is_one(operand.shape[axis])
    return Strided(first.buffer, others[0], strides) if aligned and runs and not first.index.is_data else None


def rearranged(recorder: Recorder, target: GpuTarget, operand: Operand, arrange: Arrange) -> Buffer:
    """What operators make of an operand: once for a constant, and otherwise by a launch of its own."""
    if operand.is_constant:
        return recorder.prepared(operand, arrange)
    result = operand.through(arrange)
    piece, stored = recorder.copy(result, tuple(range(len(result.shape))))
    nest.launch(recorder, target, piece)
    first = stored[[0] * len(result.shape)]
    assert isinstance(first, Load)
    return first.buffer


def with_runs(recorder: Recorder, target: GpuTarget, operand: Operand, *, transposed: bool = False) -> Strided:
    """An operand with runs along its last axis, after the last two are swapped if it is `transposed`."""
    found = in_place(recorder, operand, -2 if transposed else -1)
    if found and transposed:
        return Strided(found.buffer, found.first, (*found.strides[:-2], found.strides[-1], found.strides[-2]))
    if found:
        return found

    def arrange(x: Array) -> Array:
        x = ops.swap_last_axes(x) if transposed else x
        return padded(x, [*x.shape[:-1], round_up(x.shape[-1], CHUNK // x.dtype.bytes)])

    buffer = rearranged(recorder, target, operand, arrange)
    return Strided(buffer, 0, buffer.strides)


def padded(x: Array, shape: Sequence[Dim]) -> Array:
    """`x` with zeros at the ends of its axes."""
    widths = tuple((0, as_dim(new - old)) for old, new in zip(x.shape, shape, strict=True))
    return x if all(same_size(after, 0) for _, after in widths) else ops.pad(x, widths=widths)
