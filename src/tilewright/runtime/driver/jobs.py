"""A GPU's launches, gathered into jobs. A job is made once for all the runs whose launches have the same values."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.errors import Error
from tilewright.runtime.device import Argument, Call, Download, Geometry, Job, Memory, StrayAccess
from tilewright.runtime.driver.bytecode import Bytecode, Launches
from tilewright.runtime.driver.memories import Memories
from tilewright.runtime.loaded import LoadedPlan
from tilewright.runtime.plan import Pointer, Step

_JOBS_REMEMBERED = 64
_Visit: TypeAlias = tuple[int, bytes]
"""The number of an exit, and the values of its words."""
_Use: TypeAlias = tuple[int, int, int]
"""A pointer into a storage: the launch, the argument's position, and the offset."""


@dataclass(frozen=True)
class Recording:
    """A job, with the number and the record of each launch's step."""

    job: Job
    steps: Sequence[tuple[int, Step]]
    moving: Sequence[int]
    """The storages whose memory each run is given."""
    uses: Sequence[Sequence[_Use]]
    """For each of those."""
    pointed: list[weakref.ref[Memory] | None]
    """What each was given last. A session's caches are the same at every token."""

    def point(self, moving: Sequence[Memory]) -> None:
        for place, memory in enumerate(moving):
            last = self.pointed[place]
            if last is None or last() is not memory:
                self.pointed[place] = None  # in case one of its uses refuses it
                for launch, position, offset in self.uses[place]:
                    self.job.point(launch, position, memory.view(offset) if offset else memory)
                self.pointed[place] = weakref.ref(memory)

    def run(self, moving: Sequence[Memory], results: Sequence[Download]) -> None:
        """The work may still be under way when this returns."""
        self.point(moving)
        self._check(self.job.run, results)

    def start(self, moving: Sequence[Memory], results: Sequence[Download]) -> Callable[[], None]:
        """Gives the function that waits for the results, and raises a fault."""
        self.point(moving)
        return functools.partial(self._check, self.job.start(results))

    def _check(self, finish: Callable[..., int | None], *arguments: object) -> None:
        try:
            faulted = finish(*arguments)
        except StrayAccess as stray:
            raise Error(f"{stray}, while computing {self.steps[stray.launch][1].label}") from None
        if faulted is not None:
            raise Error(self.steps[faulted][1].fault)


class LaunchQueue:
    """Launches wait here until something needs their results, so that all of a loop's can be one job."""

    def __init__(self, loaded: LoadedPlan, bytecode: Bytecode, memories: Memories) -> None:
        self._loaded, self._bytecode, self._memories = loaded, bytecode, memories
        self._recordings: dict[tuple[_Visit, ...], Recording] = {}
        self._last_made: tuple[list[int], Job] | None = None
        self.waiting: list[_Visit] = []
        self.device = ""
        self._moving: list[Memory] = []
        self.latest: Recording | None = None
        self.put_off: list[Callable[[], None]] | None = None
        """While it is a list, `flush` leaves its wait there."""

    def add(self, number: int, launches: Launches, values: bytes) -> None:
        self.device = launches.device
        self.waiting.append((number, values))
        self._moving += map(self._memories.of, launches.moving)

    def discard(self) -> None:
        self.waiting, self._moving = [], []

    def forget(self) -> None:
        """For when an arena has moved."""
        self._recordings.clear()
        self._last_made = self.latest = None

    def flush(self, results: Sequence[Download]) -> None:
        """Runs what is waiting, and then downloads `results`."""
        recording, moving = self._take()
        if self.put_off is None:
            recording.run(moving, results)
        else:
            self.put_off.append(recording.start(moving, results))

    def time(self, seconds: list[float]) -> None:
        """Runs what is waiting, and adds each step's time to `seconds`."""
        recording, moving = self._take()
        recording.point(moving)
        for (step, _), duration in zip(recording.steps, recording.job.time(), strict=True):
            seconds[step] += duration

    def _take(self) -> tuple[Recording, Sequence[Memory]]:
        visits, moving = tuple(self.waiting), self._moving
        self.discard()
        recording = self._recordings.pop(visits, None) or self._record(visits, moving)
        self.latest = self._recordings[visits] = recording
        if len(self._recordings) > _JOBS_REMEMBERED:
            del self._recordings[next(iter(self._recordings))]
        return recording, moving

    def _record(self, visits: Sequence[_Visit], memories: Sequence[Memory]) -> Recording:
        plan = self._bytecode.plan
        calls: list[Call] = []
        steps: list[tuple[int, Step]] = []
        moving: list[int] = []
        uses: list[list[_Use]] = [[] for _ in memories]
        for number, content in visits:
            launches, values = self._bytecode.exit(number), iter(memoryview(content).cast("q").tolist())
            assert isinstance(launches, Launches)
            places = {storage: place for place, storage in enumerate(launches.moving, len(moving))}
            moving += launches.moving
            wholes = {n: self._memories.in_arena(n, *_next(values, 2)) for n in launches.temporaries}
            wholes |= {storage: memories[place] for storage, place in places.items()}
            for step, launch in launches.launches:
                kernel = plan.kernels[launch.kernel]
                geometry = Geometry(_next(values, len(kernel.grid)), _next(values, len(kernel.block)), next(values))
                arguments: list[Argument] = list(_next(values, len(launch.arguments)))
                for position, (argument, offset) in enumerate(zip(launch.arguments, arguments, strict=True)):
                    if isinstance(argument, Pointer) and isinstance(offset, int):
                        whole = wholes.get(argument.storage) or self._memories.of(argument.storage)
                        arguments[position] = whole.view(offset) if offset else whole
                        if argument.storage in places:
                            uses[places[argument.storage]].append((len(calls), position, offset))
                calls.append(Call(kernel, geometry, arguments))
                steps.append((step, plan.steps[step]))
        job = self._job([number for number, _ in visits], calls)
        return Recording(job, steps, moving, uses, [weakref.ref(memory) for memory in memories])

    def _job(self, exits: list[int], calls: Sequence[Call]) -> Job:
        """A decoder whose sizes are not bounded meets new ones at every token, and refitting a job is quicker."""
        if self._last_made is not None and self._last_made[0] == exits:
            return self._last_made[1].refitted(calls)
        self._last_made = exits, self._loaded.programs[self.device].job(calls)
        return self._last_made[1]


def _next(values: Iterator[int], count: int) -> tuple[int, ...]:
    return tuple(itertools.islice(values, count))
