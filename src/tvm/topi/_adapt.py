"""What makes a function of topi out of a composition of Tilewright's operators.

Such a function also takes the values of a graph, to which it then adds nodes.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tilewright import ops
from tilewright.dtype import as_dtype
from tilewright.ir import Dim, Expr, as_expr
from tilewright.ir.shapes import ceil_div, format_shape, larger
from tilewright.te.inline import inliner
from tilewright.te.tensor import Tensor, compute, scalar, tensors_read
from tvm._views import classic, plain, sizes
from tvm.error import InvalidValue
from tvm.tir.arithmetic import common_type, max_value

NO_ARRAYS = "a NumPy array can't stand for a tensor; use te.placeholder"
_SYNONYMS = [
    ("data", "Input", "x", "lhs", "tensor_a", "dense_data"),
    ("kernel", "Filter", "weight", "y", "rhs", "n", "tensor_b"),
    ("stride", "strides"),
    ("oshape", "out_shape"),
    ("activation_bits", "in_bits"),
]


def operator(tag: str, name: str = "", *, stages: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Each result is one stage, as classic schedules expect, unless the operator keeps its `stages`."""

    def decorate(definition: Callable[..., Any]) -> Callable[..., Any]:
        label = name or f"T_{definition.__name__}"

        @functools.wraps(definition)
        def call(*args: Any, **kwargs: Any) -> Any:
            has_arrays = any(isinstance(value, np.ndarray) for value in (*args, *kwargs.values()))
            args, kwargs = plain(args), {key: plain(value) for key, value in kwargs.items()}
            inputs = set(_tensors([args, list(kwargs.values())]))

            def finished(result: Any) -> Any:
                if isinstance(result, list | tuple):
                    return list(map(finished, result))
                if isinstance(result, Tensor):
                    result = _one_stage(result, inputs) if not stages or result in inputs else result
                    result.op.name, result.op.tag = label, tag
                return result

            try:
                return classic(finished(definition(*args, **kwargs)))
            except (AttributeError, LookupError, TypeError) as error:
                reason = NO_ARRAYS if has_arrays else error
                raise InvalidValue(f"{label.removeprefix('T_')} can't take these arguments: {reason}") from error

        return call

    return decorate


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Expr):
        yield from tensors_read(value)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _one_stage(result: Tensor, inputs: set[Tensor]) -> Tensor:
    inlined: dict[Any, None] = {}

    def read(tensor: Tensor, indices: Sequence[Expr]) -> Expr | None:
        if tensor in inputs:
            return tensor[tuple(indices)]
        inlined[tensor.op] = None
        return None

    inline = inliner(read)
    merged = compute(result.shape, lambda *i: inline(result[i]))
    merged.op.requires = tuple(requirement for op in inlined for requirement in op.requires)
    return merged


def operands(*values: Any) -> list[Any]:
    """Numbers and expressions among tensors, as tensors of their own type where the others' can't hold them."""
    like = next((value.dtype for value in values if isinstance(value, Tensor)), None)
    if like is None:
        return list(values)
    exprs = [value if isinstance(value, Tensor) else as_expr(value, like) for value in values]
    return [value if isinstance(value, Tensor) else scalar(value, value.dtype) for value in exprs]


def alike(tensors: Sequence[Any]) -> list[Any]:
    """Tensors in their common type. A graph's values stay as they are, since Relay mixes no types."""
    if not all(isinstance(x, Tensor) for x in tensors):
        return list(tensors)
    return [as_type(x, common_type(*(each.dtype for each in tensors))) for x in tensors]


def as_type(x: Any, dtype: Any) -> Any:
    return x if not dtype or x.dtype == dtype else ops.cast(x, dtype=dtype)


def from_finite(extreme: Any, *, largest: bool = True) -> Any:
    """A maximum or a minimum as TVM finds it, which starts from the last finite value and not from infinity."""
    if not extreme.dtype.is_float:
        return extreme
    limit = max_value(extreme.dtype).value
    return ops.maximum(extreme, -limit) if largest else ops.minimum(extreme, limit)


def require_shape(x: Any, declared: Any) -> Any:
    """For operators that are also told their result's shape, which must agree where both are known."""
    wanted = x.shape if declared is None else sizes(declared)
    known = [(a, b) for a, b in zip(x.shape, wanted, strict=False) if isinstance(a, int) and isinstance(b, int)]
    if len(wanted) != x.ndim or any(a != b for a, b in known):
        raise InvalidValue(f"the result is declared as {format_shape(wanted)}, but is {format_shape(x.shape)}")
    return x


def as_declared(function: Callable[..., Any], *more: str) -> Callable[..., Any]:
    """Adds the parameters by which TVM's tuners say that they have rearranged the weights, and refuses that."""
    own, defaults = (
        inspect.signature(function),
        dict.fromkeys(("auto_scheduler_rewritten_layout", *(more or ["meta_schedule_original_shape"]))),
    )
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    added = [inspect.Parameter(name, kind, default=default) for name, default in defaults.items()]
    count = sum(parameter.kind is kind for parameter in own.parameters.values())

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if any([*args[count:], *(kwargs.pop(name, None) for name in defaults)]):
            raise InvalidValue("weights that a tuner has rearranged can't be read; give them as they were declared")
        return function(*args[:count], **kwargs)

    parameters = list(own.parameters.values())
    vars(call)["__signature__"] = own.replace(parameters=[*parameters[:count], *added, *parameters[count:]])
    return call


def with_synonyms(function: Callable[..., Any]) -> Callable[..., Any]:
    """TVM's variants of one operator call its parameters differently. This takes any of their names."""

    def call(*args: Any, **kwargs: Any) -> Any:
        own = inspect.signature(function).parameters if kwargs else {}
        known = {name: ours for names in _SYNONYMS for ours in names if ours in own for name in names}
        return function(*args, **{name if name in own else known.get(name, name): x for name, x in kwargs.items()})

    return call


def per_axis(value: Any, count: int, what: str) -> tuple[Any, ...]:
    """One number for each of `count` axes, from that many or from one."""
    given = sizes(value)
    if len(given) not in (1, count):
        raise InvalidValue(f"{what} must be a number or {count} of them, not {value}")
    return given * (count // len(given))


def channels_first(layout: str) -> str:
    """The layout in which Tilewright's operators take a tensor that has the axes of `layout`."""
    return "NC" + "".join(axis for axis in "DHW" if axis in layout)


def in_layout(x: Any, layout: str, function: Callable[[Any], Any]) -> Any:
    """Applies a function of (batch, channels, *spatial) tensors to one in any layout."""
    standard = channels_first(layout)
    return ops.change_layout(function(ops.change_layout(x, layout, standard)), standard, layout)


def range_plan(start: Any, stop: Any, step: Any, dtype: str) -> tuple[Dim, str]:
    """How many numbers a range has, and the type to compute them in. Integers are cut from fractions last."""
    if step == 0:
        raise InvalidValue("the step of a range can't be zero")
    symbolic = any(isinstance(number, Expr) for number in (start, stop, step))
    count = ceil_div(stop - start, step) if symbolic else math.ceil((stop - start) / step)
    fractional = any(isinstance(number, float) and not number.is_integer() for number in (start, step))
    return larger(count, 0), "float32" if fractional and not as_dtype(dtype).is_float else dtype
