"""Schedules and their stages."""

from __future__ import annotations

from typing import Any

from tilewright import te
from tilewright.te import schedule
from tvm._views import View, classic, native


class Stage(View, of=te.Stage):
    forwarded = (
        *("bind", "compute_at", "compute_inline", "compute_root", "double_buffer", "env_threads", "fuse", "is_output"),
        *("op", "origin_op", "parallel", "pragma", "prefetch", "reorder", "scope", "set_scope", "set_store_predicate"),
        *("split", "storage_align", "tensorize", "tile", "unroll", "vectorize"),
    )

    @property
    def leaf_iter_vars(self) -> list[Any]:
        return classic(self.native.leaves)


class Group(View, of=schedule.Group):
    forwarded = ("compute_at", "compute_root")


class Schedule(View, of=te.Schedule):
    forwarded = ("cache_read", "cache_write", "create_group", "outputs", "rfactor", "stages")

    def __getitem__(self, k: Any) -> Stage:
        return Stage(self.native[native(k)])

    def __contains__(self, k: Any) -> bool:
        return native(k) in self.native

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


AutoInlineElemWise = AutoInlineInjective
