"""Which code this process runs: a version says too little of an editable install, or of a development build."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

from blake3 import blake3

from tilewright import _imported

_ROOT = os.path.dirname(_imported.__file__)


@dataclass(frozen=True)
class Code:
    """Some of our own files and folders ("" for all), and other packages."""

    ours: tuple[str, ...]
    packages: tuple[str, ...] = ()

    @functools.cached_property
    def digest(self) -> str | None:
        """None if the files can't tell what is running: they can't be read, or have changed under this process."""
        digest = blake3()
        try:
            for name, path in self._files:
                with open(path, "rb", buffering=0) as file:
                    content = file.readall()
                digest.update(f"{name}\0{len(content)}\0".encode(errors="surrogateescape") + content)
        except OSError:
            return None
        return digest.hexdigest() if self.is_unchanged() else None

    def is_unchanged(self) -> bool:
        """Since Tilewright was imported. A time in the future comes from a file server's clock, and says nothing."""
        try:
            times = [os.stat(path).st_ctime_ns for _, path in self._files]
        except OSError:
            return False
        now = time.time_ns()
        return not any(_imported.AT <= changed <= now for changed in times)

    @functools.cached_property
    def _files(self) -> list[tuple[str, str]]:
        """Each with a name that doesn't depend on where it is installed."""
        ours = [each for part in self.ours for each in _walk(part, os.path.join(_ROOT, part))]
        return ours + [each for package in self.packages for each in _identifying_files(package)]


def _walk(name: str, path: str) -> Iterator[tuple[str, str]]:
    if not os.path.isdir(path):
        yield name, path
        return
    for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
        if entry.name == "__pycache__" or entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from _walk(f"{name}/{entry.name}", entry.path)
        else:
            yield f"{name}/{entry.name}", entry.path


def _identifying_files(package: str) -> list[tuple[str, str]]:
    """The installer's list of a package's files and their hashes; with none beside it, the files themselves."""
    loaded = getattr(sys.modules.get(package), "__spec__", None)
    spec = loaded or importlib.machinery.PathFinder.find_spec(package) or importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        return []
    folder = os.path.dirname(spec.origin)
    site = os.path.dirname(folder)
    releases = [name for name in _listing(site) if name.startswith(f"{package}-") and name.endswith(".dist-info")]
    records = [(name, os.path.join(site, name, "RECORD")) for name in releases]
    if len(records) == 1 and os.path.isfile(records[0][1]):
        return records
    return [(name, path) for name, path in _walk(package, folder) if name.endswith((".py", ".so", ".pyd", ".dll"))]


@functools.cache
def _listing(folder: str) -> list[str]:
    return os.listdir(folder)
