"""A GPU kernel's blocks and threads: which of them run each stage, and how they reduce together."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilewright.ir import Builder, Dim, Expr, Loop, Scope, Var, as_dim, as_index, const, intrinsics
from tilewright.ir.gpu import shuffle_xor
from tilewright.ir.shapes import ceil_div, larger, product, ravel, same_size, smaller, unravel
from tilewright.ir.stmt import Allocate, Block, For, If, Stmt
from tilewright.ir.traverse import rewrite_statements, statements, substitute, substitute_block
from tilewright.te.fragments import WARP_SIZE
from tilewright.te.lowering.loops import has_barrier
from tilewright.te.lowering.nest import AUTOMATIC, Nest
from tilewright.te.serial import combine_into
from tilewright.te.stage import ScheduleError, ThreadAxis

_TAGS = [f"{kind}Idx.{axis}" for kind in ("block", "thread") for axis in "zyx"]
_LANES = "threadIdx.x"
_AUTOMATIC_BLOCK = 256
_LARGEST_BLOCK = 1024


class Launch:
    """Each index runs as far as the longest loop that is bound to it. On a CPU there are none."""

    def __init__(self, root: Nest, warp_size: int = 1, max_threads: int = _LARGEST_BLOCK) -> None:
        self.root, self.warp_size, self.max_threads = root, warp_size, max_threads
        self.bound = [level for nest in root.members() for level in nest.levels if level.thread in _TAGS]
        extents = {tag: [level.extent for level in self.bound if level.thread == tag] for tag in _TAGS}
        for nest in root.members():
            if nest.stage.runs_in_warps:
                _check_warps(nest)
                extents[_LANES] = extents[_LANES] or [WARP_SIZE]
        # A block runs even if some of its stages have nothing to do.
        self.extents = {
            tag: functools.reduce(larger, sizes + [1] * tag.startswith("thread"))
            for tag, sizes in extents.items()
            if sizes
        }
        self.indices = {tag: Var(tag.replace("Idx.", "_"), is_size=True) for tag in self.extents}
        self.block = [tag for tag in self.extents if tag.startswith("thread")]

    def working(self, nest: Nest) -> list[Expr]:
        """The guards under which a thread computes an element. Where all would write the same, the first does."""
        own = [level for level in nest.inherited + nest.levels if level.thread in _TAGS]
        short = [level for level in own if not same_size(level.extent, self.extents[level.thread])]
        guards = [self.indices[level.thread] < level.extent for level in short]
        if nest.scope is not Scope.LOCAL:
            taken = {level.thread for level in own} | self._predicate_tags(nest)
            first = {_LANES: WARP_SIZE} if nest.stage.runs_in_warps else {}
            idle = [(self.indices[tag], first.get(tag)) for tag in self.block if tag not in taken]
            guards += [index < count if count else index.equal(0) for index, count in idle]
        return guards + nest.guards

    def storing(self, nest: Nest) -> list[Expr]:
        across = {level.thread for level in nest.levels if level.axis.is_reduction} - self._predicate_tags(nest)
        reducing = [self.indices[tag] for tag in self.block if tag in across]
        # Even a reduction over no values stores its identity.
        guards = [guard for guard in self.working(nest) if guard.free_vars.isdisjoint(reducing)]
        guards += [index.equal(0) for index in reducing]
        predicate = nest.stage.store_predicate
        # A stage inside another stores all that its readers need.
        if predicate is None or nest.kernel is not None:
            return guards
        threads = {var: self.indices.get(var.tag, 0) for var in predicate.free_vars if isinstance(var, ThreadAxis)}
        return [*guards, substitute(predicate, {**nest.point, **threads})]

    @staticmethod
    def _predicate_tags(nest: Nest) -> set[str]:
        predicate = const(True) if nest.kernel or nest.stage.store_predicate is None else nest.stage.store_predicate
        return {var.tag for var in predicate.free_vars if isinstance(var, ThreadAxis)}

    def reduce_across(self, b: Builder, nest: Nest, tags: Sequence[str], totals: Sequence[Expr]) -> None:
        """Combines the totals of the threads that differ only in `tags`. Idle threads hold the identity."""
        assert nest.reducer is not None
        rows = [tag for tag in self.block if tag not in tags]
        count, threads = (product(self.extents[tag] for tag in each) for each in (tags, self.block))
        words = all(total.dtype.bytes == 4 and total.dtype.lanes == 1 for total in totals)
        if isinstance(count, int) and words and self._fits_warps(tags, count, threads):
            for step in _halvings(count):
                combine_into(b, nest.reducer, totals, [b.let(shuffle_xor(t, step)) for t in totals], const(True))
            return
        row, lane = (ravel([self.indices[t] for t in each], [self.extents[t] for t in each]) for each in (rows, tags))
        size = threads if isinstance(threads, int) else self.max_threads
        slots = [b.allocate(f"{nest.stage.name}.across", total.dtype, [size], Scope.SHARED) for total in totals]

        def of(lane: Expr | int) -> list[Expr]:
            return [slot[row * count + lane] for slot in slots]

        for slot, total in zip(of(lane), totals, strict=True):
            b.store(slot, total)
        b.evaluate(intrinsics.barrier())
        for step in _halvings(count if isinstance(count, int) else size):
            combine_into(b, nest.reducer, of(lane), of(lane + step), lane < smaller(step, count - step))
            b.evaluate(intrinsics.barrier())
        everyone = bool(self._predicate_tags(nest).intersection(tags))
        with b.if_(everyone | lane.equal(0)):
            for total, slot in zip(totals, of(0), strict=True):
                b.store(total, slot)
        # A compiler may have every thread do that read, so the next refill must wait for all.
        b.evaluate(intrinsics.barrier())

    def _fits_warps(self, tags: Sequence[str], count: int, threads: Dim) -> bool:
        if list(tags) != self.block[-1:] or not isinstance(threads, int):
            return False
        return count > 0 and self.warp_size % count == 0 and threads % self.warp_size == 0

    def wrap(self, body: Block) -> Block:
        """The kernel's body inside its thread loops."""
        body = substitute_block(body, {level.var: self.indices[level.thread] for level in self.bound})
        self._check_barriers(body)
        automatic = [level for level in self.root.levels if level.thread == AUTOMATIC]
        extents, indices = self.extents, self.indices
        if automatic:
            shape = [level.extent for level in automatic]
            total, block, thread = product(shape), Var("block_x", is_size=True), Var("thread_x", is_size=True)
            threads = min(_AUTOMATIC_BLOCK, self.max_threads)
            size = max(1, min(total, threads)) if isinstance(total, int) else threads
            point = zip(automatic, unravel(block * size + thread, shape), strict=True)
            body = (If(block * size + thread < total, substitute_block(body, {x.var: i for x, i in point})),)
            extents = {"blockIdx.x": ceil_div(total, size), "threadIdx.x": size}
            indices = {"blockIdx.x": block, "threadIdx.x": thread}
        return in_thread_loops(body, [(tag, indices[tag], extent) for tag, extent in extents.items()])

    def _check_barriers(self, body: Block) -> None:
        threads = [self.indices[tag] for tag in self.block]
        for stmt in statements(body):
            if isinstance(stmt, For) and not stmt.extent.free_vars.isdisjoint(threads) and has_barrier(stmt.body):
                raise ScheduleError(
                    f"can't compute a shared stage inside loop '{stmt.var.name}' of '{self.root.stage.name}': "
                    "its extent differs from thread to thread. Compute the stage further out, or make it local"
                )


