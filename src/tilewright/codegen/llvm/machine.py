"""Hands LLVM text to the driver: in this process, or for a whole model in processes of its own.

llvmlite holds one lock for the process, so only other processes can work while this one writes the next kernel. They
also take LLVM's memory with them when they end, before the weights arrive.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import LifoQueue
from typing import Any, TypeVar

import llvmlite
import llvmlite.binding as llvm

from tilewright.codegen.llvm import driver
from tilewright.errors import Error
from tilewright.runtime.cpu import available_cores
from tilewright.target import CpuTarget

TOOLCHAIN = (llvmlite.__version__, llvm.llvm_version_info)
_Result = TypeVar("_Result")
_WORTH_PROCESSES = 8
_MOST_PROCESSES = 3
"""More would only wait for the text, which this process writes."""
_lock = threading.Lock()
_thread = threading.local()


def emit(
    text: str, target: CpuTarget, *, transform_loops: bool, assembly: bool = False, imports: Sequence[str] = ()
) -> Any:
    """Object code, or assembly text. `transform_loops` lets LLVM unroll and vectorize on its own."""
    if not re.fullmatch(r"[\w.+-]+", "".join([target.triple, target.name, *target.features]), re.ASCII):
        raise Error(f"the target {str(target)!r} has a character that no triple, processor or feature has")
    features = ",".join(f"+{feature}" for feature in sorted(target.features))
    request = (text, (target.triple, target.baseline, features), transform_loops, assembly, imports)
    code = _ask_helper(_thread.idle, request) if hasattr(_thread, "idle") else None
    if code is None:
        try:
            with _lock:
                code = driver.emit(*request)
        except driver.Refused as refusal:
            raise Error(str(refusal)) from None
    return code.decode() if assembly else code


def _ask_helper(idle: LifoQueue[_Helper], request: tuple[Any, ...]) -> bytes | None:
    helper = idle.get()
    try:
        return helper.emit(request)
    finally:
        idle.put(helper)


def in_parallel(jobs: Sequence[Callable[[], _Result]]) -> Iterator[_Result]:
    """The results, in order, of jobs that call `emit`."""
    python = not getattr(sys, "frozen", False) and os.path.basename(sys.executable or "").startswith("python")
    if len(jobs) < _WORTH_PROCESSES or not python:
        yield from (job() for job in jobs)
        return
    helpers = [_Helper() for _ in range(min(available_cores(), _MOST_PROCESSES))]
    idle: LifoQueue[_Helper] = LifoQueue()
    for helper in helpers:
        idle.put(helper)

    def start_thread() -> None:
        _thread.idle = idle

    # One thread more than there are helpers, so that the next text is written while all of them work.
    pool = ThreadPoolExecutor(len(helpers) + 1, initializer=start_thread)
    try:
        yield from pool.map(lambda job: job(), jobs)
    finally:
        pool.shutdown(cancel_futures=True)
        for helper in helpers:
            helper.stop()


class _Helper:
    """A process of the driver, started at the first request, since all may be in the cache."""

    def __init__(self) -> None:
        self._process: Any = None
        self._works = True

    def emit(self, request: tuple[Any, ...]) -> bytes | None:
        """None if it must be done in this process after all, which then reports whatever is wrong."""
        if self._process is None and self._works:
            self._works = self._start()
        if not self._works:
            return None
        with contextlib.suppress(OSError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            raise Error(f"LLVM ended with status {self._process.wait()} while it compiled a kernel")
        answer = json.loads(line)
        return answer and bytes.fromhex(answer)

    def _start(self) -> bool:
        environment = {**os.environ, "PYTHONPATH": os.path.dirname(os.path.dirname(llvmlite.__file__))}
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-S", driver.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=environment,
                text=True,
            )
        except OSError:
            return False
        return self._process.stdout.readline() == "ready\n"

    def stop(self) -> None:
        if self._process is not None:
            with contextlib.suppress(OSError), self._process:
                self._process.kill()
