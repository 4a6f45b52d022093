"""The disk cache of compiled kernels and models.

Entries are written whole and carry a checksum, so processes share the folder with no locks. A cache that can't be read
or written only costs time. It holds native code, so what another user could have written is never read.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import stat
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar, get_args

import numpy as np
from blake3 import blake3

from tilewright.errors import Error
from tilewright.files import atomic_write
from tilewright.runtime import memory, records
from tilewright.runtime.digests import digest_memory, read_and_digest
from tilewright.runtime.installation import Code
from tilewright.runtime.mapping import map_on_huge_pages

Kind = Literal["kernel", "model", "locations", "packing", "weights"]
"""The suffix of an entry's file."""
_Record = TypeVar("_Record")
_DEFAULT_MEGABYTES = 2048
"""It holds a language model of a billion weights in 8 bits, which takes seconds to pack again."""
_LARGEST_SHARE = 3 / 4
"""Of the limit, for one entry. The rest keeps what is slow to make and small."""
_DIGEST_BYTES = 32
_ENTRY_MODE, _MAPPED_MODE = 0o644, 0o444
_LARGE_BYTES = 32 << 20
_WRITER = "tilewright cache writer"
_BACK_END = Code(("dtype.py", "matrix_instructions.py", "codegen", "ir", "runtime", "target"))
"""The code between the loop IR and a kernel; what comes before is in a kernel's key, as the IR itself."""
_bytes_since_trim: dict[Path, int] = {}


def cached(key: tuple[object, ...], build: Callable[[], _Record]) -> _Record:
    """What `build` gives: bytes, or records of a Plan. `key` must hold all that it depends on but our own source."""
    cache = open_cache()
    if cache is None or _BACK_END.digest is None:
        return build()
    name = repr((_BACK_END.digest, key))
    if (payload := cache.read("kernel", name)) is not None:
        return records.decode(payload)
    result = build()
    cache.write("kernel", name, records.encode(result))
    return result


def open_cache() -> Cache | None:
    """None if it is turned off, or can't be used."""
    folder, limit = _folder(), _limit()
    if folder is None or limit == 0 or not _is_usable(folder):
        return None
    return Cache(folder, limit)


@dataclass(frozen=True)
class Cache:
    """Reading gives None for an entry that is missing or damaged. Writing does nothing where it can't be done."""

    folder: Path
    limit: int

    def read(self, kind: Kind, key: str) -> bytes | None:
        path = self._path(kind, key)
        with contextlib.suppress(OSError), _open_trusted(path) as file:
            checksum, payload = file.read(_DIGEST_BYTES), file.readall()
            if checksum == _checksum(path, payload):
                return payload
        return None

    def write(self, kind: Kind, key: str, payload: bytes) -> None:
        path = self._path(kind, key)
        self._write(path, _checksum(path, payload), payload)

    def read_weights(self, digest: str, nbytes: int) -> np.ndarray | None:
        """Large ones may be the file's own bytes, which is safe since entries are replaced and never rewritten."""
        _wait_for_writers()
        with contextlib.suppress(OSError), _open_trusted(self._path("weights", digest)) as file:
            weights = map_on_huge_pages(file, nbytes) if nbytes >= _LARGE_BYTES else None
            if weights is not None:
                return weights if digest_memory(weights.data) == digest else None
            weights = memory.allocate(nbytes)
            return weights if read_and_digest(file, weights.data) == digest else None
        return None

    def write_weights(self, weights: np.ndarray, digest: str) -> None:
        """They go by `digest_memory` of their bytes, so models that are packed alike share them.

        Large ones are written while the program goes on. Python waits for that before it exits.
        """
        _wait_for_writers()
        write = functools.partial(self._write, self._path("weights", digest), weights.data)
        if weights.nbytes >= _LARGE_BYTES:
            with contextlib.suppress(RuntimeError):  # the process may have no more threads
                return threading.Thread(target=write, name=_WRITER, daemon=False).start()
        write()

    def _path(self, kind: Kind, key: str) -> Path:
        return self.folder / f"{blake3(key.encode()).hexdigest()}.{kind}"

    def _write(self, path: Path, *parts: bytes | memoryview) -> None:
        nbytes = sum(map(len, parts))
        if nbytes > self.limit * _LARGEST_SHARE:
            return
        with contextlib.suppress(OSError, Error):
            # A process's first write trims the folder, and so does any after which it may be full.
            slack = self.limit // 16
            written = _bytes_since_trim.get(self.folder, slack) + nbytes
            must_trim = written > slack
            _bytes_since_trim[self.folder] = 0 if must_trim else written
            if nbytes > slack:  # too much to go beyond the limit by, even for a moment
                self._trim(self.limit - slack - nbytes)
            with atomic_write(path, durable=False) as file:
                if hasattr(os, "fchmod"):  # the umask may let others write
                    os.fchmod(file.fileno(), _MAPPED_MODE if nbytes >= _LARGE_BYTES else _ENTRY_MODE)
                file.writelines(parts)
            if must_trim:
                self._trim(self.limit - slack)

    def _trim(self, room: int) -> None:
        """Keeps the entries used last, and older ones where they still fit."""
        entries = []
        for entry in os.scandir(self.folder):
            name, _, kind = entry.name.partition(".")
            if len(name) == 2 * _DIGEST_BYTES and kind in get_args(Kind):
                with contextlib.suppress(OSError):
                    status = entry.stat()
                    entries.append((status.st_mtime, status.st_size, entry.path))
        for _, size, path in sorted(entries, reverse=True):
            if size <= room:
                room -= size
            else:
                Path(path).unlink(missing_ok=True)


def _wait_for_writers() -> None:
    for thread in threading.enumerate():
        if thread.name == _WRITER and thread.is_alive():
            thread.join()


def _checksum(path: Path, payload: bytes) -> bytes:
    return blake3(path.name.encode()).update(payload).digest()


@contextlib.contextmanager
def _open_trusted(path: Path) -> Iterator[io.FileIO]:
    """Also notes that the entry is in use."""
    with io.FileIO(path) as file:
        # The folder may once have been open to others, or have been exchanged just now.
        if not _is_trusted(os.fstat(file.fileno())):
            raise PermissionError(path)
        with contextlib.suppress(OSError):
            os.utime(path)
        yield file


def _is_usable(folder: Path) -> bool:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        is_trusted = _is_trusted(folder.stat())
    except OSError:
        return False
    if not is_trusted:
        warnings.warn(
            f"the cache '{folder}' is not used, since another user owns it or can write to it; "
            "run chmod go-w on it, or name a folder of your own in TILEWRIGHT_CACHE",
            stacklevel=1,
        )
    return is_trusted


def _is_trusted(status: os.stat_result) -> bool:
    """Whether only this user and root can write to a file or a folder. On Windows, its status doesn't tell."""
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _folder() -> Path | None:
    try:
        chosen = os.environ.get("TILEWRIGHT_CACHE")
        if chosen:
            return Path(chosen).expanduser()
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tilewright"
    except RuntimeError:  # there is no home folder
        return None


def _limit() -> int:
    text = os.environ.get("TILEWRIGHT_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not (text.isascii() and text.strip().isdigit()):
        raise Error(f"TILEWRIGHT_CACHE_MB must be a whole number of megabytes, not {text!r}")
    return int(text) << 20
