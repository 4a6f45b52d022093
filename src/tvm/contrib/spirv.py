"""SPIR-V's own tools."""

from __future__ import annotations

from tvm.contrib._programs import run
from tvm.contrib.utils import tempdir


def optimize(spv_bin: bytes | bytearray) -> bytearray:
    with tempdir() as folder:
        (folder / "in.spv").write_bytes(spv_bin)
        run(["spirv-opt", "-O", folder.relpath("in.spv"), "-o", folder.relpath("out.spv")])
        return bytearray((folder / "out.spv").read_bytes())
