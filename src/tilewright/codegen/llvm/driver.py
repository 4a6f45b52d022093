"""Drives LLVM: from its text form to an object file. Run as a script, it serves one request after another.

It imports nothing of Tilewright, so that a process of it starts quickly.
"""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm


class Refused(Exception):
    """The user's target or imported code is at fault."""


@functools.cache
def _machine(triple: str, processor: str, features: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        family = llvm.Target.from_triple(triple)
    except RuntimeError:
        raise Refused(f"LLVM can't generate code for -mtriple={triple}") from None
    return family.create_target_machine(processor, features, opt=2, reloc="pic", codemodel="small")


def emit(
    text: str, machine_name: Sequence[str], transform_loops: bool, assembly: bool, imports: Sequence[str]
) -> bytes:
    machine = _machine(*machine_name)
    header = f'target triple = "{machine_name[0]}"\ntarget datalayout = "{machine.target_data}"\n'
    with llvm.create_context() as context, llvm.parse_assembly(header + text, context) as module:
        for source in imports:
            _link_privately(module, source, context)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=3 if transform_loops else 1)
        options.loop_vectorization = options.slp_vectorization = transform_loops
        options.loop_unrolling = options.loop_interleaving = transform_loops
        with llvm.create_pass_builder(machine, options) as builder:
            passes = builder.getModulePassManager()
            passes.run(module, builder)
            # llvmlite's `close` finds the empty `_dispose` of another base class, and would leak every pass.
            llvm.NewPassManager._dispose(passes)
            passes.detach()
        return machine.emit_assembly(module).encode() if assembly else machine.emit_object(module)


def _link_privately(module: Any, source: str, context: Any) -> None:
    """Each kernel gets a copy of its own of what is imported, which LLVM may then inline or drop."""
    try:
        other = llvm.parse_assembly(source, context)
        other.verify()
        other.triple, other.data_layout = module.triple, module.data_layout
        defined = {value.name for value in (*other.functions, *other.global_variables) if not value.is_declaration}
        module.link_in(other)
    except RuntimeError as error:
        raise Refused(f"can't import this LLVM code: {error}") from None
    for value in (*module.functions, *module.global_variables):
        if value.name in defined and not value.name.startswith("llvm."):
            value.linkage = "internal"


def _serve() -> None:
    """A request is a line of JSON: the arguments of `emit`. The answer is a line: the code in hex, or null."""
    print("ready", flush=True)
    for line in sys.stdin:
        try:
            answer = emit(*json.loads(line)).hex()
        except (Refused, RuntimeError):
            answer = None
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
