"""Applies a log to the models that are built inside a `with`."""

from __future__ import annotations

import os
from collections.abc import Iterable

from tilewright.tuning.log import Record
from tvm import autotvm
from tvm.auto_scheduler.measure_record import Pair, Path, read_log
from tvm.autotvm import DispatchContext as DispatchContext
from tvm.autotvm import FallbackContext as FallbackContext
from tvm.autotvm.task.dispatcher import records_in


class ApplyHistoryBest(autotvm.ApplyHistoryBest):
    """A kernel with no record keeps its default, so `include_compatible` changes nothing."""

    def __init__(
        self,
        records: Path | Iterable[Path | Pair] | None,
        n_lines: int | None = None,
        include_compatible: bool = False,
    ) -> None:
        super().__init__(None)
        if records is not None:
            self.load(records, n_lines)

    def load(self, records: Path | Iterable[Path | Pair], n_lines: int | None = None) -> None:
        read: list[Record] = []
        for source in [records] if isinstance(records, str | os.PathLike) else records:
            read += read_log(source) if isinstance(source, str | os.PathLike) else records_in(source)
        super().load(read[:n_lines])


class ApplyHistoryBestOrSample(ApplyHistoryBest):
    """Nothing is sampled, since every kernel has a default that its cost model chose."""

    def __init__(
        self,
        records: Path | Iterable[Path | Pair] | None,
        sample_simple_workloads: bool = False,
        cost_model_file: str | None = None,
        num_measure: int = -1,
    ) -> None:
        super().__init__(records)
