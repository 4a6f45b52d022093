"""What the names of precisions mean."""

from __future__ import annotations

from dataclasses import replace

from tilewright.dtype import DType, as_dtype
from tilewright.errors import Error
from tilewright.target import GpuTarget, Target

PRECISIONS = ("float32", "tf32", "float16", "bfloat16")


def parse_precision(precision: object, target: Target) -> tuple[Target, DType | None]:
    """The target to compile for, and the 16-bit type, if any, to which float32 values are narrowed."""
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise Error(f"precision must be one of {', '.join(map(repr, PRECISIONS))}, not {precision!r}")
    if precision != "tf32":
        return target, None if precision == "float32" else as_dtype(precision)
    if not isinstance(target, GpuTarget) or target.capability < 80:
        raise Error(f"the precision 'tf32' needs an NVIDIA GPU from sm_80 on, but the target is '{target}'")
    return replace(target, tf32=True), None
