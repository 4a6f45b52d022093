"""Counts a program's operators, layers and arithmetic."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable

from tvm.error import TVMError
from tvm.ir import IRModule
from tvm.relay._rewriting import fixed_shape, is_call, region, with_types
from tvm.relay.expr import Call, Expr, post_order
from tvm.relay.expr_functor import ExprVisitor


def _frequencies(parts: Iterable[Expr]) -> dict[str, int]:
    return dict(Counter(part.op.name for part in parts if is_call(part)))


def list_op_freqs(mod: IRModule) -> dict[str, int]:
    return _frequencies(post_order(mod["main"]))


def list_fake_quantized_op_freqs(mod: IRModule) -> dict[str, int]:
    """Counts the operators that lie between a `qnn.dequantize` and a `qnn.quantize`."""
    parts = post_order(mod["main"])
    bounds = {part for part in parts if is_call(part, "qnn.dequantize", "qnn.quantize")}
    found: dict[Expr, None] = {}
    for end in (part for part in parts if is_call(part, "qnn.quantize")):
        between = region(end.args[0], bounds)
        if any(is_call(child, "qnn.dequantize") for part in between for child in part.children):
            found |= dict.fromkeys(between)
    return _frequencies(found)


class LayerCounter(ExprVisitor):
    """Finds the longest chain of calls of these operators in what it visits."""

    def __init__(self, valid_ops: Collection[str]) -> None:
        super().__init__()
        self.valid_ops, self._deepest = valid_ops, 0

    def visit(self, expr: Expr) -> None:
        depths: dict[Expr, int] = {}
        for part in post_order(expr):
            counts = is_call(part) and part.op.name in self.valid_ops
            depths[part] = max((depths[child] for child in part.children), default=0) + counts
        self._deepest = max(self._deepest, depths[expr])

    def count(self) -> int:
        return self._deepest


def count_layers(expr: Expr | IRModule, valid_ops: Collection[str]) -> int:
    counter = LayerCounter(valid_ops)
    counter.visit(expr["main"] if isinstance(expr, IRModule) else expr)
    return counter.count()


def _products(call: Call) -> int:
    result, weight = fixed_shape(call), fixed_shape(call.args[1])
    if result is None or weight is None:
        raise TVMError(f"can't count the products of {call.op.name}, since its sizes are not fixed")
    if is_call(call, "nn.dense"):
        return math.prod(result) * weight[-1]
    if is_call(call, "nn.batch_matmul"):
        return math.prod(result) * weight[-1 if call.attrs.transpose_b else -2]
    axes = [letter for letter in call.attrs.kernel_layout if letter.isalpha()]
    for_each = math.prod(size for axis, size in zip(axes, weight, strict=True) if axis not in "Oo")
    return math.prod(result) * for_each // (call.attrs.groups if is_call(call, "nn.conv2d_transpose") else 1)


def get_total_mac_number(expr: Expr) -> int:
    """As in TVM, only these four operators count, and a transposed convolution has a whole window for each result."""
    counted = "nn.conv2d", "nn.conv2d_transpose", "nn.dense", "nn.batch_matmul"
    return sum(_products(part) for part in post_order(with_types(expr)) if is_call(part, *counted))
