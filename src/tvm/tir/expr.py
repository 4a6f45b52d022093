"""The classes of expressions. Each makes, and recognises, Tilewright's own nodes.

TVM refuses operands of two types in these constructors. Here a number takes the type of the other operand.
"""

from __future__ import annotations

import typing
from collections.abc import Callable

from tilewright import ir
from tilewright.ir import expr as nodes
from tilewright.te import reduction
from tilewright.te.stage import ThreadAxis
from tilewright.te.tensor import Axis, Read
from tvm._modules import missing_attribute
from tvm._views import Object, View, size_expr
from tvm.error import TVMError
from tvm.tir import arithmetic
from tvm.tir.arithmetic import ExprOp as ExprOp
from tvm.tir.arithmetic import PrimExpr as PrimExpr

Expr = PrimExpr


class _NodeClass(type):
    make: Callable[..., typing.Any]
    recognises: Callable[[nodes.Expr], bool]

    def __call__(cls, *args: typing.Any, span: typing.Any = None, **kwargs: typing.Any) -> PrimExpr:
        if len(args) == cls.make.__code__.co_argcount + 1:
            args, span = args[:-1], args[-1]
        return arithmetic.located(arithmetic.operand(cls.make(*args, **kwargs)), span)

    def __instancecheck__(cls, value: typing.Any) -> bool:
        return isinstance(value, PrimExpr) and cls.recognises(value.native)


def _node(
    name: str, make: Callable[..., typing.Any], kind: type, test: Callable[[typing.Any], bool] = lambda _: True
) -> typing.Any:
    return _NodeClass(name, (), {"make": make, "recognises": lambda node: isinstance(node, kind) and test(node)})


def _extreme(name: str, rule: arithmetic.Rule) -> typing.Any:
    def make(a: typing.Any, b: typing.Any) -> nodes.Expr:
        return rule(*nodes.unify(a, b))

    return _node(name, make, nodes.Expr, lambda node: arithmetic.is_made_by(rule, node))


def _operator(name: str, op: str) -> typing.Any:
    return _node(name, lambda a, b: ir.binary(op, a, b), nodes.Binary, lambda node: node.op == op)


def _greater(name: str, op: str) -> typing.Any:
    def make(a: typing.Any, b: typing.Any) -> nodes.Expr:
        return nodes.greater(*nodes.unify(a, b), or_equal=op == "le")

    return _node(name, make, nodes.Mirrored, lambda node: node.op == op)


def _constant(dtype: str, value: typing.Any) -> PrimExpr:
    return arithmetic.const(value, dtype)


def _no_constructor(*args: object) -> None:
    raise TVMError("a reduction is made by te.sum, te.max, te.min or a te.comm_reducer")


def _select(condition: typing.Any, true_value: typing.Any, false_value: typing.Any) -> nodes.Expr:
    return ir.select(condition, true_value, false_value)


def _not(a: typing.Any) -> PrimExpr:
    return arithmetic.logical_not(a)


def _call(dtype: str, op: typing.Any, args: typing.Any) -> PrimExpr:
    from tvm.tir.op import call_intrin

    return call_intrin(dtype, getattr(op, "name", op), *args)


Call = _node("Call", _call, nodes.Call)
ProducerLoad = _node("ProducerLoad", lambda producer, indices: producer(*indices), Read)
Reduce = _node("Reduce", _no_constructor, reduction.Reduce)
StringImm = str
Var = _node("Var", lambda name, dtype: nodes.Var(name, dtype), nodes.Var)
SizeVar = _node("SizeVar", lambda name, dtype: nodes.Var(name, dtype, is_size=True), nodes.Var, lambda var: var.is_size)
IntImm = UIntImm = _node("IntImm", _constant, ir.Const, lambda node: not node.dtype.is_float)
FloatImm = _node("FloatImm", _constant, ir.Const, lambda node: node.dtype.is_float)
Cast = _node("Cast", lambda dtype, value: arithmetic.cast(value, dtype), nodes.Cast)
Select = _node("Select", _select, nodes.Select)
Ramp = _node("Ramp", lambda base, stride, lanes: ir.ramp(ir.as_expr(base), stride, int(lanes)), nodes.Ramp)
Broadcast = _node("Broadcast", lambda value, lanes: nodes.broadcast(ir.as_expr(value), int(lanes)), nodes.Broadcast)
Not = _node("Not", _not, nodes.Binary, lambda node: node.op == "xor" and node.b is ir.const(True))
Add, Sub, Mul = _operator("Add", "add"), _operator("Sub", "sub"), _operator("Mul", "mul")
Div, Mod = _operator("Div", "div"), _operator("Mod", "mod")
FloorDiv, FloorMod = _operator("FloorDiv", "floordiv"), _operator("FloorMod", "floormod")
Min, Max = _extreme("Min", arithmetic.smaller), _extreme("Max", arithmetic.larger)
And, Or = _operator("And", "and"), _operator("Or", "or")
EQ, NE, LT, LE = _operator("EQ", "eq"), _operator("NE", "ne"), _operator("LT", "lt"), _operator("LE", "le")
GT, GE = _greater("GT", "lt"), _greater("GE", "le")


class CallEffectKind:
    ExprAnnotation, Pure, ReadState, UpdateState = range(4)
    Opaque = UpdateState


class Range(Object):
    def __init__(self, begin: typing.Any, end: typing.Any = None, span: object = None) -> None:
        self.span = span
        begin, end = (0, begin) if end is None else (begin, end)
        self.min, self.extent = arithmetic.operand(begin), PrimExpr(ir.simplify(ir.as_expr(end - begin)))

    @classmethod
    def from_min_extent(cls, min_value: typing.Any, extent: typing.Any, span: object = None) -> Range:
        return cls(min_value, min_value + extent, span)

    def __repr__(self) -> str:
        return f"range(min={self.min}, ext={self.extent})"


class IterVar(ExprOp, View, of=Axis):  # type: ignore[misc]
    """An axis, as schedules name it. In arithmetic it stands for its variable."""

    DataPar, ThreadIndex, CommReduce, Ordered, DimInfo, Unrolled, Vectorized, Parallelized, Tensorized = range(9)
    forwarded = ("dtype", "name")

    def __init__(self, shown: Axis, span: object = None) -> None:
        self.native, self.span = shown, span

    def as_expr(self) -> ir.Expr:
        return self.native

    @property
    def var(self) -> PrimExpr:
        return PrimExpr(self.native)

    @property
    def dom(self) -> Range:
        return Range.from_min_extent(size_expr(self.native.begin), size_expr(self.native.extent))

    @property
    def thread_tag(self) -> str:
        return self.native.tag if isinstance(self.native, ThreadAxis) else ""

    @property
    def iter_type(self) -> int:
        return self.ThreadIndex if self.thread_tag else self.CommReduce if self.native.is_reduction else self.DataPar


def __getattr__(name: str) -> object:
    if name == "Any":  # Its module imports this one.
        from tvm.ir.tensor_type import Any

        return Any
    return missing_attribute(__name__)(name)
