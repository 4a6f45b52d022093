"""Passes that remove, inline or add `Let`s."""

from __future__ import annotations

from collections.abc import Callable, Collection

from tvm.ir import IRModule
from tvm.relay._normal_forms import a_normal_form, inline_lets, order_dependent, to_basic_blocks, to_graph, with_effects
from tvm.relay._rewriting import replaced, users_of
from tvm.relay.expr import (
    Expr,
    Function,
    Let,
    RefWrite,
    post_order,
)
from tvm.relay.transform._passes import FunctionPass, is_open_to_passes, typed
from tvm.transform import ModulePass, Pass, PassContext, PassInfo


def ToGraphNormalForm() -> Pass:
    """The `Let`s of references and of recursive functions stay."""
    return FunctionPass(lambda function, mod, _: to_graph(function, mod), PassInfo(1, "ToGraphNormalForm"))


def _without_dead_lets(function: Function, effects: Collection[Expr]) -> Function:
    values: dict[Expr, list[Expr]] = {}
    for part in post_order(function):
        if isinstance(part, Let):
            values.setdefault(part.var, []).append(part.value)
    live: set[Expr] = set()
    waiting: list[Expr] = [function]
    while waiting:
        if (part := waiting.pop()) not in live:
            live.add(part)
            if isinstance(part, Let):
                waiting += [part.body, part.var] if part.value in effects else [part.body]
            else:
                waiting += values.get(part, part.children)
    return replaced(function, lambda old, new: new.body if isinstance(old, Let) and old.var not in live else new)


def _needed(function: Function, mod: IRModule) -> set[Expr]:
    """What writes a reference, or holds a read that is used again later, and would otherwise move there."""
    parts, effects = post_order(function), order_dependent(function, mod)
    users, needed = users_of(parts), with_effects(function, mod, (RefWrite,))
    for part in parts:
        if part in effects and (len(users[part]) > 1 or not needed.isdisjoint(part.children)):
            needed.add(part)
    return needed


def DeadCodeElimination(inline_once: bool = False, ignore_impurity: bool = False) -> Pass:
    """With `ignore_impurity`, even a write to a reference is dead if its result is not used."""

    def eliminate(function: Function, mod: IRModule) -> Function:
        function = _without_dead_lets(function, () if ignore_impurity else _needed(function, mod))
        if not inline_once:
            return function
        users, effects = users_of(post_order(function)), () if ignore_impurity else with_effects(function, mod)
        return inline_lets(function, lambda let, _: len(users[let.var]) == 2 and let.value not in effects)

    return _for_each_function(eliminate, PassInfo(1, "DeadCodeElimination", ["InferType"]))


def _for_each_function(change: Callable[[Function, IRModule], Function], info: PassInfo) -> Pass:
    def run(mod: IRModule, context: PassContext) -> IRModule:
        return typed(
            mod.with_functions({n: change(f, mod) if is_open_to_passes(f) else f for n, f in mod.by_name.items()})
        )

    return ModulePass(run, info)


def ToANormalFormExpr(e: Expr) -> Expr:
    return a_normal_form(e)


def ToANormalForm() -> Pass:
    return _for_each_function(lambda function, _: a_normal_form(function), PassInfo(1, "ToANormalForm"))


def ToBasicBlockNormalForm() -> Pass:
    """What several blocks share is bound to a variable in the block around them."""
    return _for_each_function(lambda function, _: to_basic_blocks(function), PassInfo(1, "ToBasicBlockNormalForm"))
