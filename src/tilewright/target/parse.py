"""From what a user writes to the hardware that it means."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeAlias

from tilewright.errors import Error
from tilewright.target.cpu import CpuTarget, cpu_target, host_cpu
from tilewright.target.gpu import GpuTarget, gpu_target
from tilewright.target.spec import FOREIGN_KINDS, parse_spec

Target: TypeAlias = CpuTarget | GpuTarget


def parse_target(spec: Any, host: Any = None) -> Target:
    """The target for "cpu", "cuda", any classic target string or its JSON form. `host` overrides a GPU's -host."""
    if isinstance(spec, CpuTarget | GpuTarget):
        return spec
    parsed = parse_spec(spec)
    options = parsed.options
    if parsed.device == "cpu":
        target = cpu_target(options.get("mtriple"), options.get("mcpu"), options.get("mattr", ()))
        return replace(target, libs=options.get("libs", ()))
    if parsed.kind in FOREIGN_KINDS:
        raise Error(f"there is no code generator for the target {parsed.kind}")
    host = host or options.get("host")
    cpu = host_cpu() if host is None else parse_target(host)
    if not isinstance(cpu, CpuTarget):
        raise Error(f"a target's host must be a CPU, not '{cpu}'")
    return gpu_target(parsed, cpu)
