"""Temporary directories, locks and paths."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave its parent's files alone
        shutil.rmtree(path, ignore_errors=True)
        TempDirectory.TEMPDIRS.discard(path)


class TempDirectory:
    """A new directory, which is deleted with this object."""

    TEMPDIRS: ClassVar[set[str]] = set()
    """Those that are yet to be deleted."""
    _keeps_all = False

    def __init__(self, custom_path: str | None = None, keep_for_debug: bool | None = None) -> None:
        if custom_path:
            os.mkdir(custom_path)
        self.temp_dir = os.path.abspath(custom_path or tempfile.mkdtemp())
        self._finalizer = None
        if not (self._keeps_all if keep_for_debug is None else keep_for_debug):
            self._finalizer = weakref.finalize(self, _remove, self.temp_dir, os.getpid())
            self.TEMPDIRS.add(self.temp_dir)

    @classmethod
    def remove_tempdirs(cls) -> None:
        for path in list(cls.TEMPDIRS):
            _remove(path, os.getpid())

    @classmethod
    @contextlib.contextmanager
    def set_keep_for_debug(cls, set_to: bool = True) -> Iterator[None]:
        before, cls._keeps_all = cls._keeps_all, set_to
        try:
            yield
        finally:
            cls._keeps_all = before

    @property
    def path(self) -> Path:
        return Path(self.temp_dir)

    def relpath(self, name: str) -> str:
        """The absolute path of a file in the directory."""
        return os.path.join(self.temp_dir, name)

    def listdir(self) -> list[str]:
        return os.listdir(self.temp_dir)

    def remove(self) -> None:
        if self._finalizer:
            self._finalizer()

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def __enter__(self) -> TempDirectory:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


tempdir = TempDirectory


class FileLock:
    """Held from when it is made until it is released."""

    def __init__(self, path: str) -> None:
        self.lock_file = open(path, "a")  # noqa: SIM115
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(self.lock_file.fileno(), msvcrt.LK_LOCK, 1)
        else:
            import fcntl

            fcntl.flock(self.lock_file, fcntl.LOCK_EX)

    def release(self) -> None:
        self.lock_file.close()


filelock = FileLock


def is_source_path(path: str) -> bool:
    """Whether a text is the path of a file of source, rather than source itself."""
    return os.path.exists(path) or (
        "\n" not in path and os.path.splitext(path)[1] in (".c", ".cc", ".cpp", ".h", ".ll")
    )


def which(exec_name: str) -> str | None:
    return shutil.which(exec_name)
