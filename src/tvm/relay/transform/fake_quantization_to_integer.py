"""The rules of `FakeQuantizationToInteger` as hooks, for a program to call, or to register for other operators.

A hook takes a call whose operands are integers, and a map that has their affine types, and for the call itself that of
the region's result. It gives an expression and its affine type.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tvm.error import TVMError
from tvm.ir.affine_type import TensorAffineType
from tvm.relay._rewriting import array_of, remade, with_types
from tvm.relay.expr import Call, Constant, Expr, Tuple, const
from tvm.relay.op.op import register_fake_quantization_to_integer
from tvm.relay.transform import _fake_quantization as _pass
from tvm.relay.transform._fake_quantization import fold_constant as fold_constant

TypeMap: TypeAlias = Mapping[Expr, TensorAffineType]
Hook: TypeAlias = Callable[[Call, TypeMap], Sequence[object]]


def _hook(rule: _pass.Rule) -> Hook:
    def hook(expr: Call, type_map: TypeMap) -> Sequence[object]:
        def form(operand: Expr) -> _pass.Form:
            if isinstance(operand, Tuple):
                return list(map(form, operand.fields))
            if isinstance(operand, Constant) and operand not in type_map:
                return operand
            return _pass.Integers(operand, _pass.Steps.of(type_map[operand], with_types(operand)))

        typed = with_types(expr.with_children([expr.op, *(_as_real(arg, type_map) for arg in expr.args)]))
        call = remade(expr, expr.args)
        call._checked_type_ = typed.checked_type
        result = rule(call, list(map(form, expr.args)), _pass.Steps.of(type_map[expr], typed))
        return [result.expr, result.steps.affine_type]

    return hook


def _as_real(operand: Expr, type_map: TypeMap) -> Expr:
    """Of the type that the operand had before the pass."""
    if isinstance(operand, Tuple):
        return Tuple(_as_real(field, type_map) for field in operand.fields)
    return operand.astype("float32") if operand in type_map else operand


def _hooks(*names: str) -> list[Hook]:
    return [_hook((_pass.RULES | _pass.OPTIONAL)[name]) for name in names]


conv2d, conv2d_transpose = _hooks("nn.conv2d", "nn.conv2d_transpose")
batch_matmul, dense = _hooks("nn.batch_matmul", "nn.dense")
adaptive_avgpool1d, avgpool2d = _hooks("nn.adaptive_avg_pool1d", "nn.avg_pool2d")
global_avgpool2d, mean = _hooks("nn.global_avg_pool2d", "mean")
bias_add, clip, leaky_relu, relu, softmax = _hooks("nn.bias_add", "clip", "nn.leaky_relu", "nn.relu", "nn.softmax")
broadcast_to, concat, pad, split, take, topk = _hooks("broadcast_to", "concatenate", "nn.pad", "split", "take", "topk")


def dequantize(expr: Call, type_map: TypeMap) -> Sequence[object]:
    return [expr.args[0], type_map[expr]]


def quantize(expr: Call, type_map: TypeMap) -> Sequence[object]:
    data, scale, zero_point = expr.args
    kind, typed = TensorAffineType(scale, zero_point, expr.attrs.out_dtype, expr.attrs.axis), with_types(data)
    return [_pass.Integers(data, _pass.Steps.of(type_map[data], typed)).at(_pass.Steps.of(kind, typed)), kind]


def get_binary_types(expr: Call, type_map: TypeMap) -> tuple[object, ...]:
    """Both operands, their affine types, and the result's. A constant is quantised as the other operand is."""
    known = next((type_map[arg] for arg in expr.args if arg in type_map), None)
    if known is None:
        raise TVMError(f"neither operand of {expr.op.name} is quantized")
    steps = _pass.Steps.of(known, with_types(next(arg for arg in expr.args if arg in type_map)))
    operands = [arg if arg in type_map else _pass.quantized(arg, steps) for arg in expr.args]
    return *operands, *(type_map.get(arg, known) for arg in expr.args), type_map[expr]


def register_unary_identity(op_name: str) -> Hook:
    """For an operator that only moves or chooses values, so that it can work on the integers as they are."""
    return register_fake_quantization_to_integer(op_name, _hook(_pass.RULES["reshape"]))


def register_binary_identity(op_name: str, op: Callable[[Expr, Expr], Expr]) -> Hook:
    """`op` gets both operands at the steps of the result."""

    def rule(call: Call, forms: Sequence[_pass.Form], out: _pass.Steps) -> _pass.Integers:
        return _pass.Integers(op(*_pass.all_at(forms, out)), out)

    return register_fake_quantization_to_integer(op_name, _hook(rule))


def register_unary_qnn(op_name: str, op: Callable[..., Expr]) -> Hook:
    """`op` gets the operand, its scale and zero point, and those of the result."""

    def hook(expr: Call, type_map: TypeMap) -> Sequence[object]:
        given, out = type_map[expr.args[0]], type_map[expr]
        result = op(expr.args[0], given.scale, given.zero_point, out.scale, out.zero_point)
        return [result, TensorAffineType(out.scale, out.zero_point, given.dtype, out.axis)]

    return register_fake_quantization_to_integer(op_name, hook)


def register_binary_qnn(op_name: str, op: Callable[..., Expr]) -> Hook:
    """`op` gets the operands, and then the scale and zero point of each, and of the result."""

    def rule(call: Call, forms: Sequence[_pass.Form], out: _pass.Steps) -> _pass.Integers:
        a, b = _pass.of_one_type(forms, out)
        return _pass.Integers(op(a.expr, b.expr, *a.steps.args, *b.steps.args, *out.args), out)

    return register_fake_quantization_to_integer(op_name, _hook(rule))


def approx_equal(x: Expr, y: Expr) -> bool:
    a, b = fold_constant(x), fold_constant(y)
    if isinstance(a, Constant) and isinstance(b, Constant):
        return bool(np.allclose(array_of(a), array_of(b)))
    return a is b


def infer_shape(expr: Expr) -> Sequence[object]:
    return with_types(expr).checked_type.shape


def get_zeros(scale: Expr) -> Constant:
    """Zero points to go with these scales."""
    return const(np.zeros(with_types(scale).checked_type.concrete_shape, "int32"))
