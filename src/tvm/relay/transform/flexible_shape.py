"""Passes that change the sizes that a function takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tvm.error import InvalidValue
from tvm.ir import IRModule
from tvm.relay import ty
from tvm.relay._rewriting import call_of
from tvm.relay.expr import Expr, Function, GlobalVar, If, Tuple, TupleGetItem, Var, bound_vars, const, rewrite
from tvm.relay.transform._passes import FunctionPass, typed
from tvm.transform import ModulePass, PassContext, PassInfo


def override_shape(tensor_type: Any, axis: int, dim: object) -> ty.Type:
    """The type with another size along an axis, in each tensor of a tuple."""
    if isinstance(tensor_type, ty.TupleType):
        return ty.TupleType([override_shape(field, axis, dim) for field in tensor_type.fields])
    dims = list(tensor_type.dims)
    if not -len(dims) <= axis < len(dims):
        raise InvalidValue(f"{tensor_type} has no axis {axis}")
    dims[axis] = dim
    return ty.TensorType(dims, tensor_type.dtype)


def _resized(function: Function, axes: Mapping[Var, int], dim: object) -> Function:
    """A copy whose variables are all new. Its other types are inferred afresh."""
    new = {var: Var(var.name_hint) for var in bound_vars(function.body)}
    new |= {var: Var(var.name_hint, var.type_annotation) for var in function.params}
    new |= {var: Var(var.name_hint, override_shape(var.type_annotation, axis, dim)) for var, axis in axes.items()}

    def rule(old: Expr, copy: Expr) -> Expr:
        if isinstance(copy, Function):
            copy.ret_type = None
        return new[old] if isinstance(old, Var) and old in new else copy

    return rewrite(function, rule)


class ChangeBatch(FunctionPass):
    """`data` has the parameters to change, each with the axis that holds its batch."""

    def __init__(self, data: Mapping[Var, int], batch_size: int = 16) -> None:
        self.data, self.batch_size = data, batch_size
        super().__init__(self.transform_function, PassInfo(1, "ChangeBatch"))

    def transform_function(self, func: Function, mod: IRModule, ctx: PassContext) -> Function:
        axes = {var: axis for var, axis in self.data.items() if var in func.params}
        return _resized(func, axes, self.batch_size) if axes else func


def specialize_body(
    mod: IRModule, function: Function, axis: int, dim: object, input_indices: Sequence[int], affects_output: bool = True
) -> tuple[GlobalVar, list[ty.Type | None]]:
    """Adds a copy of the function for one size. It gives that copy's name, and the types of the changed parameters."""
    copy = _resized(function, {function.params[n]: axis for n in input_indices}, dim)
    if not affects_output:
        copy = Function(copy.params, copy.body, function.ret_type, copy.type_params, copy.attrs)
    name = GlobalVar("main_dynamic" if isinstance(dim, ty.Any) else f"main_{dim}")
    mod[name] = copy
    return name, [copy.params[n].type_annotation for n in input_indices]


def _padded(data: Expr, kind: ty.TensorType, axis: int, missing: Expr, value: float) -> Expr:
    after = np.zeros((len(kind.dims), 2), "int32")
    after[axis, 1] = 1
    return call_of("nn.pad", data, const(after) * missing, const(value, kind.dtype))


def _first(result: Expr, kind: Any, axis: int, count: Expr) -> Expr:
    if isinstance(kind, ty.TupleType):
        return Tuple(_first(TupleGetItem(result, n), field, axis, count) for n, field in enumerate(kind.fields))
    return call_of("take", result, call_of("arange", const(0), count, const(1), "int32"), axis)


def flexible_dispatch(
    mod: IRModule,
    buckets: Sequence[int],
    axis: int = 0,
    auto_pad: bool = False,
    pad_value: float = 0,
    input_indices: Sequence[int] | None = None,
    affects_output: bool = True,
) -> IRModule:
    """Makes "main" take any size along an axis, and choose among copies of itself for the sizes in `buckets`.

    With `auto_pad`, inputs are padded to the next bucket. Other sizes go to a copy for any size.
    """
    main, indices = typed(mod)["main"], list(input_indices or [0])
    result = mod.clone()
    params = _resized(main, {main.params[n]: axis for n in indices}, ty.Any()).params
    size = call_of(
        "take", call_of("shape_of", params[indices[0]]), const(axis % len(main.params[indices[0]].checked_type.dims))
    )
    body: Expr = specialize_body(result, main, axis, ty.Any(), indices, affects_output)[0](*params)
    for bucket in sorted(set(buckets), reverse=True):
        name, kinds = specialize_body(result, main, axis, bucket, indices, affects_output)
        args: list[Expr] = list(params)
        for n, kind in zip(indices, kinds, strict=True):
            assert isinstance(kind, ty.TensorType)
            args[n] = _padded(args[n], kind, axis, const(bucket) - size, pad_value) if auto_pad else args[n]
            args[n] = call_of("reshape", args[n], [each if isinstance(each, int) else 0 for each in kind.dims])
        call = _first(name(*args), main.ret_type, axis, size) if auto_pad and affects_output else name(*args)
        body = If(call_of("less_equal" if auto_pad else "equal", size, const(bucket)), call, body)
    result["main"] = Function(params, body, attrs=main.attrs)
    return typed(result)


class FlexibleShapeDispatch(ModulePass):
    """`flexible_dispatch` as a pass."""

    def __init__(
        self,
        buckets: Sequence[int],
        axis: int = 0,
        auto_pad: bool = False,
        pad_value: float = 0,
        input_indices: Sequence[int] | None = None,
        affects_output: bool = True,
    ) -> None:
        options = buckets, axis, auto_pad, pad_value, input_indices, affects_output
        super().__init__(lambda mod, _: flexible_dispatch(mod, *options), PassInfo(0, "FlexibleShapeDispatch"))
