"""Questions about part of a program, which those who build Relay piece by piece need answered."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tvm._views import sizes
from tvm.error import TVMError
from tvm.ir import IRModule, SourceName, Span
from tvm.relay import op, transform, ty
from tvm.relay._operator import Op
from tvm.relay.build_module import create_executor
from tvm.relay.expr import (
    Expr,
    Function,
    GlobalVar,
    Tuple,
    TupleWrapper,
    Var,
    as_function,
    const,
    free_vars,
    rewrite,
    with_fields,
)
from tvm.relay.expr import var as make_var
from tvm.relay.frontend._attributes import AttrCvt as AttrCvt
from tvm.relay.frontend._attributes import DuplicateFilter as DuplicateFilter
from tvm.relay.frontend._attributes import ExprTable as ExprTable
from tvm.relay.frontend._attributes import Renamer as Renamer
from tvm.relay.frontend._attributes import RequiredAttr as RequiredAttr
from tvm.relay.frontend._attributes import StrAttrsDict as StrAttrsDict
from tvm.relay.frontend._attributes import get_relay_op as get_relay_op
from tvm.relay.frontend._cells import gru_cell as gru_cell
from tvm.relay.frontend._cells import lstm_cell as lstm_cell
from tvm.relay.frontend._cells import rnn_cell as rnn_cell
from tvm.runtime.ndarray import NDArray
from tvm.transform import PassContext


def _after(passes: Callable[[IRModule], IRModule], node: Expr, mod: IRModule | None) -> Any:
    main = passes(IRModule({**(mod.by_name if mod else {}), "main": as_function(node)}))["main"]
    return main if isinstance(node, Function) else main.body


def infer_type(node: Expr, mod: IRModule | None = None) -> Any:
    """A copy with types."""
    return _after(transform.InferType(), node, mod)


def fold_constant(node: Expr, mod: IRModule | None = None) -> Any:
    """Its free variables stay the same objects, so it can take the place of `node`."""
    return transform.FoldConstantExpr(node, mod or IRModule())


def infer_shape(inputs: Expr, mod: IRModule | None = None) -> Any:
    """For a tuple, its type."""
    kind = infer_type(inputs, mod).checked_type
    return tuple(kind.dims) if isinstance(kind, ty.TensorType) else kind


def infer_channels(inputs: Expr, transpose: bool = False) -> Any:
    return infer_shape(inputs)[1 if transpose else 0]


def infer_value(input_val: Expr, params: Mapping[str, object], mod: IRModule | None = None) -> Any:
    """`params` gives each free variable's value by its name."""
    function = as_function(input_val)
    if missing := [each.name_hint for each in function.params if each.name_hint not in params]:
        raise TVMError(f"can't find the value without those of {missing}")
    return create_executor("vm", mod).evaluate(function)(*(params[each.name_hint] for each in function.params))


def infer_value_simulated(input_val: Expr, params: Mapping[str, object]) -> Any:
    """For a value that depends only on the shapes of the variables that `params` lacks."""
    types = {each.name_hint: each.type_annotation for each in free_vars(input_val) if each.name_hint not in params}
    ones = {name: np.ones(x.concrete_shape, x.dtype.numpy) for name, x in types.items() if isinstance(x, ty.TensorType)}
    return infer_value(input_val, {**params, **ones})


def try_infer_value(
    val: Expr,
    on_success: Callable[[np.ndarray], object] | None = None,
    on_failure: Callable[[], object] | None = None,
    parameters: Mapping[str, object] | None = None,
) -> tuple[object, bool]:
    """The value, or else `val` itself, and whether it could be found. The callbacks give what to return instead."""
    try:
        value = infer_value(val, parameters or {})
    except TVMError:
        return on_failure() if on_failure else val, False
    found = value.numpy() if isinstance(value, NDArray) else value
    return on_success(found) if on_success else found, True


def get_name(node: Expr) -> str:
    return getattr(node, "name_hint", "")


def new_var(name_hint: str, type_annotation: Any = None, shape: Any = None, dtype: str = "float32") -> Var:
    return make_var(name_hint, type_annotation, shape, dtype)


def shape_of(x: Expr, dtype: str = "int64", start: int | None = None, end: int | None = None) -> Expr:
    """A constant, unless the sizes are known only at a run."""
    kind = infer_type(x).checked_type
    axes = range(len(kind.dims))[start:end]
    if ty.is_dynamic(kind):
        return op.strided_slice(op.shape_of(x, dtype), [axes.start], [axes.stop])
    return const(np.array(kind.dims[start:end], dtype), dtype)


def to_int_list(np_array: Iterable[Any]) -> list[int]:
    return list(map(int, np_array))


def unbind(data: Expr, axis: int = 0) -> TupleWrapper:
    """The slices along an axis, each without it."""
    count = infer_shape(data)[axis]
    return TupleWrapper(Tuple(op.squeeze(part, axis=[axis]) for part in op.split(data, count, axis)), count)


def ensure_scalar_shape(x: Expr) -> Expr:
    """A tensor of one element, without its axes."""
    return op.reshape(x, []) if infer_shape(x) else x


def try_resolve_var_to_const(x: Expr, graph_params: Mapping[str, Any]) -> Expr:
    if isinstance(x, Var) and x.name_hint in graph_params:
        return const(graph_params[x.name_hint].numpy(), infer_type(x).checked_type.dtype)
    return x


def autopad(
    data: Expr,
    strides: Any,
    kernel_shape: Any,
    dilations: Any = (1, 1),
    pad_type: str = "constant",
    deconv: bool = False,
    mode: str = "SAME_UPPER",
    pad_value: Any = 0.0,
) -> Expr:
    """Pads the axes after the first two so that a window fits once for each stride."""
    steps = np.array(sizes(strides), "int64")
    reach = np.array([(size - 1) * step + 1 for size, step in zip(sizes(kernel_shape), sizes(dilations), strict=False)])
    last_step = op.floor_mod(shape_of(data, start=2) - const(1, "int64"), const(steps, "int64")) + const(1, "int64")
    total = op.maximum(const(reach, "int64") - last_step, const(0, "int64"))
    if deconv:
        total = const(np.array(sizes(kernel_shape)) - 1, "int64") - total
    less = op.floor_divide(total, const(2, "int64"))
    sides = [total - less, less] if "LOWER" in mode else [less, total - less]
    widths = op.concatenate([const(np.zeros((2, 2)), "int64"), op.stack(sides, 1)], 0)
    return op.nn.pad(data, fold_constant(widths), pad_value, pad_type)


def set_span(sym: Any, span: Span | str | bytes) -> Any:
    """Gives the span to the parts that have none, up to those that have one. Variables become new ones."""
    if not PassContext.current().config.get("relay.frontend.fill_span", True):
        return sym
    if isinstance(sym, TupleWrapper):
        return TupleWrapper(set_span(sym.astuple(), span), len(sym))
    if isinstance(sym, list | tuple):
        return type(sym)(set_span(each, span) for each in sym)
    if not isinstance(sym, Expr):
        return sym
    given = span if isinstance(span, Span) else Span(SourceName(os.fsdecode(span)), 0, 0, 0, 0)

    def rule(old: Expr, new: Expr) -> Expr:
        if old.span is not None or isinstance(old, Op | GlobalVar):
            return old
        return with_fields(new, *[None] * len(new._fields), span=given)

    return rewrite(sym, rule)
