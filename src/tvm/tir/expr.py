"""The classes of expressions. Each makes, and recognises, Tilewright's own nodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright import ir
from tilewright.ir import expr as nodes
from tilewright.te.stage import ThreadAxis
from tilewright.te.tensor import Axis
from tvm._views import View, native, size_expr

PrimExpr = Expr = nodes.Expr
ExprOp = nodes.Arithmetic
Var = nodes.Var


class _NodeClass(type):
    make: Callable[..., Any]
    recognises: Callable[[Any], bool]

    def __call__(cls, *args: Any, span: Any = None, **kwargs: Any) -> Any:
        return cls.make(*native(args), **native(kwargs))

    def __instancecheck__(cls, value: Any) -> bool:
        return cls.recognises(value)


def _node(name: str, make: Callable[..., Any], kind: type, test: Callable[[Any], bool] = lambda _: True) -> Any:
    return _NodeClass(name, (), {"make": make, "recognises": lambda value: isinstance(value, kind) and test(value)})


def _binary(name: str, op: str, *, swapped: bool = False) -> Any:
    def make(a: Any, b: Any) -> Any:
        return ir.binary(op, b, a) if swapped else ir.binary(op, a, b)

    return _node(name, make, nodes.Binary, lambda node: node.op == op and not swapped)


def _constant(dtype: str, value: Any) -> Any:
    return ir.const(value, dtype)


def _select(condition: Any, true_value: Any, false_value: Any) -> Any:
    return ir.select(condition, true_value, false_value)


SizeVar = _node("SizeVar", lambda name, dtype: Var(name, dtype, is_size=True), Var, lambda var: var.is_size)
IntImm = UIntImm = _node("IntImm", _constant, ir.Const, lambda node: not node.dtype.is_float)
FloatImm = _node("FloatImm", _constant, ir.Const, lambda node: node.dtype.is_float)
Cast = _node("Cast", lambda dtype, value: ir.cast(value, dtype), nodes.Cast)
Select = _node("Select", _select, nodes.Select)
Ramp = _node("Ramp", lambda base, stride, lanes: ir.ramp(ir.as_expr(base), stride, int(lanes)), nodes.Ramp)
Broadcast = _node("Broadcast", lambda value, lanes: nodes.broadcast(ir.as_expr(value), int(lanes)), nodes.Broadcast)
Not = _node("Not", ir.logical_not, nodes.Binary, lambda node: node.op == "xor" and node.b is ir.const(True))
Add = _binary("Add", "add")
Sub = _binary("Sub", "sub")
Mul = _binary("Mul", "mul")
Div = _binary("Div", "div")
Mod = _binary("Mod", "mod")
FloorDiv = _binary("FloorDiv", "floordiv")
FloorMod = _binary("FloorMod", "floormod")
Min = _binary("Min", "min")
Max = _binary("Max", "max")
And = _binary("And", "and")
Or = _binary("Or", "or")
EQ = _binary("EQ", "eq")
NE = _binary("NE", "ne")
LT = _binary("LT", "lt")
LE = _binary("LE", "le")
GT = _binary("GT", "lt", swapped=True)
GE = _binary("GE", "le", swapped=True)


class Range:
    def __init__(self, begin: Any, end: Any = None) -> None:
        begin, end = (0, begin) if end is None else (begin, end)
        self.min, self.extent = ir.as_expr(begin), ir.simplify(ir.as_expr(end - begin))

    @classmethod
    def from_min_extent(cls, min_value: Any, extent: Any) -> Range:
        return cls(min_value, min_value + extent)

    def __repr__(self) -> str:
        return f"range(min={self.min}, ext={self.extent})"


class IterVar(ExprOp, View, of=Axis):  # type: ignore[misc]
    """An axis, as schedules name it. In arithmetic it stands for its variable."""

    DataPar, ThreadIndex, CommReduce = range(3)
    forwarded = ("dtype", "name")
    __hash__ = View.__hash__

    def as_expr(self) -> ir.Expr:
        return self.native

    @property
    def var(self) -> ir.Expr:
        return self.native

    @property
    def dom(self) -> Range:
        return Range.from_min_extent(size_expr(self.native.begin), size_expr(self.native.extent))

    @property
    def thread_tag(self) -> str:
        return self.native.tag if isinstance(self.native, ThreadAxis) else ""

    @property
    def iter_type(self) -> int:
        return self.ThreadIndex if self.thread_tag else self.CommReduce if self.native.is_reduction else self.DataPar
