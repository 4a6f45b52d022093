"""Built functions as native code with the classic calling convention, which a classic runtime can load."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.deploy.processor import undetectable_features
from tilewright.deploy.unit import Unit, has_wide_pointers
from tilewright.runtime.module import Module as Built
from tilewright.runtime.plan import PythonCall, walk
from tvm._export.blob import Factory, whole
from tvm._export.cpu import CpuFunction
from tvm._export.opencl import OpenClFunction, Programs
from tvm._export.packed import refusal


def object_files(
    functions: Mapping[str, Built], triple: str | None, factory: Factory | None = None
) -> list[bytes | bytearray]:
    """The first function is the entry. One that a classic runtime can't run says why when it is called."""
    unit, programs = Unit(triple), Programs()
    kernels: dict[str, bytes] = {}
    names = [name for name in functions if name and name.isprintable() and not name.startswith("llvm.")]
    for name in names:
        built = functions[name]
        if obstacle := _obstacle(built):
            unit.add(refusal(unit, name, f"'{name}' {obstacle}, so only Tilewright's own runtime can run it"))
        elif built.device == "cpu":
            unit.add(CpuFunction(unit, name, built.plan).build())
            kernels.update((kernel.name, kernel.code) for kernel in built.plan.kernels)
        else:
            unit.add(OpenClFunction(unit, name, built.plan, programs).build())
    if names:
        unit.data("__tvm_main__", names[0].encode() + b"\0", exported=True)
    if factory or programs.pieces:
        unit.data("__tvm_dev_mblob", whole(factory, programs.item() if programs.pieces else None), exported=True)
    return [unit.emit(), *kernels.values()]


def _obstacle(built: Built) -> str | None:
    plan = built.plan
    if built.device not in ("cpu", "opencl"):
        return f"was built for {built.device}"
    if not has_wide_pointers(plan.host.triple):
        return f"was built for {plan.host.triple}"
    if built.device == "cpu" and (features := undetectable_features(plan.host)):
        return f"was built with -mattr=+{',+'.join(features)}"
    if plan.libraries:
        return f"was built with -libs={','.join(plan.libraries)}"
    if any(isinstance(item, PythonCall) for item in walk(plan.body)):
        return "calls a Python function"
    if any(port.symbol and port.dtype.endswith("float16") for port in plan.inputs):
        return "takes a 16-bit float"
    if any(storage.image and storage.kind != "input" for storage in plan.storages):
        return "keeps a texture of its own"
    if built.device == "opencl" and any(kernel.scratch_bytes != 0 for kernel in plan.kernels):
        return "takes its shared memory from the launch"
    return None
