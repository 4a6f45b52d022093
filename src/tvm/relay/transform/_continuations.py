"""Continuation-passing style: a function takes one more parameter, and calls it with its result."""

from __future__ import annotations

from typing import Any

from tvm.error import TVMError
from tvm.ir import IRModule
from tvm.relay._normal_forms import a_normal_form
from tvm.relay._operator import Op
from tvm.relay._rewriting import Steps, rebuilt, run, with_types
from tvm.relay.expr import Call, Expr, Function, GlobalVar, If, Let, Var, require_function
from tvm.relay.ty import FuncType, TensorType, TypeVar


class _Converter:
    """Works on A-normal form. Global functions are converted into new ones of the module."""

    def __init__(self, mod: IRModule) -> None:
        self._mod = mod
        self._variables: dict[Expr, Var] = {}
        self._started: set[str] = set()

    def function(self, function: Function) -> Steps[Function]:
        then = Var("k")
        body = yield self._block(function.body, then)
        return Function([*map(self._variable, function.params), then], body)

    def _variable(self, var: Var) -> Var:
        """Only a tensor is sure to keep its type."""
        is_kept = isinstance(var.type_annotation, TensorType)
        return var if is_kept else self._variables.setdefault(var, Var(var.name_hint))

    def _atom(self, atom: Expr) -> Steps[Expr]:
        if not isinstance(atom, GlobalVar):
            return self._variable(atom) if isinstance(atom, Var) else atom
        name = f"{atom.name_hint}_cps"
        if name not in self._started:
            self._started.add(name)
            self._mod[name] = yield self.function(a_normal_form(self._mod[atom]))
        return GlobalVar(name)

    def _block(self, block: Expr, then: Var) -> Steps[Expr]:
        lets = []
        while isinstance(block, Let):
            lets.append(block)
            block = block.body
        rest: Expr = Call(then, [(yield self._atom(block))])
        for let in reversed(lets):
            rest = yield self._step(self._variable(let.var), let.value, rest)
        return rest

    def _step(self, var: Var, value: Expr, rest: Expr) -> Steps[Expr]:
        if isinstance(value, Function):
            return Let(var, (yield self.function(value)), rest)
        if isinstance(value, Var | GlobalVar):
            return Let(var, (yield self._atom(value)), rest)
        if isinstance(value, If):
            join = Var("k")
            branches = (yield self._block(value.true_branch, join)), (yield self._block(value.false_branch, join))
            return Let(join, Function([var], rest), If((yield self._atom(value.cond)), *branches))
        atoms = []
        for child in value.children:
            atoms.append((yield self._atom(child)))
        if isinstance(value, Call) and not isinstance(value.op, Op | Function):
            return Call(atoms[0], [*atoms[1:], Function([var], rest)])
        return Let(var, rebuilt(value, atoms), rest)


def to_cps(func: Function, mod: IRModule | None = None) -> Function:
    """`mod` has the functions that it calls, and gets theirs in this style, named with "_cps"."""
    mod = IRModule() if mod is None else mod
    typed = with_types(require_function(func, "what to_cps takes"), mod.by_name)
    *params, untyped = (result := run(_Converter(mod).function(a_normal_form(typed)))).params
    answer = TypeVar("answer")
    untyped.type_annotation = FuncType([typed.ret_type], answer)
    return Function([*params, untyped], result.body, answer, [answer])


def ToCPS(expr: Function, mod: IRModule | None = None) -> Function:
    return to_cps(expr, mod)


def un_cps(func: Function) -> Any:
    """A function that returns what `func` gives to its continuation."""
    if not require_function(func, "what un_cps takes").params:
        raise TVMError("a function in continuation-passing style has the continuation as its last parameter")
    params = [Var(param.name_hint, param.type_annotation) for param in func.params[:-1]]
    kind = func.params[-1].type_annotation
    result = Var("result", kind.arg_types[0] if isinstance(kind, FuncType) else None)
    return Function(params, Call(func, [*params, Function([result], result)]))
