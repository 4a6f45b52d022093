"""Passes that call a program's own functions: its rules for operators, and its patterns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tvm.error import TVMError
from tvm.ir import IRModule
from tvm.relay._rewriting import has_types, is_call, replaced, with_types
from tvm.relay.dataflow_pattern import DFPattern
from tvm.relay.dataflow_pattern.rewriting import partition_among
from tvm.relay.expr import Expr, Function, TupleWrapper
from tvm.relay.transform._passes import FunctionPass, rewriting
from tvm.transform import Pass, PassContext, PassInfo


def hook_result(result: object, key: str, name: str) -> Expr | None:
    if not isinstance(result, Expr | TupleWrapper | None):
        raise TVMError(f"the {key} of {name} must return an expression or None, not {result!r}")
    return result.astuple() if isinstance(result, TupleWrapper) else result


def legalizing(name: str, key: str, otherwise: Callable[[Any, Any], Expr] = lambda old, new: new) -> Pass:
    def rule(old: Expr, new: Any) -> Expr:
        if not (is_call(old) and has_types(old)):
            return new
        hook = old.op.get_attr(key)
        types = hook and [part.checked_type for part in (*old.args, old)]
        result = hook and hook_result(hook(old.attrs, list(new.args), types), key, old.op.name)
        return otherwise(old, new) if result is None else result

    return rewriting(name, 1, lambda function: replaced(function, rule))


def Legalize(legalize_map_attr_name: str = "FTVMLegalize") -> Pass:
    """An operator's attribute of that name, `hook(attrs, args, types)`, gives the replacement for a call, or None."""
    return legalizing("Legalize", legalize_map_attr_name)


def MergeComposite(pattern_table: Sequence[Sequence[Any]]) -> Pass:
    """An entry is a name, a pattern, and perhaps a check. A match becomes a function whose "Composite" is the name."""
    for entry in pattern_table:
        if len(entry) not in (2, 3) or not isinstance(entry[1], DFPattern):
            raise TVMError(f"an entry of a pattern table is (name, pattern) or (name, pattern, check), not {entry!r}")

    def merge(function: Function, mod: IRModule, context: PassContext) -> Any:
        result: Expr = function
        for name, pattern, *check in pattern_table:
            result = with_types(result, mod.by_name) if check else result
            result = partition_among(pattern, result, {"Composite": name}, check[0] if check else None, mod.by_name)
        return result

    return FunctionPass(merge, PassInfo(0, "MergeComposite"))
