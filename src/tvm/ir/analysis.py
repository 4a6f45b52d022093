"""Questions about modules."""

from __future__ import annotations

from tvm.ir.expr import GlobalVar, RelayExpr
from tvm.ir.module import IRModule


def collect_call_map(module: IRModule) -> dict[GlobalVar, list[GlobalVar]]:
    """For each function, those that it mentions."""
    from tvm.relay.expr import post_order

    return {
        var: [part for part in post_order(f) if isinstance(part, GlobalVar)] if isinstance(f, RelayExpr) else []
        for var, f in module.functions.items()
    }
