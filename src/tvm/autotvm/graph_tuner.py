"""From the trials of a model's kernels to one choice for each.

TVM's graph tuners weigh each schedule against the changes of layout that it needs. Here all candidates of a kernel read
and write the same layouts, so the best for the graph is the best of each kernel.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence

from tilewright.files import atomic_write
from tilewright.tuning import log
from tilewright.tuning.history import History, hardware
from tilewright.tuning.ledger import TASK_NAMES, deciding_records
from tvm.autotvm.measure import MeasureInput, MeasureResult
from tvm.autotvm.record import as_pair
from tvm.autotvm.task.dispatcher import records_in
from tvm.error import InvalidValue, TVMError
from tvm.ir import IRModule
from tvm.relay import Function
from tvm.target import Target


class BaseGraphTuner:
    """Records name their kernels, so of the arguments only `records` and `target` change the result."""

    def __init__(
        self,
        graph: Function | IRModule,
        input_shapes: Mapping[str, Sequence[int]],
        records: object,
        target_ops: Sequence[object],
        target: Target | str,
        max_sch_num: int = 20,
        dtype: str = "float32",
        verbose: bool = True,
        log_file: str = "graph_tuner.log",
        log_level: int = logging.DEBUG,
        name: str = "graph_tuner",
    ) -> None:
        if not isinstance(graph, Function | IRModule):
            raise InvalidValue(f"a graph tuner takes a Relay function or module, not a {type(graph).__name__}")
        device = hardware(str(Target(target))).device
        self._records = [record for record in records_in(records) if hardware(record.target).device == device]
        self._best: list[log.Record] | None = None

    @property
    def layout_transform_perf_records(self) -> dict[object, object]:
        return {}

    def benchmark_layout_transform(self, *args: object, **options: object) -> None:
        """There are none to measure."""

    def run(self, **options: object) -> None:
        templates = History(record for record in self._records if record.workload[0] not in TASK_NAMES)
        self._best = [*deciding_records(self._records), *templates.records()]

    def get_optimal_records(self) -> list[tuple[MeasureInput, MeasureResult]]:
        return list(map(as_pair, self._chosen()))

    def write_opt_sch2record_file(self, record_file: str | os.PathLike[str] = "graph_opt_schedule.log") -> None:
        text = "".join(log.encode(record) + "\n" for record in self._chosen())
        with atomic_write(record_file) as file:
            file.write(text.encode())

    def _chosen(self) -> list[log.Record]:
        if self._best is None:
            raise TVMError("the graph tuner has chosen nothing yet; call its run() first")
        return self._best


class DPTuner(BaseGraphTuner):
    pass


class PBQPTuner(BaseGraphTuner):
    pass
