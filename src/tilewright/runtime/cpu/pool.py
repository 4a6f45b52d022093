"""The native driver, and the thread pools of this process. A caller borrows a pool for the length of a call."""

from __future__ import annotations

import ctypes
import functools
import os
from collections import defaultdict

from tilewright.errors import Error
from tilewright.runtime.cpu import layout
from tilewright.runtime.cpu.loader import Library

_libc = ctypes.CDLL(None)
_libc.calloc.restype, _libc.calloc.argtypes = ctypes.c_void_p, (ctypes.c_size_t, ctypes.c_size_t)


class Pools:
    """The pools that run on one build of the pool's code.

    Workers sleep until the process ends, so neither their code nor their memory is ever freed.
    """

    def __init__(self, code: bytes) -> None:
        library = Library([code], ["tw_pool_start", "tw_pool_run", "tw_drive"])
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
        self._start = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library.address("tw_pool_start"))
        self.run_job = library.address("tw_pool_run")
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
        self._drive = signature(library.address("tw_drive"))
        self._idle: defaultdict[int, list[int]] = defaultdict(list)
        # A child of fork() has none of the workers.
        os.register_at_fork(after_in_child=self._idle.clear)

    def drive(self, words: int, threads: int, start: int) -> int:
        """Runs the driver on the words at that address, without the interpreter's lock, and gives its exit."""
        idle = self._idle[threads]
        try:
            pool = idle.pop()
        except IndexError:
            pool = self._create(threads)
        try:
            return self._drive(words, pool, start)
        finally:
            idle.append(pool)

    def _create(self, threads: int) -> int:
        memory = _libc.calloc(layout.pool_words(threads) + layout.LINE, 8)
        if not memory:
            raise Error("out of memory: can't start a thread pool")
        pool = memory + -memory % (8 * layout.LINE)
        self._start(pool, threads)
        return pool


@functools.cache
def pools(code: bytes) -> Pools:
    return Pools(code)
