"""Cuts statements into CPU kernels, so that their parallel loops become tasks wherever they stand."""

from __future__ import annotations

import itertools
from dataclasses import replace

from tilewright.errors import Error
from tilewright.ir import Const, Dim, Loop, Var, as_dim, as_index, cast, minimum
from tilewright.ir.expr import Call
from tilewright.ir.stmt import Alias, Allocate, Block, Evaluate, For, Let, Stmt, Store
from tilewright.ir.traverse import blocks, map_statement, rewrite_statements, statements
from tilewright.te.external import is_packed_call
from tilewright.te.lowering.parts import HostLoop, KernelBody, Part, as_statements

WORKERS = Var("threads", is_size=True)
"""How many threads run the program, which is known when it is called."""

_FEW_TASKS = 64
_TASKS_PER_WORKER = 8
# Beyond this many launches, a parallel loop lies so deep that it runs faster as a serial one.
_MOST_LAUNCHES = 1 << 14


def outline(name: str, block: Block, *, one_stage: bool, launches: int = 1) -> list[Part]:
    """A buffer that is allocated between the kernels is left for the caller to provide.

    With `one_stage`, the iterations of a parallel loop are independent even across the loops around it.
    """
    calls = any(map(is_packed_call, statements(block)))
    if not calls and (not any(map(is_parallel, statements(block))) or _shared_loop(block, one_stage)):
        return [KernelBody(name, block)]
    if launches > _MOST_LAUNCHES and not calls:
        return [KernelBody(name, serial(block))]
    if not all(map(_can_split, block)):
        if calls:
            raise Error(f"in '{name}', call_packed must be a statement of its own, under no condition or binding")
        return [KernelBody(name, serial(block))]
    parts: list[Part] = []
    rest = [stmt for stmt in block if not isinstance(stmt, Allocate)]
    for on_host, group in itertools.groupby(rest, _needs_host):
        if not on_host:
            parts.append(KernelBody(name, tuple(group)))
            continue
        for stmt in group:
            if isinstance(stmt, Evaluate) and isinstance(stmt.value, Call):
                parts.append(stmt.value)
            elif not any(map(is_packed_call, statements((stmt,)))) and _shared_loop((stmt,), one_stage):
                parts.append(KernelBody(name, (stmt,)))
            else:
                assert isinstance(stmt, For)
                times = launches * (stmt.extent.value if isinstance(stmt.extent, Const) else 1)
                inner = outline(name, stmt.body, one_stage=one_stage, launches=times)
                parts.append(host_loop(name, stmt.var, as_dim(stmt.extent), inner))
    return parts


def host_loop(name: str, var: Var, extent: Dim, parts: list[Part]) -> Part:
    """A loop around CPU kernels, which is one kernel itself if all of them are serial."""
    loop = HostLoop(var, extent, parts)
    block = as_statements([loop])
    return loop if _needs_host(block[0]) else KernelBody(name, block)


def is_parallel(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.kind is Loop.PARALLEL


def _needs_host(stmt: Stmt) -> bool:
    return any(is_parallel(each) or is_packed_call(each) for each in statements((stmt,)))


def _can_split(stmt: Stmt) -> bool:
    if not _needs_host(stmt):
        return not isinstance(stmt, Let | Alias)
    return isinstance(stmt, Evaluate) or (isinstance(stmt, For) and not stmt.extent.is_data)


def _shared_loop(block: Block, one_stage: bool = True) -> For | None:
    """The parallel loop, if all that the block does lies in copies of that one."""
    if len(block) == 1 and isinstance(block[0], For) and is_parallel(block[0]):
        return None if block[0].extent.is_data else block[0]
    loops: dict[Var, For] = {}
    pending = list(block)
    while pending:
        stmt = pending.pop()
        if isinstance(stmt, For) and is_parallel(stmt):
            loops[stmt.var] = stmt
        elif isinstance(stmt, Store | Evaluate) or not one_stage:
            return None
        else:
            pending += [each for inner in blocks(stmt) for each in inner]
    return next(iter(loops.values())) if len(loops) == 1 else None


def serial(block: Block) -> Block:
    return rewrite_statements(block, lambda stmt: (replace(stmt, kind=Loop.SERIAL) if is_parallel(stmt) else stmt,))  # type: ignore[type-var]


def as_tasks(block: Block) -> Block:
    """A kernel from `outline` as one loop of tasks, each of which takes a run of the parallel iterations."""
    loop = _shared_loop(block)
    if loop is None:
        return serial(block)
    outermost = len(block) == 1 and block[0] is loop
    if outermost and isinstance(loop.extent, Const) and loop.extent.value <= _FEW_TASKS:
        return (replace(loop, body=serial(loop.body)),)
    extent, task = as_index(loop.extent), Var("task", is_size=True)
    tasks = minimum(extent, WORKERS * (_TASKS_PER_WORKER if outermost else 1))
    first, end = (Var(name, is_size=True) for name in ("first", "end"))

    def share(stmt: Stmt) -> Stmt:
        if not (isinstance(stmt, For) and is_parallel(stmt)):
            return map_statement(stmt, None, lambda inner: tuple(map(share, inner)))
        step = Var(f"{stmt.var.name}.step", is_size=True)
        return For(step, end - first, (Let(stmt.var, cast(first + step, stmt.var.dtype)), *serial(stmt.body)))

    shares = (Let(bound, (task + n) * extent // tasks) for n, bound in enumerate((first, end)))
    return (For(task, tasks, (*shares, *map(share, block)), Loop.PARALLEL),)
