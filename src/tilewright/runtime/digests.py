"""Digests of gigabytes. Each piece is hashed by itself, on any core, while it is still in that core's cache."""

from __future__ import annotations

import contextlib
import io
import os
import threading
from collections.abc import Callable

from blake3 import blake3

from tilewright.runtime.cpu.host import available_cores

_PIECE_BYTES = 2 << 20
"""A huge page, so that no two threads wait for the same one."""
_MOST_THREADS = 8
_seeking = threading.Lock()


def digest_memory(content: memoryview) -> str:
    return _digest_pieces(len(content), lambda start, stop: content[start:stop])


def digest_file(file: io.FileIO, nbytes: int) -> str:
    """What `digest_memory` gives for the file's first `nbytes`."""
    own = threading.local()

    def fetch(start: int, stop: int) -> memoryview:
        if not hasattr(own, "buffer"):
            own.buffer = memoryview(bytearray(min(nbytes, _PIECE_BYTES)))
        return _fill(own.buffer[: stop - start], file, start)

    return _digest_pieces(nbytes, fetch)


def read_and_digest(file: io.FileIO, content: memoryview) -> str:
    """Fills `content` from the start of the file."""
    return _digest_pieces(len(content), lambda start, stop: _fill(content[start:stop], file, start))


def _fill(piece: memoryview, file: io.FileIO, offset: int) -> memoryview:
    if hasattr(os, "preadv"):
        count = os.preadv(file.fileno(), [piece], offset)
    else:
        with _seeking:
            file.seek(offset)
            count = file.readinto(piece)
    if count != len(piece):
        raise OSError("the file is cut short")
    return piece


def _digest_pieces(nbytes: int, fetch: Callable[[int, int], memoryview]) -> str:
    starts = range(0, nbytes, _PIECE_BYTES)
    digests: dict[int, bytes] = {}
    waiting, failures = iter(starts), list[BaseException]()

    def work() -> None:
        try:
            for start in waiting:
                if not failures:
                    digests[start] = blake3(fetch(start, min(start + _PIECE_BYTES, nbytes))).digest()
        except BaseException as failure:  # Ctrl-C too must stop the other threads
            failures.append(failure)

    threads = []
    wanted = min(available_cores(), _MOST_THREADS, len(starts)) if len(starts) > 1 else 1
    with contextlib.suppress(RuntimeError):  # the process may have no more threads
        for _ in range(wanted - 1):
            thread = threading.Thread(target=work)
            thread.start()
            threads.append(thread)
    work()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]
    return blake3(b"".join(digests[start] for start in starts)).hexdigest()
