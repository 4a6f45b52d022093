"""Kernels loaded on the CPU."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.runtime.cpu import host
from tilewright.runtime.cpu.loader import Library
from tilewright.runtime.plan import Host, Kernel


class CpuProgram:
    def __init__(self, required: Host, kernels: Sequence[Kernel]) -> None:
        host.require(required.triple, required.features)
        codes = {kernel.name: kernel.code for kernel in kernels}
        self._library = Library(codes.values(), codes)

    def address(self, kernel: Kernel) -> int:
        return self._library.address(kernel.name)
