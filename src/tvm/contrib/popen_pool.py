"""Calls in other processes, which may crash or hang, on the workers of Tilewright's tuner."""

from __future__ import annotations

import contextlib
import enum
import functools
import queue
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from tilewright.runtime.cpu.host import thread_count
from tilewright.tuning.worker import Crashed, TimedOut, Worker, pack
from tvm.error import TVMError, refuse_options


class StatusKind(enum.IntEnum):
    RUNNING, COMPLETE, EXCEPTION, TIMEOUT = range(4)


class MapResult(NamedTuple):
    status: StatusKind
    value: Any


def _caught(call: Callable[[], object]) -> MapResult:
    try:
        return MapResult(StatusKind.COMPLETE, call())
    except Exception as error:
        return MapResult(StatusKind.EXCEPTION, error)


class PopenWorker:
    """Its process starts with the first call, and anew after a crash, a timeout or `maximum_uses` calls."""

    def __init__(
        self,
        initializer: Callable[..., object] | None = None,
        initargs: Sequence[object] = (),
        maximum_uses: int | None = None,
        stdout: object = None,
        stderr: object = None,
    ) -> None:
        refuse_options("PopenWorker", stdout=stdout, stderr=stderr)
        if not (initializer is None or callable(initializer)):
            raise TypeError(f"the initializer must be a function, not {initializer!r}")
        self._initializer, self._initargs, self._maximum_uses = initializer, initargs, maximum_uses
        self._worker: Worker | None = None
        self._sent: Future[object] | None = None
        self._thread, self._uses = ThreadPoolExecutor(1), 0

    def is_alive(self) -> bool:
        return self._worker is not None

    def kill(self) -> None:
        if self._worker:
            self._worker = None
            self._close()

    def _call(self, worker: Worker, call: Callable[[], object], timeout: float | None) -> object:
        try:
            status, value = worker.call(pack(functools.partial(_caught, call)), timeout)
        except (Crashed, TimedOut) as error:
            if worker is self._worker:
                self.kill()
            raise (TimeoutError if isinstance(error, TimedOut) else ChildProcessError)(str(error)) from None
        if status == StatusKind.EXCEPTION:
            raise value
        return value

    def _started(self) -> Worker:
        if self._worker and self._uses == self._maximum_uses:
            self.kill()
        if self._worker is None:
            self._worker, self._uses = Worker([__name__]), 0
            self._close = weakref.finalize(self, self._worker.close)
            if self._initializer:
                self._call(self._worker, functools.partial(self._initializer, *self._initargs), None)
        self._uses += 1
        return self._worker

    def send(
        self,
        fn: Callable[..., object],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
        timeout: float | None = None,
    ) -> None:
        call = functools.partial(fn, *args, **(kwargs or {}))
        self._sent = self._thread.submit(self._call, self._started(), call, timeout)

    def recv(self) -> Any:
        """The last call's result. It raises that call's exception, TimeoutError or ChildProcessError."""
        if self._sent is None:
            raise TVMError("nothing was sent to this worker")
        return self._sent.result()

    def join(self, timeout: float | None = None) -> None:
        wait([self._sent] if self._sent else [], timeout)


class PopenPoolExecutor:
    def __init__(
        self,
        max_workers: int | None = None,
        timeout: float | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Sequence[object] = (),
        maximum_process_uses: int | None = None,
        stdout: object = None,
        stderr: object = None,
    ) -> None:
        self._timeout, self._threads = timeout, ThreadPoolExecutor(thread_count(max_workers))
        self._idle: queue.LifoQueue[PopenWorker] = queue.LifoQueue()
        for _ in range(thread_count(max_workers)):
            self._idle.put(PopenWorker(initializer, initargs, maximum_process_uses, stdout, stderr))

    def _run(self, fn: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        with contextlib.ExitStack() as stack:
            worker = self._idle.get()
            stack.callback(self._idle.put, worker)
            worker.send(fn, args, kwargs, self._timeout)
            return worker.recv()

    def submit(self, fn: Callable[..., object], *args: object, **kwargs: object) -> Future[Any]:
        return self._threads.submit(self._run, fn, args, kwargs)

    def map_with_error_catching(self, fn: Callable[[Any], object], iterator: Iterable[object]) -> Iterator[MapResult]:
        def outcome(future: Future[Any]) -> MapResult:
            status, value = _caught(future.result)
            return MapResult(StatusKind.TIMEOUT if isinstance(value, TimeoutError) else status, value)

        return map(outcome, [self.submit(fn, item) for item in iterator])
