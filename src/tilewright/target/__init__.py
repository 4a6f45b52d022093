"""What a piece of hardware offers a kernel. Internal."""

from tilewright.target.cpu import CpuTarget, cpu_target, host_cpu

__all__ = ["CpuTarget", "cpu_target", "host_cpu"]
