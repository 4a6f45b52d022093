"""Passes that add, inline or remove functions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

from tvm.ir import IRModule
from tvm.relay._normal_forms import may_act, sequenced, to_graph
from tvm.relay._rewriting import open_parts, rebuilt, region, replaced, substituted
from tvm.relay.expr import Call, Expr, Function, GlobalVar, Let, Var, bound_vars, free_vars, post_order, with_fields
from tvm.relay.transform._constants import FoldConstantExpr
from tvm.relay.transform._passes import is_open_to_passes, typed
from tvm.transform import ModulePass, Pass, PassContext, PassInfo

_MOST_ROUNDS = 16


def _reached(functions: Mapping[str, Function], starts: Iterable[Expr]) -> list[str]:
    """The names of the functions that these use, directly or not."""
    names: dict[str, None] = {}
    waiting = list(starts)
    for expr in waiting:
        for part in post_order(expr):
            if isinstance(part, GlobalVar) and part.name_hint in functions and part.name_hint not in names:
                names[part.name_hint] = None
                waiting.append(functions[part.name_hint])
    return list(names)


def RemoveUnusedFunctions(entry_functions: Sequence[str] | None = None) -> Pass:
    def run(mod: IRModule, context: PassContext) -> IRModule:
        entries = [mod.get_global_var(name) for name in entry_functions or ["main"]]
        return mod.with_functions({name: mod[name] for name in _reached(mod.by_name, entries)})

    return ModulePass(run, PassInfo(1, "RemoveUnusedFunctions"))


def _applied(function: Function, args: Sequence[Expr]) -> Expr:
    """Its body for these arguments. Each call has its own variables, and its own effects."""
    new: dict[Expr, Expr] = {var: Var(var.name_hint, var.type_annotation) for var in bound_vars(function.body)}
    new.update(zip(function.params, args, strict=True))
    for part in region(function.body, new):
        children = [new[child] for child in part.children]
        new[part] = part.with_children(children) if may_act(part) else rebuilt(part, children)
    return new[function.body]


def inline_calls(function: Function, mod: IRModule, callee_of: Callable[[Expr], Function | None]) -> Function:
    def rule(old: Expr, new: Expr) -> Expr:
        return _applied(callee, new.args) if isinstance(new, Call) and (callee := callee_of(new.op)) else new

    return replaced(sequenced(function, mod), rule)


def _inline_globals(mod: IRModule, wanted: Callable[[Function], bool]) -> dict[str, Function]:
    """Callees come before their callers, since they reach fewer functions. Recursive ones stay."""
    functions = dict(mod.by_name)
    reached = {name: _reached(functions, [function]) for name, function in functions.items()}

    def callee_of(op: Expr) -> Function | None:
        name = op.name_hint if isinstance(op, GlobalVar) else None
        return functions[name] if name in functions and name not in reached[name] and wanted(functions[name]) else None

    for name in sorted(functions, key=lambda name: len({name, *reached[name]})):
        if is_open_to_passes(functions[name]):
            functions[name] = inline_calls(functions[name], mod, callee_of)
    return functions


def _is_marked(function: Function) -> bool:
    return bool(function.attrs.get("Inline"))


def Inline() -> Pass:
    """Inlines the global functions that have the attribute "Inline", and drops those that are then unused."""

    def run(mod: IRModule, context: PassContext) -> IRModule:
        functions = _inline_globals(mod, _is_marked)
        were_used = _reached(mod.by_name, mod.by_name.values())
        kept = {name for name, f in functions.items() if name == "main" or name not in were_used or not _is_marked(f)}
        kept.update(_reached(functions, [functions[name] for name in kept]))
        return typed(mod.with_functions({name: f for name, f in functions.items() if name in kept}))

    return ModulePass(run, PassInfo(1, "InlineGlobals"))


def _evaluated(function: Function, mod: IRModule) -> Function:
    def callee_of(op: Expr) -> Function | None:
        return op if isinstance(op, Function) and not op.attrs else None

    for _ in range(_MOST_ROUNDS):  # a function that is an argument is found a round later
        before, function = function, FoldConstantExpr(inline_calls(to_graph(function, mod), mod, callee_of), mod)
        if function is before:
            break
    return function


def PartialEvaluate() -> Pass:
    """Inlines the functions that aren't recursive, and computes what is constant."""

    def run(mod: IRModule, context: PassContext) -> IRModule:
        functions = _inline_globals(mod, is_open_to_passes)
        return typed(
            mod.with_functions({n: _evaluated(f, mod) if is_open_to_passes(f) else f for n, f in functions.items()})
        )

    return ModulePass(run, PassInfo(1, "PartialEval"))


def EtaExpand(expand_constructor: bool = False, expand_global_var: bool = False) -> Pass:
    """With `expand_global_var`, a global function that is used as a value becomes a function that calls it.

    There are no constructors for `expand_constructor` to find.
    """

    def run(mod: IRModule, context: PassContext) -> IRModule:
        mod = typed(mod)

        def wrapped(part: Expr) -> Expr:
            if not (expand_global_var and isinstance(part, GlobalVar)):
                return part
            params = [Var(param.name_hint, param.type_annotation) for param in mod[part].params]
            return Function(params, Call(part, params), mod[part].ret_type)

        def rule(old: Expr, new: Expr) -> Expr:
            first = int(isinstance(new, Call))
            return new.with_children([*new.children[:first], *map(wrapped, new.children[first:])])

        return typed(mod.with_functions({name: replaced(function, rule) for name, function in mod.by_name.items()}))

    return ModulePass(run, PassInfo(1, "EtaExpand"))


def _lift(outer: Function, functions: dict[str, Function]) -> Function:
    recursive = {part.value: part.var for part in open_parts(outer) if isinstance(part, Let)}
    unused_names = (name for n in itertools.count() if (name := f"lifted_name{n}") not in functions)

    def rule(old: Expr, new: Expr) -> Expr:
        if old is outer or not isinstance(new, Function) or old._checked_type_ is None:  # as in a dead branch
            return new
        name, itself = GlobalVar(next(unused_names)), recursive.get(old)
        free = free_vars(new)
        captured = [var for var in free if var is not itself]
        params = [Var(var.name_hint, var.checked_type) for var in captured]
        inner: dict[Expr, Expr] = dict(zip(captured, params, strict=True))
        again = Var(itself.name_hint) if itself and itself in free else None
        if itself and again:
            inner[itself] = again if captured else name
        function = with_fields(new, None, substituted(new.body, inner), None, None, None)
        closure = Let(again, function, again) if again else function
        functions[name.name_hint] = Function(params, closure).with_attr("Closure", 1) if captured else function
        return Call(name, captured) if captured else name

    return replaced(outer, rule)


def LambdaLift() -> Pass:
    """Each inner function becomes a global one. A closure becomes one that takes what it captures, and returns it."""

    def run(mod: IRModule, context: PassContext) -> IRModule:
        functions = dict(typed(mod.with_functions({n: sequenced(f, mod) for n, f in mod.by_name.items()})).by_name)
        for name, function in list(functions.items()):
            if is_open_to_passes(function) and not function.attrs.get("Closure"):
                functions[name] = _lift(function, functions)
        return typed(mod.with_functions(functions))

    return ModulePass(run, PassInfo(1, "LambdaLift"))
