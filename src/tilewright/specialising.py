"""Runs any ONNX model, by compiling again for the ranks and the values that the compiler must know."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tilewright.errors import Error
from tilewright.frontends.arrays import WeightsFile
from tilewright.frontends.inputs import Declared
from tilewright.frontends.onnx.node import NeedsValues
from tilewright.frontends.onnx.signature import fed_inputs
from tilewright.model import Model

_REMEMBERED = 64


class Specialiser:
    """`declared` is the model of `source`, with or without its weights. `build` is `compile`, with its options.

    With `loose_scalars`, an input that is declared as a scalar takes any rank, as in ONNX Runtime.
    """

    def __init__(
        self,
        source: Path | onnx.ModelProto,
        declared: onnx.ModelProto,
        build: Callable[..., Model],
        shapes: Mapping[str, Declared] | None,
        *,
        loose_scalars: bool = False,
    ) -> None:
        self._source, self._model, self._build, self._shapes = source, declared, build, shapes or {}
        self._file = WeightsFile.of(source, source.stat()) if isinstance(source, Path) else None
        types = {x.name: x.type for x in fed_inputs(declared) if x.name not in self._shapes}
        self._unranked = [name for name, kind in types.items() if not _tensor_type(kind).HasField("shape")]
        self._scalars = [name for name, kind in types.items() if loose_scalars and _is_scalar(kind.tensor_type)]
        self._fixed: list[str] = []
        """The inputs whose values the compiler has asked for."""
        self._specialised = functools.lru_cache(_REMEMBERED)(self._specialise)
        self.general: Model | None = None
        """The compilation for the inputs as they are declared, if there can be one."""
        try:
            self.general = None if self._unranked else self._specialised((), ())
        except NeedsValues as error:
            self._fix(error)
        if self.general is None:  # the file may be gone by the first run
            self._source = self._whole()

    def _whole(self) -> onnx.ModelProto:
        if not isinstance(self._source, Path):
            return self._source
        if not self._source.exists() or WeightsFile.of(self._source, self._source.stat()) != self._file:
            raise Error(f"these inputs need the model to be compiled again, but '{self._source}' has changed since")
        return onnx.load(self._source, "protobuf")

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        names = self._unranked + [name for name in self._scalars if _rank(inputs.get(name))]
        ranks = tuple((name, _rank(inputs.get(name))) for name in names)
        if self.general is not None and not ranks:
            return self.general.run(inputs)
        while True:
            fixed = self._fixed
            if missing := [name for name in fixed if name not in inputs]:
                raise Error(f"input {missing[0]!r} is missing")
            tensors = (onnx.numpy_helper.from_array(self._array(name, inputs[name]), name) for name in fixed)
            try:
                model = self._specialised(ranks, tuple(tensor.SerializeToString() for tensor in tensors))
            except NeedsValues as error:
                if fixed is self._fixed:  # or else another thread has just asked for more
                    self._fix(error)
            else:
                return model.run({name: value for name, value in inputs.items() if name not in fixed})

    def _fix(self, error: NeedsValues) -> None:
        tensors = {x.name for x in self._model.graph.input if x.type.HasField("tensor_type")}
        added = [name for name in error.inputs if name in tensors and name not in self._fixed]
        if not added:
            raise error
        self._fixed = [*self._fixed, *added]

    def _array(self, name: str, value: Any) -> np.ndarray:
        """An input that becomes a constant is checked here, since the compiled model never sees it."""
        declared = next(x.type.tensor_type for x in self._model.graph.input if x.name == name)
        dtype, shape = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type), np.shape(value)
        sizes = [size.dim_value if size.HasField("dim_value") else -1 for size in declared.shape.dim]
        misfit = len(sizes) != len(shape) or any(0 <= a != b for a, b in zip(sizes, shape, strict=False))
        if misfit and declared.HasField("shape") and name not in self._scalars:
            raise Error(f"input {name!r} was given an array of shape {shape}, which the model doesn't declare")
        if getattr(value, "dtype", dtype) != dtype:
            raise Error(f"input {name!r} was given {value.dtype} values; convert them to {dtype}")
        return np.asarray(value, dtype)

    def _specialise(self, ranks: tuple[tuple[str, int], ...], tensors: tuple[bytes, ...]) -> Model:
        if not ranks and not tensors:
            return self._build(self._source, shapes=self._shapes or None)
        model = onnx.ModelProto()
        model.CopyFrom(self._whole())
        constants = list(map(onnx.TensorProto.FromString, tensors))
        model.graph.initializer.extend(constants)
        types = {x.name: x.type for x in model.graph.input}
        for name, rank in ranks:
            shape = onnx.TensorShapeProto(dim=[onnx.TensorShapeProto.Dimension()] * rank)
            _tensor_type(types[name]).shape.CopyFrom(shape)
        names = {tensor.name for tensor in constants}
        return self._build(model, shapes={name: shape for name, shape in self._shapes.items() if name not in names})


def _tensor_type(declared: onnx.TypeProto) -> onnx.TypeProto.Tensor:
    """The type of a tensor, or of the tensors that a sequence or an optional holds."""
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        declared = getattr(declared, kind).elem_type
    return declared.tensor_type


def _is_scalar(declared: onnx.TypeProto.Tensor) -> bool:
    return declared.HasField("shape") and not declared.shape.dim


def _rank(value: Any) -> int:
    """Of a tensor, or of those in a sequence."""
    if isinstance(value, list) and all(hasattr(item, "shape") for item in value):
        return len(value[0].shape) if value else 1
    return len(np.shape(value))
