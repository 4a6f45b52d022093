"""The makers' run-time compilers, which need no device."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tilewright.errors import Error
from tilewright.runtime.device import import_extra
from tilewright.runtime.gpu.hip import find_library
from tilewright.target.gpu import GpuTarget


class Nvrtc:
    def __init__(self) -> None:
        self._api = import_extra("cuda.bindings.nvrtc", "cuda")
        try:
            self.version = self._call("nvrtcVersion")
        except (OSError, RuntimeError) as error:
            raise Error(f"NVRTC can't be loaded ({error}); run: pip install 'tilewright[cuda]'") from None

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._api, name)(*arguments)
        if status:
            raise Error(f"{name} failed with {status.name}")
        return results

    def compile(self, source: bytes, arch: str, form: str = "CUBIN", more_options: Sequence[str] = ()) -> bytes:
        """A cubin, or for the form "PTX", that text."""
        (program,) = self._call("nvrtcCreateProgram", source, b"kernels.cu", 0, [], [])
        try:
            options = [f"--gpu-architecture={arch}".encode(), b"--std=c++17", b"--disable-warnings", b"--fmad=false"]
            options += map(str.encode, more_options)
            if self._api.nvrtcCompileProgram(program, len(options), options)[0]:
                log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise Error(f"NVRTC can't compile for {arch}: {log.strip()}")
            return self._fetch(program, form)
        finally:
            self._api.nvrtcDestroyProgram(program)

    def _fetch(self, program: Any, what: str) -> bytes:
        content = bytearray(*self._call(f"nvrtcGet{what}Size", program))
        self._call(f"nvrtcGet{what}", program, content)
        return bytes(content)


class Hiprtc:
    """Runs in a process of its own, since it ends the process on an architecture that it doesn't know."""

    def __init__(self) -> None:
        self._library = find_library("hiprtc")
        self.version = os.path.realpath(self._library)

    def compile(self, source: bytes, arch: str) -> bytes:
        """A code object."""
        command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("hiprtc.py")), self._library, arch]
        result = subprocess.run(command, input=source, capture_output=True)
        if result.returncode:
            log = result.stderr.decode(errors="replace").strip() or "it crashed; a newer ROCm may know this GPU"
            raise Error(f"hiprtc can't compile for {arch}: {log}")
        return result.stdout


def find_compiler(kind: str) -> Nvrtc | Hiprtc | None:
    """None where the driver compiles source when it loads it."""
    return Nvrtc() if kind == "cuda" else Hiprtc() if kind == "rocm" else None


def compiler_for(target: GpuTarget) -> Nvrtc | Hiprtc | None:
    if not target.emulated:
        return find_compiler(target.kind)
    # The emulator runs the source. NVRTC is quick enough to check it as well, where it is installed.
    with contextlib.suppress(Error):
        return Nvrtc() if target.kind == "cuda" else None
    return None
