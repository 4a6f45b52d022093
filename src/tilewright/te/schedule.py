"""A schedule: a stage for each operation, and the transformations that add stages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilewright.ir import Expr, all_of, as_dim, as_index, if_then_else, simplify
from tilewright.ir.traverse import map_expressions, rewriter, substituter
from tilewright.te.external import ExternOp
from tilewright.te.layout import Layout
from tilewright.te.recurrence import ScanOp
from tilewright.te.reduction import principal_reduction, reduce, replace_reduction
from tilewright.te.relations import extents_of, positions_of
from tilewright.te.serial import has_reductions
from tilewright.te.stage import ScheduleError, Stage, list_axes
from tilewright.te.tensor import Axis, ComputeOp, Operation, Read, Tensor, operations


class Schedule:
    def __init__(self, outputs: Sequence[Operation]) -> None:
        self.outputs = tuple(outputs)
        self.stages = [Stage(op, is_output=op in outputs) for op in operations(op.outputs[0] for op in outputs)]
        """Producers first."""
        self._stage_of = {stage.op: stage for stage in self.stages}

    def __contains__(self, key: Any) -> bool:
        return (key.op if isinstance(key, Tensor) else key) in self._stage_of

    def __getitem__(self, key: Tensor | Operation) -> Stage:
        if not isinstance(key, Tensor | Operation) or key not in self:
            names = ", ".join(f"'{stage.name}'" for stage in self.stages)
            raise ScheduleError(f"{getattr(key, 'name', key)!r} is not in this schedule, whose stages are {names}")
        return self._stage_of[key.op if isinstance(key, Tensor) else key]

    def snapshot(self) -> Schedule:
        """A copy that later changes to this schedule don't reach."""
        twins = {stage: Stage(stage.op) for stage in self.stages}
        for stage, twin in twins.items():
            vars(twin).update({k: v.copy() if isinstance(v, list | dict) else v for k, v in vars(stage).items()})
            if stage.attachment:
                parent, axis = stage.attachment
                twin.attachment = twins.get(parent, parent), axis
        result = Schedule(self.outputs)
        result.stages = list(twins.values())
        result._stage_of = {op: twins[stage] for op, stage in self._stage_of.items()}
        return result

    def original(self, tensor: Tensor) -> Tensor:
        """The tensor by which other stages know this one."""
        return self[tensor].origin_op.outputs[tensor.value_index] if tensor in self else tensor

    def layouts(self, tensor: Tensor) -> Sequence[Layout]:
        return self[tensor].layouts if tensor in self else ()

    def cache_read(self, tensor: Tensor, scope: str, readers: Any) -> Tensor:
        """A copy of `tensor` in that scope, which the readers use in its place."""
        source, stages = self[tensor], [self[reader] for reader in _as_list(readers)]
        tensor = self.original(tensor)
        for stage in stages:
            if isinstance(stage.op, ScanOp) or tensor not in stage.op.input_tensors:
                users = [each.name for each in self.stages if tensor in each.op.input_tensors]
                raise ScheduleError(f"can't cache '{tensor.name}' for '{stage.name}': its readers are {users}")
        axes = [Axis(f"ax{n}", size) for n, size in enumerate(tensor.shape)]
        copy = ComputeOp(f"{tensor.name}.{scope}", axes, [tensor[axes]])
        cached = self._insert(copy, self.stages.index(source) + 1, scope).op.outputs[0]
        switch = rewriter(
            lambda node: cached[node.operands] if isinstance(node, Read) and node.tensor is tensor else node
        )
        for stage in stages:
            op = stage.op
            if isinstance(op, ExternOp):
                inputs = [cached if each is tensor else each for each in op.inputs]
                self._redefine(stage, ExternOp(op.name, inputs, op.in_buffers, op.out_buffers, op.body))
            elif isinstance(op, ComputeOp):
                self._redefine(stage, ComputeOp(op.name, op.axis, list(map(switch, op.body)), op.requires))
        return cached

    def cache_write(self, tensor: Tensor | Sequence[Tensor], scope: str) -> Any:
        """Tensors in that scope that take over the computation, with its reduction loops. The stage becomes a copy."""
        stage = self[_as_list(tensor)[0]]
        op = stage.require_compute("cache the writes of")
        axes = [Axis(f"{axis.name}.c", axis.extent, dtype=axis.dtype) for axis in op.axis]
        body = list(map(substituter(dict(zip(op.axis, axes, strict=True))), op.body))
        cache = self._insert(ComputeOp(f"{op.name}.{scope}", axes, body), self.stages.index(stage), scope)
        moved = [leaf for leaf in stage.leaves if leaf.is_reduction]
        cache.leaves = [*axes, *moved]
        cache.relations = [relation for relation in stage.relations if relation.children[0].is_reduction]
        self._hand_over(stage, cache, {leaf: leaf for leaf in moved})
        self._redefine(stage, ComputeOp(op.name, op.axis, [each[op.axis] for each in cache.op.outputs], op.requires))
        outputs = cache.op.outputs
        return outputs[tensor.value_index] if isinstance(tensor, Tensor) else list(outputs)

    def rfactor(self, tensor: Tensor, axis: Axis, factor_axis: int = 0) -> Any:
        """The partial results for each value of a reduction loop, which becomes their spatial axis `factor_axis`.

        The stage is left to reduce those, over `s[tensor].op.reduce_axis[0]`.
        """
        stage = self[tensor]
        op = stage.require_compute("rfactor")
        stage.position("rfactor", axis)
        loops = [leaf for leaf in stage.leaves if leaf.is_reduction]
        reduction = principal_reduction(op.body)
        if reduction is None or not axis.is_reduction:
            raise stage.refusal("rfactor", axis, f"it is a spatial axis. The reduction loops are {list_axes(loops)}")
        stage.require_regroupable("rfactor", axis)
        if not -len(op.axis) - 1 <= factor_axis <= len(op.axis):
            raise stage.refusal("rfactor", axis, f"factor_axis must be from 0 to {len(op.axis)}, not {factor_axis}")

        spatial = [Axis(each.name, each.extent, dtype=each.dtype) for each in op.axis]
        rename = substituter(dict(zip(op.axis, spatial, strict=True)))
        ranges = {
            k: (rename(begin), rename(size)) for k, (begin, size) in zip(reduction.axes, reduction.ranges, strict=True)
        }
        relations = [relation for relation in stage.relations if relation.children[0].is_reduction]
        extents = extents_of(relations, {k: as_dim(size) for k, (_, size) in ranges.items()})
        varying = as_index(extents[axis]).is_data or not as_index(extents[axis]).free_vars.isdisjoint(
            [*spatial, *ranges]
        )
        if varying or any(not bound.free_vars.isdisjoint(ranges) for pair in ranges.values() for bound in pair):
            raise stage.refusal("rfactor", axis, "its extent varies. Split it by a factor, and rfactor the inner part")
        fresh = {k: Axis(k.name, extents[k], is_reduction=k is not axis, dtype=k.dtype) for k in loops}
        positions, guards = positions_of(relations, extents, {k: as_index(new) for k, new in fresh.items()})
        place = substituter(
            {
                **dict(zip(op.axis, spatial, strict=True)),
                **{k: begin + positions[k] for k, (begin, _) in ranges.items()},
            }
        )
        in_range = simplify(all_of(*guards))
        where = place(reduction.condition)
        condition = if_then_else(in_range, where, False) if where.is_data else in_range & where
        others = {k: new for k, new in fresh.items() if k is not axis}
        body = reduce(reduction.reducer, list(map(place, reduction.sources)), list(others.values()), condition)
        position = factor_axis % (len(op.axis) + 1)
        spatial.insert(position, fresh[axis])
        partial = self._insert(ComputeOp(f"{op.name}.rf", spatial, body), self.stages.index(stage))

        across = Axis(f"{axis.name}.v", extents[axis], is_reduction=True, dtype=axis.dtype)
        indices = [*op.axis[:position], across, *op.axis[position:]]
        results = reduce(reduction.reducer, [each[indices] for each in partial.op.outputs], across)
        if axis in stage.threads:
            stage.threads[across] = stage.threads.pop(axis)
        self._hand_over(stage, partial, fresh)
        stage.leaves.append(across)
        self._redefine(stage, ComputeOp(op.name, op.axis, replace_reduction(op.body, reduction, results), op.requires))
        return partial.op.outputs[0] if len(body) == 1 else list(partial.op.outputs)

    def create_group(self, outputs: Any, inputs: Any, include_inputs: bool = False) -> Group:
        """The stages between `inputs` and `outputs`, to be placed together."""
        sources = {self[tensor] for tensor in _as_list(inputs)}
        downstream, needed = set(sources), {self[tensor] for tensor in _as_list(outputs)}
        for stage in self.stages:
            if any(self[tensor] in downstream for tensor in stage.op.input_tensors):
                downstream.add(stage)
        for stage in reversed(self.stages):
            if stage in needed and stage not in sources:
                needed.update(self[tensor] for tensor in stage.op.input_tensors)
        members = (needed & downstream) - (set() if include_inputs else sources)
        return Group([stage for stage in self.stages if stage in members and isinstance(stage.op, ComputeOp)])

    def _insert(self, op: ComputeOp, position: int, scope: str = "") -> Stage:
        stage = Stage(op)
        stage.set_scope(scope)
        self.stages.insert(position, stage)
        self._stage_of[op] = stage
        return stage

    def _redefine(self, stage: Stage, op: Operation) -> None:
        op.tag, op.attrs = stage.op.tag, stage.op.attrs
        stage.op, self._stage_of[op] = op, stage

    def _hand_over(self, stage: Stage, heir: Stage, loops: dict[Axis, Axis]) -> None:
        """Takes the reduction loops from `stage`. What was said of those in `loops` now holds for the heir's."""
        for old, new in loops.items():
            if old in stage.kinds:
                heir.kinds[new] = stage.kinds.pop(old)
            if old in stage.threads:
                heir.threads[new] = stage.threads.pop(old)
            for other in self.stages:
                if other.attachment == (stage, old):
                    other.attachment = heir, new
        stage.leaves = [leaf for leaf in stage.leaves if not leaf.is_reduction]
        stage.relations = [relation for relation in stage.relations if not relation.children[0].is_reduction]


