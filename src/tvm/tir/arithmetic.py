"""Expressions as classic programs see them, with TVM's rules for mixing types.

Tilewright's own expressions give a Python number the type of what it meets. In TVM the number is an int32 or a
float32, and the narrower operand is widened. So a classic program only ever holds views, whose operators convert their
operands first; Tilewright's own code is given the expressions behind them.
"""

# The operators of `ExprOp` give views, where those of its base class give expressions.
# mypy: disable-error-code="assignment, override"

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

import ml_dtypes
import numpy as np

from tilewright import ir
from tilewright.dtype import FLOAT32, FLOAT64, INT64, DType, as_dtype
from tilewright.ir import Expr, ExprLike, intrinsics
from tilewright.ir.expr import Arithmetic, Call, Select, broadcast, constant_value, greater, unify
from tilewright.te.reduction import Reduce
from tilewright.te.tensor import Read
from tvm._views import View, classic
from tvm.error import InvalidValue, TVMError

Rule: TypeAlias = Callable[[Expr, Expr], Expr]
"""An operation on two expressions of one type."""

_Node = TypeVar("_Node", bound=Expr)
CLASSIC_NAMES = {"rint": "nearbyint"}
"""Of the intrinsics that TVM calls something else."""


class Callee(NamedTuple):
    name: str


def _largest(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy).max) if dtype.is_float else dtype.highest


def located(value: PrimExpr, span: object) -> PrimExpr:
    """The value, with the place in a user's source that it says it is from."""
    return value if span is None else PrimExpr(value.native, value.written, span)


def max_value(dtype: str, span: object = None) -> PrimExpr:
    """The largest finite value."""
    return const(_largest(as_dtype(dtype)), dtype, span)


def min_value(dtype: str, span: object = None) -> PrimExpr:
    kind = as_dtype(dtype)
    return const(-_largest(kind) if kind.is_float else kind.lowest, kind, span)


def _holds(dtype: DType, number: float) -> bool:
    if dtype.is_float:
        return not _largest(dtype) < abs(number) < np.inf
    return not dtype.is_integer or dtype.lowest - 1 < number < dtype.highest + 1


def _type_of(number: float) -> DType:
    if isinstance(number, float):
        return FLOAT32 if _holds(FLOAT32, number) else FLOAT64
    return as_dtype("uint64") if number > INT64.highest else ir.const(number).dtype


def const(value: ExprLike | np.generic, dtype: str | None = None, span: object = None) -> PrimExpr:
    """With no type, a NumPy scalar keeps its own, and a Python number is an int32 or a float32 if that can hold it."""
    if isinstance(value, np.generic):
        value, dtype = value.item(), dtype or value.dtype
    number = constant_value(value.as_expr()) if isinstance(value, Arithmetic) else value
    number = value.written if isinstance(value, PrimExpr) and value.written is not None else number
    if not isinstance(number, int | float):
        raise InvalidValue(f"a constant is made of a number, not of {value!r}")
    kind = _type_of(number) if dtype is None else as_dtype(dtype)
    if not _holds(kind, number):
        raise InvalidValue(f"the number {number} doesn't fit in {kind.scalar}")
    return PrimExpr(ir.const(number, kind), float(number) if kind.is_float else None, span)


def operand(value: ExprLike) -> PrimExpr:
    """In arithmetic, a NumPy scalar counts as a Python number."""
    if isinstance(value, PrimExpr):
        return value
    if hasattr(value, "as_expr"):
        return PrimExpr(value.as_expr())
    return const(value.item() if isinstance(value, np.generic) else value)


def cast(value: ExprLike, dtype: str) -> PrimExpr:
    """A constant is converted from the number that was written, so 0.1 becomes the nearest float64."""
    source = operand(value)
    if source.dtype == dtype:
        return source
    return const(source, dtype) if isinstance(source.native, ir.Const) else PrimExpr(ir.cast(source.native, dtype))


def common_type(*dtypes: DType) -> DType:
    """A float beats an integer, then the wider wins, then the unsigned; float16 beats bfloat16."""
    scalars = {dtype.scalar for dtype in dtypes}
    if len(scalars) > 1 and not all(each.is_float or each.is_integer or each.is_bool for each in scalars):
        raise TVMError(f"can't combine values of types {' and '.join(sorted(scalars))}")
    return max(scalars, key=lambda each: (each.is_float, not each.is_bool, each.bits, each))


