"""Measures candidates. A pool of workers builds a batch, and then a runner times each with the machine to itself."""

from __future__ import annotations

import functools
import pickle
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from tilewright.dtype import as_dtype
from tilewright.errors import Error
from tilewright.runtime.cpu.host import thread_count
from tilewright.runtime.device import get_device
from tilewright.runtime.module import Module
from tilewright.runtime.timing import time_batches
from tilewright.tuning.log import Outcome, Status
from tilewright.tuning.worker import Crashed, TimedOut, Worker, pack

_Result = TypeVar("_Result")


class InvalidCandidate(Error):
    """Raised by a candidate whose settings make no sense together."""


@dataclass(frozen=True)
class Failure:
    status: Status
    message: str


@dataclass(frozen=True)
class Experiment:
    """How each candidate is run."""

    number: int
    repeat: int
    min_repeat_ms: float = 0
    threads: int | None = None
    arguments: Sequence[np.ndarray] | None = None
    """By default, `sample_arguments`."""
    expected: Sequence[np.ndarray] | None = None
    """What the arguments must hold after one run, if that is to be checked."""


class Runner(Protocol):
    """A device, here or elsewhere."""

    def run(self, code: bytes) -> tuple[float, ...] | Failure:
        """The times of a module, which is given as `Module.to_bytes` gives it."""

    def close(self) -> None: ...


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def _build(candidate: bytes) -> bytes | Failure:
    try:
        return pickle.loads(candidate)().to_bytes()
    except Exception as error:
        return Failure(Status.INVALID if isinstance(error, InvalidCandidate) else Status.BUILD_FAILED, describe(error))


@functools.lru_cache(maxsize=16)
def sample(position: int, shape: tuple[int, ...], dtype_name: str) -> np.ndarray:
    dtype, random = as_dtype(dtype_name), np.random.default_rng(position)
    shape = (*shape, dtype.lanes) if dtype.lanes > 1 else shape
    # Integers may be indices, so they stay small.
    return np.asarray(random.uniform(0.1, 1, shape) if dtype.is_float else random.integers(2, size=shape), dtype.numpy)


def sample_arguments(module: Module) -> list[np.ndarray]:
    """Random values, the same each time. They are shared, so copy them before a run."""
    samples = []
    for position, port in enumerate(module.plan.inputs):
        if port.symbol or not all(isinstance(size, int) for size in port.shape):
            raise Error(f"can't make up a value for '{port.name}', which is not a tensor of a constant shape")
        samples.append(sample(position, port.shape, str(port.dtype)))
    return samples


def agree(actual: np.ndarray, expected: np.ndarray, slack: float | None = None) -> bool:
    """Floats may differ a little for their own size, and by `slack` times the largest that is expected."""
    dtype = as_dtype(expected.dtype)
    if not dtype.is_float or actual.shape != expected.shape:
        return np.array_equal(actual, expected)
    actual, expected, tolerance = actual.astype(float), expected.astype(float), 2e-2 if dtype.bits <= 16 else 1e-3
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(actual, expected, tolerance, scale * (slack or tolerance / 100), equal_nan=True)


