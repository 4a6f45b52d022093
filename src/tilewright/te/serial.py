"""Writes the reductions inside an expression as loops."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from tilewright.ir import Builder, Const, Expr, Loop, Var, as_index, logical_not
from tilewright.ir.expr import Select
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
    running = [b.variable("total", identity) for identity in reduction.reducer.identity]
    with points(b, reduction, len(reduction.axes)) as at:
        accumulate(b, reduction, running, at, reduce_serially)
    return [b.let(total) for total in running]


@contextlib.contextmanager
def points(b: Builder, reduction: Reduce, count: int) -> Iterator[dict[Var, Expr]]:
    """Loops over the first `count` axes of a reduction, and gives the value of each. A small window is unrolled."""
    extents = [extent.value if isinstance(extent, Const) else _MOST_UNROLLED + 1 for _, extent in reduction.ranges]
    at: dict[Var, Expr] = {}
    with contextlib.ExitStack() as stack:
        for number, (axis, bounds) in enumerate(zip(reduction.axes[:count], reduction.ranges, strict=False)):
            begin, extent = (as_index(bound) for bound in map(substituter(at), bounds))
            small = all(size <= _MOST_UNROLLED for size in extents[number:]) and len(extents) - number <= 2
            at[axis] = begin + stack.enter_context(b.loop(extent, axis.name, Loop.UNROLLED if small else Loop.SERIAL))
        yield at


def accumulate(b: Builder, reduction: Reduce, running: Sequence[Expr], at: dict[Var, Expr], emit: Emit) -> None:
    """Combines the values at one point of the axes into `running`."""
    put = substituter(at)
    combine_into(b, reduction.reducer, running, list(map(put, reduction.sources)), put(reduction.condition), emit)


def combine_into(
    b: Builder,
    reducer: Reducer,
    running: Sequence[Expr],
    sources: Sequence[Expr],
    where: Expr,
    emit: Emit = reduce_serially,
) -> None:
    with b.if_(resolve(b, where, emit)):
        values = [resolve(b, source, emit) for source in sources]
        if len(running) == 1:
            b.store(running[0], *reducer.combine(running, values))
            return
        # Each new value may depend on all the old ones.
        for total, value in zip(running, [b.let(x) for x in reducer.combine(running, values)], strict=True):
            b.store(total, value)
