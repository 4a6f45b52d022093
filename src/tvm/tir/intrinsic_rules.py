"""A program's own rules for turning an intrinsic into other expressions, such as a call of a platform's function."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright import te
from tilewright.ir import Expr, ExprLike
from tilewright.ir.expr import Call, Intrinsic, call
from tilewright.ir.intrinsics import Extern
from tilewright.ir.traverse import rewriter
from tilewright.te.schedule import rewritten
from tvm.error import InvalidValue, TVMError
from tvm.tir.arithmetic import PrimExpr, cast

Rule: TypeAlias = Callable[[PrimExpr], ExprLike]

_BUILT_IN_LEVEL = 10
# These are formulas here, made of other intrinsics, so no call of theirs is left for a rule to see.
_FORMULAS = ("exp10", "fmod", "hypot", "isfinite", "isinf", "isnan", "ldexp", "round", "rsqrt", "sigmoid")
_rules: dict[tuple[str, str], tuple[int, Rule]] = {}
"""By the intrinsic's name and the target's kind, with their levels."""
_declared: set[str] = set()


@dataclass(frozen=True)
class _Declared(Intrinsic):
    """It means only what a rule makes of it."""


def register_intrin_lowering(
    op_name: str, target: str, *, f: Rule | None = None, level: int = 10
) -> Callable[..., object]:
    """`f` gets each call in what `tvm.build` builds for that kind of target, or for any if it is "default".

    It returns the call itself to leave it. Of two rules, that of the higher level counts.
    """
    if f is None:
        return lambda f: register_intrin_lowering(op_name, target, f=f, level=level)
    key = op_name.removeprefix("tir."), target
    if key[0] in _FORMULAS:
        raise InvalidValue(f"{op_name} can't have a rule; call the platform's function with call_pure_extern")
    if key not in _rules or level >= _rules[key][0]:
        _rules[key] = level, f
    return f


def register_intrin_rule(target: str, intrin: str, f: Rule | None = None, override: bool = False) -> object:
    """The spelling up to 0.7."""
    if (intrin, target) in _rules and not override:
        raise InvalidValue(f"{intrin} has a rule for {target} already; pass override=True to replace it")
    return register_intrin_lowering(intrin, target, f=f)


def call_declared(dtype: str, name: str, arguments: Sequence[ExprLike]) -> PrimExpr:
    """A call of an intrinsic that has a rule, or that `register_op_attr` has declared."""
    short = name.removeprefix("tir.")
    if all(short != known for known, _ in _rules):
        try:
            importlib.import_module("tvm.ir").Op.get(name)
        except TVMError:
            advice = "call a function of the platform with call_pure_extern"
            raise TVMError(f"there is no intrinsic {name!r}; {advice}") from None
    _declared.add(short)
    return PrimExpr(call(_Declared(short), dtype, *arguments))


def _lowered(kind: str, node: Expr) -> Expr:
    if not isinstance(node, Call) or isinstance(node.intrinsic, Extern):
        return node
    shown, is_declared = PrimExpr(node), isinstance(node.intrinsic, _Declared)
    for level, rule in filter(None, (_rules.get((shown.name, target)) for target in (kind, "default"))):
        if is_declared or level >= _BUILT_IN_LEVEL:
            result = cast(rule(shown), node.dtype).native
            if result is not node:
                return result
    if is_declared:
        raise TVMError(f"no rule lowers tir.{shown.name} of {node.dtype} for {kind}; see register_intrin_lowering")
    return node


def with_rules_applied(schedule: te.Schedule, kind: str) -> te.Schedule:
    if not (_rules or _declared):
        return schedule
    return rewritten(schedule, rewriter(functools.partial(_lowered, kind)))