def compare(module: Module, results: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> Failure | None:
    for port, result, reference in zip(module.plan.inputs, results, expected, strict=True):
        if not agree(result, reference):
            return Failure(Status.WRONG_ANSWER, f"'{port.name}' differs from the reference")
    return None


def run_experiment(code: bytes, experiment: Experiment) -> tuple[float, ...] | Failure:
    """A runner's work, in the process that has the device."""
    try:
        module = Module.from_bytes(code)
        module.threads = experiment.threads
        values = sample_arguments(module) if experiment.arguments is None else experiment.arguments
        arrays = [
            module.array(value).view(value.shape[:-1], port.dtype)
            if as_dtype(port.dtype).lanes > 1
            else module.array(value)
            for port, value in zip(module.plan.inputs, values, strict=True)
        ]
        if experiment.expected is not None:
            module(*arrays)
            if failure := compare(module, [array.numpy() for array in arrays], experiment.expected):
                return failure
        return time_batches(module.timer(*arrays), experiment.number, experiment.repeat, experiment.min_repeat_ms)
    except Exception as error:
        return Failure(Status.RUN_FAILED, describe(error))


def _device_problem(kind: str, index: int) -> str | None:
    try:
        get_device(kind, index).require().synchronize()
    except Exception as error:
        return describe(error)
    return None


class DeviceWorker:
    """A process that has one of this machine's devices."""

    def __init__(self, device: str, imports: Sequence[str] = (), index: int = 0) -> None:
        get_device(device, index).require()
        self._probe = pack(functools.partial(_device_problem, device, index))
        self._worker = Worker([__name__, *imports])

    def call(self, trial: Callable[[], _Result | Failure], timeout: float | None) -> _Result | Failure:
        try:
            result = self._worker.call(pack(trial), timeout)
            if isinstance(result, Failure) and self._worker.call(self._probe, timeout):
                self._worker.restart()  # a fault may spoil a GPU's context for good
            return result
        except (Crashed, TimedOut) as error:
            return Failure(Status.RUN_TIMEOUT if isinstance(error, TimedOut) else Status.RUN_FAILED, str(error))

    def close(self) -> None:
        self._worker.close()


class LocalRunner:
    """Rests for `cooldown` seconds after each trial."""

    def __init__(self, device: str, experiment: Experiment, timeout: float | None, cooldown: float = 0) -> None:
        self.experiment, self.timeout, self.cooldown = experiment, timeout, cooldown
        self._worker, self._rested_at = DeviceWorker(device), 0.0

    def run(self, code: bytes) -> tuple[float, ...] | Failure:
        time.sleep(max(self._rested_at - time.monotonic(), 0))
        result = self._worker.call(functools.partial(run_experiment, code, self.experiment), self.timeout)
        self._rested_at = time.monotonic() + self.cooldown
        return result

    def close(self) -> None:
        self._worker.close()


class Builders:
    """`count` workers, by default one for each core. Each loads `imports` before the clock starts."""

    def __init__(self, count: int | None, timeout: float | None, imports: Sequence[str] = ()) -> None:
        self.count, self.timeout = thread_count(count), timeout
        self._workers = [Worker([__name__, "tilewright.compiler.build", *imports]) for _ in range(self.count)]
        self._threads = ThreadPoolExecutor(self.count)
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def build(self, candidates: Sequence[bytes]) -> list[tuple[bytes | Failure, float]]:
        """The code of each packed candidate, with the seconds that it took."""
        return list(self._threads.map(self._build_one, candidates))

    def _build_one(self, candidate: bytes) -> tuple[bytes | Failure, float]:
        worker = self._idle.get()
        try:
            worker.wait_until_ready()
            start = time.monotonic()
            try:
                result = worker.call(pack(functools.partial(_build, candidate)), self.timeout)
            except (Crashed, TimedOut) as error:
                status = Status.BUILD_TIMEOUT if isinstance(error, TimedOut) else Status.BUILD_FAILED
                result = Failure(status, str(error))
            return result, time.monotonic() - start
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        self._threads.shutdown(cancel_futures=True)


def measure(
    candidates: Sequence[Callable[[], Module]], builders: Builders, runner: Runner, by_value: str | None = None
) -> Iterator[Outcome]:
    """Gives each outcome as soon as it is known, so that it can be logged before the next trial begins."""
    for code, building in builders.build([pack(candidate, by_value) for candidate in candidates]):
        start = time.monotonic()
        result = code if isinstance(code, Failure) else runner.run(code)
        duration = building + time.monotonic() - start
        if isinstance(result, Failure):
            yield Outcome((), result.status, duration, time.time(), result.message)
        else:
            yield Outcome(result, Status.OK, duration, time.time())
