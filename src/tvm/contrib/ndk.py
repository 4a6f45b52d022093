"""Linking for Android."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence

from tvm.contrib import cc
from tvm.error import TVMError


def _compiler() -> str:
    if not os.environ.get("TVM_NDK_CC"):
        raise TVMError("set the environment variable TVM_NDK_CC to the Android NDK's C++ compiler, or to ld.lld")
    return os.environ["TVM_NDK_CC"]


def create_staticlib(output: str, inputs: Iterable[str]) -> None:
    cc.create_staticlib(output, inputs, os.path.join(os.path.dirname(_compiler()), "llvm-ar"))


def get_global_symbol_section_map(path: str, *, nm: str | None = None) -> dict[str, str]:
    return cc.get_global_symbol_section_map(path, nm=nm or os.path.join(os.path.dirname(_compiler()), "llvm-nm"))


def create_shared(output: str, objects: str | Iterable[str], options: Sequence[str] | None = None) -> None:
    cc.link(_compiler(), output, objects, options or cc.SHARED, "linux-android")


vars(create_shared)["output_format"] = "so"
