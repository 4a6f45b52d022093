"""Matrix products and convolutions, as contractions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright import ops
from tilewright.graph import Value
from tilewright.ir import Builder, Expr, all_of, as_dim, cast, const, if_then_else
from tilewright.ir.shapes import is_one, product, ravel, unravel
from tilewright.kernels.fused import Fused
from tilewright.kernels.gpu.contraction import Contraction
from tilewright.kernels.gpu.staging import Matrix, nearest_axis
from tilewright.kernels.operand import Operand
from tilewright.ops.rules import accumulator, broadcast_indices
from tilewright.ops.windows import Slide, inside


def factors(fused: Fused) -> Sequence[Operand]:
    """The two operands of a product, each less its zero point if it is quantised."""

    def centered(x: Operand, zero: Operand) -> Operand:
        def element(at: Sequence[Expr]) -> Expr:
            return cast(x[at], fused.dtype) - cast(zero[broadcast_indices(zero.shape, at)], fused.dtype)

        return Operand(fused.dtype, x.shape, element)

    quantised = fused.op in (ops.integer_matmul, ops.integer_conv)
    return list(map(centered, fused.operands[:2], fused.operands[2:])) if quantised else fused.operands


def matrix_of(operand: Operand, batch: Sequence[Expr]) -> Matrix:
    """The last two axes of an operand, whose others broadcast to those of `batch`."""
    *leading, rows, columns = operand.shape
    along = 0 if nearest_axis(operand) == len(leading) else 1
    at = broadcast_indices(leading, batch)
    return Matrix(lambda i, j: operand[(*at, i, j)], operand.dtype, (rows, columns), along, (rows, columns)[along])


def matmul(fused: Fused) -> Contraction:
    a, w = factors(fused)
    depth, columns = w.shape[-2:]
    # If all products share their right operand, they are the rows of one.
    shared = all(map(is_one, w.shape[:-2]))
    split = 0 if shared else len(fused.shape) - 2
    row_shape = fused.shape[split:-1]

    def element(at: Sequence[Expr]) -> Expr:
        return a[(*broadcast_indices(a.shape[:-1], [*at[:-2], *unravel(at[-2], row_shape)]), at[-1])]

    def own_batch(batch: Sequence[Expr]) -> Sequence[Any]:
        return [0] * (len(w.shape) - 2) if shared else broadcast_indices(w.shape[:-2], batch)

    def store(b: Builder, at: Sequence[Expr], total: Expr) -> None:
        fused.store(b, [*at[:-2], *unravel(at[-2], row_shape), at[-1]], total)

    left = Operand(a.dtype, (*fused.shape[:split], product(row_shape), depth), element)
    return Contraction(
        "matmul",
        accumulator(fused.dtype),
        fused.shape[:split],
        product(row_shape),
        columns,
        depth,
        left=lambda batch: matrix_of(left, batch),
        right=lambda batch: matrix_of(w, own_batch(batch)),
        weights=w,
        arrange=lambda weights: ops.reshape(weights, shape=(-1, depth, columns)),
        matrix_number=lambda batch: ravel(own_batch(batch), w.shape[:-2]),
        store=store,
    )


def convolution(fused: Fused) -> Contraction:
    """Rows are the output's positions, and the depth runs over the window and the channels as they lie in memory."""
    x, w = factors(fused)
    window: Sequence[Slide] = fused.attrs["window"]
    groups, transposed = fused.attrs.get("groups", 1), fused.op is ops.conv_transpose
    # By the weights, whose sizes may be known where the input's are only checked to equal them.
    channels = as_dim(w.shape[0] // groups) if fused.op is ops.conv_transpose else w.shape[1]
    columns = as_dim(fused.shape[1] // groups)
    row_shape, sizes = (fused.shape[0], *fused.shape[2:]), [slide.size for slide in window]
    rows, depth, planar = product(row_shape), product([channels, *sizes]), nearest_axis(x) != 1

    def split(k: Expr) -> tuple[Expr, Sequence[Expr]]:
        at = unravel(k, [channels, *sizes] if planar else [*sizes, channels])
        return (at[0], at[1:]) if planar else (at[-1], at[:-1])

    def left(batch: Sequence[Expr]) -> Matrix:
        def element(row: Expr, k: Expr) -> Expr:
            (image, *position), (channel, taps) = unravel(row, row_shape), split(k)
            at, valid = (_spread_from if transposed else _gathered_from)(window, position, taps)
            source = x[(image, batch[0] * channels + channel, *at)]
            return if_then_else(valid & inside(at, x.shape[2:]), source, const(0, x.dtype))

        along_rows = planar and max(sizes) == 1
        return Matrix(element, x.dtype, (rows, depth), along=0 if along_rows else 1, run=1 if planar else channels)

    def right(batch: Sequence[Expr]) -> Matrix:
        def element(k: Expr, column: Expr) -> Expr:
            channel, taps = split(k)
            if transposed:
                return w[(batch[0] * channels + channel, column, *taps)]
            return w[(batch[0] * columns + column, channel, *taps)]

        return Matrix(element, w.dtype, (depth, columns), along=0, run=depth if max(sizes) == 1 else 1)

    def arrange(weights: Value) -> Value:
        grouped = ops.reshape(weights, shape=(groups, -1, *w.shape[1:]))
        (channel, column), taps = (1, 2) if transposed else (2, 1), range(3, grouped.ndim)
        ordered = ops.transpose(grouped, axes=(0, channel, *taps, column) if planar else (0, *taps, channel, column))
        return ops.reshape(ordered, shape=(groups, depth, columns))

    def store(b: Builder, at: Sequence[Expr], total: Expr) -> None:
        group, row, column = at
        image, *position = unravel(row, row_shape)
        fused.store(b, [image, group * columns + column, *position], total)

    dtype = accumulator(fused.dtype)
    return Contraction(
        fused.op.name, dtype, (groups,), rows, columns, depth, left, right, w, arrange, lambda batch: batch[0], store
    )


def _gathered_from(window: Sequence[Slide], position: Sequence[Expr], taps: Sequence[Expr]) -> tuple[list[Expr], Expr]:
    """Where in the input a tap of a convolution lies, and that it always lies somewhere."""
    return [slide.source(at, tap) for slide, at, tap in zip(window, position, taps, strict=True)], const(True)


def _spread_from(window: Sequence[Slide], position: Sequence[Expr], taps: Sequence[Expr]) -> tuple[list[Expr], Expr]:
    """The same for a transposed convolution, whose taps may fall between the input's positions."""
    spread = [(at - slide.source(0, tap), slide.stride) for slide, at, tap in zip(window, position, taps, strict=True)]
    return [at // stride for at, stride in spread], all_of(*((at % stride).equal(0) for at, stride in spread))
