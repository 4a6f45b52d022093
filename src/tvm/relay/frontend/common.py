"""Questions about part of a program, which those who build Relay piece by piece need answered."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tvm.error import OpNotImplemented, TVMError
from tvm.ir import IRModule
from tvm.relay import op, transform, ty
from tvm.relay.build_module import create_executor
from tvm.relay.expr import Expr, Function, Tuple, TupleWrapper, Var, as_function, const, free_vars
from tvm.relay.expr import var as make_var
from tvm.runtime.ndarray import NDArray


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


def get_relay_op(op_name: str) -> Any:
    """The function that makes calls of an operator, which may be named without its `nn.` or the like."""
    *groups, name = op_name.split(".")
    homes = [getattr(op, ".".join(groups), None)] if groups else [op, op.nn, op.image, op.vision]
    found = next((getattr(home, name) for home in homes if callable(getattr(home, name, None))), None)
    if found is None:
        raise OpNotImplemented(f"there is no operator {op_name!r}")
    return found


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
