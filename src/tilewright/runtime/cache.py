"""The disk cache of compiled kernels.

Entries are written whole and carry a checksum, so processes share the folder with no locks. A cache that can't be read
or written only costs time. It holds native code, so what another user could have written is never read.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import stat
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tilewright.errors import Error
from tilewright.files import atomic_write
from tilewright.runtime import records

_Record = TypeVar("_Record")
_SUFFIX = ".kernel"
_DEFAULT_MEGABYTES = 512
_DIGEST_BYTES = 32
_ENTRY_MODE = 0o644
_bytes_since_trim: dict[Path, int] = {}


def cached(key: tuple[Any, ...], build: Callable[[], _Record]) -> _Record:
    """What `build` gives: bytes, or records of a Plan. `key` must hold all that it depends on but our own source."""
    folder, limit = _folder(), _limit()
    if folder is None or limit == 0 or not _is_usable(folder):
        return build()
    name = hashlib.sha256(repr((_source_digest(), key)).encode()).hexdigest()
    path = folder / (name + _SUFFIX)
    with contextlib.suppress(OSError, ValueError), open(path, "rb") as entry:
        # The folder may once have been open to others, or have been exchanged just now.
        content = entry.read() if _is_trusted(os.fstat(entry.fileno())) else b""
        if content[:_DIGEST_BYTES] == _digest(name, content[_DIGEST_BYTES:]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return records.decode(content[_DIGEST_BYTES:])
    result = build()
    with contextlib.suppress(OSError, Error):
        payload = records.encode(result)
        with atomic_write(path, durable=False) as file:
            if hasattr(os, "fchmod"):  # the umask may let others write
                os.fchmod(file.fileno(), _ENTRY_MODE)
            file.write(_digest(name, payload) + payload)
        _note_write(folder, len(payload), limit)
    return result


def _digest(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def _is_usable(folder: Path) -> bool:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        is_trusted = _is_trusted(folder.stat())
    except OSError:
        return False
    if not is_trusted:
        warnings.warn(
            f"the kernel cache '{folder}' is not used, since another user owns it or can write to it; "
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


@functools.cache
def _source_digest() -> str:
    """Of the code between the loop IR and a kernel; what comes before is in the key, as the IR itself."""
    digest = hashlib.sha256()
    root = Path(__file__).parents[1]
    for part in ("dtype.py", "codegen/**/*.py", "ir/**/*.py", "runtime/**/*.py", "target/**/*.py"):
        for path in sorted(root.glob(part)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _note_write(folder: Path, size: int, limit: int) -> None:
    """Trims the folder at a process's first write, and whenever it may have filled up since."""
    slack = limit // 16
    _bytes_since_trim[folder] = _bytes_since_trim.get(folder, slack) + size
    if _bytes_since_trim[folder] > slack:
        _bytes_since_trim[folder] = 0
        _trim(folder, limit - slack)


def _trim(folder: Path, limit: int) -> None:
    """Removes the entries used longest ago."""
    entries = []
    for path in folder.glob("*" + _SUFFIX):
        with contextlib.suppress(OSError):
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > limit:
            path.unlink(missing_ok=True)
