"""Makes some operators compute in another type, with no care for their results. It is meant for timing them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from tvm.ir import IRModule
from tvm.relay._operator import Op, get
from tvm.relay._rewriting import call_of, is_call, remade, replaced, with_types
from tvm.relay.expr import Call, Expr, post_order
from tvm.relay.expr_functor import ExprMutator


class RecastMutator(ExprMutator):
    """Changes the calls of `valid_ops`, of which there are `valid_op_count`, but for those with these numbers."""

    def __init__(
        self, dtype: str, out_dtype: str, valid_ops: Collection[Op], valid_op_count: int, skip_layers: Sequence[int]
    ) -> None:
        super().__init__()
        self.dtype, self.out_dtype, self.valid_ops = dtype, out_dtype, valid_ops
        self.skip_layers = [n + valid_op_count if n < 0 else n for n in skip_layers]

    def visit(self, expr: Expr) -> Any:
        calls = [part for part in post_order(expr) if is_call(part) and part.op in self.valid_ops]
        chosen = {call for n, call in enumerate(calls) if n not in self.skip_layers}

        def rule(old: Call, new: Call) -> Expr:
            if old not in chosen:
                return new
            attrs = {"out_dtype": self.out_dtype} if "out_dtype" in old.attrs else {}
            result = remade(new, [call_of("cast", arg, self.dtype) for arg in new.args], **attrs)
            return call_of("cast", result, old.checked_type.dtype)

        return replaced(expr, rule)


def recast(
    expr: Expr | IRModule,
    dtype: str,
    out_dtype: str,
    ops: Sequence[str] | None = None,
    skip_layers: Sequence[int] | None = None,
) -> Any:
    """The operators are 2-D convolutions unless `ops` names others. Their results are cast back to their old types."""
    if isinstance(expr, IRModule):
        main = recast(with_types(expr["main"], expr.by_name), dtype, out_dtype, ops, skip_layers)
        return expr.with_functions({**expr.by_name, "main": main})
    valid = [get(name) for name in ops or ["nn.conv2d"]]
    count = sum(is_call(part) and part.op in valid for part in post_order(expr))
    return RecastMutator(dtype, out_dtype, valid, count, skip_layers or ()).visit(with_types(expr))
