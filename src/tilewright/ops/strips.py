"""A table in the layout that a CPU's products read, so that one copy serves an embedding and the layer tied to it.

A strip is as many rows of the table as a vector has lanes, transposed. The last strip is moved back to fit.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright import ir
from tilewright.ir import Expr
from tilewright.ir.shapes import ceil_div
from tilewright.ops.definition import Kind, operator
from tilewright.ops.linear import matmul
from tilewright.ops.movement import transpose
from tilewright.ops.products import Contraction, Index, IndexMap
from tilewright.ops.properties import Application, Arrangement, Properties
from tilewright.te import Tensor, compute


@operator(Kind.MOVEMENT)
def to_strips(table: Tensor, *, lanes: int) -> Tensor:
    """From (rows, width), with at least `lanes` rows, to (strips, width, lanes)."""
    rows, width = table.shape
    return compute(
        (ceil_div(rows, lanes), width, lanes),
        lambda strip, k, lane: table[ir.minimum(strip * lanes, rows - lanes) + lane, k],
        "to_strips",
    )


@operator(Kind.MOVEMENT)
def from_strips(strips: Tensor, *, rows: int) -> Tensor:
    _, width, lanes = strips.shape

    def element(row: Expr, k: Expr) -> Expr:
        return strips[row // lanes, k, row - ir.minimum(row // lanes * lanes, rows - lanes)]

    return compute((rows, width), element, "from_strips")


def _factors(a: Tensor, strips: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    return a, transpose(from_strips(strips, rows=columns), axes=(1, 0))


def _describe(call: Application) -> Contraction:
    *rows, column = map(Index, call.output.shape)
    inner = Index(call.operands[1].shape[1])
    left, right, result = IndexMap(*rows, inner), IndexMap(inner, column), IndexMap(*rows, column)
    plain = Contraction(rows=rows, column=column, inner=inner, left=left, right=right, result=result)
    return replace(plain, decode=lambda a, strips: _factors(a, strips, call.attrs["columns"]))


@operator(Kind.HEAVY, Properties(contraction=_describe, arrangement=Arrangement.ROW_MAJOR))
def strip_matmul(a: Tensor, strips: Tensor, *, columns: int, out_dtype: str) -> Tensor:
    """`a` times the transpose of the table, which has `columns` rows."""
    return matmul(*_factors(a, strips, columns), out_dtype=out_dtype)
