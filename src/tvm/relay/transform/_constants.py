"""Passes that compute now what is known now."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tilewright.graph import Value
from tvm.ir import IRModule
from tvm.relay._lower import Lowering, leaves
from tvm.relay._normal_forms import inline_lets, sequenced
from tvm.relay._rewriting import (
    array_of,
    call_of,
    fixed_shape,
    is_call,
    open_parts,
    replaced,
    simplified,
    with_types,
)
from tvm.relay.expr import Call, Constant, Expr, Function, If, Tuple, TupleGetItem, const, require_expr
from tvm.relay.transform._passes import FunctionPass, rewriting
from tvm.transform import Pass, PassInfo

_MEASURES = ("shape_of", "ndarray_size")
_NEVER_FOLDED = ("device_copy", "on_device", "nn.dropout")


def _literal(result: Any) -> Expr:
    return Constant(result) if isinstance(result, Value) else Tuple(map(_literal, result))


def _is_literal(expr: Expr) -> bool:
    return isinstance(expr, Constant) or (isinstance(expr, Tuple) and all(map(_is_literal, expr.fields)))


def _is_foldable(call: Call, fold_qnn: bool) -> bool:
    """As in TVM, `zeros` and `ones` stay: they have no operands, and a constant would only be larger."""
    name = call.op.name
    is_kept = name in _NEVER_FOLDED or (name.startswith("qnn.") and not fold_qnn)
    if is_kept or call.op.get_attr("TOpIsStateful") or call.op.get_attr("TNonComputational"):
        return False
    return all(map(_is_literal, call.args)) and (bool(call.args) or name == "arange")


def _computed(call: Call) -> Expr:
    """A result that takes control flow to compute is not known before the run."""
    result = Lowering({}).apply(Function([], call), [])
    return _literal(result) if all(value.is_constant for value in leaves(result)) else call


def _folded(old: Expr, new: Expr, fold_qnn: bool) -> Expr:
    if isinstance(new, TupleGetItem) and isinstance(new.tuple_value, Tuple):
        return new.tuple_value[new.index]
    if isinstance(new, If) and isinstance(new.cond, Constant):
        return new.true_branch if array_of(new.cond) else new.false_branch
    if is_call(old, *_MEASURES) and (shape := fixed_shape(old.args[0])) is not None:
        return const(np.array(shape if old.op.name == "shape_of" else math.prod(shape)), old.attrs.dtype)
    return _computed(new) if is_call(new) and _is_foldable(new, fold_qnn) else new


def FoldConstantExpr(expr: Expr, mod: IRModule, fold_qnn: bool = False) -> Any:
    """`mod` has the functions that `expr` calls."""
    expr = sequenced(require_expr(expr), mod)
    if any(is_call(part, *_MEASURES) for part in open_parts(expr)):
        expr = with_types(expr, mod.by_name)
    return inline_lets(expr, lambda _, value: isinstance(value, Constant), lambda old, new: _folded(old, new, fold_qnn))


def FoldConstant(fold_qnn: bool = False) -> Pass:
    return FunctionPass(lambda function, mod, _: FoldConstantExpr(function, mod, fold_qnn), PassInfo(2, "FoldConstant"))


def _to_static(function: Function) -> Function:
    known: dict[Expr, Expr] = {}

    def note(old: Expr, new: Expr) -> Expr:
        return known.setdefault(old, _folded(old, new, fold_qnn=False))

    def rule(old: Expr, new: Call) -> Expr:
        if not (is_call(old) and old.op.name.startswith("dyn.")):
            return new
        static = old.op.get(old.op.name.removeprefix("dyn."))
        args = [
            arg if name in static.inputs else known.get(before, before)
            for name, before, arg in zip(old.op.inputs, old.args, new.args, strict=False)
        ]
        given = old.op.arguments(args, old.attrs)
        if len(args) < len(old.args) or not all(
            isinstance(given[name], Constant | None) for name in old.op.inputs if name not in static.inputs
        ):
            return new
        result = static.call(**given)
        return result if isinstance(result, Expr) else result.astuple()

    inline_lets(function, lambda _, value: isinstance(value, Constant), note)
    return replaced(function, rule)


def DynamicToStatic() -> Pass:
    """A `dyn.` operator whose sizes turn out to be constant becomes the plain one."""
    return rewriting("DynamicToStatic", 2, _to_static)


def _by_reciprocal(call: Call) -> Expr | None:
    if not (is_call(call, "divide") and isinstance(divisor := call.args[1], Constant) and divisor.value.dtype.is_float):
        return None
    with np.errstate(divide="ignore", over="ignore"):
        reciprocal = const(1 / array_of(divisor).astype("float64"), divisor.value.dtype)
    is_finite = np.isfinite(array_of(reciprocal).astype("float64")).all()
    return call_of("multiply", call.args[0], reciprocal) if is_finite else None


def DivToMul() -> Pass:
    """A quotient by a constant becomes a product with its reciprocal, which may round otherwise."""
    return rewriting("DivToMul", 0, lambda function: simplified(function, _by_reciprocal), "FoldConstant")
