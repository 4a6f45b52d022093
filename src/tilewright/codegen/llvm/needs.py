"""What a Plan asks of the processor that runs it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from tilewright.codegen.llvm.pool import compile_host
from tilewright.dtype import BFLOAT16, FLOAT16, UINT8, DType, as_dtype
from tilewright.ir import Function
from tilewright.ir.expr import Call
from tilewright.ir.traverse import block_nodes
from tilewright.runtime.plan import Host
from tilewright.target import CpuTarget
from tilewright.target.cpu import NARROW_FEATURES


def host_for(target: CpuTarget, functions: Iterable[Function]) -> Host:
    """Without the features for narrow types if no function can use them, so that other processors run it too."""
    host = compile_host(target)
    # On Arm, LLVM may find the instructions by itself in any code on narrow types.
    dtypes = {BFLOAT16, FLOAT16, as_dtype("int8"), UINT8} if target.architecture == "aarch64" else {BFLOAT16}
    if NARROW_FEATURES.isdisjoint(host.features) or any(_may_use_them(function, dtypes) for function in functions):
        return host
    return replace(host, features=tuple(name for name in host.features if name not in NARROW_FEATURES))


def _may_use_them(function: Function, dtypes: Collection[DType]) -> bool:
    return bool(function.attributes.imports) or any(
        node.dtype.scalar in dtypes or (isinstance(node, Call) and node.intrinsic.name.startswith("llvm."))
        for node in block_nodes(function.body)
    )
