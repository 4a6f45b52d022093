"""Visits a program's parts, or takes some of them out."""

from __future__ import annotations

from collections.abc import Callable

from tvm.error import InvalidValue
from tvm.ir import IRModule, structural_hash
from tvm.relay._rewriting import is_primitive
from tvm.relay.expr import Call, Expr, Function, GlobalVar, Tuple, TupleGetItem, post_order
from tvm.relay.transform import FuseOps, SimplifyInference


def post_order_visit(expr: Expr, fvisit: Callable[[Expr], object]) -> None:
    for part in post_order(expr):
        fvisit(part)


def extract_fused_functions(mod: IRModule) -> dict[GlobalVar, Function]:
    """The different primitive functions that fusion makes of "main", named by their hashes."""
    parts = post_order(FuseOps(3)(SimplifyInference()(mod))["main"])
    found = {structural_hash(part): part for part in parts if isinstance(part, Function) and is_primitive(part)}
    return {GlobalVar(str(number % 2**64)): function for number, function in found.items()}


def extract_intermdeiate_expr(mod: IRModule, expr_id: int) -> IRModule:
    """A module that computes one part of "main". Calls, tuples and their fields are numbered in post-order."""
    parts = [part for part in post_order(mod["main"]) if isinstance(part, Call | Tuple | TupleGetItem)]
    if not 0 <= expr_id < len(parts):
        raise InvalidValue(f'"main" has {len(parts)} expressions, so none has the number {expr_id}')
    return IRModule.from_expr(parts[expr_id], {name: f for name, f in mod.by_name.items() if name != "main"})
