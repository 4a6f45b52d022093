"""Puts weights in the order in which a micro-kernel reads them."""

from __future__ import annotations

from tilewright import ops
from tilewright.graph import Value
from tilewright.ir import Expr
from tilewright.ir.shapes import ceil_div, round_up
from tilewright.kernels.cpu.machine import Spans
from tilewright.te import Tensor, compute


def pack_columns(x: Value, depth_axes: int, vectors: int, lanes: int, terms: int = 1) -> Value:
    """From (*batch, *depth, columns) to (*batch, panels, *steps, vectors, lanes, terms).

    A step is `terms` neighbours along the last axis of the depth, which is padded with zeros to whole steps.
    """
    padding = round_up(x.shape[-2], terms) - x.shape[-2]
    padded = ops.pad(x, widths=[*[(0, 0)] * (x.ndim - 2), (0, padding), (0, 0)]) if padding else x
    return _panels(padded, depth_axes=depth_axes, vectors=vectors, lanes=lanes, terms=terms)


@ops.operator(ops.Kind.MOVEMENT)
def _panels(x: Tensor, *, depth_axes: int, vectors: int, lanes: int, terms: int) -> Tensor:
    spans, split = Spans(x.shape[-1], lanes), x.ndim - 1 - depth_axes

    def element(*i: Expr) -> Expr:
        panel, *outer, step, vector, lane, term = i[split:]
        return x[(*i[:split], *outer, step * terms + term, spans.start(panel * vectors + vector) + lane)]

    steps = (*x.shape[split:-2], x.shape[-2] // terms)
    return compute((*x.shape[:split], ceil_div(spans.count, vectors), *steps, vectors, lanes, terms), element, "panels")
