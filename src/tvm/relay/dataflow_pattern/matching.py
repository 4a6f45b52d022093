"""Whether a pattern matches an expression, and what each of its parts then stands for.

As in TVM, matching is greedy: once a part has matched, no other way to match that part is tried.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from tilewright.dtype import as_dtype
from tvm._views import plain
from tvm.error import TVMError
from tvm.ir import structural_equal
from tvm.relay._kinds import unboxed
from tvm.relay._operator import Op
from tvm.relay._rewriting import Steps, is_call, run, users_of, with_types
from tvm.relay.dataflow_pattern import patterns as p
from tvm.relay.expr import Call, Constant, Expr, Function, If, Let, Tuple, TupleGetItem, Var, post_order, require_expr
from tvm.relay.ty import TensorType, Type

Bindings: TypeAlias = dict[p.DFPattern, list[Expr]]
"""A part stands for several expressions only in a dominator's path, or if it contains itself."""


def match(pattern: p.DFPattern, expr: Expr) -> bool:
    return Matcher(require_expr(expr)).match(p.require_pattern(pattern), expr) is not None


class Matcher:
    """Finds matches among the parts of one program."""

    def __init__(self, program: Expr, functions: Mapping[str, Function] | None = None) -> None:
        self._program, self._functions = program, functions
        self._bindings: Bindings = {}
        self._trail: list[p.DFPattern] = []
        """The order of the bindings, so that those of an attempt that fails can be undone."""
        self._conflicts = 0
        self._failures: set[tuple[object, Expr]] = set()
        """Attempts that fail whatever is bound. Remembering them keeps diamonds from taking exponential time."""

    @functools.cached_property
    def order(self) -> dict[Expr, int]:
        return {part: n for n, part in enumerate(post_order(self._program))}

    @functools.cached_property
    def users(self) -> Mapping[Expr, list[Expr]]:
        return users_of(self.order)

    def dominates(self, child: Expr, parent: Expr) -> bool:
        """Whether every way from `parent` to the program's result goes through `child`."""
        seen, waiting = {parent, child}, [parent]
        while waiting:
            part = waiting.pop()
            if self.order[part] > self.order[child]:
                return False
            waiting += [user for user in dict.fromkeys(self.users[part]) if user not in seen]
            seen.update(self.users[part])
        return True

    def match(self, pattern: p.DFPattern, expr: Expr) -> Bindings | None:
        self._bindings, self._trail = {}, []
        return self._bindings if run(self._match(pattern, expr)) else None

    def _match(self, pattern: p.DFPattern, expr: Expr, again: bool = False) -> Steps[bool]:
        """With `again`, the parts are free to match something else than they did before."""
        if pattern in self._bindings and not again:
            agrees = self._bindings[pattern][-1] == expr
            self._conflicts += not agrees
            return agrees
        if not (yield from self._attempt(pattern, expr, self._fits(pattern, expr, again))):
            return False
        self._bindings.setdefault(pattern, []).append(expr)
        self._trail.append(pattern)
        return True

    def _attempt(self, what: object, expr: Expr, steps: Steps[bool]) -> Steps[bool]:
        if (what, expr) in self._failures:
            return False
        bound, conflicts = len(self._trail), self._conflicts
        if (yield steps):
            return True
        self._undo(bound)
        if conflicts == self._conflicts:
            self._failures.add((what, expr))
        return False

    def _undo(self, kept: int) -> None:
        while len(self._trail) > kept:
            pattern = self._trail.pop()
            self._bindings[pattern].pop()
            if not self._bindings[pattern]:
                del self._bindings[pattern]

    def _each(self, patterns: Sequence[p.DFPattern] | None, exprs: Sequence[Expr], again: bool) -> Steps[bool]:
        if patterns is None or len(patterns) != len(exprs):
            return patterns is None
        bound = len(self._trail)
        for pattern, expr in zip(patterns, exprs, strict=True):
            if not (yield from self._match(pattern, expr, again)):
                self._undo(bound)
                return False
        return True

    def _fits(self, pattern: p.DFPattern, expr: Expr, again: bool) -> Steps[bool]:
        match pattern, expr:
            case p.WildcardPattern(), _:
                return pattern._target is None or (yield from self._match(pattern._target, expr, again))
            case p.ConstantPattern(), Constant():
                return True
            case p.VarPattern(), Var():
                return pattern.name in ("", expr.name_hint)
            case p.ExprPattern(), _:
                return expr is pattern.expr or (not isinstance(expr, Op) and structural_equal(pattern.expr, expr))
            case p.AltPattern(), _:
                left = yield from self._match(pattern.left, expr, again)
                return left or (yield from self._match(pattern.right, expr, again))
            case p.CallPattern(), Call():
                return (yield from self._call(pattern, expr, again))
            case p.TuplePattern(), Tuple():
                return (yield from self._each(pattern.fields, expr.fields, again))
            case p.TupleGetItemPattern(), TupleGetItem() if pattern.index in (-1, expr.index):
                return (yield from self._match(pattern.tuple, expr.tuple_value, again))
            case p.FunctionPattern(), Function():
                params_fit = yield from self._each(pattern.params, expr.params, again)
                return params_fit and (yield from self._match(pattern.body, expr.body, again))
            case (p.IfPattern(), If()) | (p.LetPattern(), Let()):
                return (yield from self._each(pattern.children, expr.children, again))
            case p.AttrPattern(), _:
                return _has_attributes(expr, pattern.attrs) and (yield from self._match(pattern.pattern, expr, again))
            case p.TypePattern() | p.ShapePattern() | p.DataTypePattern(), _:
                inner_fits = yield from self._match(pattern.pattern, expr, again)
                return inner_fits and _has_type(self._type_of(expr), pattern)
            case p.DominatorPattern(), _:
                if (yield from self._match(pattern.child, expr, again)) and (yield self._paths(pattern, expr, set())):
                    is_dominated = self.dominates(expr, self._bindings[pattern.parent][-1])
                    self._conflicts += not is_dominated
                    return is_dominated
        return False

    def _call(self, pattern: p.CallPattern, call: Call, again: bool) -> Steps[bool]:
        for op, args in _spellings(pattern, call):
            bound = len(self._trail)
            if (yield from self._match(op, call.op, again)) and (yield from self._each(args, call.args, again)):
                return True
            self._undo(bound)
        return False

    def _paths(self, pattern: p.DominatorPattern, expr: Expr, walked: set[Expr]) -> Steps[bool]:
        """Whether its operands lead to the parent along the path: all but variables and constants, and at least one."""
        operands = expr.args if isinstance(expr, Call) else expr.children
        computed = [operand for operand in operands if not isinstance(operand, Var | Constant)]
        for operand in computed:
            if operand in walked or (yield from self._match(pattern.parent, operand)):
                continue
            if not (yield from self._match(pattern.path, operand, again=True)):
                return False
            if not (yield from self._attempt((pattern, "path"), operand, self._paths(pattern, operand, walked))):
                return False
            walked.add(operand)
        return bool(computed)

    @functools.cached_property
    def _types(self) -> dict[Expr, Type | None]:
        """Empty if the program as a whole has no type."""
        try:
            typed = post_order(with_types(self._program, self._functions))
        except TVMError:
            return {}
        return {part: copy._checked_type_ for part, copy in zip(self.order, typed, strict=True)}

    def _type_of(self, expr: Expr) -> Type | None:
        if isinstance(expr, Op):
            return None
        return expr._checked_type_ or self._types.get(expr) or with_types(expr, self._functions)._checked_type_


