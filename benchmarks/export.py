"""Exports models to the cache folder: `python -m benchmarks.export resnet18 vit`."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import json
import logging
import math
import shutil
import sys
import types
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
import torch

from benchmarks import networks
from benchmarks.engines import onnxruntime_session
from benchmarks.models import NAMES, Facts, Model, cache_folder


def write_onnx(network: networks.Network, path: Path) -> None:
    if isinstance(network.source, Path):
        shutil.copyfile(network.source, path)
        return
    example = tuple(network.inputs.values())
    if importlib.util.find_spec("onnxscript") and not network.symbolic_axes:
        options = {"dynamo": True, "external_data": False, "verbose": False}
    else:
        # The tracing exporter needs no onnxscript, and keeps an axis symbolic even if it is 1 in the example.
        axes = dict.fromkeys(network.inputs, network.symbolic_axes)
        options = {"dynamo": False, "opset_version": 17, "dynamic_axes": axes}
    torch.onnx.export(
        network.source.eval(), example, str(path), input_names=list(network.inputs), output_names=["output"], **options
    )


def count_flops(path: Path, inputs: dict[str, np.ndarray]) -> int:
    """Runs the model to see its shapes, which static inference can't always tell."""
    model = onnx.load(path)
    products = [node for node in model.graph.node if node.op_type in ("Conv", "Gemm", "MatMul")]
    watched = sorted({name for node in products for name in (*node.input[:2], node.output[0])})
    probes = [f"shape of {name}" for name in watched]
    for name, probe in zip(watched, probes, strict=True):
        model.graph.node.append(onnx.helper.make_node("Shape", [name], [probe]))
        model.graph.output.append(onnx.helper.make_tensor_value_info(probe, onnx.TensorProto.INT64, [None]))
    results = onnxruntime_session(model.SerializeToString()).run(probes, inputs)
    shapes = {name: shape.tolist() for name, shape in zip(watched, results, strict=True)}

    def terms_per_output(node: onnx.NodeProto) -> int:
        if node.op_type == "Conv":
            return math.prod(shapes[node.input[1]][1:])
        transposed = any(attribute.name == "transA" and attribute.i for attribute in node.attribute)
        return shapes[node.input[0]][0 if transposed else -1]

    return sum(2 * math.prod(shapes[node.output[0]]) * terms_per_output(node) for node in products)


def quantise(source: Model, model: Model) -> None:
    """By ONNX Runtime's own tool, as its guide advises: statically for images, and dynamically for text."""
    from onnxruntime import quantization

    if not source.is_exported:
        export(source)
    inputs = source.inputs()
    if all(array.dtype.kind == "f" for array in inputs.values()):
        batches = iter([inputs])
        reader = types.SimpleNamespace(get_next=lambda: next(batches, None))
        kinds = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
        quantization.quantize_static(source.onnx, model.onnx, reader, per_channel=True, **kinds)
    else:
        quantization.quantize_dynamic(source.onnx, model.onnx, weight_type=quantization.QuantType.QInt8)
    for suffix in (".npz", ".json"):
        shutil.copyfile(source.file(suffix), model.file(suffix))


def export(model: Model) -> None:
    # The facts go last, so that an interrupted export doesn't count as one.
    cache_folder().mkdir(parents=True, exist_ok=True)
    model.file(".json").unlink(missing_ok=True)
    shutil.rmtree(model.file(".derived"), ignore_errors=True)

    if model.unquantised:
        quantise(model.unquantised, model)
        return
    network = networks.build(model.name)
    inputs = {name: tensor.numpy() for name, tensor in network.inputs.items()}
    write_onnx(network, model.onnx)
    np.savez(model.file(".npz"), **inputs)

    shape = next(iter(inputs.values())).shape
    sizes = {symbol: shape[axis] for axis, symbol in network.symbolic_axes.items()}
    facts = Facts(network.weights, count_flops(model.onnx, inputs), sizes)
    model.file(".json").write_text(json.dumps(dataclasses.asdict(facts)))


def export_named(description: str | None, known: Sequence[str], export: Callable[[Model], None]) -> None:
    """Exports the models that the command line names."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("models", nargs="+", choices=known, metavar="MODEL", help=", ".join(known))
    names = parser.parse_args().models
    warnings.simplefilter("ignore")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    for name in names:
        print(f"Exporting {name} to {cache_folder()}", file=sys.stderr)
        export(Model(name))


if __name__ == "__main__":
    export_named(__doc__, NAMES, export)
