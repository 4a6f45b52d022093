"""What an NVIDIA GPU can do, and compiling CUDA source for it with NVRTC."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path
from typing import Any

from tilewright.files import atomic_write
from tilewright.runtime.device import import_extra
from tilewright.target import GpuTarget, parse_target
from tilewright.target.compilers import Nvrtc
from tvm.contrib._programs import run
from tvm.error import InvalidValue, TVMError
from tvm.runtime.devices import device
from tvm.target import Target


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    match = re.match(r"(\d+)\.(\d)", str(compute_version))
    if match is None:
        raise InvalidValue(f"{compute_version!r} is not a compute version, such as '8.0'")
    return int(match[1]), int(match[2])


def _hardware(target: Any = None) -> GpuTarget:
    chosen = Target(target or Target.current() or "cuda")
    hardware = parse_target(chosen.spec if chosen.spec.device == "cuda" else "cuda")
    assert isinstance(hardware, GpuTarget)
    return hardware


def get_target_compute_version(target: Any = None) -> str:
    return "{}.{}".format(*divmod(_hardware(target).capability, 10))


def have_fp16(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (5, 3)


def have_int8(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (6, 1)


def have_tensorcore(compute_version: str | None = None, target: Any = None) -> bool:
    return parse_compute_version(compute_version or get_target_compute_version(target)) >= (7, 0)


def have_bf16(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (8, 0)


def have_fp8(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (8, 9)


def have_cudagraph() -> bool:
    return device("cuda").exist


def find_cuda_path() -> str:
    """The toolkit's folder. Tilewright itself needs none."""
    nvcc = shutil.which("nvcc")
    for folder in (os.environ.get("CUDA_PATH"), nvcc and str(Path(nvcc).resolve().parents[1]), "/usr/local/cuda"):
        if folder and os.path.isdir(folder):
            return folder
    raise TVMError("can't find the CUDA toolkit; set CUDA_PATH")


def get_cuda_version(cuda_path: str | None = None) -> tuple[int, ...]:
    """That of a toolkit or, by default, that of NVRTC, which compiles our kernels."""
    if cuda_path is None:
        return (*import_extra("cuda.bindings.nvrtc", "cuda").nvrtcVersion()[1:], 0)
    found = re.search(r"V(\d+)\.(\d+)\.(\d+)", run([os.path.join(cuda_path, "bin", "nvcc"), "--version"]))
    if found is None:
        raise TVMError(f"the nvcc in '{cuda_path}' doesn't tell its version")
    return tuple(map(int, found.groups()))


def tvm_callback_cuda_compile(code: str, target: Any = None) -> bytearray:
    return compile_cuda(code, "ptx", _hardware(target).arch)


def compile_cuda(
    code: str,
    target_format: str = "ptx",
    arch: Any = None,
    options: Any = None,
    path_target: str | None = None,
    *,
    target: str | None = None,
) -> bytearray:
    """PTX text or a cubin. `arch` is a name such as "sm_80", or nvcc's options that hold one."""
    kind = target or target_format
    if kind not in ("ptx", "cubin"):
        raise InvalidValue(f"CUDA source compiles to 'ptx' or 'cubin', not to {kind!r}")
    named = re.search(r"sm_\d+[af]?", str(arch))
    more = [options] if isinstance(options, str) else options or ()
    output = Nvrtc().compile(code.encode(), named[0] if named else _hardware().arch, kind.upper(), more)
    output = output.rstrip(b"\0") if kind == "ptx" else output
    if path_target:
        with atomic_write(path_target) as file:
            file.write(output)
    return bytearray(output)
