"""Temporary directories."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from pathlib import Path
from shutil import which as which


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave its parent's files alone
        shutil.rmtree(path, ignore_errors=True)


class TempDirectory:
    """A new directory, which is deleted with this object."""

    def __init__(self, custom_path: str | None = None, keep_for_debug: bool | None = None) -> None:
        if custom_path:
            os.mkdir(custom_path)
        self.temp_dir = os.path.abspath(custom_path or tempfile.mkdtemp())
        self._finalizer = None if keep_for_debug else weakref.finalize(self, _remove, self.temp_dir, os.getpid())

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
