"""Schedules and their stages."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright import te
from tilewright.ir import Loop
from tilewright.te import relations, schedule
from tilewright.te.tensor import Axis
from tvm._scopes import Scope, innermost
from tvm._views import Object, View, classic, native, size_expr
from tvm.error import InvalidValue
from tvm.tir.expr import IterVar, PrimExpr

AXIS_SEPARATOR = "axis_separator"
_ITER_TYPES = {
    Loop.UNROLLED: IterVar.Unrolled,
    Loop.VECTORIZED: IterVar.Vectorized,
    Loop.PARALLEL: IterVar.Parallelized,
}
_AT_ROOT, _INLINED, _IN_A_LOOP = 1, 2, 4


class Split(View, of=relations.Split):
    forwarded = ("inner", "outer", "parent")
    factor = property(lambda self: None if self.native.counts_parts else size_expr(self.native.count))
    nparts = property(lambda self: size_expr(self.native.count) if self.native.counts_parts else None)


class Fuse(View, of=relations.Fuse):
    """One for each call of `fuse`, however many axes lie between `outer` and `inner`."""

    forwarded = ("fused",)
    outer = property(lambda self: classic(self.native.parents[0]))
    inner = property(lambda self: classic(self.native.parents[-1]))


@dataclass(frozen=True)
class IterVarAttr:
    iter_type: int
    bind_thread: IterVar | None
    tensor_intrin: object
    pragma_keys: list[str]
    pragma_values: list[object]


class Stage(View, of=te.Stage):
    forwarded = (
        *("bind", "compute_at", "compute_inline", "compute_root", "double_buffer", "env_threads", "fuse", "is_output"),
        *("op", "origin_op", "parallel", "pragma", "prefetch", "reorder", "scope", "set_scope", "set_store_predicate"),
        *("reorder_storage", "split", "storage_align", "tensorize", "tile", "unroll", "vectorize"),
    )

    def transform_layout(self, mapping_function: Callable[..., Any]) -> list[IterVar] | None:
        """Memory has one axis on all our devices, so separators are only recorded."""
        separators: list[int] = []

        def mapping(*indices: Any) -> list[Any]:
            try:
                inspect.signature(mapping_function).bind(*indices)
            except TypeError:
                raise InvalidValue(f"the layout of '{self.native.name}' must take {len(indices)} indices") from None
            results: list[Any] = []
            for result in mapping_function(*map(PrimExpr, indices)):
                if isinstance(result, str) and result == AXIS_SEPARATOR:
                    separators.append(len(results))
                else:
                    results.append(native(result))
            return results

        loops = self.native.transform_layout(mapping)
        self.native.axis_separators = separators
        return classic(loops)

    layout_transforms = property(lambda self: list(self.native.layouts))
    axis_separators = property(lambda self: list(getattr(self.native, "axis_separators", [])))

    def rolling_buffer(self) -> None:
        """A mark for a TensorIR pass that `tvm.build` doesn't run, so the stage keeps the part that its loop reads."""
        if self.native.is_output:
            raise InvalidValue(f"'{self.native.name}' is an output, so all of it is kept")

    @property
    def leaf_iter_vars(self) -> list[Any]:
        return classic(self.native.leaves)

    @property
    def all_iter_vars(self) -> list[IterVar]:
        made = [axis for relation in self.native.relations for axis in relation.children]
        return classic([*te.Stage(self.native.op).leaves, *made])

    relations = property(lambda self: classic(self.native.relations))
    attach_stage = property(lambda self: self.native.attachment and Stage(self.native.attachment[0]))
    attach_ivar = property(lambda self: self.native.attachment and IterVar(self.native.attachment[1]))

    @property
    def attach_type(self) -> int:
        if self.native.inlined:
            return _INLINED
        return _IN_A_LOOP if self.native.attachment else _AT_ROOT

    @property
    def group(self) -> Group | None:
        return classic(getattr(self.native, "group", None))

    num_child_stages = 0

    @property
    def iter_var_attrs(self) -> dict[IterVar, IterVarAttr]:
        stage = self.native
        tensorized = dict([stage.tensorized] if stage.tensorized else [])

        def described(axis: Axis) -> IterVarAttr:
            kind = IterVar.Tensorized if axis in tensorized else _ITER_TYPES.get(stage.kinds.get(axis), IterVar.DataPar)
            pragmas = {key: value for each, key, value in stage.pragmas if each is axis}
            thread, intrinsic = classic([stage.threads.get(axis), tensorized.get(axis)])
            return IterVarAttr(kind, thread, intrinsic, list(pragmas), list(pragmas.values()))

        marked = [*stage.kinds, *stage.threads, *tensorized, *(axis for axis, _, _ in stage.pragmas)]
        return {IterVar(axis): described(axis) for axis in marked}


class Group(View, of=schedule.Group):
    forwarded = ("compute_at", "compute_root")
    num_child_stages = property(lambda self: len(self.native.stages))


class Schedule(View, of=te.Schedule):
    forwarded = ("cache_read", "cache_write", "outputs", "rfactor", "stages")

    def __getitem__(self, k: Any) -> Stage:
        return Stage(self.native[native(k)])

    def __contains__(self, k: Any) -> bool:
        return native(k) in self.native

    def create_group(self, outputs: Any, inputs: Any, include_inputs: bool = False) -> Group:
        group = self.native.create_group(native(outputs), native(inputs), include_inputs)
        for stage in group.stages:
            stage.group = group
        return Group(group)

    @property
    def groups(self) -> list[Group]:
        return list(dict.fromkeys(stage.group for stage in self.stages if stage.group))

    @property
    def stage_map(self) -> dict[Any, Stage]:
        return {stage.origin_op: stage for stage in self.stages}

    def normalize(self) -> Schedule:
        """Lowering does this for itself."""
        return self


def create_schedule(ops: Any) -> Schedule:
    return Schedule(te.create_schedule(native(ops)))


def AutoInlineInjective(sch: Schedule) -> None:
    schedule.inline_injective(sch.native)


AutoInlineElemWise = AutoInlineBroadcast = AutoInlineInjective


class SpecializedCondition(Scope, Object):
    """An operator's implementations that are added inside it serve only where all its clauses hold."""

    def __init__(self, conditions: PrimExpr | Sequence[PrimExpr]) -> None:
        self.clauses = list(conditions) if isinstance(conditions, Sequence) else [conditions]

    @staticmethod
    def current() -> SpecializedCondition | None:
        return innermost(SpecializedCondition)