def _calls(pattern: p.DFPattern, name: str) -> Sequence[p.DFPattern]:
    """The two operands of a pattern for calls of just that operator, or none."""
    if not (isinstance(pattern, p.CallPattern) and isinstance(pattern.op, p.ExprPattern)):
        return ()
    is_wanted = isinstance(pattern.op.expr, Op) and pattern.op.expr.name == name
    return pattern.args if is_wanted and pattern.args is not None and len(pattern.args) == 2 else ()


def _spellings(pattern: p.CallPattern, call: Call) -> Iterator[tuple[p.DFPattern, Sequence[p.DFPattern] | None]]:
    """The operator and operands that the call may have."""
    yield pattern.op, pattern.args
    operands = _calls(pattern, "add") or _calls(pattern, "multiply")
    if operands and is_call(call, "add", "multiply") and operands[0] is not operands[1] and len(set(call.args)) > 1:
        yield pattern.op, operands[::-1]
    if (operands := _calls(pattern, "divide")) and is_call(call, "multiply"):
        factors = _calls(operands[0], "multiply")
        for a, b in (factors[::-1], factors) if factors else ():
            quotient = pattern.op(b, operands[1])
            yield p.is_op("multiply"), (a, quotient)
            yield p.is_op("multiply"), (quotient, a)
    if (operands := _calls(pattern, "multiply")) and is_call(call, "divide"):
        for first, factor in (operands, operands[::-1]):
            if parts := _calls(first, "divide"):
                yield p.is_op("divide"), (pattern.op(parts[0], factor), parts[1])


def _has_attributes(expr: Expr, wanted: Mapping[str, object]) -> bool:
    if isinstance(expr, Op):
        return all(_same_attribute(expr.get_attr(name), value) for name, value in wanted.items())
    if not isinstance(expr, Call | Function):
        return False
    return all(name in expr.attrs and _same_attribute(expr.attrs[name], value) for name, value in wanted.items())


def _same_attribute(found: object, wanted: object) -> bool:
    """As in TVM, no integer equals a float."""
    a, b = unboxed(plain(found)), unboxed(plain(wanted))
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same_attribute, a, b))
    if isinstance(a, str) or isinstance(b, str):
        return a is not None and str(a) == str(b)
    return isinstance(a, float) == isinstance(b, float) and bool(a == b)


def _has_type(found: Type | None, pattern: p.TypePattern | p.ShapePattern | p.DataTypePattern) -> bool:
    if isinstance(pattern, p.TypePattern):
        return found == pattern.type
    if not isinstance(found, TensorType):
        return False
    if isinstance(pattern, p.ShapePattern):
        return found == TensorType(pattern.shape, found.dtype)
    return found.dtype == as_dtype(pattern.dtype)
