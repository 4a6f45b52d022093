"""The same program with more `Let`s or fewer, and the effects whose order they must keep."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tvm.ir import IRModule
from tvm.relay._operator import Op
from tvm.relay._rewriting import is_call, open_parts, rebuilt, users_of
from tvm.relay.expr import (
    Call,
    Constant,
    Expr,
    Function,
    GlobalVar,
    If,
    Let,
    RefCreate,
    RefRead,
    RefWrite,
    Var,
    post_order,
    require_expr,
)

_Kind = TypeVar("_Kind", bound=Expr)
_REFERENCES = (RefCreate, RefRead, RefWrite)


def _acting(expr: Expr, kinds: tuple[type, ...] = _REFERENCES) -> set[Expr]:
    found: set[Expr] = set()
    for part in post_order(expr):
        if may_act(part, kinds) or (not isinstance(part, Function) and not found.isdisjoint(part.children)):
            found.add(part)
    return found


def _acts(part: Expr, kinds: tuple[type, ...]) -> bool:
    return isinstance(part, kinds) or (is_call(part) and bool(part.op.get_attr("TOpIsStateful")))


def may_act(part: Expr, kinds: tuple[type, ...] = _REFERENCES) -> bool:
    """By itself, whatever its operands do. Any function that it calls may."""
    return _acts(part, kinds) or (isinstance(part, Call) and not isinstance(part.op, Op))


def _all_parts(expr: Expr, mod: IRModule) -> Iterator[Expr]:
    return (part for each in dict.fromkeys((expr, *mod.by_name.values())) for part in post_order(each))


def with_effects(expr: Expr, mod: IRModule, kinds: tuple[type, ...] = _REFERENCES) -> set[Expr]:
    """The parts that may use references in these ways, or that call a stateful operator, when they are computed."""
    return _acting(expr, kinds) if any(_acts(part, kinds) for part in _all_parts(expr, mod)) else set()


def order_dependent(expr: Expr, mod: IRModule) -> set[Expr]:
    """The parts that may not be dropped, repeated or moved. Without a write to a reference, there are none."""
    return _acting(expr) if any(isinstance(part, RefWrite) for part in _all_parts(expr, mod)) else set()


def inline_lets(
    expr: Expr, wanted: Callable[[Let, Expr], bool], rule: Callable[[Any, Any], Expr] = lambda old, new: new
) -> Any:
    """Like `replaced`, and a variable gives way to its new value if `wanted(let, that value)`. Recursive ones stay."""
    parts = open_parts(expr)
    bindings = Counter(part.var for part in parts if isinstance(part, Let))
    lets = {part.var: part for part in parts if isinstance(part, Let) and bindings[part.var] == 1}
    unfinished = set(parts)
    new: dict[Expr, Expr] = {}

    def result(part: Expr) -> Expr:
        chain = []
        while isinstance(part, Var) and part in lets:
            chain.append(lets.pop(part))
            part = chain[-1].value
        for let in reversed(chain):  # each is decided at its first use, which for a recursive one is within its value
            if let.value not in unfinished and wanted(let, value := new.get(let.value, let.value)):
                new[let.var] = value
        part = chain[0].var if chain else part
        return new.get(part, part)

    for part in parts:
        if not isinstance(part, Var):
            children = [result(child) for child in part.children]
            is_inlined = isinstance(part, Let) and children[0] is not part.var
            new[part] = children[-1] if is_inlined else rule(part, rebuilt(part, children))
        unfinished.remove(part)
    return new.get(expr, expr)


def to_graph(expr: _Kind, mod: IRModule) -> _Kind:
    effects = with_effects(expr, mod)
    return inline_lets(expr, lambda let, _: let.value not in effects)


@dataclass(eq=False)
class _Block:
    around: _Block | None = None
    depth: int = 0
    bindings: list[tuple[Var, Expr]] = field(default_factory=list)

    def common(self, other: _Block) -> _Block:
        a, b = self, other
        while a is not b:
            a, b = (a.around or a, b) if a.depth > b.depth else (a, b.around or b)
        return a

    def close(self, result: Expr) -> Expr:
        for var, value in reversed(self.bindings):
            result = Let(var, value, result)
        return result


class _Blocks:
    """Each part belongs to the innermost block around all its uses. Branches and functions' bodies are blocks."""

    def __init__(self, expr: Expr, *, also_lets: bool) -> None:
        effects = _acting(expr)

        def in_order(part: Expr) -> Sequence[Expr]:
            """As in TVM, what branches share comes before their condition, where that makes no difference."""
            is_free = isinstance(part, If) and part.cond not in effects
            return [*part.children[1:], part.children[0]] if is_free else part.children

        self.parts = [part for part in open_parts(expr, in_order) if not isinstance(part, Var | GlobalVar | Op)]
        self.outermost = _Block()
        self.home = {expr: self.outermost}
        self.inner: dict[Expr, dict[int, _Block]] = {}
        """The blocks that a part opens, by the position of the child that is their result."""
        self.used_in: dict[Expr, set[_Block]] = {expr: {self.outermost}}
        for part in reversed(self.parts):
            home, last = self.home[part], len(part.children) - 1
            opens_last = isinstance(part, Function) or (also_lets and isinstance(part, Let))
            opened = (1, 2) if isinstance(part, If) else (last,) if opens_last else ()
            self.inner[part] = {n: _Block(home, home.depth + 1) for n in opened}
            for n, child in enumerate(part.children):
                if not isinstance(child, Var | GlobalVar | Op):
                    block = self.inner[part].get(n, home)
                    self.home[child] = self.home.get(child, block).common(block)
                    self.used_in.setdefault(child, set()).add(block)

    def is_shared(self, part: Expr) -> bool:
        """Whether it is computed outside a block that uses it."""
        return self.used_in[part] != {self.home[part]} and not isinstance(part, Constant)

    def rebuilt(self, part: Expr, children: list[Expr]) -> Expr:
        inner = self.inner[part]
        return rebuilt(part, [inner[n].close(child) if n in inner else child for n, child in enumerate(children)])


