"""A process that makes calls for this one, and may crash or hang in any of them.

It is a fresh interpreter behind two pipes. So it opens no port, inherits no driver's state and never imports the
user's script, whose functions travel by value.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from typing import IO, Any

import cloudpickle

from tilewright.dtype import DType, as_dtype
from tilewright.errors import Error
from tilewright.ir import Expr, Var
from tilewright.ir.expr import BUILT_IN_INTRINSICS, Intrinsic

_START = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); import {__name__} as w; w.serve(sys.argv[2:])"
_START_SECONDS = 300
_Memoized: Any = type(functools.cache(int))


class Crashed(Error):
    pass


class TimedOut(Error):
    pass


def _intern(kind: type[Expr], dtype: DType, operands: tuple[Expr, ...], detail: Any, is_data: bool) -> Expr:
    return kind.intern(dtype, operands, detail, is_data=is_data)


def _intrinsic(name: str) -> Intrinsic:
    return BUILT_IN_INTRINSICS[name]


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Types, intrinsics and expressions are compared by identity, so they are interned again on arrival."""
        if isinstance(value, DType):
            return as_dtype, (str(value),)
        if isinstance(value, Intrinsic) and BUILT_IN_INTRINSICS.get(value.name) is value:
            return _intrinsic, (value.name,)
        if isinstance(value, Expr) and not isinstance(value, Var):
            return _intern, (type(value), value.dtype, value.operands, value.detail, value.is_data)
        if isinstance(value, _Memoized) and ("<locals>" in value.__qualname__ or value.__module__ == "__main__"):
            return functools.cache, (value.__wrapped__,)  # it would go by a name that the worker can't find
        return super().reducer_override(value)


def pack(call: Callable[[], Any], by_value: str | None = None) -> bytes:
    """A call as bytes. The functions of the module named `by_value` are copied, as those of `__main__` are."""
    file, module = io.BytesIO(), sys.modules.get(by_value or "")
    with contextlib.ExitStack() as stack:
        if module and module.__name__ == by_value and by_value not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            _Pickler(file).dump(call)
        except (pickle.PicklingError, AttributeError, TypeError, ValueError) as error:
            raise Error(f"a candidate uses something that can't be sent to another process: {error}") from None
    return file.getvalue()


def _send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(8, "little"))
    pipe.write(message)
    pipe.flush()


def _receive_all(pipe: IO[bytes], messages: queue.SimpleQueue[bytes | None], at_end: Callable[[], None]) -> None:
    with pipe:
        while len(header := pipe.read(8)) == 8:
            size = int.from_bytes(header, "little")
            if len(message := pipe.read(size)) == size:
                messages.put(message)
    at_end()


def _kill(pid: int) -> None:
    """Ends a worker, and any compiler that it is waiting for."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)


class Worker:
    """Starts at once, and again after a crash. Starting, with its `imports`, counts toward no call's time."""

    def __init__(self, imports: Sequence[str] = ()) -> None:
        self._imports, self._lock, self._is_closed = imports, threading.Lock(), False
        self._start()

    def _start(self) -> None:
        paths = json.dumps([path for path in sys.path if isinstance(path, str)])
        command = [sys.executable, "-c", _START, paths, *self._imports]
        # In a session of its own, it doesn't get the terminal's Ctrl-C, which would look like a failed trial.
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        self._replies: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._is_ready = False
        arguments = (self._process.stdout, self._replies, functools.partial(self._replies.put, None))
        threading.Thread(target=_receive_all, args=arguments, daemon=True).start()

    def _stop(self) -> int:
        if self._process.returncode is None:
            _kill(self._process.pid)
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        return self._process.wait()

    def restart(self) -> int:
        """Gives the exit status of the old process."""
        with self._lock:
            status = self._stop()
            if not self._is_closed:
                self._start()
            return status

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._stop()

    def _reply(self, seconds: float | None) -> bytes:
        try:
            reply = self._replies.get(timeout=seconds)
        except queue.Empty:
            self.restart()
            raise TimedOut(f"it took more than {seconds} s") from None
        if reply is None:
            status = self.restart()
            cause = f"a signal ({signal.strsignal(-status)})" if status < 0 else f"the status {status}"
            raise Crashed(f"its process ended with {cause}")
        return reply

    def wait_until_ready(self) -> None:
        if self._is_closed:
            raise Error("the tuner's worker is closed")
        if not self._is_ready:
            try:
                self._reply(_START_SECONDS)
            except (Crashed, TimedOut) as error:
                raise Error(f"can't start a worker with '{sys.executable}': {error}") from None
            self._is_ready = True

    def call(self, packed: bytes, seconds: float | None) -> Any:
        """What the call returns. It must catch its own exceptions, or they count as a crash."""
        self.wait_until_ready()
        assert self._process.stdin is not None
        with contextlib.suppress(OSError, ValueError):  # it is dead, which the reply tells
            _send(self._process.stdin, packed)
        return pickle.loads(self._reply(seconds))


def serve(imports: Sequence[str]) -> None:
    """The worker's side. It ends when its pipe closes, so even a hung one doesn't outlive a killed parent."""
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what a candidate prints must not get among the replies
    requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
    threading.Thread(target=_receive_all, args=(incoming, requests, lambda: _kill(os.getpid())), daemon=True).start()
    for name in imports:
        importlib.import_module(name)
    _send(outgoing, b"")
    for request in iter(requests.get, None):
        _send(outgoing, pickle.dumps(pickle.loads(request)()))
