"""A profile as rows of text, for the terminal and the page."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Sequence

from tilewright.cli.profile.measure import Kernel, Profile
from tilewright.cli.terminal import brief_target, printable, report

KERNEL_COLUMNS = ("step", "kernel", "ms", "time", "GFLOP/s", "GB/s", "roofline", "bound", "nodes")
FAMILY_COLUMNS = ("kernel", "steps", "ms", "time", "GFLOP/s", "GB/s")
TEXT_COLUMNS = ("kernel", "bound", "nodes")


def summary(profile: Profile) -> list[tuple[str, str]]:
    return [
        ("target", brief_target(profile.target, profile.threads)),
        ("time", str(profile.timing)),
        ("kernels", f"{profile.kernels_ms:.3f} ms in {len(profile.kernels)} steps"),
        *(("roofline", str(roofline)) for roofline in profile.rooflines),
    ]


def slowest_first(profile: Profile) -> list[Kernel]:
    return sorted(profile.kernels, key=lambda kernel: -kernel.ms)


def kernel_row(profile: Profile, kernel: Kernel) -> list[str]:
    share = "" if kernel.roofline_share is None else f"{kernel.roofline_share:.0%}"
    figures = _figures(profile, [kernel])
    return [
        str(kernel.step),
        printable(kernel.name),
        *figures,
        share,
        kernel.bound or "",
        printable(", ".join(kernel.nodes)),
    ]


def family_rows(profile: Profile) -> list[list[str]]:
    return [[printable(name), str(len(each)), *_figures(profile, each)] for name, each in profile.families().items()]


def _figures(profile: Profile, kernels: Sequence[Kernel]) -> list[str]:
    ms = sum(kernel.ms for kernel in kernels)
    amounts = sum(kernel.flops for kernel in kernels), sum(kernel.bytes for kernel in kernels)
    return [f"{ms:.3f}", f"{profile.part(ms):.1%}", *(f"{amount / ms / 1e6 if ms else 0:,.1f}" for amount in amounts)]


def print_profile(profile: Profile, in_order: bool, more: Sequence[tuple[str, str]]) -> None:
    kernels = profile.kernels if in_order else slowest_first(profile)
    _print_table(KERNEL_COLUMNS, [kernel_row(profile, kernel) for kernel in kernels])
    _print_table(FAMILY_COLUMNS, family_rows(profile))
    report([*summary(profile), *more], {}, as_json=False)


def _print_table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Only a terminal's lines are cut to fit."""
    room = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    widths = [max(map(len, cells)) for cells in zip(columns, *rows, strict=True)]
    for row in (columns, *rows):
        cells = zip(row, widths, columns, strict=True)
        line = "  ".join(cell.ljust(n) if name in TEXT_COLUMNS else cell.rjust(n) for cell, n, name in cells).rstrip()
        print(line if len(line) <= room else line[: room - 3] + "...")
    print()
