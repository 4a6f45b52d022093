"""Applies a symbol's operators to the values of Tilewright's graph, which also finds every shape and type."""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from nnvm._nodes import VARIABLE, Node, Output, in_order, parsed
from nnvm.graph import Graph
from nnvm.symbol import Symbol
from tilewright import graph as core
from tilewright.graph import Value, graph_input
from tilewright.graph.nodes import name_nodes
from tilewright.ir.shapes import format_shape
from tvm._views import sizes
from tvm.error import InvalidValue, TVMError


def as_symbol(graph: Symbol | Graph) -> Symbol:
    if not isinstance(graph, Symbol | Graph):
        raise InvalidValue(f"expected a symbol or a graph, not a {type(graph).__name__}")
    return graph.symbol if isinstance(graph, Graph) else graph


def _of_one_shape(nodes: list[Node]) -> dict[Output, list[Output]]:
    """The tensors that element-wise operators tie to each tensor."""
    groups: dict[Output, list[Output]] = {}
    for node in nodes:
        if node.op != VARIABLE and node.operator.one_shape:
            joined = list(dict.fromkeys(y for x in (*node.inputs, Output(node)) for y in groups.get(x, [x])))
            groups.update(dict.fromkeys(joined, joined))
    return groups


class Lowered:
    """`given` holds the values of some variables. Others get a shape from `shapes`, their own hint, or their reader."""

    def __init__(
        self,
        symbol: Symbol,
        shapes: Mapping[str, Any],
        dtypes: str | Mapping[str, Any] = "float32",
        given: Mapping[str, Value] | None = None,
    ) -> None:
        self._shapes, self._dtypes, self._variables = shapes, dtypes, dict(given or {})
        self._results: dict[Output, Value] = {}
        self.operators: dict[str, str] = {}
        """The operator of each node, by a name that no other has."""
        nodes = in_order(symbol.outputs)
        self._alike = _of_one_shape(nodes)
        for node in nodes:
            if node.op != VARIABLE:
                self._apply(node)
        self.outputs = [(output.name, self._require(output)) for output in symbol.outputs]
        self.inputs = [self._variables[name] for name in symbol.list_input_names()]

    def graph(self) -> core.Graph:
        return core.Graph(self.inputs, self.outputs)

    def _value(self, output: Output, shape: Any = None, dtype: str = "float32") -> Value | None:
        """`shape` and `dtype` are what a variable's reader expects."""
        node = output.node
        if node.op != VARIABLE:
            return self._results.get(output)
        hints = {key: parsed(key, text) for key, text in node.attrs.items()}
        shape = self._shapes.get(node.name, hints.get("__shape__", shape))
        if node.name not in self._variables and shape is not None:
            if not all(isinstance(size, int) and size >= 0 for size in sizes(shape)):
                raise InvalidValue(f"the shape of {node.name!r} must be whole numbers, not {shape}")
            named = self._dtypes if isinstance(self._dtypes, Mapping) else {}
            default = dtype if named is self._dtypes else self._dtypes
            dtype = named.get(node.name, hints.get("__dtype__", default))
            self._variables[node.name] = graph_input(node.name, dtype, sizes(shape))
        return self._variables.get(node.name)

    def _require(self, output: Output) -> Value:
        value = self._value(output)
        if value is None and (like := next(filter(None, map(self._value, self._alike.get(output, ()))), None)):
            value = self._value(output, like.shape, like.dtype)
        if value is None:
            raise TVMError(f"the shape of {output.name!r} is not known; give it in `shape`, or to its Variable")
        return value

    def _apply(self, node: Node) -> None:
        operator, attrs = node.operator, node.attributes
        first = self._require(node.inputs[0]) if node.inputs else None
        others = [self._value(x, dtype=first.dtype) for x in node.inputs[1:]] if first else []
        try:
            if first and operator.weights and None in others:
                call = SimpleNamespace(**attrs, data=first, inputs=[first, *others])
                for weight, shape in zip(node.inputs[1:], operator.weights(call), strict=False):
                    self._value(weight, shape, first.dtype)
            result = operator.definition(*map(self._require, node.inputs), **attrs)
        except (TVMError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            known = [self._value(x) for x in node.inputs]
            types = ", ".join(f"{x.dtype}{format_shape(x.shape)}" if x else "?" for x in known)
            raise TVMError(f"{node.op}({types}) at {node.name!r}: {error}") from error
        results = [result] if isinstance(result, Value) else list(result)
        name = node.name if node.name not in self.operators else f"{node.name}_{len(self.operators)}"
        self.operators[name] = node.op
        name_nodes(results, [name])
        self._results.update((Output(node, number), value) for number, value in enumerate(results))
