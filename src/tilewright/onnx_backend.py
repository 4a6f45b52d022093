"""ONNX's standard interface for back ends. The module itself is the back end, as `onnx.backend.test` expects."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import BackendRep, namedtupledict

from tilewright.api import compile
from tilewright.errors import Error
from tilewright.frontends.onnx.signature import defaults, fed_inputs
from tilewright.runtime.device import get_device
from tilewright.specialising import Specialiser

__all__ = ["prepare", "run_model", "run_node", "supports_device"]

_TARGETS = {"CPU": "cpu", "CPU:0": "cpu", "CUDA": "cuda", "CUDA:0": "cuda"}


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
    def __init__(self, model: onnx.ModelProto, target: str, options: dict[str, Any]) -> None:
        shapes = options.pop("shapes", None)
        self._defaults, self._names = defaults(model), [x.name for x in fed_inputs(model, shapes)]
        self._outputs = namedtupledict("Outputs", [y.name for y in model.graph.output])
        self._models = Specialiser(model, model, functools.partial(compile, target=target, **options), shapes)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list in the model's order, a dictionary, or the only input. Outputs go by position or by name."""
        overridden = [name for name in self._defaults if isinstance(inputs, Mapping) and name in inputs]
        return self._outputs(*self._models.run(_by_name(list(dict.fromkeys([*self._names, *overridden])), inputs)))


def _by_name(names: Sequence[str], inputs: Any) -> dict[str, Any]:
    if isinstance(inputs, Mapping):
        if set(inputs) != set(names):
            raise Error(f"the inputs {list(inputs)} were given, but the model takes {list(names)}")
        return dict(inputs)
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise Error(f"{len(values)} inputs were given, but the model takes {list(names)}")
    return dict(zip(names, values, strict=True))
