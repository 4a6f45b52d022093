"""The family that a target's -libs chooses: maps that store the operands, a library's routine, and a map after it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilewright import ops
from tilewright.graph.layout import ALIGNMENT, Order, channels_last, dense_strides
from tilewright.graph.nodes import typical
from tilewright.ir import Analyzer, Expr, Load, Var, as_index
from tilewright.ir.shapes import Shape, is_one, product, same_shape
from tilewright.kernels import cpu, gpu
from tilewright.kernels.fused import Fused, Piece, store_into
from tilewright.kernels.operand import Operand
from tilewright.kernels.recipe import Dense, Routine
from tilewright.kernels.recorder import Recorder
from tilewright.ops.rules import broadcast_indices
from tilewright.runtime.device import get_device
from tilewright.runtime.vendors import LIBRARIES
from tilewright.runtime.vendors.library import INT_LIMIT, Library
from tilewright.target import CpuTarget, Target

# The order in which each library takes images and weights, and the options that ask it for a plain convolution.
_CONVOLUTIONS = {"cudnn": (channels_last(4), (1, 1)), "miopen": ((0, 1, 2, 3), (0,))}


def choose(fused: Fused, target: Target) -> Library | None:
    """The first of the target's libraries that takes the group, and that this machine has."""
    named = [LIBRARIES[name] for name in target.libs if name in LIBRARIES]
    able = (library for library in named if library.kind == target.kind and _takes(library, fused))
    return next((library for library in able if library.serves(get_device(target.kind))), None)


def _takes(library: Library, fused: Fused) -> bool:
    if fused.lead or _routine(fused) not in library.routines or fused.dtype not in library.dtypes:
        return False
    if fused.has_empty_tensor or any(x.dtype is not fused.dtype for x in fused.operands):
        return False
    return all(typical(product(shape)) < INT_LIMIT for shape in (fused.shape, *(x.shape for x in fused.operands)))


def _routine(fused: Fused) -> str | None:
    if fused.op is ops.conv and len(window := fused.attrs["window"]) == 2:
        even = all(isinstance(s.before, int) and 0 <= s.before == s.after and not s.ceil for s in window)
        return "conv2d" if even else None
    return "matmul" if fused.op is ops.matmul else None


def build(fused: Fused, recorder: Recorder, target: Target, threads: int, library: Library) -> None:
    family = _Family(fused, recorder, target, threads, library)
    (family.matmul if fused.op is ops.matmul else family.convolution)()


class _Family:
    def __init__(self, fused: Fused, recorder: Recorder, target: Target, threads: int, library: Library) -> None:
        self._fused, self._recorder = fused, recorder
        self._target, self._threads, self._library = target, threads, library

    def matmul(self) -> None:
        (a, transa), (b, transb) = map(self._matrices, self._fused.operands)
        *batch, m, n = self._fused.shape
        shape: Shape = (product(batch), m, n)
        if is_one(b.shape[0]) and not transa:  # one tall product is faster than many short ones
            shape = (1, product([*batch, m]), n)
            a = Dense(a.buffer, (*shape[:2], a.shape[2]))
        self._call("matmul", a, b, shape, tuple(range(len(batch) + 2)), (transa, transb))

    def _matrices(self, x: Operand) -> tuple[Dense, int]:
        """One matrix, or one for each of the result's, and whether they are stored transposed."""
        batch = self._fused.shape[:-2]
        if not all(map(is_one, x.shape[:-2])) and not same_shape(x.shape[:-2], batch):
            x = _broadcast(x, batch)
        *outer, row, column = range(len(x.shape))
        plain = (*outer, row, column)
        flipped = None if self._in_memory(x, plain) else self._in_memory(x, (*outer, column, row))
        stored = flipped or self._stored(x, plain)
        return Dense(stored.buffer, (product(stored.shape[:-2]), *stored.shape[-2:])), int(flipped is not None)

    def convolution(self) -> None:
        fused, (order, mode) = self._fused, _CONVOLUTIONS[self._library.key]
        x, w = (self._stored(operand, order) for operand in fused.operands)
        geometry = [
            getattr(slide, name) for name in ("before", "stride", "dilation") for slide in fused.attrs["window"]
        ]
        options = (*mode, fused.attrs.get("groups", 1), *geometry)
        self._call("conv2d", x, w, _permuted(fused.shape, order), order, options)

    def _call(self, name: str, x: Dense, w: Dense, shape: Shape, order: Order, options: Sequence[int]) -> None:
        """The library writes the anchor's result in `order`, and sees it as having `shape`."""
        fused, recorder, bare = self._fused, self._recorder, self._fused.results[0].memory
        final = self._in_memory(bare, order) if bare else None
        sums = final.buffer if final else recorder.temporary("sums", fused.dtype, fused.shape, order)
        recorder.call(Routine(self._library.key, name, (x, w, Dense(sums, shape)), tuple(map(int, options))))
        if not final:
            self._map(Piece(fused.shape, fused.order, Operand.of(sums).__getitem__, fused.store))

    def _stored(self, x: Operand, order: Order) -> Dense:
        """Where it is already, or else rearranged: a constant when the model is compiled, and others by a map."""
        if found := self._in_memory(x, order):
            return found
        if x.is_constant:
            buffer = self._recorder.prepared(x, functools.partial(ops.transpose, axes=order))
        else:
            buffer = self._recorder.temporary("copy", x.dtype, x.shape, order)
            self._map(Piece(x.shape, order, x.__getitem__, functools.partial(store_into, buffer)))
        return Dense(buffer, _permuted(x.shape, order))

    def _in_memory(self, x: Operand, order: Order) -> Dense | None:
        """If its elements fill the start of a buffer, in that order."""
        analyzer, axes = Analyzer(), [as_index(0) if is_one(size) else Var("i") for size in x.shape]
        for axis, size in zip(axes, x.shape, strict=True):
            if isinstance(axis, Var):
                analyzer.bind(axis, size)
        element = analyzer.simplify(x[axes])
        if not isinstance(element, Load) or self._recorder.alignment(element.buffer) < ALIGNMENT:
            return None
        wanted = sum(axis * step for axis, step in zip(axes, dense_strides(x.shape, order), strict=True))
        fits = analyzer.simplify(element.index - wanted) is as_index(0)
        return Dense(element.buffer, _permuted(x.shape, order)) if fits else None

    def _map(self, piece: Piece) -> None:
        if isinstance(self._target, CpuTarget):
            cpu.nest.launch(self._recorder, cpu.Machine(self._target, self._threads), piece)
        else:
            gpu.nest.launch(self._recorder, self._target, piece)


def _broadcast(x: Operand, batch: Shape) -> Operand:
    def read(at: Sequence[Expr]) -> Expr:
        return x[(*broadcast_indices(x.shape[:-2], at[:-2]), *at[-2:])]

    return Operand(x.dtype, (*batch, *x.shape[-2:]), read)


def _permuted(shape: Shape, order: Order) -> Shape:
    return tuple(shape[axis] for axis in order)
