"""Reverse mode on a typed dataflow graph of operators, tuples and ifs."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from tvm.error import TVMError
from tvm.relay import op
from tvm.relay._autodiff.backward_op import backward
from tvm.relay._sharing import computed_before
from tvm.relay.expr import Call, Expr, Function, If, Tuple, TupleGetItem, TupleWrapper, Var, post_order, rewrite
from tvm.relay.ty import TensorType, TupleType, Type

Cotangent: TypeAlias = "Expr | list[Cotangent] | None"
"""That of a tuple is a list. None stands for zeros."""
Copies: TypeAlias = "ChainMap[Expr, Expr]"
"""For each expression of a scope and of those around it, the one that the backward pass reads in its place."""


def with_gradients(function: Function, *, seeds_all_fields: bool) -> Function:
    """It gives the result, and its sum's gradient at each parameter. Of a tuple, all fields count, or the first."""
    body, params = function.body, function.params
    seed = _ones(body, body.checked_type, seeds_all_fields)
    if _is_of_integers(body.checked_type) and any(_is_of_integers(param.checked_type) for param in params):
        raise TVMError("only floats have gradients; cast the function's integers to a float type")
    found = _Reverse(function).through(body, seed, ChainMap({param: param for param in params}), copies=False)
    result = Tuple([body, Tuple(_dense(found.get(param), param, param.checked_type) for param in params)])
    kind = TupleType([body.checked_type, TupleType(param.checked_type for param in params)])
    return Function(params, rewrite(result, lambda old, new: new), kind)


def _is_of_integers(kind: Type) -> bool:
    return isinstance(kind, TensorType) and kind.dtype.is_integer


def _has_floats(kind: Type) -> bool:
    if isinstance(kind, TupleType):
        return any(map(_has_floats, kind.fields))
    return isinstance(kind, TensorType) and kind.dtype.is_float


def _field(whole: Expr, index: int) -> Expr:
    return whole.fields[index] if isinstance(whole, Tuple) else TupleGetItem(whole, index)


def _ones(value: Expr, kind: Type, all_fields: bool) -> Cotangent:
    if not isinstance(kind, TupleType):
        return op.ones_like(value)
    fields = enumerate(kind.fields)
    return [_ones(_field(value, n), field, all_fields) if all_fields or n == 0 else None for n, field in fields]


def _dense(cotangent: Cotangent, value: Expr, kind: Type) -> Expr:
    """The cotangent of `value` as one expression."""
    if isinstance(kind, TupleType):
        parts = cotangent if isinstance(cotangent, list) else [None] * len(kind.fields)
        return Tuple(_dense(parts[n], _field(value, n), field) for n, field in enumerate(kind.fields))
    return cotangent if isinstance(cotangent, Expr) else op.zeros_like(value)


def _in_fields(cotangent: Expr, kind: Type) -> Cotangent:
    if isinstance(kind, TupleType):
        return [_in_fields(_field(cotangent, n), field) for n, field in enumerate(kind.fields)]
    return cotangent if _has_floats(kind) else None


def _add(a: Cotangent, b: Cotangent) -> Cotangent:
    if a is None or b is None:
        return b if a is None else a
    return list(map(_add, a, b)) if isinstance(a, list) and isinstance(b, list) else op.add(a, b)


def _is_zero(cotangent: Cotangent) -> bool:
    return all(map(_is_zero, cotangent)) if isinstance(cotangent, list) else cotangent is None


