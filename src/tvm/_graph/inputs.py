"""A graph executor's inputs: whether each has been set, and who must hear when it changes."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable

import numpy as np

from tilewright.runtime.array import Array
from tilewright.runtime.device import Memory

_UNSET = np.array([0xA5, 0xC3, 0xF7, 0xFF], np.uint8)
"""As a float32 this is a NaN, and in no type is it likely to be someone's data."""


class _Loan(Memory):
    """An input's memory in a caller's hands. It lives for as long as any array shares that memory."""

    __slots__ = ("_whole",)

    def view(self, offset: int, nbytes: int | None = None) -> Memory:
        part = super().view(offset, nbytes)
        loan = _Loan(part.device, part.handle, part.address, part.nbytes)
        loan._whole = self  # type: ignore[attr-defined]
        return loan


class Input:
    """Several executors may share one. Its `watchers` hear whenever its values may have changed."""

    def __init__(self, name: str, array: Array, *, is_callers: bool = False) -> None:
        self.name, self.array = name, array
        self.watchers: weakref.WeakSet[Changes] = weakref.WeakSet()
        self._is_set = self._is_callers = is_callers
        self._filler: int | None = None  # the checksum of what stands in for its values
        self._loans: weakref.WeakSet[_Loan] = weakref.WeakSet()

    def write(self, copy_into: Callable[[Array], object]) -> None:
        copy_into(self.array)
        self._is_set = True
        self._changed()

    def lend(self) -> Array:
        """Its array, for the caller to read or write."""
        if not self.is_set():
            pattern = np.resize(_UNSET, self.array.memory.nbytes).view(self.array.dtype.numpy)
            self._fill(pattern.reshape(self.array.numpy_shape))
        memory = self.array.memory
        loan = _Loan(memory.device, memory.handle, memory.address, memory.nbytes)
        self._loans.add(loan)
        self._changed()
        return Array(loan, self.array.shape, self.array.dtype)

    def fill_for_timing(self) -> None:
        """Small floats, which overflow in no network, or zeros, which are valid indices. It stays unset."""
        shape, dtype = self.array.numpy_shape, self.array.dtype
        values = np.random.default_rng(0).random(shape, np.float32) / 64 if dtype.is_float else np.zeros(shape)
        self._fill(np.asarray(values).astype(dtype.numpy))

    def is_set(self) -> bool:
        if not self._is_set:
            written = self._filler is not None and self._filler != zlib.crc32(self.array.numpy().tobytes())
            self._is_set = written or self.array.memory.nbytes == 0
        return self._is_set

    @property
    def may_change_unseen(self) -> bool:
        return self._is_callers or bool(self._loans)

    def _fill(self, values: np.ndarray) -> None:
        self.array.copy_from(values)
        self._filler = zlib.crc32(values.tobytes())
        self._changed()

    def _changed(self) -> None:
        for watcher in self.watchers:
            watcher.inputs.add(self)


class Changes:
    """The inputs that one executor has yet to take account of."""

    def __init__(self) -> None:
        self.inputs: set[Input] = set()
        self.entries: dict[Input, int] = {}
        """Where in its graph each input that it watches is."""

    def watch(self, watched: Input, entry: int) -> None:
        self.entries[watched] = entry
        watched.watchers.add(self)
        self.inputs.add(watched)

    def forget(self, watched: Input) -> None:
        del self.entries[watched]
        watched.watchers.discard(self)
        self.inputs.discard(watched)
