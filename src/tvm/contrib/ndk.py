"""Linking for Android."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence

from tvm.contrib import cc
from tvm.error import TVMError


def create_shared(output: str, objects: str | Iterable[str], options: Sequence[str] | None = None) -> None:
    if not os.environ.get("TVM_NDK_CC"):
        raise TVMError("set the environment variable TVM_NDK_CC to the Android NDK's C++ compiler, or to ld.lld")
    cc.link(os.environ["TVM_NDK_CC"], output, objects, options or cc.SHARED, "linux-android")


vars(create_shared)["output_format"] = "so"
