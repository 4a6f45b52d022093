"""ONNX's standard interface for back ends. The module itself is the back end, as `onnx.backend.test` expects."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import BackendRep, namedtupledict

from tilewright.api import compile
from tilewright.errors import Error
from tilewright.frontends.onnx.node import NeedsValues
from tilewright.frontends.onnx.signature import defaults, fed_inputs
from tilewright.model import Model
from tilewright.runtime.device import get_device

__all__ = ["prepare", "run_model", "run_node", "supports_device"]

_TARGETS = {"CPU": "cpu", "CPU:0": "cpu", "CUDA": "cuda", "CUDA:0": "cuda"}
_REMEMBERED = 64


def supports_device(device: str) -> bool:
    """Whether models can run on "CPU" or "CUDA" here."""
    return device in _TARGETS and get_device(_TARGETS[device]).exists


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
    """Compiles a model. The options are those of `tilewright.compile`.

    If an input has no declared rank, or its values decide the graph, the model is compiled when it is run instead.
    """
    if device not in _TARGETS:
        raise Error(f"the device must be 'CPU' or 'CUDA', not {device!r}")
    if not isinstance(model, onnx.ModelProto):
        raise Error(f"expected an onnx.ModelProto, not a {type(model).__name__}")
    for tolerance in ("rtol", "atol"):  # the standard's test runner passes its own settings on
        options.pop(tolerance, None)
    return _Prepared(model, _TARGETS[device], options)


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: Any = None,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Runs one node on arrays, by default with the newest opset. The outputs' types need not be given."""
    given = _by_name([name for name in node.input if name], inputs)
    arrays = {name: np.asarray(value) for name, value in given.items()}
    declared = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in arrays.items()
    ]
    results = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opsets = {node.domain: 1, "": opset_version or onnx.defs.onnx_opset_version()}
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], node.op_type, declared, results),
        opset_imports=[onnx.helper.make_opsetid(*entry) for entry in opsets.items()],
    )
    return run_model(model, arrays, device, **options)


class _Prepared(BackendRep):
    def __init__(self, model: onnx.ModelProto, target: str, options: Mapping[str, Any]) -> None:
        self._model = model
        self._compile: Callable[[onnx.ModelProto], Model] = functools.partial(compile, target=target, **options)
        self._defaults = defaults(model)
        declared = fed_inputs(model, options.get("shapes"))
        self._names = [x.name for x in declared]
        shapes = options.get("shapes") or {}
        self._unranked = [
            x.name for x in declared if not _tensor_type(x.type).HasField("shape") and x.name not in shapes
        ]
        self._fixed: list[str] = []
        """The inputs whose values the compiler has asked for."""
        self._outputs = namedtupledict("Outputs", [y.name for y in model.graph.output])
        self._specialised = functools.lru_cache(_REMEMBERED)(self._specialise)
        if not self._unranked:
            try:
                self._specialised((), ())
            except NeedsValues as error:
                self._fix(error)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list in the model's order, a dictionary, or the only input. Outputs go by position or by name."""
        overridden = [name for name in self._defaults if isinstance(inputs, Mapping) and name in inputs]
        given = _by_name(list(dict.fromkeys([*self._names, *overridden])), inputs)
        ranks = tuple(_rank(given[name]) for name in self._unranked)
        while True:
            tensors = (onnx.numpy_helper.from_array(self._array(name, given[name]), name) for name in self._fixed)
            try:
                model = self._specialised(ranks, tuple(tensor.SerializeToString() for tensor in tensors))
            except NeedsValues as error:
                self._fix(error)
            else:
                names = [*(spec.name for spec in model.inputs), *overridden]
                return self._outputs(*model.run({name: given[name] for name in names}))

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
        if misfit and declared.HasField("shape"):
            raise Error(f"input {name!r} was given an array of shape {shape}, which the model doesn't declare")
        if getattr(value, "dtype", dtype) != dtype:
            raise Error(f"input {name!r} was given {value.dtype} values; convert them to {dtype}")
        return np.asarray(value, dtype)

    def _specialise(self, ranks: tuple[int, ...], tensors: tuple[bytes, ...]) -> Model:
        if not ranks and not tensors:
            return self._compile(self._model)
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        model.graph.initializer.extend(map(onnx.TensorProto.FromString, tensors))
        types = {x.name: x.type for x in model.graph.input}
        for name, rank in zip(self._unranked, ranks, strict=True):
            shape = onnx.TensorShapeProto(dim=[onnx.TensorShapeProto.Dimension()] * rank)
            _tensor_type(types[name]).shape.CopyFrom(shape)
        return self._compile(model)


def _by_name(names: Sequence[str], inputs: Any) -> dict[str, Any]:
    if isinstance(inputs, Mapping):
        if set(inputs) != set(names):
            raise Error(f"the inputs {list(inputs)} were given, but the model takes {list(names)}")
        return dict(inputs)
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise Error(f"{len(values)} inputs were given, but the model takes {list(names)}")
    return dict(zip(names, values, strict=True))


def _tensor_type(declared: onnx.TypeProto) -> onnx.TypeProto.Tensor:
    """The type of a tensor, or of the tensors that a sequence or an optional holds."""
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        declared = getattr(declared, kind).elem_type
    return declared.tensor_type


def _rank(value: Any) -> int:
    """Of a tensor, or of those in a sequence."""
    if isinstance(value, list) and all(hasattr(item, "shape") for item in value):
        return len(value[0].shape) if value else 1
    return len(np.shape(value))
