"""Walks an MXNet symbol, and builds our graph."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright.dtype import FLOAT32, DType, as_dtype
from tilewright.errors import Error
from tilewright.frontends.converters import refuse_unsupported
from tilewright.frontends.inputs import Declared, make_inputs
from tilewright.frontends.mxnet import maths, shaping  # noqa: F401  (they fill the table of converters)
from tilewright.frontends.mxnet.layers import CONVERTERS, LOSSES, WEIGHTED
from tilewright.frontends.mxnet.reader import SymbolNode, flagged_type, parse_symbol, read_params
from tilewright.graph import Graph, Value, graph_input
from tilewright.graph.nodes import typical

_KEEP_SHAPE = ("BatchNorm", "Cast", "Dropout", "_copy", "_div_scalar", "_minus_scalar", "_mul_scalar", "_plus_scalar")


def import_checkpoint(source: str | os.PathLike[str], shapes: Mapping[str, Declared] | None = None) -> Graph:
    """`source` is `<prefix>-<epoch>.params`, or `<prefix>-symbol.json` for the last epoch."""
    path = Path(source)
    prefix = path.name.rpartition("-")[0]
    symbol = path.with_name(f"{prefix}-symbol.json")
    try:
        text = symbol.read_bytes()
        names = [re.fullmatch(rf"{re.escape(prefix)}-(\d{{4,}})\.params", name) for name in os.listdir(path.parent)]
    except (OSError, ValueError) as error:
        raise Error(f"can't read '{symbol}': {getattr(error, 'strerror', None) or error}") from None
    epochs = {int(name[1]): path.with_name(name[0]) for name in names if name}
    if path == symbol and not epochs:
        raise Error(f"there is no file of parameters, such as '{prefix}-0000.params', beside '{symbol}'")
    params = read_params(epochs[max(epochs)] if path == symbol else path)
    return import_symbol(text, params, shapes, infer_weights=False)


def import_symbol(
    text: str | bytes,
    params: Mapping[str, Value],
    shapes: Mapping[str, Declared] | None = None,
    dtypes: Mapping[str, Any] | str | None = None,
    *,
    infer_weights: bool = True,
) -> Graph:
    """Variables that are not in `params` are inputs. With `infer_weights`, a layer's weights need no shapes."""
    nodes, heads = parse_symbol(text)
    needed = _needed(nodes, heads)
    refuse_unsupported((node.op, node.name) for node in needed.values() if node.op not in (*CONVERTERS, "null"))
    free = {n: node for n, node in needed.items() if node.op == "null" and node.name not in params}
    weights = _weights(needed) & {n for n, node in free.items() if node.name not in (shapes or ())}
    if weights and not infer_weights:
        raise Error(f"the parameters lack the weight {nodes[min(weights)].name!r}")
    declared = {node.name: _declared(n, needed, params, dtypes) for n, node in free.items() if n not in weights}
    given = shapes
    if isinstance(shapes, Mapping):  # they overrule what the symbol suggests, and may name labels and weights too
        unused = {node.name for node in nodes if node.op == "null"} - declared.keys()
        given = {name: shape for name, shape in shapes.items() if name not in unused}
        declared = {name: (dtype, None if name in given else shape) for name, (dtype, shape) in declared.items()}
    inputs = {x.name: x for x in make_inputs(declared, given)}
    known = {**params, **inputs}
    results = {n: [known[node.name]] for n, node in needed.items() if node.op == "null" and n not in weights}

    def output(source: int, number: int) -> Value:
        if number >= len(results[source]):
            raise Error(f"output {number} of node {nodes[source].name!r} is not supported")
        return results[source][number]

    for number, node in needed.items():
        if node.op == "null":
            continue
        sources = _sources(node)
        attrs = {key: value for key, value in node.attrs.items() if not key.startswith("__") and value is not None}
        if any(source not in results for source, _ in sources):
            data = output(*sources[0])
            for (source, _), shape in zip(sources[1:], WEIGHTED[node.op](data, attrs), strict=False):
                if source not in results:
                    name = nodes[source].name
                    results[source] = [inputs.setdefault(name, graph_input(name, data.dtype, shape))]
        results[number] = CONVERTERS.convert(node.op, node.name, [output(*source) for source in sources], attrs)
    names = [f"{nodes[source].name}_output{number or ''}" for source, number in heads]
    return Graph(list(inputs.values()), [(name, output(*head)) for name, head in zip(names, heads, strict=True)])


def _sources(node: SymbolNode) -> Sequence[tuple[int, int]]:
    """A loss doesn't read its label at inference."""
    return node.inputs[:1] if node.op in LOSSES else node.inputs


def _needed(nodes: Sequence[SymbolNode], heads: Sequence[tuple[int, int]]) -> dict[int, SymbolNode]:
    needed = {source for source, _ in heads}
    for number in reversed(range(len(nodes))):
        if number in needed:
            needed.update(source for source, _ in _sources(nodes[number]))
    return {number: nodes[number] for number in sorted(needed)}


def _weights(nodes: Mapping[int, SymbolNode]) -> set[int]:
    """The nodes whose first use is as the weight of a layer."""
    first_use: dict[int, bool] = {}
    for node in nodes.values():
        for position, (source, _) in enumerate(_sources(node)):
            first_use.setdefault(source, position > 0 and node.op in WEIGHTED)
    return {source for source, is_weight in first_use.items() if is_weight}


def _declared(
    number: int, nodes: Mapping[int, SymbolNode], params: Mapping[str, Value], dtypes: Mapping[str, Any] | str | None
) -> tuple[DType, Declared | None]:
    """A symbol rarely says what its input is, but the first layer tells the rank of an image and its channels."""
    variable = nodes[number]
    dtype = dtypes.get(variable.name) if isinstance(dtypes, Mapping) else dtypes
    dtype = dtype or ("__dtype__" in variable.attrs and flagged_type(variable.attrs["__dtype__"]))
    hint = variable.attrs.get("__shape__")
    if isinstance(hint, tuple) and all(isinstance(size, int) for size in hint):
        return as_dtype(dtype or FLOAT32), [size if size > 0 else None for size in hint]
    for later, node in nodes.items():
        if not node.inputs or node.inputs[0][0] != number:
            continue
        weight = params.get(nodes[node.inputs[1][0]].name) if node.op in WEIGHTED and node.inputs[1:] else None
        dtype = dtype or (FLOAT32 if node.op in ("Cast", "Embedding") else weight and weight.dtype)
        groups, layout = node.attrs.get("num_group", 1), str(node.attrs.get("layout") or "NC")
        if node.op == "Convolution" and weight and layout.startswith("NC"):
            if weight.ndim < 3 or not isinstance(groups, int) or groups < 1:
                raise Error(
                    f"node {node.name!r} can't convolve with weights of shape {weight.shape} in {groups} groups"
                )
            return as_dtype(dtype), ["batch", typical(weight.shape[1]) * groups, *[None] * (weight.ndim - 2)]
        number = later if node.op in _KEEP_SHAPE else number
    return as_dtype(dtype or FLOAT32), None