def promoted(left: ExprLike, right: ExprLike) -> tuple[Expr, Expr]:
    """Both in their common type and lane count."""
    a, b = operand(left), operand(right)
    if a.dtype.coding or b.dtype.coding:  # which have no arithmetic, and can only be compared
        x, y = unify(left, right)
        return x, y
    dtype, lanes = common_type(a.dtype, b.dtype), max(a.dtype.lanes, b.dtype.lanes)
    return broadcast(cast(a, dtype).native, lanes), broadcast(cast(b, dtype).native, lanes)


def promoting(rule: Rule) -> Callable[[ExprLike, ExprLike], PrimExpr]:
    def apply(a: ExprLike, b: ExprLike) -> PrimExpr:
        return PrimExpr(rule(*promoted(a, b)))

    return apply


def _plain(op: str) -> Callable[[ExprLike, ExprLike], PrimExpr]:
    return promoting(lambda a, b: ir.binary(op, a, b))


def _bitwise(op: str) -> Callable[[ExprLike, ExprLike], PrimExpr]:
    """Here alone a Python integer takes the type of the other operand."""

    def beside(value: ExprLike, other: ExprLike) -> ExprLike:
        if not isinstance(value, numbers.Integral) or not hasattr(other, "as_expr"):
            return value
        dtype = other.as_expr().dtype.scalar
        return const(int(value), dtype) if dtype.lowest <= int(value) <= dtype.highest else value

    def apply(a: ExprLike, b: ExprLike) -> PrimExpr:
        return PrimExpr(ir.binary(op, *promoted(beside(a, b), beside(b, a))))

    return apply


def _is_zero(value: Expr) -> bool:
    return constant_value(value) == 0


# As an expression is built, TVM drops a constant zero from a sum, and lets it stand for a product or a quotient. So
# `A[i] * 0` is zero even where A holds NaN.


@promoting
def add(a: Expr, b: Expr) -> Expr:
    return a if _is_zero(b) else b if _is_zero(a) else a + b


@promoting
def multiply(a: Expr, b: Expr) -> Expr:
    return b if _is_zero(b) else a if _is_zero(a) else a * b


@promoting
def div(a: Expr, b: Expr) -> Expr:
    """Truncates integers."""
    return a if _is_zero(a) and not _is_zero(b) else ir.binary("div", a, b)


def divide(a: ExprLike, b: ExprLike) -> PrimExpr:
    if operand(a).dtype.kind == operand(b).dtype.kind == "int":
        raise TVMError(f"{a} / {b} is ambiguous on integers; use // or floordiv to floor, or truncdiv to truncate")
    return div(a, b)


def larger(a: Expr, b: Expr) -> Expr:
    """TVM's maximum: `b` unless `a` is greater, so `max(x, 0)` of a NaN is 0."""
    return ir.select(greater(a, b), a, b) if a.dtype.is_float else ir.maximum(a, b)


def smaller(a: Expr, b: Expr) -> Expr:
    return ir.select(a < b, a, b) if a.dtype.is_float else ir.minimum(a, b)


def logical_not(a: ExprLike) -> PrimExpr:
    """A comparison of data is not turned round, which would change the order of the tensors that it reads."""
    condition = ir.cast(a, "bool")
    return PrimExpr(condition ^ True if condition.is_data else ir.logical_not(condition))


def is_made_by(rule: Rule, node: Expr) -> bool:
    """Whether `node` is `rule` of two of its operands."""
    parts = node.operands[1:] if isinstance(node, Select) else node.operands
    return len(parts) == 2 and parts[0].dtype is parts[1].dtype and rule(*parts) is node


subtract, truncmod, floordiv, floormod = map(_plain, ("sub", "mod", "floordiv", "floormod"))
equal, not_equal, less, less_equal = map(_plain, ("eq", "ne", "lt", "le"))
greater_than, greater_equal = promoting(greater), promoting(lambda a, b: greater(a, b, or_equal=True))
maximum, minimum, power = promoting(larger), promoting(smaller), promoting(intrinsics.power)
bitwise_and, bitwise_or, bitwise_xor, shift_left, shift_right = map(_bitwise, ("and", "or", "xor", "shl", "shr"))


