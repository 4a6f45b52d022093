"""Links object code into this process."""

from __future__ import annotations

import ctypes
import functools
import itertools
import threading
from collections.abc import Iterable
from typing import Any

import llvmlite.binding as llvm

from tilewright.errors import Error
from tilewright.runtime.callbacks import SYMBOLS

_LIBRARIES_IN_A_JIT = 16
_serials = itertools.count()
_lock = threading.Lock()


@functools.lru_cache(maxsize=1)
def _jit(generation: int) -> Any:
    """A JIT keeps 10 KiB of each library that it ever had, so each serves only a few. It ends with the last of them."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


class Library:
    """Loaded code. Its addresses are valid for as long as this object lives."""

    def __init__(self, objects: Iterable[bytes], symbols: Iterable[str]) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for name, function in list(SYMBOLS.items()):
            builder.import_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
        for code in objects:
            builder.add_object_img(code)
        for symbol in symbols:
            builder.export_symbol(symbol)
        try:
            with _lock:
                generation, number = divmod(next(_serials), _LIBRARIES_IN_A_JIT)
                self._tracker = builder.link(_jit(generation), f"tilewright{number}")
        except RuntimeError as error:
            raise Error(f"can't load compiled code; does it call a function that this process lacks? {error}") from None

    def address(self, symbol: str) -> int:
        return self._tracker[symbol]
