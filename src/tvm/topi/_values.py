"""Lets an operator that is written for the values of a graph, with its constants, take tensors too."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright import ir, ops
from tilewright.graph import Value, apply, constant, graph_input
from tilewright.graph.constants import constant_array
from tilewright.graph.nodes import producers
from tilewright.ir import Dim, Expr
from tilewright.ir.shapes import ravel
from tilewright.te import Tensor, compute
from tvm.topi._adapt import as_type, operator


def table(values: np.ndarray, name: str = "table") -> Tensor:
    """A small array as a tensor expression, which finds each element by bisection."""
    flat = [ir.const(value, values.dtype.name) for value in values.ravel().tolist() or [0]]

    def among(position: Expr, first: int, end: int) -> Expr:
        middle = (first + end) // 2
        if end - first == 1:
            return flat[first]
        return ir.select(position < middle, among(position, first, middle), among(position, middle, end))

    return compute(values.shape, lambda *i: among(ir.as_index(ravel(i, values.shape)), 0, len(flat)), name)


def composite(tag: str, name: str = "") -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Given tensors, the operator is run on values of their types, and its nodes are then applied to the tensors."""

    def decorate(definition: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(definition)
        def call(*args: Any, **kwargs: Any) -> Any:
            given = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
            values = {x: graph_input(x.name, x.dtype, x.shape) for x in given}

            def value_of(x: Any) -> Any:
                return values[x] if isinstance(x, Tensor) else x

            result = definition(*map(value_of, args), **{key: value_of(x) for key, x in kwargs.items()})
            return _replayed(result, {value: x for x, value in values.items()}) if values else result

        return operator(tag, name, stages=True)(call)

    return decorate


def _replayed(result: Any, tensors: dict[Value, Tensor]) -> Any:
    def tensor_of(value: Value) -> Tensor:
        if value not in tensors:
            tensors[value] = table(constant_array(value))
        return tensors[value]

    for node in producers([result] if isinstance(result, Value) else result):
        made = node.op.definition(*(x and tensor_of(x) for x in node.inputs), **node.attrs)
        tensors.update(zip(node.outputs, made if node.definition.gives_tuple else [made], strict=True))
    return tensor_of(result) if isinstance(result, Value) else list(map(tensor_of, result))


def scalar(number: Value | Expr | float, dtype: str) -> Value:
    if isinstance(number, int | float):
        return constant(number, dtype)
    tensor = number if isinstance(number, Value) else apply(ops.sizes, values=(number,))
    return as_type(ops.reshape(tensor, shape=()), dtype)


def count_to(size: Dim, dtype: str = "int64") -> Value:
    """The numbers from 0 up to `size`."""
    return as_type(apply(ops.arange, size=size), dtype)


def filled(shape: tuple[Dim, ...], number: Value | Expr | float, dtype: str) -> Value:
    return ops.broadcast_to(scalar(number, dtype), shape=shape)


def first(x: Value, axis: int, count: Dim) -> Value:
    """`count` elements along an axis, which has that many."""
    return ops.strided_view(x, axis=axis % x.ndim, start=0, size=count)


def true_first(mask: Value) -> Value:
    """The positions along the last axis: those where the mask is true, and then the others, each in order."""
    return ops.argsort(as_type(mask, "int32"), descending=True)
