"""Passes that write a call, or a few in a row, in a simpler way."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tilewright.dtype import as_dtype
from tvm.relay._kinds import OpPattern, pattern_of
from tvm.relay._rewriting import (
    along_axis,
    array_of,
    attrs_of,
    call_of,
    fixed_shape,
    has_types,
    is_call,
    rank_of,
    remade,
    replaced,
    simplified,
)
from tvm.relay.expr import Call, Constant, Expr, Function, Tuple, TupleGetItem, const
from tvm.relay.transform._passes import rewriting
from tvm.transform import Pass


def _by_rule(name: str, level: int, rule: Callable[[Call], Expr | None]) -> Pass:
    return rewriting(name, level, lambda function: simplified(function, rule))


def _batch_norm(norm: Call) -> Expr:
    (data, gamma, beta, mean, variance), attrs = norm.args, norm.attrs
    dtype = variance.checked_type.dtype
    scale = const(1, dtype) / call_of("sqrt", variance + const(attrs.epsilon, dtype))
    scale = scale * gamma if attrs.scale else scale
    shift = -mean * scale + beta if attrs.center else -mean * scale
    return data * along_axis(scale, attrs.axis, rank_of(data)) + along_axis(shift, attrs.axis, rank_of(data))


def _standardized(data: Expr, axes: Sequence[int], epsilon: Expr) -> Expr:
    mean = call_of("mean", data, axes, keepdims=True)
    return (data - mean) / call_of("sqrt", call_of("variance", data, mean, axes, keepdims=True) + epsilon)


def _norm(norm: Call) -> Expr | None:
    (data, gamma, beta), attrs, rank = norm.args, attrs_of(norm), rank_of(norm)
    axis, epsilon = attrs["axis"] % rank, const(attrs["epsilon"], norm.checked_type.dtype)
    if is_call(norm, "nn.layer_norm"):
        result = _standardized(data, [attrs["axis"]], epsilon)
    elif is_call(norm, "nn.instance_norm") and rank > 2:
        result = _standardized(data, [n for n in range(1, rank) if n != axis], epsilon)
    elif is_call(norm, "nn.group_norm") and (shape := fixed_shape(data)) and 0 not in shape:
        groups = attrs["num_groups"], shape[axis] // attrs["num_groups"]
        grouped = call_of("reshape", data, (*shape[:axis], *groups, *shape[axis + 1 :]))
        result = call_of("reshape", _standardized(grouped, range(axis + 1, rank + 1), epsilon), shape)
    else:
        return None
    result = result * along_axis(gamma, axis, rank) if attrs["scale"] else result
    return result + along_axis(beta, axis, rank) if attrs["center"] else result


def _for_inference(call: Call) -> Expr | None:
    if is_call(call, "nn.l2_normalize"):
        (data,), attrs = call.args, attrs_of(call)
        squares = call_of("sum", data * data, attrs["axis"], keepdims=True)
        return data / call_of("sqrt", call_of("maximum", squares, const(attrs["eps"], call.checked_type.dtype)))
    return _norm(call) if is_call(call, "nn.layer_norm", "nn.instance_norm", "nn.group_norm") else None


def _simplify_inference(function: Function) -> Function:
    def first_results(old: Expr, new: Expr) -> Expr:
        if not isinstance(new, Function):
            new._checked_type_ = old._checked_type_
        call = new.tuple_value if isinstance(new, TupleGetItem) and new.index == 0 else None
        if not (is_call(call, "nn.dropout", "nn.batch_norm") and has_types(call)):
            return new
        result = call.args[0] if is_call(call, "nn.dropout") else _batch_norm(call)
        result._checked_type_ = old._checked_type_
        return result

    return replaced(simplified(function, _for_inference), first_results)


def SimplifyInference() -> Pass:
    """Removes dropouts, and writes normalisations as arithmetic."""
    return rewriting("SimplifyInference", 0, _simplify_inference)


def _plain_add(call: Call) -> Expr | None:
    if not is_call(call, "nn.bias_add"):
        return None
    return call.args[0] + along_axis(call.args[1], call.attrs.axis, rank_of(call))


def CanonicalizeOps() -> Pass:
    """Writes `bias_add` as `add`."""
    return _by_rule("CanonicalizeOps", 3, _plain_add)


_FAST = {"exp": "fast_exp", "erf": "fast_erf", "tanh": "fast_tanh", "nn.softmax": "nn.fast_softmax"}


def FastMath() -> Pass:
    def rule(call: Call) -> Expr | None:
        return call_of(_FAST[call.op.name], *call.args, **attrs_of(call)) if call.op.name in _FAST else None

    return _by_rule("FastMath", 4, rule)


def _share(function: Function, fskip: Callable[[Expr], bool] | None) -> Function:
    seen: dict[Hashable, Expr] = {}

    def key(operand: Expr) -> Hashable:
        """Scalars are the same if their bits are."""
        if isinstance(operand, Constant) and not operand.value.shape:
            return operand.value.dtype, array_of(operand).tobytes()
        return tuple(map(key, operand.fields)) if isinstance(operand, Tuple) else operand

    def rule(old: Expr, new: Expr) -> Expr:
        if is_call(new) and not new.op.get_attr("TOpIsStateful") and not (fskip and fskip(old)):
            return seen.setdefault((new.op, *map(key, new.args), repr(sorted(attrs_of(new).items()))), new)
        return seen.setdefault((new.tuple_value, new.index), new) if isinstance(new, TupleGetItem) else new

    return replaced(function, rule)


def EliminateCommonSubexpr(fskip: Callable[[Expr], bool] | None = None) -> Pass:
    """A call for which `fskip` holds is not shared."""
    return rewriting("EliminateCommonSubexpr", 3, lambda function: _share(function, fskip))


def scalar_of(expr: Expr) -> Any:
    """The one number that fills it, if that is plain to see."""
    if isinstance(expr, Constant) and not expr.value.shape:
        return array_of(expr)[()]
    if is_call(expr, "zeros", "ones"):
        return int(expr.op.name == "ones")
    is_filled = is_call(expr, "full") and isinstance(expr.args[0], Constant)
    return scalar_of(expr.args[0]) if is_filled and expr.args[0].value.dtype == expr.checked_type.dtype else None  # type: ignore[attr-defined]


def _without_like(call: Call) -> Expr | None:
    name, shape, dtype = call.op.name, fixed_shape(call), call.checked_type.dtype
    if name == "cast_like":
        return call_of("cast", call.args[0], dtype)
    if shape is None or 0 in shape:
        return None
    if name in ("zeros_like", "ones_like"):
        return call_of(name.removesuffix("_like"), shape, dtype)
    if name == "full_like":
        return call_of("full", call.args[1], shape, dtype)
    plain = {"reshape_like": "reshape", "collapse_sum_like": "collapse_sum_to", "broadcast_to_like": "broadcast_to"}
    return call_of(plain[name], call.args[0], shape) if name in plain else None


def _one_reshape(call: Call) -> Expr | None:
    inner, shape, names = call.args[0], fixed_shape(call), ("reshape", "contrib_reverse_reshape")
    return call_of("reshape", inner.args[0], shape) if is_call(inner, *names) and shape and 0 not in shape else None


def _permutation(expr: Expr) -> list[int] | None:
    if is_call(expr, "transpose"):
        rank = rank_of(expr)
        return [axis % rank for axis in expr.attrs.axes] if expr.attrs.axes else list(reversed(range(rank)))
    if is_call(expr, "layout_transform") and (expr.attrs.src_layout + expr.attrs.dst_layout).isupper():
        return [expr.attrs.src_layout.index(axis) for axis in expr.attrs.dst_layout]
    return None


def _one_transpose(call: Call) -> Expr | None:
    (inner,), outer_axes = call.args, _permutation(call)
    if outer_axes is None:
        return None
    data, axes = inner, outer_axes
    if isinstance(inner, Call) and (inner_axes := _permutation(inner)) is not None:
        data, axes = inner.args[0], [inner_axes[axis] for axis in outer_axes]
    if axes == sorted(axes):
        return data
    return None if data is inner else call_of("transpose", data, axes)


def _holds_all(wide: str, narrow: str) -> bool:
    a, b = as_dtype(wide), as_dtype(narrow)
    return a.is_float == b.is_float and np.can_cast(b.numpy, a.numpy, "safe")


def _one_cast(call: Call) -> Expr | None:
    (data,), dtype = call.args, call.checked_type.dtype
    if is_call(data, "cast") and _holds_all(data.checked_type.dtype, data.args[0].checked_type.dtype):
        data = data.args[0]
    if data.checked_type.dtype == dtype:
        return data
    return None if data is call.args[0] else remade(call, [data])


def _one_clip(call: Call) -> Expr | None:
    if not is_call(inner := call.args[0], "clip"):
        return None
    low, high = max(inner.attrs.a_min, call.attrs.a_min), min(inner.attrs.a_max, call.attrs.a_max)
    return remade(call, inner.args, a_min=float(low), a_max=float(high)) if low <= high else None


def _is_neutral(name: str, number: Any, is_float: bool) -> bool:
    """-0.0 + 0.0 is 0.0, so for floats only -0.0 adds nothing, and only 0.0 subtracts nothing."""
    if name in ("multiply", "divide"):
        return number == 1
    return name in ("add", "subtract") and number == 0 and (not is_float or np.signbit(number) == (name == "add"))


def _with_scalar(call: Call) -> Expr | None:
    """An operand that is filled with one number becomes a scalar, or goes if that changes nothing."""
    name, kind = call.op.name, call.checked_type
    for n in (1, 0):
        filled, other = call.args[n], call.args[1 - n]
        if (
            (number := scalar_of(filled)) is None
            or fixed_shape(other) is None
            or fixed_shape(other) != fixed_shape(call)
        ):
            continue
        if _is_neutral(name, number, kind.dtype.is_float) and (n == 1 or name in ("add", "multiply")):
            return other
        if not isinstance(filled, Constant):
            scalar = const(number, filled.checked_type.dtype)
            scalar._checked_type_ = type(kind)((), filled.checked_type.dtype)
            return remade(call, [other, scalar] if n else [scalar, other])
    return None


_SIMPLER: dict[str, Callable[[Call], Expr | None]] = {
    "cast": _one_cast,
    "clip": _one_clip,
    "contrib_reverse_reshape": _one_reshape,
    "layout_transform": _one_transpose,
    "reshape": _one_reshape,
    "transpose": _one_transpose,
}


def _simpler(call: Call) -> Expr | None:
    name = call.op.name
    if name.endswith("_like"):
        result = _without_like(call)
        if not is_call(result):
            return result
        result._checked_type_ = call._checked_type_
        return _simpler(result) or result
    if name in _SIMPLER:
        return _SIMPLER[name](call)
    is_binary = pattern_of(name) == OpPattern.BROADCAST and call.op.inputs == ["lhs", "rhs"]
    return _with_scalar(call) if is_binary else None


def SimplifyExpr() -> Pass:
    """Merges reshapes, transposes, casts and clips, gives `*_like` calls their shapes, and drops neutral operands."""
    return _by_rule("SimplifyExpr", 0, _simpler)


def _spatial_axes(layout: str) -> list[int]:
    return [layout.index(axis) for axis in "DHW" if axis in layout]


def _with_padding(call: Call) -> Expr | None:
    convolutions = ("nn.conv1d", "nn.conv2d", "nn.conv3d")
    pools = [f"nn.{kind}_pool{rank}d" for kind in ("avg", "max") for rank in (1, 2, 3)]
    if not (is_call(call, *convolutions, *pools) and is_call(pad := call.args[0], "nn.pad")):
        return None
    attrs, widths, fill = attrs_of(call), attrs_of(pad)["pad_width"], scalar_of(pad.args[1])
    layout = attrs.get("data_layout") or attrs["layout"]
    axes = _spatial_axes(layout)
    fits = layout.isupper() and all(min(pair) >= 0 and (n in axes or not any(pair)) for n, pair in enumerate(widths))
    if not fits or pad.attrs.pad_mode != "constant" or attrs.get("ceil_mode"):
        return None
    added = [widths[axis][side] for side in (0, 1) for axis in axes]
    changes: dict[str, object] = {"padding": tuple(a + b for a, b in zip(attrs["padding"], added, strict=True))}
    if "max" in call.op.name:
        dtype = call.checked_type.dtype
        windows = attrs["pool_size"] * 2  # one that holds only padding would have nothing to choose from
        has_data = set(attrs["dilation"]) == {1} and all(np.less(changes["padding"], windows))  # type: ignore[call-overload]
        is_same = has_data and fill == (-np.inf if dtype.is_float else dtype.lowest)
    elif "avg" in call.op.name:
        is_same = fill == 0 and (attrs["count_include_pad"] or not any(attrs["padding"]))
        changes["count_include_pad"] = True
    else:
        is_same = fill == 0
    return remade(call, [pad.args[0], *call.args[1:]], **changes) if is_same else None


def FoldExplicitPadding() -> Pass:
    """`nn.pad` before a convolution or a pooling becomes its padding."""
    return _by_rule("FoldExplicitPadding", 0, _with_padding)


def _dilated(call: Call) -> Expr | None:
    conv = call.args[0] if is_call(call, "nn.batch_to_space_nd") else None
    if not (is_call(conv, "nn.conv2d") and is_call(spread := conv.args[0], "nn.space_to_batch_nd")):
        return None
    attrs, before, after = attrs_of(conv), attrs_of(spread), attrs_of(call)
    is_plain = attrs["strides"] == attrs["dilation"] == (1, 1) and not any(attrs["padding"])
    is_spatial = attrs["data_layout"] == (attrs["out_layout"] or "NHWC") == "NHWC" and len(before["block_shape"]) == 2
    if not (is_plain and is_spatial) or before["block_shape"] != after["block_shape"] or before["pad_value"]:
        return None
    padding = tuple(before["paddings"][axis][side] - after["crops"][axis][side] for side in (0, 1) for axis in (0, 1))
    if min(padding) < 0:
        return None
    return remade(conv, [spread.args[0], conv.args[1]], padding=padding, dilation=before["block_shape"])


def FlattenAtrousConv() -> Pass:
    """A convolution between `space_to_batch_nd` and `batch_to_space_nd` becomes a dilated one."""
    return _by_rule("FlattenAtrousConv", 0, _dilated)


def SplitArgs(max_function_args: int) -> Pass:
    """A concatenation is made in steps, each with at most that many tensors, its result included. 0 is no limit."""

    def rule(call: Call) -> Expr | None:
        if not (is_call(call, "concatenate") and isinstance(parts := call.args[0], Tuple)):
            return None
        most = max(max_function_args - 1, 2)
        if max_function_args <= 0 or len(parts) <= most:
            return None
        result = parts[0]
        for start in range(1, len(parts), most - 1):
            result = remade(call, [Tuple([result, *parts.fields[start : start + most - 1]])])
        return result

    return _by_rule("SplitArgs", 1, rule)
