"""Bound inference: from readers to producers, each stage gets its place, its part, its storage and its loops.

A part is a box that holds all that the readers ask for there. It may hold more, and may reach beyond the tensor,
where guards keep it from being computed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from tilewright.ir import Analyzer, Buffer, Dim, Expr, Loop, Scope, Var, all_of, as_dim, as_index, clamp, if_then_else
from tilewright.ir.shapes import ravel, round_up
from tilewright.ir.traverse import substituter
from tilewright.te.external import ExternOp
from tilewright.te.inline import element, inliner
from tilewright.te.layout import laid_out
from tilewright.te.lowering.nest import AUTOMATIC, VIRTUAL, Level, Nest, Place
from tilewright.te.lowering.placement import Placement
from tilewright.te.lowering.spans import Spans
from tilewright.te.recurrence import ScanOp
from tilewright.te.reduction import Reduce, principal_reduction, replace_reduction
from tilewright.te.relations import derived_from, extents_of, positions_of, wide
from tilewright.te.schedule import Schedule
from tilewright.te.stage import ScheduleError, Stage
from tilewright.te.tensor import Axis, ComputeOp, PlaceholderOp, Tensor, tensors_read

Box = list[tuple[Expr, Dim]]
"""The first index and the extent along each axis."""


class Bounds:
    """`nests` are those outside all loops, in the order in which they run. `places` says where each tensor is kept."""

    def __init__(self, schedule: Schedule, arguments: Mapping[Tensor, Buffer], *, gpu: bool, map_threads: bool) -> None:
        self.schedule, self.arguments, self.gpu, self.map_threads = schedule, arguments, gpu, map_threads
        self.analyzer = Analyzer()
        self.nests: list[Nest] = []
        self.places = {tensor: self._all_in(buffer, tensor) for tensor, buffer in arguments.items()}
        self.levels: dict[Var, Level] = {}
        self.fragment_parts: dict[Buffer, list[Dim]] = {}
        """The extents of the parts into which intrinsics cut each buffer of fragments."""
        self._placement = Placement(schedule)
        self.states = self._placement.states
        self._threads: dict[tuple[Nest, str, Dim], Var] = {}
        self._inline = self._inliner(lambda stage: stage.inlined)
        self._steps_written: dict[Stage, dict[Tensor, Expr]] = {}
        for stage in reversed(schedule.stages):
            self._add(stage)

    def _add(self, stage: Stage) -> None:
        tensors = stage.origin_op.outputs
        passed = any(tensor in self.arguments for tensor in tensors)
        self._placement.check(stage, is_argument=passed)
        if isinstance(stage.op, PlaceholderOp):
            self._whole(tensors[0])
            return
        if passed and (stage.inlined or stage.attachment):
            # Its readers get their parts in their own way, so the argument is computed apart from them.
            whole = Nest(Stage(stage.op), [], None, places=list(map(self._whole, tensors)))
            self._loops(whole, self._full_box(stage), self._inliner(lambda each: each.inlined or bool(each.attachment)))
            self._placement.note_reads(whole, tensors_read(*whole.expressions()))
            self.nests.insert(0, whole)
        if stage.inlined:
            return
        nest = self._placement.place(stage)
        (nest.path[-1].inside if nest.path else self.nests).insert(0, nest)
        if isinstance(stage.op, ComputeOp):
            self._compute(nest)
            self._placement.note_reads(nest, tensors_read(*nest.expressions()))
            return
        nest.places, nest.levels = list(map(self._whole, tensors)), [self._level(Axis("root", 1), 1)]
        if isinstance(stage.op, ExternOp):
            self._placement.note_reads(nest, stage.op.inputs)
        elif isinstance(stage.op, ScanOp):
            op = stage.op
            nest.levels.append(self._level(op.scan_axis, wide(op.scan_axis.extent)))
            for place, *views in zip(nest.places, op.init, op.update, op.state, strict=True):
                self.places.update((self.schedule.original(view), place) for view in views)
            step = nest.levels[-1].var + as_index(op.scan_axis.begin)
            for update, state in zip(op.update, op.state, strict=True):
                self._steps_written.setdefault(self.schedule[update], {})[state] = step

    def _inliner(
        self, is_inlined: Callable[[Stage], bool], written: Mapping[Tensor, Expr] | None = None
    ) -> Callable[[Expr], Expr]:
        """`written` gives the step of each state that the kernel writes."""

        def read(tensor: Tensor, indices: Sequence[Expr]) -> Expr:
            stage = self.schedule[tensor]
            if is_inlined(stage):
                return inline(element(stage.op.outputs[tensor.value_index], indices))
            if tensor in self.states:
                # A box that is too wide may reach before the first step, or to the one that other threads are writing.
                end = (written or {}).get(tensor, tensor.shape[0])
                return tensor[[clamp(indices[0], 0, end - 1), *indices[1:]]]
            return tensor[tuple(indices)]

        inline = inliner(read)
        return inline

    def _whole(self, tensor: Tensor) -> Place:
        if tensor not in self.places:
            shape = laid_out(self.schedule.layouts(tensor), list(map(wide, tensor.shape)))
            self.places[tensor] = self._all_in(Buffer(tensor.name, tensor.dtype, shape), tensor)
        return self.places[tensor]

    def _all_in(self, buffer: Buffer, tensor: Tensor) -> Place:
        return Place(buffer, [0] * tensor.ndim, (), self.schedule.layouts(tensor), list(map(wide, tensor.shape)))

    @staticmethod
    def _full_box(stage: Stage) -> Box:
        return [(as_index(0), wide(size)) for size in stage.op.outputs[0].shape]

    def _compute(self, nest: Nest) -> None:
        stage, tensors = nest.stage, nest.stage.origin_op.outputs
        box = self._full_box(stage)
        if stage in self._placement.updates:
            steps = nest.path[-1]
            box[0] = (steps.var + as_index(steps.axis.begin), 1)
        elif nest.path or not (stage.is_output or any(tensor in self.places for tensor in tensors)):
            nest.scope = self._scope(nest)
            box = self._needed_box(nest)
            used = frozenset().union(*(first.free_vars for first, _ in box))
            nest.inherited = [level for var, level in self.levels.items() if var in used and level.thread]
        for tensor in tensors:
            if nest.kernel is not None or tensor not in self.places:
                self.places[tensor] = self._allocate(nest, tensor, box)
            nest.places.append(self.places[tensor])
        written = self._steps_written.get(nest.root.stage)
        self._loops(nest, box, self._inliner(lambda each: each.inlined, written) if written else self._inline)

    # Storage

    def _scope(self, nest: Nest) -> Scope:
        if nest.kernel is None:
            return Scope.GLOBAL
        if not self.gpu or any(level.thread == AUTOMATIC for level in nest.kernel.levels):
            return Scope.LOCAL
        if nest.stage.holds_fragments:
            return Scope.LOCAL
        # Threads that divide the work among them must see each other's results.
        if nest.stage.scope in ("shared", "warp") or any(not t.is_virtual for t in nest.stage.threads.values()):
            return Scope.SHARED
        in_threads = any(level.thread.startswith("threadIdx") for level in nest.path)
        return Scope.LOCAL if nest.stage.scope == "local" or in_threads else Scope.SHARED

    def _needed_box(self, nest: Nest) -> Box:
        def moves(level: Level) -> bool:
            if nest.kernel is None or not level.thread:
                return level not in nest.path
            return nest.scope is Scope.SHARED and not level.thread.startswith("blockIdx")

        moving: dict[Var, tuple[Dim, Dim]] = {var: (0, each.extent) for var, each in self.levels.items() if moves(each)}
        tensors, readers = nest.stage.origin_op.outputs, self._placement.readers[nest.stage]
        if not readers or any(isinstance(reader.stage.op, ExternOp) for reader in readers):
            return self._full_box(nest.stage)
        for reader in readers:
            moving.update(reader.inner_ranges())
        reads = [read.operands for reader in readers for read in reader.reads(tensors)]
        return self.box(reads, tensors[0].shape, moving)

    def box(self, reads: Sequence[Sequence[Expr]], shape: Sequence[Dim], moving: Mapping[Var, tuple[Dim, Dim]]) -> Box:
        spans, box = Spans(self.analyzer, moving, self.levels.keys()), []
        for axis, size in enumerate(shape):
            span = spans.hull(spans.of(indices[axis]) for indices in reads) if reads else None
            whole = span is None or self.analyzer.prove(span.width + 1 >= as_index(size))
            box.append((as_index(0), wide(size)) if whole or span is None else (span.first, as_dim(span.width + 1)))
        return box

    def _allocate(self, nest: Nest, tensor: Tensor, box: Box) -> Place:
        stage = nest.stage
        copies: list[tuple[Expr, Dim]] = [(level.var, level.extent) for level in nest.virtual]
        if stage.double_buffered and nest.scope is Scope.SHARED and alternates(nest):
            loops = refilling_loops(nest)
            copies.append((ravel([level.var for level in loops], [level.extent for level in loops]) % 2, 2))
        if stage.layouts and (stage.alignments or stage.storage_order):
            raise ScheduleError(f"stage '{stage.name}' has a transformed layout, so it can't be aligned or reordered")
        part = [extent for _, extent in box]
        shape = [*(extent for _, extent in copies), *laid_out(stage.layouts, part)]
        dimension = {axis: len(copies) + n for n, axis in enumerate(nest.op.axis)}
        alignments = {dimension.get(axis): alignment for axis, alignment in stage.alignments.items()}
        strides: list[Dim] = [0] * len(shape)
        stride: Dim = 1
        order = [dimension[axis] for axis in stage.storage_order] or range(len(copies), len(shape))
        for n in reversed([*range(len(copies)), *order]):
            if n in alignments:
                factor, offset = alignments[n]
                stride = round_up(stride - offset % factor, factor) + offset % factor
            strides[n] = as_dim(stride)
            stride = stride * shape[n]
        if self.gpu and nest.scope is Scope.LOCAL and not isinstance(as_dim(stride), int):
            raise ScheduleError(
                f"stage '{stage.name}' would keep {as_dim(stride)} elements in each thread, but on a GPU that must be "
                "a constant. Compute it at a loop further in, or give it the scope 'shared'"
            )
        buffer = Buffer(tensor.name, tensor.dtype, shape, strides, nest.scope)
        return Place(buffer, [first for first, _ in box], [index for index, _ in copies], stage.layouts, part)

    # Loops

    def _loops(self, nest: Nest, box: Box, inline: Callable[[Expr], Expr]) -> None:
        stage, op = nest.stage, nest.op
        body, reduction = list(op.body), principal_reduction(op.body)
        if reduction is not None:
            nest.reducer = reduction.reducer
            nest.totals = [Var("total", start.dtype, is_data=True) for start in nest.reducer.identity]
            body = replace_reduction(body, reduction, nest.totals)
        levels: dict[Axis, Level] = {}
        nest.guards = self._add_axes(nest, dict(zip(op.axis, box, strict=True)), levels, reducing=False)
        for axis in op.axis:
            nest.guards += self._unproven(nest.point[axis] >= 0, nest.point[axis] < as_index(axis.extent))
        if reduction is not None:
            self._add_reduction(nest, reduction, levels, inline)
        nest.levels = [self._level(Axis("root", 1), 1), *(levels[leaf] for leaf in stage.leaves)]
        nest.values = self._at_point(nest, body, inline)

    def _at_point(self, nest: Nest, values: Sequence[Expr], inline: Callable[[Expr], Expr]) -> list[Expr]:
        place = substituter(nest.point)
        return [place(inline(value)) for value in values]

    def _add_reduction(
        self, nest: Nest, reduction: Reduce, levels: dict[Axis, Level], inline: Callable[[Expr], Expr]
    ) -> None:
        """Where a range varies and its loops can't follow, they cover the longest, and a guard skips the rest."""
        ranges: dict[Axis, tuple[Expr, Dim]] = {}
        exact: dict[Axis, Expr] = {}
        moving: dict[Var, tuple[Dim, Dim]] = {var: (0, level.extent) for var, level in self.levels.items()}
        spans = Spans(self.analyzer, moving, self.levels.keys())
        for axis, bounds in zip(reduction.axes, reduction.ranges, strict=True):
            begin, extent = (self.analyzer.simplify(as_index(x)) for x in self._at_point(nest, bounds, inline))
            moving[axis], ranges[axis] = (begin, extent), (begin, as_dim(extent))
            if spans.is_invariant(extent):
                continue
            follows = self._can_follow(nest, axis, extent, levels)
            longest = None if follows and not self.gpu else spans.upper_bound(extent)
            if longest is not None and (not follows or self._placement.has_stages_inside(nest.stage)):
                ranges[axis], exact[axis] = (begin, longest), extent
            elif follows:
                ranges[axis] = (begin, if_then_else(all_of(*nest.guards), extent, 0))
            else:
                reason = f"its extent, {extent}, has no known bound. Keep its loops plain, and inside the spatial ones"
                raise nest.stage.refusal("schedule", axis, reason)
        nest.where = self._add_axes(nest, ranges, levels, reducing=True)
        place = substituter({axis: nest.point[axis] for axis in ranges})
        nest.where += [place(nest.point[axis] - ranges[axis][0] < extent) for axis, extent in exact.items()]
        *nest.sources, condition = self._at_point(nest, [*reduction.sources, reduction.condition], inline)
        nest.where.append(condition)

    def _can_follow(self, nest: Nest, axis: Axis, extent: Expr, levels: Mapping[Axis, Level]) -> bool:
        """Whether all that an extent depends on is known outside the axis's loops."""
        stage = nest.stage
        family = derived_from(axis, stage.relations)
        first = next(n for n, leaf in enumerate(stage.leaves) if leaf in family)
        later = [levels[leaf] for leaf in stage.leaves[first:] if leaf in levels]
        unknown = {level.var for level in later if not level.thread} | {*nest.op.reduce_axis}
        unknown.update(level.var for level in [*levels.values(), *nest.inherited] if level.thread == VIRTUAL)
        needed = extent.free_vars.union(*(guard.free_vars for guard in nest.guards))
        return needed.isdisjoint(unknown) and family.isdisjoint([*stage.threads, *stage.kinds])

    def _add_axes(
        self, nest: Nest, ranges: Mapping[Axis, tuple[Expr, Dim]], levels: dict[Axis, Level], *, reducing: bool
    ) -> list[Expr]:
        """Adds the spatial or the reduction loops, and gives the guards that their splits need."""
        stage = nest.stage
        relations = [relation for relation in stage.relations if relation.children[0].is_reduction == reducing]
        extents = extents_of(relations, {axis: extent for axis, (_, extent) in ranges.items()})
        leaves = [leaf for leaf in stage.leaves if leaf.is_reduction == reducing]
        levels.update((leaf, self._leaf(nest, leaf, extents[leaf])) for leaf in leaves)
        counters = {leaf: as_index(0) if levels[leaf].runs_once else levels[leaf].var for leaf in leaves}
        # Programs do pass one array as an input and as the result, so an argument's elements are computed only once.
        is_argument = any(tensor in self.arguments for tensor in stage.origin_op.outputs)
        positions, guards = positions_of(relations, extents, counters, once=is_argument)
        nest.point.update(positions)
        for axis, (begin, _) in ranges.items():
            earlier = {each: nest.point[each] for each in ranges if each in begin.free_vars}
            nest.point[axis] = self.analyzer.simplify(substituter(earlier)(begin) + positions[axis])
        return self._unproven(*guards)

    def _unproven(self, *conditions: Expr) -> list[Expr]:
        return [self.analyzer.simplify(each) for each in conditions if not self.analyzer.prove(each)]

    def _leaf(self, nest: Nest, leaf: Axis, extent: Dim) -> Level:
        stage = nest.stage
        kind, bound = stage.kinds.get(leaf, Loop.SERIAL), stage.threads.get(leaf)
        thread = "" if bound is None else VIRTUAL if bound.is_virtual else bound.tag
        if not isinstance(extent, int) and (kind in (Loop.UNROLLED, Loop.VECTORIZED) or thread == VIRTUAL):
            verb = "bind" if thread else "unroll" if kind is Loop.UNROLLED else "vectorize"
            reason = f"its extent, {extent}, is not a constant. Split it by a factor, and {verb} the inner part"
            raise stage.refusal(verb, leaf, reason)
        if stage.holds_fragments and "Idx" in thread:
            reason = "each warp holds fragments of its own. Bind the loops around it, in the stage that it lies in"
            raise stage.refusal("bind", leaf, reason)
        if "Idx" in thread and not self.gpu:
            raise stage.refusal("bind", leaf, f"a CPU has no {thread}. Use parallel(), or build for a GPU")
        if thread.startswith("blockIdx") and nest.kernel is not None:
            reason = f"it lies inside '{nest.kernel.stage.name}', so within one block. Use threadIdx, or compute_root()"
            raise stage.refusal("bind", leaf, reason)
        if self.map_threads and not (thread or leaf.is_reduction or nest.kernel) and kind is not Loop.VECTORIZED:
            mappable = (
                stage.tensorized is None or stage.leaves.index(leaf) < (stage.depth_of(stage.tensorized[0]) or 0) - 1
            )
            thread = AUTOMATIC if mappable and not self._placement.binds_threads(stage) else ""
        make = functools.partial(self._level, leaf, extent, Loop.SERIAL if self.gpu and kind is Loop.PARALLEL else kind)
        if "Idx" not in thread:
            return make(thread)
        # The stages of a kernel share a variable for an index, so that the parts that they read can be compared.
        return make(thread, self._threads.setdefault((nest.root, thread, extent), Var(thread, is_size=True)))

    def _level(
        self, axis: Axis, extent: Dim, kind: Loop = Loop.SERIAL, thread: str = "", var: Var | None = None
    ) -> Level:
        level = Level(axis, Var(axis.name, is_size=True) if var is None else var, extent, kind, thread)
        if level.var not in self.levels:
            self.levels[level.var] = level
            if not as_index(extent).is_data:
                self.analyzer.bind(level.var, extent)
        return level


def refilling_loops(nest: Nest) -> list[Level]:
    """The loops of its kernel that lie around a nest."""
    return [level for level in nest.path[len(nest.root.path) :] if level.is_loop]


def alternates(nest: Nest) -> bool:
    """Whether the times that a nest runs can be counted, so that it can use two copies of its storage in turn."""
    loops = refilling_loops(nest)
    variables = {level.var for level in nest.path}
    regular = (not as_index(x.extent).is_data and as_index(x.extent).free_vars.isdisjoint(variables) for x in loops)
    return bool(loops) and all(regular)
