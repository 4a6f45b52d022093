"""Writing files so that a reader sees all of the new content or all of the old."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tilewright.errors import Error

PARTIAL_SUFFIX = ".partial"


def as_path(path: object) -> str:
    name = os.fsdecode(path) if isinstance(path, str | os.PathLike) else None
    if name is None or "\0" in name:
        raise Error(f"expected the path of a file, not {path!r}")
    return name


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    """A temporary folder. A failure to make it or to write in it, as on a full disk, is an `Error`."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield folder
    except OSError as error:
        raise Error(f"can't use a temporary file (TMPDIR says where): {error}") from None


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str], *, durable: bool = True) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` once it is whole. `durable` also waits for the disk."""
    destination = Path(os.path.realpath(path))
    partial = destination.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        if destination.exists() and not destination.is_file():
            raise Error(f"can't write '{path}': it exists and is not a regular file")
        with open(partial, "xb") as file:
            with contextlib.suppress(OSError):
                shutil.copymode(destination, partial)  # a private file stays private
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, destination)
    except OSError as error:
        raise Error(f"can't write '{path}': {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
