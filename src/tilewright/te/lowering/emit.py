"""The statements of one kernel's nests.

Guards stand around the innermost statements alone, so that all threads reach every barrier.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tilewright.ir import Buffer, Builder, Expr, Scope, as_index, intrinsics
from tilewright.ir.expr import address
from tilewright.ir.shapes import ceil_div, is_static, product
from tilewright.ir.stmt import Allocate, Block
from tilewright.ir.traverse import map_expressions, rewriter, substituter
from tilewright.te.lowering.bounds import Bounds, alternates, refilling_loops
from tilewright.te.lowering.loops import make_loop, unroll_short_loops
from tilewright.te.lowering.nest import Level, Nest
from tilewright.te.lowering.tensorize import tensorize
from tilewright.te.lowering.threads import Launch
from tilewright.te.serial import combine_into, reduce_serially, resolve
from tilewright.te.tensor import Read

_CACHE_LINE = 64
# A reduction with at most this many results under way keeps them apart from its output.
_MOST_TOTALS = {"cpu": 4096, "gpu": 256}


class Emitter:
    def __init__(self, bounds: Bounds, launch: Launch) -> None:
        self.bounds, self.launch = bounds, launch

    def kernel(self, nest: Nest) -> Block:
        places = self.bounds.places
        to_loads = rewriter(lambda node: places[node.tensor][node.operands] if isinstance(node, Read) else node)
        return map_expressions(self._nest(nest), to_loads)

    def _nest(self, nest: Nest) -> Block:
        if nest.stage.tensorized is not None:
            depth, body = tensorize(nest, self.bounds, self.launch, self._around)
            return self._around(nest, nest.levels[:depth], body)
        if nest.reducer is None:
            return self._around(nest, nest.levels, self._store(nest, nest.values))
        depth = nest.first_reducing
        return self._around(nest, nest.levels[:depth], self._reduction(nest, nest.levels[depth:]))

    def _around(self, nest: Nest, levels: Sequence[Level], body: Block, *, bare: bool = False) -> Block:
        """`body` inside these loops, with what the schedule puts at the start of each, unless they are to be bare."""
        for level in reversed(levels):
            if not bare:
                body = self._prefetches(nest, level) + self._inside(level) + body
            body = make_loop(level, body)
            for axis, pragma, value in nest.stage.pragmas:
                if pragma == "auto_unroll_max_step" and nest.level_of(axis) is level:
                    body = unroll_short_loops(body, value)
        return body

    def _inside(self, level: Level) -> Block:
        """The stages at a loop, with the barriers that their shared buffers need."""
        b = Builder()
        shared = [nest for nest in level.inside if nest.scope is Scope.SHARED]
        if any(refilling_loops(nest) and not (nest.stage.double_buffered and alternates(nest)) for nest in shared):
            b.evaluate(intrinsics.barrier())  # others may still be reading the last contents
        unpublished: list[Nest] = []
        for nest in level.inside:
            written = [tensor for producer in unpublished for tensor in producer.stage.origin_op.outputs]
            if any(member.reads(written) for member in nest.members()):
                b.evaluate(intrinsics.barrier())
                unpublished.clear()
            b.emit(*(Allocate(place.buffer) for place in nest.places), *self._nest(nest))
            unpublished += [nest] * (nest in shared)
        if unpublished:
            b.evaluate(intrinsics.barrier())
        return b.block()

    @staticmethod
    def _innermost(nest: Nest, guards: Sequence[Expr], write: Callable[[Builder], None]) -> Block:
        b = Builder()
        write(b)
        return nest.guarded(guards, b.block())

    def _store(self, nest: Nest, values: Sequence[Expr]) -> Block:
        def write(b: Builder) -> None:
            for place, value in zip(nest.places, values, strict=True):
                b.store(place[nest.indices], resolve(b, value, reduce_serially))

        return self._innermost(nest, self.launch.storing(nest), write)

    def _reduction(self, nest: Nest, levels: Sequence[Level]) -> Block:
        reducer = nest.reducer
        assert reducer is not None
        spatial = [level for level in levels if not level.axis.is_reduction]
        across = [level.thread for level in levels if level.axis.is_reduction and level.thread]
        kept = [level for level in spatial if level.is_loop] + nest.virtual
        shape = [level.extent for level in kept]
        in_place = self._reduces_in_place(nest, shape, across)
        buffers = [Buffer(f"{nest.stage.name}.total", each.dtype, shape, scope=Scope.LOCAL) for each in nest.totals]
        totals = [place[nest.indices] for place in nest.places]
        if not in_place:
            totals = [buffer[[level.var for level in kept]] for buffer in buffers]

        def start(b: Builder) -> None:
            for total, identity in zip(totals, reducer.identity, strict=True):
                b.store(total, identity)

        def update(b: Builder) -> None:
            combine_into(b, reducer, totals, nest.sources, nest.where[-1])

        working = self.launch.working(nest)
        body = self._around(nest, spatial, self._innermost(nest, working if in_place else [], start), bare=True)
        body += self._around(nest, levels, self._innermost(nest, working + nest.where[:-1], update))
        if in_place:
            return body
        if across:
            combine = self._innermost(nest, [], lambda b: self.launch.reduce_across(b, nest, across, totals))
            body += self._around(nest, spatial, combine, bare=True)
        values = list(map(substituter(dict(zip(nest.totals, totals, strict=True))), nest.values))
        return (*map(Allocate, buffers), *body, *self._around(nest, spatial, self._store(nest, values), bare=True))

    def _reduces_in_place(self, nest: Nest, shape: Sequence[int | Expr], across: Sequence[str]) -> bool:
        constant, gpu = is_static(shape), self.bounds.gpu
        if nest.values == nest.totals and not across and nest.stage.store_predicate is None:
            few = constant and math.prod(shape) <= _MOST_TOTALS["gpu" if gpu else "cpu"]  # type: ignore[type-var]
            return not few or (nest.scope is Scope.LOCAL and bool(shape))
        if gpu and not constant:
            axis = nest.levels[nest.first_reducing].axis
            reason = f"each thread would keep {product(shape)} partial results, but on a GPU that must be a constant"
            raise nest.stage.refusal("reduce over", axis, f"{reason}. Reorder the spatial loops outside it")
        return False

    def _prefetches(self, nest: Nest, level: Level) -> Block:
        """Prefetching is only a hint, so it is left out where it can't help."""
        b, bounds = Builder(), self.bounds
        for tensor, axis, offset in nest.stage.prefetches:
            if bounds.gpu or nest.level_of(axis) is not level:
                continue
            tensor, members = bounds.schedule.original(tensor), nest.members()
            reads = [read.operands for member in members for read in member.reads([tensor])]
            if not reads:
                raise nest.stage.refusal("prefetch at", axis, f"nothing reads '{tensor.name}' there")
            place, outer = bounds.places[tensor], nest.path + nest.levels[: nest.levels.index(level) + 1]
            if place.buffer.scope is not Scope.GLOBAL or not tensor.ndim:
                continue
            moving = {var: (0, each.extent) for var, each in bounds.levels.items() if each.thread or each not in outer}
            box = bounds.box(
                reads, tensor.shape, {**moving, **{k: v for m in members for k, v in m.inner_ranges().items()}}
            )
            later = substituter({level.var: level.var + as_index(offset)})
            steps = [1] * (tensor.ndim - 1) + [max(1, _CACHE_LINE // tensor.dtype.bytes)]
            with b.loops([ceil_div(size, step) for (_, size), step in zip(box, steps, strict=True)], "line") as lines:
                indices = [later(first) + line * step for (first, _), line, step in zip(box, lines, steps, strict=True)]
                b.evaluate(intrinsics.prefetch(address(place.buffer, place[indices].operands[0])))
        return b.block()
