"""How many CPU threads a classic program asks for."""

from __future__ import annotations

import os

from tilewright.runtime.cpu.host import thread_count


def requested_threads() -> int | None:
    """The number in TVM_NUM_THREADS. None, if that is unset or zero, stands for one for each core."""
    text = os.environ.get("TVM_NUM_THREADS", "").strip()
    return thread_count(int(text)) if text.isdecimal() and int(text) else None
