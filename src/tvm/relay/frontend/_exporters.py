"""Keras models and TensorFlow graphs, turned by their own exporters into formats that the core reads."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilewright import ops
from tilewright.files import scratch_folder
from tilewright.frontends.tflite import import_tflite
from tilewright.graph import Graph, Value
from tilewright.graph.nodes import Node
from tilewright.graph.passes.matching import New, made_by, with_scalar
from tvm.error import TVMError

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

_DECODERS = ("DecodeBmp", "DecodeImage", "DecodeJpeg", "DecodePng")


@dataclass(frozen=True)
class Input:
    name: str
    shape: Sequence[int | None]
    dtype: str


def _through_tflite(function: Callable[..., Sequence[tf.Tensor]], inputs: Sequence[Input]) -> Graph:
    """The graph's inputs and outputs are in the function's order."""
    import tensorflow as tf

    specs = [tf.TensorSpec(x.shape, x.dtype, f"input_{n}") for n, x in enumerate(inputs)]
    try:
        traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    except (TypeError, ValueError, tf.errors.OpError) as error:
        raise TVMError(f"TensorFlow can't apply the model to {_listed(inputs)}: {error}") from None
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced])
    converter.allow_custom_ops = True  # so that our importer names all that TFLite lacks
    try:
        content = converter.convert()
    except Exception as error:  # its ConverterError is not public
        raise TVMError(f"TensorFlow can't export the model to TFLite: {error}") from error
    return import_tflite(content, plain=True).rewrite(_recomposed)


def _recomposed(node: Node, new: New) -> Value | None:
    """The exporter writes softplus, log1p and expm1 as their formulas, which overflow or lose small values."""
    if node.op is ops.log and (added := with_scalar(node.operands[0], ops.add)) and added[1] == 1:
        power = made_by(added[0], ops.exp)
        return ops.softplus(new(power.operands[0])) if power else ops.log1p(new(added[0]))
    if node.op is ops.subtract and (less := with_scalar(node.outputs[0], ops.subtract)):
        power = made_by(node.operands[0], ops.exp)
        if power and less[0] is node.operands[0] and less[1] == 1:
            return ops.expm1(new(power.operands[0]))
    return None


def _listed(inputs: Sequence[Input]) -> str:
    return ", ".join(f"{x.name!r} of shape {tuple(x.shape)}" for x in inputs)


def import_keras(model: keras.Model, inputs: Sequence[Input]) -> Graph:
    """Keras 3 on PyTorch or JAX may have no TensorFlow beside it, and exports to ONNX."""
    is_keras_3 = hasattr(model, "stateless_call")
    keras = importlib.import_module("keras") if is_keras_3 else None
    if any(getattr(layer, "stateful", False) for layer in model._flatten_layers()):
        raise TVMError("a stateful layer remembers earlier calls, which a model for Relay can't; pass its state in")
    if keras is None or keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        def call(*tensors: tf.Tensor) -> list[tf.Tensor]:
            given = tf.nest.pack_sequence_as(model.input, list(tensors)) if len(tensors) > 1 else tensors[0]
            return list(tf.nest.flatten(model(given, training=False)))

        return _through_tflite(call, inputs)
    import onnx

    from tilewright.frontends.onnx import import_onnx

    specs = [keras.InputSpec(shape=tuple(x.shape), dtype=x.dtype) for x in inputs]
    signature = [keras.tree.pack_sequence_as(model.input, specs)] if len(specs) > 1 else specs
    with scratch_folder() as folder:
        path = os.path.join(folder, "model.onnx")
        model.export(path, format="onnx", input_signature=signature, verbose=False)
        return import_onnx(onnx.load(path))


def import_graph_def(
    graph: tf.compat.v1.GraphDef, shapes: Mapping[str, Sequence[int | None]], outputs: Sequence[str]
) -> tuple[Graph, list[Input]]:
    import tensorflow as tf

    nodes, wanted = {node.name: node for node in graph.node}, [y if ":" in y else f"{y}:0" for y in outputs]
    if missing := [y for y in outputs if _node_name(y) not in nodes]:
        raise TVMError(f"the graph has no output {missing[0]!r}")
    fed: dict[str, Input] = {}
    needed, pending = set(), list(map(_node_name, wanted))
    while pending:
        if (name := pending.pop()) in needed or name not in nodes:
            continue
        needed.add(name)
        if (found := _as_input(nodes[name], shapes)) is not None:
            fed[name] = found
        else:
            pending += map(_node_name, nodes[name].input)
    if variables := [name for name in nodes if name in needed and nodes[name].op.startswith(("Variable", "VarHandle"))]:
        raise TVMError(f"the graph must be frozen, but {variables[0]!r} is a variable")
    fed = {name: fed[name] for name in nodes if name in fed}
    part = tf.compat.v1.GraphDef(versions=graph.versions, library=graph.library)
    for name in (name for name in nodes if name in needed):
        node = part.node.add(name=name, op="Placeholder") if name in fed else part.node.add()
        if name in fed:
            node.attr["dtype"].type = tf.as_dtype(fed[name].dtype).as_datatype_enum
        else:
            node.CopyFrom(nodes[name])
            node.device = ""
            for hint in ("_class", "_output_shapes"):  # they may speak of other nodes and shapes than these
                node.attr.pop(hint, None)

    def call(*tensors: tf.Tensor) -> list[tf.Tensor]:
        return list(tf.graph_util.import_graph_def(part, dict(zip(fed, tensors, strict=True)), wanted, name="graph"))

    return _through_tflite(call, list(fed.values())), list(fed.values())


def _node_name(tensor: str) -> str:
    return tensor.lstrip("^").partition(":")[0]


def _as_input(node: tf.compat.v1.NodeDef, shapes: Mapping[str, Sequence[int | None]]) -> Input | None:
    """As in TVM, an image is fed already decoded, under the name of its file's contents."""
    import tensorflow as tf

    if node.op in _DECODERS and node.input[0] in shapes:
        return Input(node.input[0], shapes[node.input[0]], "uint8")
    if node.op != "Placeholder" and not (node.op in ("Const", "PlaceholderWithDefault") and node.name in shapes):
        return None
    declared = tf.TensorShape(node.attr["shape"].shape if "shape" in node.attr else None)
    if node.name not in shapes and declared.rank is None:
        raise TVMError(f"the graph doesn't say what shape its input {node.name!r} has; give it in shape")
    shape = shapes[node.name] if node.name in shapes else declared.as_list()
    return Input(node.name, shape, tf.as_dtype(node.attr["dtype"].type).name)
