"""Maps a file of weights, where that is as safe and as fast to compute with as a copy. Only Linux tells."""

from __future__ import annotations

import io
import mmap
import os
from pathlib import Path

import numpy as np

_HUGE_PAGE = 2 << 20
_LOCAL_SYSTEMS = ("ext4", "xfs", "f2fs", "overlay", "tmpfs")
"""On these a deleted file lasts as long as its mapping. On a server's, reading it would end the process."""


def map_on_huge_pages(file: io.FileIO, nbytes: int) -> np.ndarray | None:
    """None if it would mostly get small pages, on which models that stream their weights are 2 to 6% slower."""
    try:
        status = os.fstat(file.fileno())
        if status.st_size != nbytes or _file_system(status.st_dev) not in _LOCAL_SYSTEMS:
            return None
        before = _bytes_on_huge_pages()
        mapping = mmap.mmap(file.fileno(), nbytes, access=mmap.ACCESS_READ)
        mapping.madvise(mmap.MADV_HUGEPAGE)
        content = np.frombuffer(mapping, np.uint8)
        content[::_HUGE_PAGE].copy()  # a page is mapped when it is first read
        return content if _bytes_on_huge_pages() - before > nbytes // 2 else None
    except OSError:
        return None


def _file_system(device: int) -> str | None:
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            return line.partition(" - ")[2].split()[0]
    return None


def _bytes_on_huge_pages() -> int:
    """Of all files that this process has mapped."""
    lines = map(str.split, Path("/proc/self/smaps_rollup").read_text().splitlines())
    return sum(int(words[1]) << 10 for words in lines if words[0] in ("FilePmdMapped:", "ShmemPmdMapped:"))
