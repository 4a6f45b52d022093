"""Passes that say in spans where each part of a program is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from tvm.ir import IRModule, SourceName, Span
from tvm.relay._operator import Op
from tvm.relay._rewriting import users_of
from tvm.relay.expr import Call, Expr, Function, GlobalVar, post_order, rewrite, with_fields
from tvm.relay.transform._passes import FunctionPass
from tvm.transform import ModulePass, Pass, PassContext, PassInfo

SUFFIX_STRING = "_PART_"


def AnnotateSpans() -> Pass:
    """Each part gets its place in the module's text."""

    def run(mod: IRModule, context: PassContext) -> IRModule:
        from tvm.relay.parser import parse

        return parse(mod.astext(show_meta_data=True), "GeneratedSource")

    return ModulePass(run, PassInfo(0, "AnnotateSpans"))


def _with_spans(function: Function, span_of: Callable[[Expr], Span | None]) -> Function:
    def rule(old: Expr, new: Expr) -> Expr:
        return (
            new if isinstance(old, Op | GlobalVar) else with_fields(new, *[None] * len(new._fields), span=span_of(old))
        )

    return rewrite(function, rule)


def _index(function: Function) -> Function:
    order = {part: n for n, part in enumerate(post_order(function))}
    users, dominators = users_of(order), {order[function]: order[function]}
    for part in reversed(order):
        first, *others = [order[user] for user in users[part]] or [order[part]]
        for other in others:
            while first != other:
                first, other = (dominators[first], other) if first < other else (first, dominators[other])
        dominators[order[part]] = first
    return _with_spans(
        function, lambda part: Span(SourceName("index"), order[part], order[part], *[dominators[order[part]]] * 2)
    )


def CapturePostDfsIndexInSpans() -> Pass:
    """A part's line is its number in post-order. Its column is that of the first part that all its uses go through."""
    return FunctionPass(lambda function, *_: _index(function), PassInfo(0, "CapturePostDfsIndexInSpans"))


def tag_suffixes(mod: IRModule) -> IRModule:
    """Numbers the calls in "main" that have the same source, so that each has a name of its own."""
    counts: Counter[str] = Counter()

    def numbered(part: Expr) -> Span | None:
        span = part.span
        if not (isinstance(part, Call) and isinstance(span, Span) and span.source_name):
            return None
        name = span.source_name.name
        counts[name] += 1
        source = SourceName(f"{name}{SUFFIX_STRING}{counts[name] - 1}")
        return Span(source, span.line, span.end_line, span.column, span.end_column)

    return mod.with_functions({**mod.by_name, "main": _with_spans(mod["main"], numbered)})
