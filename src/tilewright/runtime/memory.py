"""Host memory for weights and arenas."""

from __future__ import annotations

import contextlib
import ctypes
import mmap

import numpy as np

from tilewright.errors import Error

ALIGNMENT, GPU_ALIGNMENT = 64, 256
MOST_SPARE_BYTES = 64 << 20
"""How much more than is wanted a block may get when it grows."""
_HUGE_PAGE = 2 << 20


def align(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def allocate(size: int, is_sparse: bool = False) -> np.ndarray:
    """Zeroed, aligned bytes. Large blocks ask for huge pages, which spare streaming kernels most TLB misses.

    One that `is_sparse` gets small pages, so that only the parts that are written take memory.
    """
    huge = size >= _HUGE_PAGE // 4 and hasattr(mmap, "MADV_HUGEPAGE")
    alignment = _HUGE_PAGE if huge else ALIGNMENT
    padded = align(size, alignment) + alignment
    try:
        if huge:
            mapping = mmap.mmap(-1, padded, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(OSError):
                mapping.madvise(mmap.MADV_NOHUGEPAGE if is_sparse else mmap.MADV_HUGEPAGE)
            block = np.frombuffer(mapping, np.uint8)
        else:
            block = np.zeros(padded, np.uint8)
    except (MemoryError, OSError, OverflowError, ValueError):
        raise Error(f"out of memory: can't allocate {size / 2**20:,.0f} MiB") from None
    start = -block.ctypes.data % alignment
    return block[start : start + size]


def aligned_copy(content: bytes | bytearray | np.ndarray) -> np.ndarray:
    block = allocate(len(content))
    block[:] = np.frombuffer(content, np.uint8)
    return block


def return_freed(nbytes: int) -> None:
    """Once about `nbytes` of temporaries are freed, gives them back to the system, which glibc would put off."""
    if nbytes >= _HUGE_PAGE and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
