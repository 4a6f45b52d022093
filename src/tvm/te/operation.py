"""The functions that make tensors and axes."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright import ir, te
from tilewright.dtype import INT32, INT64, DType
from tilewright.te import intrinsic
from tilewright.te.tensor import Axis, ComputeOp
from tvm._scopes import Scope, innermost
from tvm._views import View, classic, native, sizes
from tvm.error import InvalidValue
from tvm.te.tensor import Tensor, TensorIntrinCall, TensorSlice
from tvm.tir.arithmetic import const as const
from tvm.tir.buffer import Buffer, decl_buffer
from tvm.tir.expr import IterVar, PrimExpr, Range
from tvm.tir.ir_builder import native_body


class TagScope(Scope, contextlib.ContextDecorator):
    """Tags the operations that are made inside it. It is a decorator too."""

    def __init__(self, tag: str) -> None:
        self.tag = tag

    @classmethod
    def get_current(cls) -> TagScope | None:
        return innermost(cls)


tag_scope = TagScope


def _finished(outputs: Any, tag: str, attrs: Mapping[str, Any] | None) -> Any:
    tensors = (outputs,) if isinstance(outputs, te.Tensor) else outputs
    scope = TagScope.get_current()
    tensors[0].op.tag, tensors[0].op.attrs = tag or (scope.tag if scope else ""), dict(attrs or {})
    return Tensor(tensors[0]) if len(tensors) == 1 else tuple(map(Tensor, tensors))


def _index_type(bounds: Any) -> DType:
    """Axes are int32, unless a size needs more or is an int64 itself."""
    return INT64 if any(ir.as_expr(bound).dtype is INT64 for bound in bounds) else INT32


def _listed(shape: Any) -> list[Any]:
    given = native(shape) if isinstance(shape, list | tuple) else list(sizes(shape))
    return [int(size) if isinstance(size, float) and size.is_integer() else size for size in given]


def var(name: str = "tindex", dtype: Any = "int32", span: object = None) -> PrimExpr:
    return PrimExpr(te.var(name, dtype), span=span)


def size_var(name: str = "size", dtype: Any = "int32", span: object = None) -> PrimExpr:
    return PrimExpr(te.size_var(name, dtype), span=span)


def placeholder(shape: Any, dtype: Any = None, name: str = "placeholder") -> Tensor:
    return Tensor(te.placeholder(sizes(_listed(shape)), dtype or "float32", name))


def compute(
    shape: Any,
    fcompute: Callable[..., Any],
    name: str = "compute",
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
    varargs_names: list[str] | None = None,
) -> Any:
    extents = _listed(shape)
    parameters = inspect.signature(fcompute).parameters.values()
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names = [each.name for each in positional][: len(extents)]
    any_rank = any(each.kind is each.VAR_POSITIONAL for each in parameters)
    miscounted = InvalidValue(f"'{name}' has {len(extents)} axes, but its function takes {len(positional)} indices")
    if sum(each.default is each.empty for each in positional) > len(extents):
        raise miscounted
    if any_rank:
        more = len(extents) - len(names)
        names += varargs_names if varargs_names and len(varargs_names) == more else [f"i{n}" for n in range(more)]
    index_type = _index_type(size for size in extents if not hasattr(size, "item"))
    axes = [Axis(each, size, dtype=index_type) for each, size in zip(names, sizes(extents), strict=False)]
    values = fcompute(*map(PrimExpr, axes))
    if isinstance(values, TensorIntrinCall):
        return _finished(_called(name, axes, sizes(extents)[len(axes) :], values).outputs, tag, attrs)
    if len(axes) < len(extents):
        raise miscounted
    values = values if isinstance(values, tuple | list) else [values]
    body = [ir.as_expr(value() if isinstance(value, Tensor) else value) for value in values]
    return _finished(ComputeOp(name, axes, body).outputs, tag, attrs)


def _called(name: str, axes: Sequence[Axis], rest: Sequence[ir.Dim], call: TensorIntrinCall) -> ComputeOp:
    own = call.intrin.native
    if len(call.scalar_inputs) != len(own.scalars):
        raise InvalidValue(
            f"the intrinsic '{own.name}' takes {len(own.scalars)} scalars, not {len(call.scalar_inputs)}"
        )
    scalars = {var: ir.cast(x, var.dtype) for var, x in zip(own.scalars, native(call.scalar_inputs), strict=True)}
    origins = [[each.min.native for each in region] for region in call.regions]
    parts = list(zip(native(call.tensors), origins, strict=True))
    inner = list(map(ir.as_dim, rest))
    return intrinsic.IntrinsicOp(name, axes, inner, replace(own, scalars=scalars), parts, native(call.reduce_axis))


def _bounds(dom: Any) -> tuple[Any, Any]:
    """The begin and extent of a range, or of (begin, end)."""
    if isinstance(dom, Range):
        return dom.min.native, dom.extent.native
    if not (isinstance(dom, tuple | list) and len(dom) == 2):
        raise InvalidValue(f"the domain of an axis is a pair (begin, end), not {dom!r}")
    begin, end = (bound if isinstance(bound, ir.Expr) else sizes(bound)[0] for bound in _listed(dom))
    return begin, end - begin


def reduce_axis(dom: Any, name: str = "rv", thread_tag: str = "", span: object = None) -> IterVar:
    if thread_tag:
        raise InvalidValue(f"a reduction axis takes no thread_tag; bind it to te.thread_axis({thread_tag!r})")
    begin, extent = _bounds(dom)
    return IterVar(te.reduce_axis(extent, name, begin, _index_type([begin, extent])), span)


def thread_axis(dom: Any = None, tag: str = "", name: str = "", span: object = None) -> IterVar:
    dom, tag = (None, dom) if isinstance(dom, str) else (dom, tag)
    return IterVar(te.thread_axis(tag, name, None if dom is None else _bounds(dom)[1]), span)


def scan(
    init: Any,
    update: Any,
    state_placeholder: Any,
    inputs: Any = None,
    name: str = "scan",
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
) -> Any:
    return _finished(te.scan(native(init), native(update), native(state_placeholder), name=name), tag, attrs)


def _on_buffers(fcompute: Callable[..., Any]) -> Callable[..., Any]:
    return lambda ins, outs: native_body(fcompute(classic(ins), classic(outs)))


def extern(
    shape: Any,
    inputs: list[Tensor],
    fcompute: Callable[..., Any],
    name: str = "extern",
    dtype: Any = None,
    in_buffers: Any = None,
    out_buffers: Any = None,
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
) -> Any:
    """`shape` is one shape, or a list with one for each output."""
    if not isinstance(inputs, list | tuple):
        raise InvalidValue(f"the inputs of '{name}' must be a list of tensors, not a {type(inputs).__name__}")
    shapes = sizes(shape) if sizes(shape) and isinstance(sizes(shape)[0], tuple) else (sizes(shape),)
    dtypes = [dtype] * len(shapes) if isinstance(dtype, str) else dtype
    ins, outs = (None if given is None else sizes(given) for given in (in_buffers, out_buffers))
    return _finished(te.extern(shapes, native(inputs), _on_buffers(fcompute), name, dtypes, ins, outs), tag, attrs)


class TensorIntrin(View, of=intrinsic.TensorIntrin):
    forwarded = ("name", "op")

    @property
    def inputs(self) -> list[Tensor]:
        return self.op.input_tensors

    @property
    def buffers(self) -> list[Buffer]:
        return classic([*self.native.inputs, *self.native.outputs])

    def __call__(self, *args: Any, reduce_axis: Any = (), scalar_inputs: Any = ()) -> TensorIntrinCall:
        """Takes parts of tensors, such as `A[i, 0:4]`, and then values for its scalar parameters."""
        parts = [each for each in args if isinstance(each, TensorSlice)]
        scalars = [*(each for each in args if not isinstance(each, TensorSlice)), *scalar_inputs]
        axes = list(reduce_axis) if isinstance(reduce_axis, list | tuple) else [reduce_axis]
        return TensorIntrinCall(self, [part.tensor for part in parts], list(map(_region, parts)), axes, scalars)


def _region(part: TensorSlice) -> list[Range]:
    def covered(index: Any, size: Any) -> Range:
        if not isinstance(index, slice):
            return Range.from_min_extent(index, 1)
        if index.step is not None:
            raise InvalidValue(f"an intrinsic takes a part of '{part.tensor.name}' with no step, not {index}")
        return Range(0 if index.start is None else index.start, size if index.stop is None else index.stop)

    indices = [*part.indices, *[slice(None)] * (part.tensor.ndim - len(part.indices))]
    return [covered(index, size) for index, size in zip(indices, part.tensor.shape, strict=True)]


def decl_tensor_intrin(
    op: Any,
    fcompute: Callable[..., Any],
    name: str = "tensor_intrin",
    binds: Any = None,
    scalar_params: Any = None,
    default_buffer_params: Any = None,
) -> TensorIntrin:
    if default_buffer_params:
        tensors = [*op.input_tensors, *map(op.output, range(op.num_outputs))]
        defaults = {x: decl_buffer(x.shape, x.dtype, x.name, **default_buffer_params) for x in tensors}
        binds = defaults | dict(binds or {})

    def parts(ins: Any, outs: Any) -> Any:
        takes_scalars = len(inspect.signature(fcompute).parameters) == 3 and scalar_params is not None
        given = native_body(fcompute(classic(ins), classic(outs), *([scalar_params] if takes_scalars else [])))
        is_one_block = isinstance(given, tuple) and all(isinstance(part, ir.stmt.Stmt) for part in given)
        return [given] if is_one_block else given

    scalars = {var: var for var in native(scalar_params or [])}
    declared = te.decl_tensor_intrin(native(op), parts, name, native(binds))
    return TensorIntrin(replace(declared, scalars=scalars))
