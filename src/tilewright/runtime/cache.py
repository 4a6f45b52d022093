"""The disk cache of compiled kernels and models.

Entries are written whole and carry a checksum, so processes share the folder with no locks. A cache that can't be read
or written only costs time. It holds native code, so what another user could have written is never read.
"""

from __future__ import annotations

import contextlib
import io
import os
import stat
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
from tilewright.runtime.digests import read_and_digest
from tilewright.runtime.installation import Code

Kind = Literal["kernel", "model", "locations", "packing", "weights"]
"""The suffix of an entry's file."""
_Record = TypeVar("_Record")
_DEFAULT_MEGABYTES = 512
_LARGEST_SHARE = 3 / 4
"""Of the limit, for one entry. The rest keeps what is slow to make and small."""
_DIGEST_BYTES = 32
_ENTRY_MODE = 0o644
_BACK_END = Code(("dtype.py", "codegen", "ir", "runtime", "target"))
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
        """A copy, not a mapping: that gets huge pages, and nothing that happens to the folder can reach it."""
        with contextlib.suppress(OSError), _open_trusted(self._path("weights", digest)) as file:
            weights = memory.allocate(nbytes)
            if read_and_digest(file, weights.data) == digest:
                return weights
        return None

    def write_weights(self, weights: np.ndarray, digest: str) -> None:
        """They go by `digest_memory` of their bytes, so models that are packed alike share them."""
        self._write(self._path("weights", digest), weights.data)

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
                    os.fchmod(file.fileno(), _ENTRY_MODE)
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
