"""A profile in the Trace Event Format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import json
from dataclasses import asdict

from tilewright.cli.profile.measure import Profile


def chrome_trace(profile: Profile) -> str:
    """A track for each device. Times are in microseconds."""
    tracks = list(dict.fromkeys(kernel.device for kernel in profile.kernels))
    events: list[dict[str, object]] = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": profile.model}}]
    for number, device in enumerate(tracks, 1):
        events.append({"ph": "M", "pid": 1, "tid": number, "name": "thread_name", "args": {"name": device or "copies"}})
    for kernel in profile.kernels:
        where = {"pid": 1, "tid": tracks.index(kernel.device) + 1, "ts": kernel.start_ms * 1e3, "dur": kernel.ms * 1e3}
        events.append({"ph": "X", "name": kernel.name, "cat": "kernel", **where, "args": asdict(kernel)})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
