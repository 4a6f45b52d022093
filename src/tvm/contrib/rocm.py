"""What an AMD GPU can do, and where ROCm's tools are."""

from __future__ import annotations

import os
import re
import shutil

from tvm.contrib._programs import run
from tvm.error import InvalidValue, TVMError
from tvm.runtime.devices import rocm
from tvm.target import llvm_version_major


def find_rocm_path() -> str:
    path = os.environ.get("ROCM_PATH", "/opt/rocm")
    if not os.path.isdir(path):
        raise TVMError(f"ROCm is not in '{path}'; set ROCM_PATH")
    return path


def find_lld(required: bool = True) -> list[str]:
    own = os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "llvm", "bin", "ld.lld")
    found = list(filter(None, map(shutil.which, [f"ld.lld-{llvm_version_major()}", "ld.lld", own])))
    if required and not found:
        raise TVMError("ld.lld is neither on the PATH nor under ROCM_PATH")
    return found


def rocm_link(in_file: str, out_file: str, lld: str | None = None) -> None:
    run([lld or find_lld()[0], "--no-undefined", "-shared", in_file, "-o", out_file])


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    """Of "9.0", or of a name such as "gfx90a"."""
    if match := re.fullmatch(r"(\d+)\.(\d+)(?:\..*)?|gfx(\d+)(\d)\w(?::.*)?", str(compute_version)):
        return int(match[1] or match[3]), int(match[2] or match[4])
    raise InvalidValue(f"{compute_version!r} is not a compute version, such as '9.0'")


def have_matrixcore(compute_version: str | None = None) -> bool:
    if compute_version is None:
        rocm().native.require()
    return parse_compute_version(compute_version or rocm().compute_version)[0] >= 8
