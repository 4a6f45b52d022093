"""The instructions that compute launches: as a job for the CPU's thread pool, or as words for a GPU's caller."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from tilewright.runtime.cpu import layout as pool
from tilewright.runtime.driver import layout
from tilewright.runtime.driver.assembler import Assembler
from tilewright.runtime.driver.bytecode import Fault, Launches, Timed
from tilewright.runtime.driver.exits import ExitWriter
from tilewright.runtime.driver.layout import ADDRESS, NBYTES, Op
from tilewright.runtime.driver.tensors import Tensors
from tilewright.runtime.plan import Kernel, Launch, Plan, Pointer

_PAGE = 4096


class LaunchWriter:
    def __init__(self, asm: Assembler, tensors: Tensors, exits: ExitWriter, plan: Plan) -> None:
        self._asm, self._tensors, self._exits, self._plan = asm, tensors, exits, plan
        self.functions: dict[int, int] = {}
        """By kernel, the word with its address."""
        self._scratch = tensors.growing("cpu")

    def launch(self, launches: Iterable[tuple[int, Launch]]) -> None:
        """Each with the number of its step."""
        for device, run in itertools.groupby(launches, lambda each: self._plan.kernels[each[1].kernel].device):
            if device == "cpu":
                self._cpu_job(list(run))
            else:
                self._gpu_job(device, list(run))

    def _cpu_job(self, launches: Sequence[tuple[int, Launch]]) -> None:
        asm, faults = self._asm, []
        job, table, scratch = asm.reserve(pool.JOB_WORDS), asm.reserve(len(launches) * pool.LAUNCH_WORDS), asm.zero
        for number, (step, launch) in enumerate(launches):
            kernel, row = self._plan.kernels[launch.kernel], table + number * pool.LAUNCH_WORDS
            tasks, nbytes = self._extents(kernel, launch)
            scratch = asm.apply(Op.MAX, scratch, asm.select(tasks, nbytes, asm.zero))
            fault = asm.reserve(1 + len(launch.arguments))
            for slot, argument in enumerate(launch.arguments, fault + 1):
                if isinstance(argument, Pointer):
                    asm.fill(slot, self._tensors[argument.storage] + ADDRESS, asm.size(argument.offset))
                else:
                    asm.fill(slot, asm.size(argument))
            asm.fill(row + pool.LAUNCH_FUNCTION, self._function(launch.kernel))
            asm.fill(row + pool.LAUNCH_ARGUMENTS, layout.SELF, asm.number(8 * fault))
            asm.fill(row + pool.LAUNCH_TASKS, tasks)
            if kernel.checks_indices:
                asm.move(fault, asm.zero)
                faults.append(Fault(step, launch, fault))
        stride = asm.aligned(scratch, _PAGE)
        if stride != asm.zero:
            self._tensors.renew(self._scratch, asm.apply(Op.MUL, stride, layout.THREADS))
            asm.fill(job + pool.JOB_SCRATCH, self._scratch + ADDRESS)
        asm.fill(job + pool.JOB_SCRATCH_STRIDE, stride)
        asm.fill(job + pool.JOB_LAUNCHES, layout.SELF, asm.number(8 * table))
        asm.fill(job + pool.JOB_COUNT, asm.number(len(launches)))
        asm.fill(job + pool.JOB_TIMES, layout.TIMES)
        asm.emit(Op.RUN, job)
        for each in faults:
            self._exits.exit_if(each.word, each)
        self._exits.exit_if(layout.TIMES, Timed(tuple(step for step, _ in launches)))

    def _gpu_job(self, device: str, launches: Sequence[tuple[int, Launch]]) -> None:
        asm, tensors = self._asm, self._tensors
        storages = {
            x.storage: tensors[x.storage] for _, each in launches for x in each.arguments if isinstance(x, Pointer)
        }
        temporaries = tuple(filter(tensors.is_temporary, storages))
        values = [storages[storage] + field for storage in temporaries for field in (ADDRESS, NBYTES)]
        for _, launch in launches:
            values += self._extents(self._plan.kernels[launch.kernel], launch)
            values += [asm.size(x.offset if isinstance(x, Pointer) else x) for x in launch.arguments]
        first = asm.reserve(len(values))
        for slot, value in enumerate(values, first):
            asm.fill(slot, value)
        moving = tuple(filter(tensors.is_moving, storages))
        self._exits.exit(Launches(device, tuple(launches), range(first, first + len(values)), temporaries, moving))

    def _extents(self, kernel: Kernel, launch: Launch) -> list[int]:
        """Its grid, its block, and its scratch or shared bytes."""
        numbers = {str(n): self._asm.size(x) for n, x in enumerate(launch.arguments) if not isinstance(x, Pointer)}
        return [self._asm.extent(size, numbers) for size in (*kernel.grid, *kernel.block, kernel.scratch_bytes)]

    def _function(self, kernel: int) -> int:
        if kernel not in self.functions:
            self.functions[kernel] = self._asm.reserve()
            self._asm.fixed.add(self.functions[kernel])
        return self.functions[kernel]
