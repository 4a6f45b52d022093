"""TVM's cost models, as programs pass them to a policy.

The generator ranks its own options, and the search learns from the trials that it is given. So they all search alike.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

from tilewright.files import atomic_write
from tilewright.tuning import log
from tvm.auto_scheduler.measure import MeasureInput, MeasureResult
from tvm.auto_scheduler.measure_record import read_log


class CostModel:
    """All that it knows is its `records`, which a search doesn't measure again."""

    def __init__(self) -> None:
        self.records: list[log.Record] = []

    def update(self, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]) -> None:
        self.records += [each.record(result) for each, result in zip(inputs, results, strict=True)]


class RandomModel(CostModel):
    pass


class XGBModel(CostModel):
    def __init__(
        self,
        verbose_eval: int = 25,
        num_warmup_sample: int = 100,
        seed: int | None = None,
        model_file: str | None = None,
        adaptive_training: bool = False,
    ) -> None:
        super().__init__()

    def update_from_file(self, file_name: str | os.PathLike[str], n_lines: int | None = None) -> None:
        self.records += read_log(file_name)[:n_lines]

    def save(self, file_name: str | os.PathLike[str]) -> None:
        """As a log."""
        with atomic_write(file_name) as file:
            file.write("".join(log.encode(record) + "\n" for record in self.records).encode())

    def load(self, file_name: str | os.PathLike[str]) -> None:
        self.records = log.read(file_name)
