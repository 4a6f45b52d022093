"""The CPU as a device: loading machine code, and running it on a pool of threads."""

from tilewright.runtime.cpu.host import available_cores

__all__ = ["available_cores"]
