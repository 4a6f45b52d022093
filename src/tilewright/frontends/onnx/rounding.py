"""An operator of several steps takes narrow floats through them in float32, and rounds once, at its result."""

from __future__ import annotations

import functools

from tilewright import ops
from tilewright.dtype import DType
from tilewright.frontends.onnx.node import Converter, OnnxNode
from tilewright.graph import Value
from tilewright.ops.rules import accumulator, same_dtype


def converted(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else ops.cast(x, dtype=dtype)


def widened(x: Value) -> Value:
    return converted(x, accumulator(x.dtype))


def plus(total: Value, term: Value | None) -> Value:
    """A running result with a bias or the like, if there is one."""
    return total if term is None else ops.add(total, widened(term))


def unrounded(a: Value, b: Value) -> dict[str, DType]:
    """The attributes with which a product gives its sums as they are. Its factors stay narrow, for tensor cores."""
    dtype = same_dtype(a, b)
    return {} if accumulator(dtype) is dtype else {"out_dtype": accumulator(dtype)}


def unrounded_dot(a: Value, b: Value) -> Value:
    return ops.dot(a, b, functools.partial(ops.matmul, **unrounded(a, b)))


def rounding_once(converter: Converter) -> Converter:
    """For a converter whose one result has the type of its first input."""

    def convert(node: OnnxNode, x: Value, *others: Value | None) -> Value:
        wide = (None if each is None else widened(each) for each in (x, *others))
        return converted(converter(node, *wide), x.dtype)

    return convert