def _check_warps(nest: Nest) -> None:
    """The threads of a warp must do the same to a fragment."""
    if any(level.thread == AUTOMATIC for level in nest.root.levels):
        raise ScheduleError(f"stage '{nest.stage.name}' uses fragments, so bind the loops around it to blockIdx")
    for level in nest.inherited + nest.levels:
        if level.thread == _LANES and not level.runs_once:
            raise ScheduleError(
                f"stage '{nest.stage.name}' uses fragments, whose threads are those of {_LANES}, but its work "
                f"depends on that index through '{level.axis.name}'. Bind that loop to threadIdx.y or threadIdx.z"
            )


def in_thread_loops(body: Block, loops: Sequence[tuple[str, Var, Dim]]) -> Block:
    """`body` inside these loops, after its shared buffers."""
    shared: dict[object, Allocate] = {}

    def collect(stmt: Stmt) -> Block:
        if isinstance(stmt, Allocate) and stmt.buffer.scope is Scope.SHARED:
            shared[stmt.buffer] = stmt
            return ()
        return (stmt,)

    rest = rewrite_statements(body, collect)
    body = (*shared.values(), *rest)
    for tag, var, extent in reversed(loops):
        body = (For(var, as_index(extent), body, Loop.THREAD, tag),)
    return body


def hoist_thread_loops(body: Block) -> Block:
    """Hand-written statements, with the thread loops that stand anywhere in them made one nest at the top."""
    found = [stmt for stmt in statements(body) if isinstance(stmt, For) and stmt.thread]
    extents = {tag: [as_dim(loop.extent) for loop in found if loop.thread == tag] for tag in _TAGS}
    indices = {tag: Var(tag.replace("Idx.", "_"), is_size=True) for tag, sizes in extents.items() if sizes}

    def open_up(stmt: Stmt) -> Block:
        if not (isinstance(stmt, For) and stmt.thread):
            return (stmt,)
        index = indices[stmt.thread]
        return (If(index < stmt.extent, substitute_block(stmt.body, {stmt.var: index})),)

    loops = [(tag, index, functools.reduce(larger, extents[tag])) for tag, index in indices.items()]
    return in_thread_loops(rewrite_statements(body, open_up), loops)


def _halvings(count: int) -> list[int]:
    """The powers of two below `count`, largest first."""
    return [1 << n for n in reversed(range(max(count - 1, 0).bit_length()))]
