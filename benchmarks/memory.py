"""Peak resident memory of this process, on Linux."""

from __future__ import annotations

from pathlib import Path


def status_bytes(field: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


class PeakMemory:
    """Measures how far the peak rises above the level at which this object was made."""

    def __init__(self) -> None:
        try:
            Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
            self.level: int | None = status_bytes("VmRSS")
        except OSError:
            self.level = None

    def rise(self) -> int | None:
        """In bytes, or None on a system that can't tell."""
        return None if self.level is None else status_bytes("VmHWM") - self.level
