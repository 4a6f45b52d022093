"""A checkpoint's tensors as the layers of a graph. Nothing is read until the compiler packs it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tilewright import ops
from tilewright.dtype import FLOAT32, UINT8, DType
from tilewright.errors import Error
from tilewright.graph import Value, lazy_constant
from tilewright.graph.nodes import name_nodes
from tilewright.graph.packed import PackedMatrix
from tilewright.llm.checkpoint import Checkpoint, Stored
from tilewright.ops.gguf import BLOCK_FORMATS, dequantize_blocks
from tilewright.ops.repacking import GGUF_FORMATS


class Weights:
    """Activations are float32. With `narrow_products`, they are rounded to the type of 16-bit weights for a product."""

    def __init__(self, checkpoint: Checkpoint, narrow_products: bool) -> None:
        self._config, self._tensors, self._narrow_products = checkpoint.config, checkpoint.tensors, narrow_products
        self._unused = dict(checkpoint.tensors)
        self._matrix = functools.cache(_matrix)  # so that a tied embedding is one value

    def has(self, layer: str) -> bool:
        return f"{layer}.weight" in self._tensors

    def embedding(self, layer: str, ids: Value, count: int) -> Value:
        table = self._matrix(self._stored(f"{layer}.weight", count, self._config.width))
        rows = table.take(ids) if isinstance(table, PackedMatrix) else as_type(ops.take(table, ids), FLOAT32)
        return _named(rows, [layer])

    def linear(self, x: Value, layer: str, size: int) -> Value:
        return self.linears(x, {layer: size})[0]

    def linears(self, x: Value, sizes: Mapping[str, int]) -> list[Value]:
        """Dense layers, each with its number of outputs. Neighbours that are stored alike become one product."""
        stored = {layer: self._stored(f"{layer}.weight", size, x.shape[-1]) for layer, size in sizes.items()}
        results = []
        for (_, is_biased), run in itertools.groupby(sizes, lambda name: (stored[name].kind, self._is_biased(name))):
            layers = list(run)
            y = self._product(x, self._matrix(*(stored[layer] for layer in layers)))
            if is_biased:
                biases = [self._vector(f"{layer}.bias", sizes[layer]) for layer in layers]
                y = ops.add(y, ops.concatenate(*biases, axis=0))
            y = _named(y, layers)
            results += ops.split(y, -1, [sizes[layer] for layer in layers]) if len(layers) > 1 else [y]
        return results

    def rms_norm(self, x: Value, layer: str) -> Value:
        scale = ops.add(self._vector(f"{layer}.weight", x.shape[-1]), self._config.norm_offset)
        normal = ops.standardize(x, axes=-1, epsilon=self._config.epsilon, center=False)
        return _named(ops.multiply(normal, scale), [layer])

    def layer_norm(self, x: Value, layer: str) -> Value:
        scale, bias = (self._vector(f"{layer}.{part}", x.shape[-1]) for part in ("weight", "bias"))
        normal = ops.standardize(x, axes=-1, epsilon=self._config.epsilon)
        return _named(ops.add(ops.multiply(normal, scale), bias), [layer])

    def require_all_used(self) -> None:
        if unused := [stored.name for stored in self._unused.values()]:
            architecture = self._config.architecture
            raise Error(f"it has the tensor {unused[0]!r}, which {architecture} with these settings doesn't use")

    def _is_biased(self, layer: str) -> bool:
        return layer.rpartition(".")[2] in self._config.biases

    def _product(self, x: Value, matrix: Value | PackedMatrix) -> Value:
        if isinstance(matrix, PackedMatrix):
            return matrix.linear(x, may_quantise=True)
        columns = ops.transpose(matrix, axes=(1, 0))
        if self._narrow_products and matrix.dtype is not FLOAT32:
            return ops.matmul(ops.cast(x, dtype=matrix.dtype), columns, out_dtype=FLOAT32)
        return ops.matmul(x, as_type(columns, FLOAT32))

    def _vector(self, name: str, size: object) -> Value:
        return as_type(_dense(self._stored(name, size)), FLOAT32)

    def _stored(self, name: str, *shape: object) -> Stored:
        if name not in self._tensors:
            raise Error(f"it lacks the tensor {name!r}")
        stored = self._tensors[name]
        wanted = shape[::-1] if stored.transposed else shape
        if stored.shape != wanted:
            raise Error(f"the tensor {stored.name!r} has the shape {stored.shape}, but the settings call for {wanted}")
        self._unused.pop(name, None)
        return stored


def as_type(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else ops.cast(x, dtype=dtype)


def _named(y: Value, layers: Sequence[str]) -> Value:
    name_nodes([y], layers)
    return y


def _matrix(*parts: Stored) -> Value | PackedMatrix:
    """The rows of all, which are stored alike, with a row for each output."""
    first = parts[0]
    if first.transposed:
        return ops.transpose(_dense(*parts), axes=(1, 0))
    stored = first
    if len(parts) > 1:
        shape = (sum(part.shape[0] for part in parts), first.shape[1])
        stored = Stored(first.name, shape, first.kind, functools.partial(_stacked, [part.load for part in parts]))
    if stored.kind in GGUF_FORMATS:
        return PackedMatrix.from_gguf(ops.reshape(_blocks(stored), shape=_shape_in_bytes(stored)), stored.kind)
    return _dense(stored)


def _stacked(loads: Sequence[Callable[[], np.ndarray]]) -> np.ndarray:
    return np.concatenate([load() for load in loads])


def _dense(stored: Stored) -> Value:
    if not isinstance(stored.kind, DType):
        return ops.reshape(dequantize_blocks(_blocks(stored), name=stored.kind), shape=stored.shape)
    return lazy_constant(stored.kind, stored.shape, stored.load, stored.name)


def _blocks(stored: Stored) -> Value:
    form = BLOCK_FORMATS[stored.kind]
    return lazy_constant(UINT8, (int(np.prod(stored.shape)) // form.elements, form.nbytes), stored.load, stored.name)


def _shape_in_bytes(stored: Stored) -> tuple[int, int]:
    form, (rows, columns) = BLOCK_FORMATS[stored.kind], stored.shape
    return rows, columns // form.elements * form.nbytes
