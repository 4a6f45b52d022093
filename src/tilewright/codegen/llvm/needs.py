"""What a Plan asks of the processor that runs it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tilewright.codegen.llvm.pool import compile_host
from tilewright.dtype import BFLOAT16
from tilewright.ir import Function
from tilewright.ir.expr import Call
from tilewright.ir.traverse import block_nodes
from tilewright.runtime.plan import Host
from tilewright.target import CpuTarget
from tilewright.target.cpu import NARROW_FEATURES


def host_for(target: CpuTarget, functions: Iterable[Function]) -> Host:
    """Without x86's features for narrow types if no function can use them, so that other processors run it too."""
    host = compile_host(target)
    has_them = target.architecture == "x86_64" and not NARROW_FEATURES.isdisjoint(host.features)
    if not has_them or any(map(_may_use_them, functions)):
        return host
    return replace(host, features=tuple(name for name in host.features if name not in NARROW_FEATURES))


def _may_use_them(function: Function) -> bool:
    """LLVM never picks their instructions by itself, as it may on Arm."""
    return bool(function.attributes.imports) or any(
        node.dtype.scalar is BFLOAT16 or (isinstance(node, Call) and node.intrinsic.name.startswith("llvm."))
        for node in block_nodes(function.body)
    )
