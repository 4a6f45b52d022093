"""What `tilewright devices` says of GPUs."""

from __future__ import annotations

import itertools
from dataclasses import asdict
from typing import Any

from tilewright.runtime.device import BACK_ENDS, AbsentDevice, get_device


def survey_gpus() -> tuple[list[tuple[str, str]], list[dict[str, Any]], dict[str, str]]:
    """Lines of text, the facts of each device, and why each back end without one has none."""
    lines, found, absent = [], [], {}
    for kind in (kind for kind in BACK_ENDS if kind != "cpu"):
        first = get_device(kind)
        if isinstance(first, AbsentDevice):
            absent[kind] = first.problem
            lines.append((kind, f"none: {first.problem}"))
        for device in itertools.takewhile(lambda d: d.exists, (get_device(kind, n) for n in itertools.count())):
            limits = device.limits
            found.append({"target": kind, "index": device.index, "emulated": device.emulated, **asdict(limits)})
            lines += [
                (f"{kind}:{device.index}", f"{limits.name} ({limits.arch})" if limits.arch else limits.name),
                ("  blocks", f"{limits.max_threads} threads, {limits.max_shared_bytes // 1024} KiB of shared memory"),
            ]
            if limits.memory_bytes:
                size = f"{limits.multiprocessors} multiprocessors, {limits.memory_bytes / 2**30:.1f} GiB of memory"
                lines.append(("  size", size))
    return lines, found, absent
