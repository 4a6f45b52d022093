"""Walks the operators of a compiled OneFlow graph, and builds ours."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright.errors import Error
from tilewright.frontends.converters import refuse_unsupported
from tilewright.frontends.oneflow.operators import CONVERTERS
from tilewright.frontends.oneflow.reader import Message, element_type, parse_message, read_state, tensor_type
from tilewright.graph import Graph, Node, Value, graph_input
from tilewright.ir.shapes import format_shape

_INPUT_ORDER = (
    "condition a b in input input_tensor x y weight bias alpha indices gamma beta moving_mean moving_variance"
)
"""OneFlow names its operators' inputs. Converters get them in this order."""
_SIDE_RESULTS = ("indice", "index", "mean", "inv_variance", "mask")


def import_oneflow(job: str, weights: str | os.PathLike[str]) -> Graph:
    """`job` is the text of a graph's job message, and `weights` the folder with its module's saved state."""
    try:
        operators = [operator for net in parse_message(job)["net"] for operator in net["op"]]
    except Error as error:
        raise Error(f"can't read the graph: {error}") from None
    users = [(user["op_type_name"][0], operator["name"][0]) for operator in operators for user in operator["user_conf"]]
    refuse_unsupported((kind, name) for kind, name in users if kind not in CONVERTERS)
    state, inputs, outputs = read_state(Path(weights)), [], []
    values: dict[str, Value] = {}
    for operator in operators:
        name = operator["name"][0]
        for conf in operator["input_conf"]:
            inputs.append(graph_input(name, *tensor_type(conf["blob_conf"][0])))
            values[f"{name}/out"] = inputs[-1]
        for conf in operator["variable_conf"]:
            values[f"{name}/out"] = _weight(name, conf, state)
        for conf in operator["user_conf"]:
            values.update(_convert(name, conf, values))
        outputs += [(name, _read(conf["in"], values)[0]) for conf in operator["output_conf"]]
    if not outputs:
        raise Error("the graph has no outputs; call it once, or compile it, before importing it")
    return _without_repeats(Graph(inputs, outputs))


def _without_repeats(graph: Graph) -> Graph:
    """A layer norm's mean and variance arrive apart. It is recognised once they share their steps."""
    seen: dict[tuple[Any, ...], Sequence[Value]] = {}

    def rule(node: Node, new: Callable[[Value], Value]) -> Sequence[Value]:
        inputs = [x and new(x) for x in node.inputs]
        return seen.setdefault((node.definition, *inputs), Node(node.op, inputs, node.attrs).outputs)

    return graph.rewrite(rule)


def _read(names: Sequence[str], values: Mapping[str, Value]) -> list[Value]:
    for name in names:
        if name not in values:
            raise Error(f"the result {name!r} is not supported")
    return [values[name] for name in names]


def _weight(name: str, conf: Message, state: Mapping[str, Value]) -> Value:
    """A variable is named after the graph's attribute that holds the module, and then its key in the module's state."""
    weight = state.get(name.partition(".")[2]) or state.get(name)
    if weight is None:
        raise Error(
            f"the saved weights lack {name!r}; every tensor that the graph uses must be a parameter or a buffer"
        )
    dtype, shape = tensor_type(conf)
    if (weight.dtype, weight.shape) != (dtype, shape):
        raise Error(
            f"{name!r} is a {dtype}{format_shape(shape)}, but was saved as {weight.dtype}{format_shape(weight.shape)}"
        )
    weight.name = name
    return weight


def _entries(entries: Sequence[Message]) -> dict[str, Message]:
    return {entry["key"][0]: entry["value"][0] for entry in entries}


def _attribute(value: Message) -> Any:
    ((kind, (content,)),) = value.items()
    if kind == "at_data_type":
        return element_type(content)
    return tuple(content["val"] or content["dim"]) if isinstance(content, dict) else content


def _convert(name: str, conf: Message, values: Mapping[str, Value]) -> dict[str, Value]:
    kind, given, order = conf["op_type_name"][0], _entries(conf["input"]), _INPUT_ORDER.split()
    if given.keys() - order:
        raise Error(f"node {name!r} ({kind}): its input {min(given.keys() - order)!r} is not supported")
    inputs = [x for key in order if key in given for x in _read(given[key]["s"], values)]
    attrs = {key: _attribute(value) for key, value in _entries(conf["attr"]).items()}
    results = [
        result for key, names in _entries(conf["output"]).items() if key not in _SIDE_RESULTS for result in names["s"]
    ]
    return dict(zip(results, CONVERTERS.convert(kind, name, inputs, attrs), strict=False))
