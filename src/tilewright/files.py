"""Writing files so that a reader sees all of the new content or all of the old."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tilewright.errors import Error

_PARTIAL_NAMES = f".{'[0-9a-f]' * 32}.partial"
_ABANDONED_SECONDS = 3600
_DESCRIPTORS = "/proc/self/fd"


def as_path(path: object) -> str:
    name = os.fsdecode(path) if isinstance(path, str | os.PathLike) else None
    if name is None or "\0" in name:
        raise Error(f"expected the path of a file, not {path!r}")
    return name


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    """A temporary folder. A failure to make it or to write in it, as on a full disk, is an `Error`."""
    import tempfile  # a start from the cache has no use for it

    try:
        with tempfile.TemporaryDirectory() as folder:
            yield folder
    except OSError as error:
        raise Error(f"can't use a temporary file (TMPDIR says where): {error}") from None


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str], *, durable: bool = True) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` once it is whole. `durable` also waits for the disk."""
    destination = Path(os.path.realpath(path))
    partial = destination.with_name(f".{os.urandom(16).hex()}.partial")
    try:
        if destination.exists() and not destination.is_file():
            raise Error(f"can't write '{path}': it exists and is not a regular file")
        _remove_abandoned(destination.parent)
        nameless = _open_nameless(destination.parent)
        with nameless or open(partial, "xb") as file:
            _copy_mode(destination, file)
            yield file
            _flush(file, durable)
            if nameless:
                _give_name(nameless, partial, durable)
        os.replace(partial, destination)
    except OSError as error:
        raise Error(f"can't write '{path}': {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _open_nameless(folder: Path) -> BinaryIO | None:
    """A file that ends with this process, even if that is killed. Only Linux has them, on most file systems."""
    if hasattr(os, "O_TMPFILE"):
        with contextlib.suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "r+b")
    return None


def _give_name(nameless: BinaryIO, path: Path, durable: bool) -> None:
    try:
        # Only with a `src_dir_fd`, which an absolute path ignores, does Python ask the system to follow the link.
        os.link(f"{_DESCRIPTORS}/{nameless.fileno()}", path, src_dir_fd=nameless.fileno())
    except OSError:  # Android allows no links, and /proc may be absent
        nameless.seek(0)
        with open(path, "xb") as copy:
            _copy_mode(nameless.fileno(), copy)
            copy.writelines(iter(functools.partial(nameless.read, 1 << 20), b""))
            _flush(copy, durable)


def _copy_mode(source: Path | int, file: BinaryIO) -> None:
    """A private file stays private."""
    if hasattr(os, "fchmod"):
        with contextlib.suppress(OSError):
            os.fchmod(file.fileno(), stat.S_IMODE(os.stat(source).st_mode))


def _flush(file: BinaryIO, durable: bool) -> None:
    file.flush()
    if durable:
        os.fsync(file.fileno())


@functools.lru_cache(maxsize=64)
def _remove_abandoned(folder: Path) -> None:
    """Removes what killed processes left half written, at this one's first write to the folder."""
    for path in folder.glob(_PARTIAL_NAMES):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)
