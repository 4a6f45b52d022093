"""Fits a CPU job to new sizes with a few array operations, since a decoder meets new sizes at every token."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.runtime.cpu.program import CpuJob
from tilewright.runtime.device import Memory
from tilewright.runtime.plan import Kernel, Launch, Pointer
from tilewright.runtime.sizes import Formulas, Size, substitute_size


class Resizer:
    """Each word of a job's arguments is one of a few formulas, plus the address of a storage if it is a pointer."""

    def __init__(self, launches: Sequence[Launch], kernels: Sequence[Kernel]) -> None:
        self._formulas = Formulas()
        words: list[Pointer | Size] = []
        tasks, scratch = [], []
        for launch in launches:
            words += (0, *launch.arguments)
            numbers = {str(n): x for n, x in enumerate(launch.arguments) if not isinstance(x, Pointer)}
            tasks.append(self._formulas.add(substitute_size(kernels[launch.kernel].grid[0], numbers)))
            scratch.append(self._formulas.add(substitute_size(kernels[launch.kernel].scratch_bytes, numbers)))
        self._sizes = np.array([self._formulas.add(x.offset if isinstance(x, Pointer) else x) for x in words])
        self._storages = np.array([x.storage if isinstance(x, Pointer) else -1 for x in words])
        self._tasks, self._scratch = np.array(tasks), np.array(scratch)

    def resize(self, job: CpuJob, symbols: Mapping[str, int], memories: Sequence[Memory]) -> CpuJob | None:
        """None if some size is beyond 64 bits."""
        try:
            values = np.array(self._formulas.evaluate(symbols), np.int64)
        except OverflowError:
            return None
        addresses = np.array([*[memory.address for memory in memories], 0], np.int64)
        tasks = np.maximum(values[self._tasks], 0)
        scratch_bytes = int(values[self._scratch].max(where=tasks > 0, initial=0))
        return job.with_arguments(addresses[self._storages] + values[self._sizes], tasks, scratch_bytes)