class Group:
    """Stages that move together. Those that are inlined, or that lie inside another member, stay as they are."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = tuple(stages)

    def compute_at(self, parent: Stage, scope: Axis) -> None:
        for stage in self._outermost():
            stage.compute_at(parent, scope)

    def compute_root(self) -> None:
        for stage in self._outermost():
            stage.compute_root()

    def _outermost(self) -> list[Stage]:
        return [s for s in self.stages if not (s.inlined or (s.attachment and s.attachment[0] in self.stages))]


def create_schedule(outputs: Any) -> Schedule:
    """The default schedule of some tensors or operations: each stage is computed whole, in plain loops."""
    ops = [each.op if isinstance(each, Tensor) else each for each in _as_list(outputs)]
    if not ops or not all(isinstance(op, Operation) for op in ops):
        raise ScheduleError(f"create_schedule takes a tensor, an operation or a list of them, not {outputs!r}")
    return Schedule(ops)


def inline_injective(schedule: Schedule) -> None:
    """Inlines each stage that has no reduction, and that nothing needs in memory."""
    stored = {t.op for s in schedule.stages if isinstance(s.op, ScanOp | ExternOp) for t in s.op.input_tensors}
    for stage in schedule.stages:
        untouched = not (stage.is_output or stage.relations or stage.attachment or stage.origin_op in stored)
        op = stage.op
        if untouched and isinstance(op, ComputeOp) and not any(map(has_reductions, op.body)):
            stage.compute_inline()


def rewritten(schedule: Schedule, change: Callable[[Expr], Expr]) -> Schedule:
    """A copy whose stages compute `change` of each of their expressions."""
    result = schedule.snapshot()
    for stage in result.stages:
        op = stage.op
        if isinstance(op, ComputeOp):
            body = list(map(change, op.body))
            if any(new is not old for new, old in zip(body, op.body, strict=True)):
                result._redefine(stage, ComputeOp(op.name, op.axis, body, op.requires))
        elif isinstance(op, ExternOp):
            block = map_expressions(op.body, change)
            result._redefine(stage, ExternOp(op.name, op.inputs, op.in_buffers, op.out_buffers, block))
        if stage.tensorized:
            axis, intrinsic = stage.tensorized
            parts = intrinsic.body, intrinsic.reset, intrinsic.update
            whole, reset, update = (part and map_expressions(part, change) for part in parts)
            stage.tensorized = axis, replace(intrinsic, body=whole, reset=reset, update=update)
    return result


def _as_list(things: Any) -> list[Any]:
    return list(things) if isinstance(things, tuple | list) else [things]
