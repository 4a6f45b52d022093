"""What the passes InferShape and InferType start from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nnvm.graph import Graph

_TYPES = ("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "int16", "uint16", "uint32", "uint64")
TCODE_TO_DTYPE = {-1: None, **dict(enumerate((*_TYPES, "bool")))}
DTYPE_TO_TCODE = {dtype or "default": code for code, dtype in TCODE_TO_DTYPE.items()}


def set_shape_inputs(g: Graph, shape: Mapping[str, Sequence[int]]) -> Graph:
    g.input_shapes = shape
    return g


def set_dtype_inputs(g: Graph, dtype: str | Mapping[str, str]) -> Graph:
    g.input_dtypes = dtype
    return g