def _new_variables() -> Iterator[Var]:
    return (Var(f"x_{n}") for n in itertools.count())


def a_normal_form(e: Expr) -> Any:
    """Each part is bound to a variable, in the order in which they are computed."""
    blocks, fresh = _Blocks(require_expr(e), also_lets=False), _new_variables()
    lets = [part for part in blocks.parts if isinstance(part, Let)]
    names = {let.value: let.var for let in lets if blocks.home.get(let.value) is blocks.home[let]}
    aliases: dict[Expr, Expr] = {let.var: let.value for let in lets}
    atoms: dict[Expr, Expr] = {var: var for value, var in names.items() if value in blocks.inner}
    atoms = {var: var for var in atoms if not isinstance(aliases[var], Let)}

    def atom(part: Expr) -> Expr:
        while part not in atoms and part in aliases:
            part = aliases[part]
        return atoms.get(part, part)

    for part in blocks.parts:
        value = atom(part.body) if isinstance(part, Let) else blocks.rebuilt(part, list(map(atom, part.children)))
        if part is e and isinstance(e, Function):
            return value
        var = atoms[part] = names.get(part) or next(fresh)
        blocks.home[part].bindings.append((var, value))
    return blocks.outermost.close(atom(e))


def shared_between_blocks(expr: Expr) -> list[Expr]:
    blocks = _Blocks(require_expr(expr), also_lets=True)
    return [part for part in blocks.parts if blocks.is_shared(part)]


def to_basic_blocks(function: Function) -> Any:
    blocks, fresh = _Blocks(function, also_lets=True), _new_variables()
    new: dict[Expr, Expr] = {}
    for part in blocks.parts:
        new[part] = blocks.rebuilt(part, [new.get(child, child) for child in part.children])
        if blocks.is_shared(part):
            var = next(fresh)
            blocks.home[part].bindings.append((var, new[part]))
            new[part] = var
    return new[function]


def sequenced(expr: _Kind, mod: IRModule) -> _Kind:
    """The same program with no effect in an operand, so that a pass is free to drop, share and reorder operands."""
    if not (effects := order_dependent(expr, mod)):
        return expr
    users = users_of(post_order(expr))

    def is_a_step(part: Expr, user: Expr) -> bool:
        return isinstance(user, Let | Function) or (isinstance(user, If) and part is not user.cond)

    if all(len(users[part]) <= 1 and all(is_a_step(part, user) for user in users[part]) for part in effects):
        return expr
    return to_graph(a_normal_form(expr), mod)