class _Reverse:
    def __init__(self, function: Function) -> None:
        self._shared = computed_before(function.body)
        self._active: set[Expr] = set()
        """The floats that vary with the parameters."""
        for expr in post_order(function.body):
            varies = isinstance(expr, Var) or not self._active.isdisjoint(expr.children)
            if varies and _has_floats(expr.checked_type):
                self._active.add(expr)

    def through(self, root: Expr, seed: Cotangent, around: Copies, *, copies: bool) -> dict[Expr, Cotangent]:
        """The cotangents of the expressions `around` a scope, given that of its result.

        A branch `copies` what it needs of the forward one. Shared with that, it would run even when it is not taken.
        """
        order, at = self._scope(root, around), around.new_child()
        for expr in order:
            at[expr] = _copied(expr, at) if copies else expr
        found: dict[Expr, Cotangent] = {root: seed} if root in self._active else {}
        for expr in reversed(order):
            if not _is_zero(cotangent := found.pop(expr, None)):
                for part, term in self._terms(expr, cotangent, at):
                    if part in self._active:
                        found[part] = _add(found.get(part), term)
        return found

    def _scope(self, root: Expr, around: Copies) -> list[Expr]:
        """What `root` needs, in order, but for what is `around` or within branches."""
        order: dict[Expr, None] = {}
        stack = [(root, False)]
        while stack:
            expr, parts_done = stack.pop()
            if parts_done:
                order[expr] = None
            elif expr not in order and expr not in around:
                parts = [expr.cond, *self._shared.get(expr, ())] if isinstance(expr, If) else expr.children
                stack += [(expr, True), *((part, False) for part in reversed(parts))]
        return list(order)

    def _terms(self, expr: Expr, cotangent: Cotangent, at: Copies) -> Iterator[tuple[Expr, Cotangent]]:
        if isinstance(expr, Tuple) and isinstance(cotangent, list):
            yield from zip(expr.fields, cotangent, strict=True)
        elif isinstance(expr, TupleGetItem):
            count = len(expr.tuple_value.checked_type.fields)
            yield expr.tuple_value, [cotangent if n == expr.index else None for n in range(count)]
        elif isinstance(expr, If):
            sides = [self.through(side, cotangent, at, copies=True) for side in (expr.true_branch, expr.false_branch)]
            used = list(sides[0] | sides[1])
            then, otherwise = (Tuple(_dense(side.get(x), at[x], x.checked_type) for x in used) for side in sides)
            chosen = If(at[expr.cond], then, otherwise)
            yield from ((x, _in_fields(TupleGetItem(chosen, n), x.checked_type)) for n, x in enumerate(used))
        elif isinstance(expr, Call) and isinstance(call := at[expr], Call):
            given = _dense(cotangent, call, expr.checked_type)
            if expr.op.has_attr("FPrimalGradient"):
                yield from zip(expr.args, _by_registered_rule(call, given), strict=True)
                return
            varied = {n for n, arg in enumerate(expr.args) if arg in self._active}
            wrapped = [x if isinstance(expr.checked_type, TupleType) else Tuple([x]) for x in (given, call)]
            for n, term in backward(call, wrapped[0], wrapped[1], varied).items():
                yield expr.args[n], _in_fields(term, expr.args[n].checked_type)


def _copied(expr: Expr, at: Copies) -> Expr:
    """With its types, and with the branches of an if."""
    made: dict[Expr, Expr] = {}
    stack = [(expr, False)]
    while stack:
        part, children_done = stack.pop()
        if children_done:
            made[part] = part.with_children([made[child] for child in part.children])
            if part.children:
                made[part]._checked_type_ = part._checked_type_
        elif part in at:
            made[part] = at[part]
        elif part not in made:
            stack += [(part, True), *((child, False) for child in part.children)]
    return made[expr]


def _by_registered_rule(call: Call, cotangent: Expr) -> list[Cotangent]:
    terms = call.op.get_attr("FPrimalGradient")(call, cotangent)
    if not isinstance(terms, Sequence) or len(terms) != len(call.args):
        raise TVMError(f"the gradient registered for {call.op.name} must give a list of {len(call.args)} expressions")
    found = []
    for arg, term in zip(call.args, terms, strict=True):
        term = term.astuple() if isinstance(term, TupleWrapper) else term
        is_tensor = isinstance(arg.checked_type, TensorType)  # its term may need to be broadcast
        found.append(_in_fields(op.add(op.zeros_like(arg), term) if is_tensor else term, arg.checked_type))
    return found
