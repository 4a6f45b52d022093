"""Writes the reductions inside an expression as loops."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TypeAlias

from tilewright.ir import Buffer, Builder, Const, Dim, Expr, Loop, Var, as_dim, as_index, logical_not
from tilewright.ir.expr import Select
from tilewright.ir.shapes import product
from tilewright.ir.summation import REDUCTION, Blocks, blocked
from tilewright.ir.traverse import map_operands, substituter
from tilewright.te.reduction import Reduce, Reducer

Emit: TypeAlias = Callable[[Builder, Reduce], Sequence[Expr]]
"""Writes one reduction, and gives its values."""

_MOST_UNROLLED = 3


def resolve(b: Builder, expr: Expr, emit: Emit, varying: frozenset[Var] = frozenset()) -> Expr:
    """`expr` with its reductions computed here, but for those that depend on a variable in `varying`."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr, varying: frozenset[Var]) -> Expr:
        if node in done:
            return done[node]
        result = node
        if isinstance(node, Select) and node.lazy and any(map(has_reductions, node.operands[1:])):
            # A guard must hold before what it guards is computed.
            if varying.isdisjoint(node.free_vars):
                result = _branch(b, node, visit(node.operands[0], varying), emit)
        elif isinstance(node, Reduce):
            # What doesn't depend on the axes is computed before their loops, unless a condition guards it.
            inner = varying.union(node.axes)
            if isinstance(node.condition, Const):
                result = map_operands(node, lambda operand: visit(operand, inner))
            if isinstance(result, Reduce) and varying.isdisjoint(node.free_vars):
                values = emit(b, result)
                done.update((node.sibling(n), value) for n, value in enumerate(values))
                result = values[node.value_index]
        else:
            result = map_operands(node, lambda operand: visit(operand, varying))
        done[node] = result
        return result

    return visit(expr, varying) if has_reductions(expr) else expr


def has_reductions(expr: Expr) -> bool:
    return bool(outer_reductions(expr))


def outer_reductions(expr: Expr) -> list[Reduce]:
    """The reductions that are inside no other."""
    found, seen, stack = [], set(), [expr]
    while stack:
        node = stack.pop()
        if node.is_data and node not in seen:
            seen.add(node)
            if isinstance(node, Reduce):
                found.append(node)
            else:
                stack.extend(reversed(node.operands))
    return found


def _branch(b: Builder, choice: Select, condition: Expr, emit: Emit) -> Expr:
    result = b.allocate("chosen", choice.dtype)[()]
    for test, value in ((condition, choice.operands[1]), (logical_not(condition), choice.operands[2])):
        with b.if_(test):
            b.store(result, resolve(b, value, emit))
    return b.let(result)


def reduce_serially(b: Builder, reduction: Reduce) -> Sequence[Expr]:
    buffers = [b.allocate("total", identity.dtype) for identity in reduction.reducer.identity]
    running, count = [buffer[()] for buffer in buffers], len(reduction.axes)
    for total, identity in zip(running, reduction.reducer.identity, strict=True):
        b.store(total, identity)
    with in_blocks(b, reduction, buffers[0], point_count(reduction, count)) as end_step:
        with points(b, reduction, count) as (at, step):
            accumulate(b, reduction, running, at, reduce_serially)
            end_step(step)
    return [b.let(total) for total in running]


def in_blocks(
    b: Builder, reduction: Reduce, running: Buffer, steps: Dim, blocks: Blocks = REDUCTION, *, vectorized: bool = False
) -> AbstractContextManager[Callable[[Expr], None]]:
    """`summation.blocked`, if the reduction is a sum."""
    return blocked(b, running, steps if reduction.reducer.op == "add" else 0, blocks, vectorized=vectorized)


def point_count(reduction: Reduce, count: int) -> Dim:
    return product(as_dim(extent) for _, extent in reduction.ranges[:count])


@contextlib.contextmanager
def points(b: Builder, reduction: Reduce, count: int) -> Iterator[tuple[dict[Var, Expr], Expr]]:
    """Loops over the first `count` axes of a reduction. Gives the value of each, and the number of the point.

    A small window is unrolled.
    """
    extents = [extent.value if isinstance(extent, Const) else _MOST_UNROLLED + 1 for _, extent in reduction.ranges]
    at: dict[Var, Expr] = {}
    step = as_index(0)
    with contextlib.ExitStack() as stack:
        for number, (axis, bounds) in enumerate(zip(reduction.axes[:count], reduction.ranges, strict=False)):
            begin, extent = (as_index(bound) for bound in map(substituter(at), bounds))
            small = all(size <= _MOST_UNROLLED for size in extents[number:]) and len(extents) - number <= 2
            offset = stack.enter_context(b.loop(extent, axis.name, Loop.UNROLLED if small else Loop.SERIAL))
            at[axis], step = begin + offset, step * extent + offset
        yield at, step


def accumulate(b: Builder, reduction: Reduce, running: Sequence[Expr], at: dict[Var, Expr], emit: Emit) -> None:
    """Combines the values at one point of the axes into `running`."""
    put = substituter(at)
    with b.if_(resolve(b, put(reduction.condition), emit)):
        # A term may be a product that others use too, so it is named, and thus rounded, before it is added.
        terms = [b.let(resolve(b, put(source), emit), "term") for source in reduction.sources]
        _combine(b, reduction.reducer, running, terms)


def combine_into(b: Builder, reducer: Reducer, running: Sequence[Expr], sources: Sequence[Expr], where: Expr) -> None:
    with b.if_(resolve(b, where, reduce_serially)):
        _combine(b, reducer, running, [resolve(b, source, reduce_serially) for source in sources])


def _combine(b: Builder, reducer: Reducer, running: Sequence[Expr], values: Sequence[Expr]) -> None:
    if len(running) == 1:
        b.store(running[0], *reducer.combine(running, values))
        return
    # Each new value may depend on all the old ones.
    for total, value in zip(running, [b.let(x) for x in reducer.combine(running, values)], strict=True):
        b.store(total, value)