def _method(
    function: Callable[[ExprLike, ExprLike], PrimExpr], *, swapped: bool = False
) -> Callable[[ExprOp, object], PrimExpr]:
    def method(self: ExprOp, other: object) -> PrimExpr:
        if not isinstance(other, Arithmetic | numbers.Real | np.generic):
            return NotImplemented
        return function(other, self) if swapped else function(self, other)  # type: ignore[arg-type]

    return method


class ExprOp(Arithmetic):
    """Python's operators, for anything that stands for an expression in a classic program."""

    __add__, __radd__ = _method(add), _method(add, swapped=True)
    __sub__, __rsub__ = _method(subtract), _method(subtract, swapped=True)
    __mul__, __rmul__ = _method(multiply), _method(multiply, swapped=True)
    __truediv__, __rtruediv__ = _method(divide), _method(divide, swapped=True)
    __floordiv__, __rfloordiv__ = _method(floordiv), _method(floordiv, swapped=True)
    __mod__, __rmod__ = _method(floormod), _method(floormod, swapped=True)
    __and__, __rand__ = _method(bitwise_and), _method(bitwise_and, swapped=True)
    __or__, __ror__ = _method(bitwise_or), _method(bitwise_or, swapped=True)
    __xor__, __rxor__ = _method(bitwise_xor), _method(bitwise_xor, swapped=True)
    __lshift__, __rlshift__ = _method(shift_left), _method(shift_left, swapped=True)
    __rshift__, __rrshift__ = _method(shift_right), _method(shift_right, swapped=True)
    __lt__, __le__ = _method(less), _method(less_equal)
    __gt__, __ge__ = _method(greater_than), _method(greater_equal)
    __eq__, __ne__ = _method(equal), _method(not_equal)

    def __hash__(self) -> int:
        return id(self.as_expr())

    def __neg__(self) -> PrimExpr:
        return PrimExpr(-self.as_expr())

    def __invert__(self) -> PrimExpr:
        value = self.as_expr()
        return logical_not(value) if value.dtype.is_bool else PrimExpr(~value)

    def equal(self, other: ExprLike, span: object = None) -> PrimExpr:
        return located(equal(self, other), span)

    def astype(self, dtype: str, span: object = None) -> PrimExpr:
        return located(cast(self, dtype), span)


class PrimExpr(ExprOp, View, of=Expr):
    """`written` is the number that a float constant was made of, before it was rounded to its type."""

    native: Expr
    forwarded = ("a", "b", "base", "condition", "stride", "value_index")

    def __init__(self, shown: Expr, written: float | None = None, span: object = None) -> None:
        self.native, self.dtype, self.written, self.span = shown, shown.dtype, written, span

    def _part(self, kind: type[_Node]) -> _Node:
        if not isinstance(self.native, kind):
            raise AttributeError
        return self.native

    @property
    def name(self) -> str:
        """A variable's, or that of the function that a call calls."""
        if not isinstance(self.native, Call):
            return self._part(ir.Var).name
        return CLASSIC_NAMES.get(self.native.intrinsic.name, self.native.intrinsic.name)

    @property
    def op(self) -> Callee:
        self._part(Call)
        return Callee(f"tir.{self.name}")

    # The operands, under the names that they have in each class.
    args = property(lambda self: classic(self._part(Call).operands))
    producer = property(lambda self: classic(self._part(Read).tensor))
    indices = property(lambda self: classic(self._part(Read).operands))
    true_value = property(lambda self: classic(self._part(Select).operands[1]))
    false_value = property(lambda self: classic(self._part(Select).operands[2]))
    source = property(lambda self: classic(self._part(Reduce).sources))
    axis = property(lambda self: classic(self._part(Reduce).axes))

    def as_expr(self) -> Expr:
        return self.native

    @property
    def value(self) -> PrimExpr | float:
        """A constant's number, or the operand of a cast or a broadcast."""
        found = self.native.value if self.written is None else self.written  # type: ignore[attr-defined]
        return PrimExpr(found) if isinstance(found, Expr) else found

    def _number(self) -> float:
        if not isinstance(self.native, ir.Const):
            raise TypeError(f"{self} is not a constant")
        return self.native.value if self.written is None else self.written

    def __bool__(self) -> bool:
        return bool(self.native)

    def __int__(self) -> int:
        return int(self._number())

    def __float__(self) -> float:
        return float(self._number())

    def __index__(self) -> int:
        return operator.index(self._number())  # type: ignore[arg-type]
