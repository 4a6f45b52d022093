"""What this machine is."""

from __future__ import annotations

import ctypes
import functools
import math
import os
from collections.abc import Collection
from pathlib import Path

import llvmlite.binding as llvm

from tilewright.errors import Error
from tilewright.runtime.cpu.features import (
    ARCH_PRCTL,
    GET_SUPPORTED_STATE,
    REQUEST_STATE,
    TILE_DATA,
    hardware_capabilities,
    uses_tiles,
)

_MOST_THREADS = 1024


def triple() -> str:
    return llvm.get_process_triple()


def cpu_name() -> str:
    return llvm.get_host_cpu_name()


def architecture(triple: str) -> str:
    name = triple.split("-")[0]
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)


@functools.cache
def features() -> frozenset[str]:
    try:
        found = {name for name, present in llvm.get_host_cpu_features().items() if present}
    except RuntimeError:  # LLVM can't ask on every system
        found = set()
    if "linux" in triple():  # where LLVM knows few of Arm's features, and not dotprod
        for name, masks in hardware_capabilities(architecture(triple())).items():
            if all(_auxiliary_value(entry) & mask == mask for entry, mask in masks.items()):
                found.add(name)
        if uses_tiles(found) and not _linux_saves_tiles():
            found = {name for name in found if not uses_tiles([name])}
    return frozenset(found | {"neon"} if architecture(triple()) == "aarch64" else found)


def _auxiliary_value(entry: int) -> int:
    return ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))(entry)


def _arch_prctl(code: int, argument: int) -> bool:
    return ctypes.CFUNCTYPE(*[ctypes.c_long] * 4)(("syscall", ctypes.CDLL(None)))(ARCH_PRCTL, code, argument) == 0


def _linux_saves_tiles() -> bool:
    state = ctypes.c_uint64()
    return _arch_prctl(GET_SUPPORTED_STATE, ctypes.addressof(state)) and bool(state.value >> TILE_DATA & 1)


def require(wanted_triple: str, wanted_features: Collection[str]) -> None:
    """Refuses code that this machine can't run, and gets the system's leave for code that needs it."""
    if _platform(wanted_triple) != _platform(triple()):
        raise Error(f"this code was compiled for {wanted_triple}, but this machine is {triple()}; compile it here")
    missing = sorted(set(wanted_features) - features())
    if missing:
        plain = "-mcpu=x86-64-v3" if architecture(triple()) == "x86_64" else f"-mtriple={wanted_triple}"
        raise Error(
            f"this code uses instructions that this CPU ({cpu_name()}) lacks: {', '.join(missing)}; "
            f"compile it here, or for a target that both machines can run, such as 'llvm {plain}'"
        )
    if uses_tiles(wanted_features) and "linux" in triple() and not _arch_prctl(REQUEST_STATE, TILE_DATA):
        raise Error(
            "this code uses AMX, which Linux refuses to this process, as it does if a thread's signal stack is too "
            "small; compile it for the target 'llvm -mattr=-amx-tile'"
        )


def _platform(triple: str) -> tuple[str, bool, bool]:
    return architecture(triple), "apple" in triple, "windows" in triple


def available_cores() -> int:
    """The physical cores that this process may use, given its affinity and its control group's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    # Two threads of one core share its vector units.
    cores = {
        _read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in os.sched_getaffinity(0)
    }
    return max(1, math.ceil(min(len(cores), _quota())))


def thread_count(threads: int | None) -> int:
    """`threads` if it is valid; for None, a thread for each available core."""
    if threads is None:
        return available_cores()
    if isinstance(threads, bool) or not hasattr(threads, "__index__") or not 1 <= threads <= _MOST_THREADS:
        raise Error(f"threads must be a whole number from 1 to {_MOST_THREADS}, not {threads!r}")
    return int(threads)


def _quota() -> float:
    """How many cores' time the control groups allow."""
    root = Path("/sys/fs/cgroup")
    own = next((line[3:] for line in _read("/proc/self/cgroup").splitlines() if line.startswith("0::")), "/")
    group = root / own.lstrip("/")
    limits = [_read(folder / "cpu.max").split() for folder in (group, *group.parents) if folder.is_relative_to(root)]
    limits.append([_read(root / "cpu" / "cpu.cfs_quota_us"), _read(root / "cpu" / "cpu.cfs_period_us")])
    shares = [int(limit[0]) / int(limit[1]) for limit in limits if len(limit) == 2 and all(map(str.isdigit, limit))]
    return min(shares, default=math.inf)


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
