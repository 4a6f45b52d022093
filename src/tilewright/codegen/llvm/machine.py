"""Drives LLVM: from its text form to an object file."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Sequence
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from tilewright.errors import Error
from tilewright.target import CpuTarget

TOOLCHAIN = (llvmlite.__version__, llvm.llvm_version_info)
_lock = threading.Lock()


@functools.cache
def _machine(target: CpuTarget) -> Any:
    if not re.fullmatch(r"[\w.+-]+", "".join([target.triple, target.name, *target.features]), re.ASCII):
        raise Error(f"the target {str(target)!r} has a character that no triple, processor or feature has")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        family = llvm.Target.from_triple(target.triple)
    except RuntimeError:
        raise Error(f"LLVM can't generate code for -mtriple={target.triple}") from None
    # On x86 the name only tunes, as an attribute of each function, so that it brings no instructions of its own.
    processor = "x86-64" if target.architecture == "x86_64" else target.name
    features = ",".join(f"+{feature}" for feature in sorted(target.features))
    return family.create_target_machine(processor, features, opt=2, reloc="pic", codemodel="small")


def emit(
    text: str, target: CpuTarget, *, transform_loops: bool, assembly: bool = False, imports: Sequence[str] = ()
) -> Any:
    """Object code, or assembly text. `transform_loops` lets LLVM unroll and vectorize on its own."""
    with _lock, llvm.create_context() as context:
        machine = _machine(target)
        header = f'target triple = "{target.triple}"\ntarget datalayout = "{machine.target_data}"\n'
        with llvm.parse_assembly(header + text, context) as module:
            for source in imports:
                _link_privately(module, source, context)
            module.verify()
            options = llvm.create_pipeline_tuning_options(speed_level=3 if transform_loops else 1)
            options.loop_vectorization = options.slp_vectorization = transform_loops
            options.loop_unrolling = options.loop_interleaving = transform_loops
            with llvm.create_pass_builder(machine, options) as builder, builder.getModulePassManager() as passes:
                passes.run(module, builder)
            return machine.emit_assembly(module) if assembly else machine.emit_object(module)


def _link_privately(module: Any, source: str, context: Any) -> None:
    """Each kernel gets a copy of its own of what is imported, which LLVM may then inline or drop."""
    try:
        other = llvm.parse_assembly(source, context)
        other.verify()
        other.triple, other.data_layout = module.triple, module.data_layout
        defined = {value.name for value in (*other.functions, *other.global_variables) if not value.is_declaration}
        module.link_in(other)
    except RuntimeError as error:
        raise Error(f"can't import this LLVM code: {error}") from None
    for value in (*module.functions, *module.global_variables):
        if value.name in defined and not value.name.startswith("llvm."):
            value.linkage = "internal"
