"""Fits a job to new sizes far sooner than it can be made, since a decoder meets new sizes at every token."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tilewright.runtime.cpu.program import CpuJob
from tilewright.runtime.device import Argument, Job, Memory
from tilewright.runtime.gpu.launches import Geometry, GpuJob
from tilewright.runtime.plan import Kernel, Launch, Pointer
from tilewright.runtime.sizes import Formulas, Size, substitute_size

_NO_STORAGE = -1


class Resizer:
    """Each argument and extent of a job is one of a few formulas. A pointer adds the address of a storage.

    `watched` are the launches and positions of the pointers whose offsets the caller wants.
    """

    def __init__(
        self, launches: Sequence[Launch], kernels: Sequence[Kernel], watched: Sequence[tuple[int, int]]
    ) -> None:
        self._formulas = Formulas()
        self._arguments = [list(map(self._add, launch.arguments)) for launch in launches]
        self._extents = [self._add_extents(launch, kernels[launch.kernel]) for launch in launches]
        self._watched = [self._arguments[launch][position][1] for launch, position in watched]
        # As a CPU's job has them, with a spare word before each launch's arguments.
        self._words = np.array([word for each in self._arguments for word in (self._add(0), *each)]).T.copy()
        self._tasks, self._scratch = (np.array([each[at] for each in self._extents]) for at in (0, -1))

    def _add(self, argument: Pointer | Size) -> tuple[int, int]:
        """Its storage and its formula."""
        if isinstance(argument, Pointer):
            return argument.storage, self._formulas.add(argument.offset)
        return _NO_STORAGE, self._formulas.add(argument)

    def _add_extents(self, launch: Launch, kernel: Kernel) -> list[int]:
        numbers = {str(n): x for n, x in enumerate(launch.arguments) if not isinstance(x, Pointer)}
        sizes = (*kernel.grid, *kernel.block, kernel.scratch_bytes)
        return [self._formulas.add(substitute_size(size, numbers)) for size in sizes]

    def resize(self, job: Job, symbols: Mapping[str, int], memories: Sequence[Memory]) -> tuple[Job, list[int]] | None:
        """The new job and the watched offsets. None if a CPU's has some size beyond 64 bits."""
        values = self._formulas.evaluate(symbols)
        offsets = [values[formula] for formula in self._watched]
        if isinstance(job, GpuJob):
            return job.with_launches(self._on_gpu(values, memories)), offsets
        assert isinstance(job, CpuJob)
        try:
            return self._on_cpu(job, np.array(values, np.int64), memories), offsets
        except OverflowError:
            return None

    def _on_cpu(self, job: CpuJob, values: np.ndarray, memories: Sequence[Memory]) -> CpuJob:
        storages, formulas = self._words
        addresses = np.array([*[memory.address for memory in memories], 0], np.int64)
        tasks = np.maximum(values[self._tasks], 0)
        scratch_bytes = int(values[self._scratch].max(where=tasks > 0, initial=0))
        return job.with_arguments(addresses[storages] + values[formulas], tasks, scratch_bytes)

    def _on_gpu(self, values: list[int], memories: Sequence[Memory]) -> Iterator[tuple[Geometry, list[Argument]]]:
        for formulas, arguments in zip(self._extents, self._arguments, strict=True):
            extents = tuple([values[formula] for formula in formulas])
            yield (
                Geometry(extents[:3], extents[3:6], extents[6]),
                [
                    values[n] if at == _NO_STORAGE else memories[at].view(values[n]) if values[n] else memories[at]
                    for at, n in arguments
                ],
            )
