"""The functions that a program registers to see, change or compile a GPU's source."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Sequence
from dataclasses import replace

from tilewright.environment import finishing_kernels
from tilewright.runtime.callbacks import FUNCTIONS
from tilewright.runtime.plan import Kernel
from tilewright.target import GpuTarget
from tilewright.target.compilers import compiler_for
from tvm.error import TVMError
from tvm.runtime.registry import PackedFunc
from tvm.target import Target

_WITHOUT_A_STEP = {
    "vulkan": ("tvm_callback_vulkan_postproc",),
    "metal": ("tvm_callback_metal_compile",),
    "rocm": ("tvm_callback_rocm_link", "tvm_callback_rocm_bitcode_path"),
}


def _call(name: str, source: str, target: GpuTarget) -> object:
    """Late releases also pass the target."""
    callback = FUNCTIONS[name]
    try:
        inspect.signature(callback.function if isinstance(callback, PackedFunc) else callback).bind(source, target)
    except TypeError:
        return callback(source)
    return callback(source, Target(str(target)))


def _edited(source: bytes, names: Sequence[str], target: GpuTarget) -> bytes:
    name = f"tvm_callback_{target.kind}_postproc"
    if name not in FUNCTIONS:
        return source
    text = _call(name, source.decode(), target)
    if not isinstance(text, str):
        raise TVMError(f"{name} must return the source to compile, not a {type(text).__name__}")
    if lost := [kernel for kernel in names if kernel not in text]:
        raise TVMError(f"the source that {name} returned must still define the kernel {lost[0]}")
    return text.encode()


def _compiled(source: bytes, target: GpuTarget) -> bytes:
    name = f"tvm_callback_{target.kind}_compile"
    if name not in FUNCTIONS:
        compiler = compiler_for(target)
        return compiler.compile(source, target.arch) if compiler else b""
    code = _call(name, source.decode(), target)
    if not isinstance(code, str | bytes | bytearray):
        raise TVMError(f"{name} must return PTX or a cubin, not a {type(code).__name__}")
    return (code.encode() if isinstance(code, str) else bytes(code)) + b"\0"  # which ends PTX


def _finish(kernels: Sequence[Kernel], target: GpuTarget) -> list[Kernel]:
    for name in _WITHOUT_A_STEP.get(target.kind, ()):
        if name in FUNCTIONS:
            raise TVMError(f"{name} is registered, but Tilewright builds for {target.kind} without that step")
    finished = {}
    for source, code in {kernel.source: kernel.code for kernel in kernels}.items():
        edited = _edited(source, [kernel.name for kernel in kernels if kernel.source == source], target)
        is_stale = edited != source or f"tvm_callback_{target.kind}_compile" in FUNCTIONS
        finished[source] = edited, _compiled(edited, target) if is_stale else code
    return [replace(kernel, source=finished[kernel.source][0], code=finished[kernel.source][1]) for kernel in kernels]


def registered_callbacks() -> contextlib.AbstractContextManager[None]:
    """Kernels that are built inside it go through them."""
    return finishing_kernels(_finish)
