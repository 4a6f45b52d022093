"""Which parts of the language a program uses."""

from __future__ import annotations

import enum

from tvm.error import InvalidValue
from tvm.ir import IRModule, Op
from tvm.relay._rewriting import users_of
from tvm.relay.expr import Expr, Function, Let, post_order


class Feature(enum.IntEnum):
    fVar = 0
    fGlobalVar = 1
    fConstant = 2
    fTuple = 3
    fTupleGetItem = 4
    fFunction = 5
    fOp = 6
    fCall = 7
    fLet = 8
    fIf = 9
    fRefCreate = 10
    fRefRead = 11
    fRefWrite = 12
    fConstructor = 13
    fMatch = 14
    fGraph = 15
    """Something that is computed has several uses."""
    fLetRec = 16
    """A function that a let binds calls itself."""


def _features(expr: Expr) -> set[Feature]:
    parts = post_order(expr)
    users = users_of(parts)
    found = {Feature.fOp if isinstance(part, Op) else Feature[f"f{type(part).__name__}"] for part in parts}
    if any(part.children and len(users[part]) > 1 for part in parts):
        found.add(Feature.fGraph)
    functions = (part for part in parts if isinstance(part, Let) and isinstance(part.value, Function))
    if any(let.var in post_order(let.value) for let in functions):
        found.add(Feature.fLetRec)
    return found


def detect_feature(a: Expr | IRModule, b: Expr | IRModule | None = None) -> set[Feature]:
    """Takes an expression, a module, or one of each."""
    if b is not None and isinstance(a, IRModule) == isinstance(b, IRModule):
        raise InvalidValue("detect_feature takes an expression, a module, or one of each")
    given = [each for each in (a, b) if each is not None]
    exprs = (expr for each in given for expr in (each.by_name.values() if isinstance(each, IRModule) else [each]))
    return {feature for expr in exprs for feature in _features(expr)}
