"""Passes that change the weights of convolutions and matrix products."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from tvm.relay._rewriting import (
    along_axis,
    array_of,
    attrs_of,
    call_of,
    fixed_shape,
    is_call,
    open_parts,
    rank_of,
    remade,
    replaced,
    users_of,
)
from tvm.relay.expr import Call, Constant, Expr, Function, If, Let, Var, const
from tvm.relay.transform._constants import FoldConstant
from tvm.relay.transform._passes import rewriting
from tvm.transform import Pass, Sequential


def _layouts(call: Expr) -> tuple[str, str, str] | None:
    """Those of the data, the weight and the result."""
    if call._checked_type_ is None:
        return None
    if is_call(call, "nn.dense"):
        return ("NC", "OI", "NC") if rank_of(call) == 2 else None
    if not is_call(call, "nn.conv1d", "nn.conv2d", "nn.conv3d"):
        return None
    layouts = call.attrs.data_layout, call.attrs.kernel_layout, call.attrs.out_layout or call.attrs.data_layout
    return layouts if "".join(layouts).isupper() else None


def _scale(product: Call, operand: int, axis: int) -> np.ndarray | None:
    """The other operand as a vector along that axis. Only finite factors other than 0 may be moved."""
    scale, shape = product.args[1 - operand], fixed_shape(product)
    if not isinstance(scale, Constant) or not scale.value.dtype.is_float or not shape:
        return None
    values = array_of(scale)
    padded = (1,) * (len(shape) - values.ndim) + values.shape
    is_along = (
        all(size == 1 for n, size in enumerate(padded) if n != axis) and fixed_shape(product.args[operand]) == shape
    )
    is_movable = np.isfinite(values.astype("float64")).all() and (values != 0).all()
    return np.broadcast_to(values.reshape(-1), shape[axis]) if is_along and is_movable else None


def _scaled(expr: Expr, scale: np.ndarray, axis: int, rank: int) -> Expr:
    return expr * along_axis(const(scale, scale.dtype.name), axis, rank)


def _fold_backward(function: Function) -> Function:
    users = users_of(open_parts(function))
    new: dict[Expr, Expr] = {}

    def folded(product: Call, operand: int) -> Expr | None:
        """Between the weights and the product there may be sums, and ReLUs if the scale is positive."""
        steps: list[Call] = []
        source = product.args[operand]
        while is_call(source, "add", "subtract", "nn.relu") and len(users[source]) == 1:
            steps.append(source)
            source = source.args[0]
        if not isinstance(source, Call) or len(users[source]) > 1 or (layouts := _layouts(source)) is None:
            return None
        axis, rank, weight = layouts[2].index("C"), rank_of(source), source.args[1]
        scale = _scale(product, operand, axis) if source.checked_type == product.checked_type else None
        if scale is None or weight.checked_type.dtype != product.checked_type.dtype:
            return None
        has_relu = any(is_call(step, "nn.relu") for step in steps)
        if weight.checked_type.dims[layouts[1].index("O")] != len(scale) or (has_relu and (scale < 0).any()):
            return None
        result: Expr = remade(source, [new[source.args[0]], _scaled(new[weight], scale, layouts[1].index("O"), rank)])
        for step in reversed(steps):
            result = remade(step, [result, *(_scaled(new[term], scale, axis, rank) for term in step.args[1:])])
        return result

    def rule(old: Expr, copy: Expr) -> Expr:
        result = (folded(old, 0) or folded(old, 1)) if is_call(old, "multiply") else None
        new[old] = result or copy
        return new[old]

    return replaced(function, rule)


def _fold_forward(function: Function) -> Function:
    users = users_of(open_parts(function))
    new: dict[Expr, Expr] = {}

    def folded(call: Call) -> Expr | None:
        if (layouts := _layouts(call)) is None or call.attrs.get("groups", 1) != 1:
            return None
        data, weight = call.args
        product = data.args[0] if is_call(data, "nn.relu") else data
        if not is_call(product, "multiply") or len(users[product]) > 1 or len(users[data]) > 1:
            return None
        for operand in (0, 1):
            scale = _scale(product, operand, layouts[0].index("C"))
            if scale is not None and (product is data or (scale > 0).all()):
                source = new[product.args[operand]]
                source = source if product is data else call_of("nn.relu", source)
                return remade(call, [source, _scaled(new[weight], scale, layouts[1].index("I"), rank_of(weight))])
        return None

    def rule(old: Expr, copy: Expr) -> Expr:
        new[old] = (folded(old) if is_call(old) else None) or copy
        return new[old]

    return replaced(function, rule)


def BackwardFoldScaleAxis() -> Pass:
    """A constant scale for each output channel goes into the weights."""
    return rewriting("BackwardFoldScaleAxis", 3, _fold_backward)


def ForwardFoldScaleAxis() -> Pass:
    """A constant scale for each input channel goes into the weights."""
    return rewriting("ForwardFoldScaleAxis", 3, _fold_forward)


def FoldScaleAxis() -> Pass:
    return Sequential([BackwardFoldScaleAxis(), ForwardFoldScaleAxis(), FoldConstant()], name="FoldScaleAxis")


def _siblings(function: Function, name: str, likeness: Callable[[Call], Hashable | None]) -> list[list[Call]]:
    """Calls on the same data, whose weights are there from the start. Those within branches and the like stay apart."""
    parts = open_parts(function)
    nested = {
        x for part in parts if isinstance(part, If | Let | Function) and part is not function for x in part.children
    }
    for part in reversed(parts):
        nested.update(part.children if part in nested else ())
    groups: dict[Hashable, list[Call]] = {}
    for part in parts:
        is_candidate = is_call(part, name) and part not in nested and isinstance(part.args[1], Var | Constant)
        if (
            is_candidate
            and isinstance(part, Call)
            and fixed_shape(part.args[1])
            and (key := likeness(part)) is not None
        ):
            attrs = {
                key: value for key, value in attrs_of(part).items() if key not in ("channels", "units", "kernel_size")
            }
            groups.setdefault(
                (part.args[0], part.args[1].checked_type.dtype, key, repr(sorted(attrs.items()))), []
            ).append(part)
    return list(groups.values())


def _combining(
    name: str,
    op: str,
    least: int,
    likeness: Callable[[Call], Hashable | None],
    combine: Callable[[Expr, Sequence[Call]], Sequence[Expr]],
) -> Pass:
    def change(function: Function) -> Function:
        groups = {
            call: group for group in _siblings(function, op, likeness) if len(group) >= max(least, 2) for call in group
        }
        results: dict[Expr, Expr] = {}

        def rule(old: Expr, new: Call) -> Expr:
            if isinstance(old, Call) and old in groups and old not in results:
                results.update(zip(groups[old], combine(new.args[0], groups[old]), strict=True))
            return results.get(old, new)

        return replaced(function, rule)

    return rewriting(name, 4, change)


def _joined(data: Expr, calls: Sequence[Call], weight_axis: int, axis: int, count: str | None) -> list[Expr]:
    """One call with all the weights, and a slice of it for each. `count` is the attribute that has their number."""
    sizes = [call.args[1].checked_type.dims[weight_axis] for call in calls]
    weights = call_of("concatenate", [call.args[1] for call in calls], weight_axis)
    whole = remade(calls[0], [data, weights], **({count: sum(sizes)} if count else {}))
    return [
        call_of(
            "strided_slice",
            whole,
            [0] * axis + [sum(sizes[:n])],
            [-1] * axis + [size],
            [1] * (axis + 1),
            slice_mode="size",
        )
        for n, size in enumerate(sizes)
    ]


def CombineParallelConv2D(min_num_branches: int = 3) -> Pass:
    def likeness(call: Call) -> Hashable | None:
        if (layouts := _layouts(call)) is None or call.attrs.groups != 1:
            return None
        return tuple(size for axis, size in zip(layouts[1], call.args[1].checked_type.dims, strict=True) if axis != "O")

    def combine(data: Expr, calls: Sequence[Call]) -> Sequence[Expr]:
        attrs = calls[0].attrs
        return _joined(
            data, calls, attrs.kernel_layout.index("O"), (attrs.out_layout or attrs.data_layout).index("C"), "channels"
        )

    return _combining("CombineParallelConv2d", "nn.conv2d", min_num_branches, likeness, combine)


def CombineParallelDense(min_num_branches: int = 3, to_batch: bool = True) -> Pass:
    """With `to_batch`, those with weights of one shape become a `batch_matmul`. Without, all become one `dense`."""

    def likeness(call: Call) -> Hashable | None:
        if not to_batch:
            return ()
        return fixed_shape(call.args[1]) if rank_of(call) == 2 else None

    def combine(data: Expr, calls: Sequence[Call]) -> Sequence[Expr]:
        if not to_batch:
            return _joined(data, calls, 0, rank_of(calls[0]) - 1, "units")
        stacks = call_of("stack", [data] * len(calls), 0), call_of("stack", [call.args[1] for call in calls], 0)
        whole = call_of("nn.batch_matmul", *stacks, out_dtype=calls[0].attrs.out_dtype)
        return [call_of("squeeze", part, [0]) for part in call_of("split", whole, len(calls))]

    return _combining("CombineParallelDense", "nn.dense", min_num_branches, likeness, combine)


def CombineParallelBatchMatmul(min_num_branches: int = 3) -> Pass:
    def combine(data: Expr, calls: Sequence[Call]) -> Sequence[Expr]:
        return _joined(data, calls, 1 if calls[0].attrs.transpose_b else 2, 2, None)

    def likeness(call: Call) -> Hashable:
        return call.args[1].checked_type.dims[0]

    return _combining("CombineParallelBatchMatmul", "nn.batch_matmul", min_num_branches, likeness, combine)


def BatchingOps() -> Pass:
    return Sequential([CombineParallelConv2D(), CombineParallelDense(), CombineParallelBatchMatmul()])
