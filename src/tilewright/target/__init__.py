"""What a piece of hardware offers a kernel. Internal."""

from tilewright.target.cpu import CpuTarget, cpu_target, host_cpu
from tilewright.target.gpu import GpuTarget
from tilewright.target.parse import Target, parse_target
from tilewright.target.spec import TargetSpec, parse_spec

__all__ = ["CpuTarget", "GpuTarget", "Target", "TargetSpec", "cpu_target", "host_cpu", "parse_spec", "parse_target"]
