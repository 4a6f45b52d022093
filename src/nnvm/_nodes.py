"""What symbols are made of. As in NNVM's files, every attribute is kept as text."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nnvm._operators import OPERATORS
from nnvm._signature import Operator
from tvm._views import plain
from tvm.error import OpNotImplemented, TVMError

VARIABLE = "null"
DTYPES = (
    "float32",
    "float64",
    "float16",
    "uint8",
    "int32",
    "int8",
    "int64",
    "int16",
    "uint16",
    "uint32",
    "uint64",
    "bool",
)
"""In the order of their codes."""


class Output(NamedTuple):
    node: Node
    number: int = 0

    @property
    def name(self) -> str:
        if self.node.op == VARIABLE:
            return self.node.name
        return f"{self.node.name}_output{self.number if self.node.output_count > 1 else ''}"


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: str
    name: str
    attrs: Mapping[str, str]
    inputs: tuple[Output, ...] = ()
    initial: Any = None
    """A variable's value, unless the build is given another."""

    @property
    def operator(self) -> Operator:
        if self.op not in OPERATORS:
            problem = "has been built already" if self.op == "tvm_op" else f"is a {self.op!r}, which is no operator"
            raise OpNotImplemented(f"node {self.name!r} {problem}")
        return OPERATORS[self.op]

    @property
    def attributes(self) -> dict[str, Any]:
        """Those of its operator, as Python's values."""
        operator = self.operator
        try:
            return operator.attributes({name: parsed(name, text) for name, text in self.attrs.items()})
        except TVMError as error:
            raise TVMError(f"{self.op} {self.name!r}: {error}") from None

    @property
    def output_count(self) -> int:
        if self.op in OPERATORS:
            return self.operator.output_count(self.attributes)
        return int(self.attrs.get("num_outputs", 1))


def as_text(value: Any) -> str:
    return np.dtype(value).name if isinstance(value, type | np.dtype) else str(plain(value))


def parsed(name: str, text: str) -> Any:
    words = {"true": True, "false": False, "inf": np.inf, "-inf": -np.inf, "nan": np.nan}
    try:
        value = words[text.lower()] if text.lower() in words else plain(ast.literal_eval(text))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return text
    return DTYPES[value] if "dtype" in name and isinstance(value, int) and 0 <= value < len(DTYPES) else value


def in_order(outputs: Iterable[Output]) -> list[Node]:
    """All the nodes behind `outputs`, each after its inputs."""
    order: dict[Node, None] = {}
    stack = [(output.node, False) for output in reversed(list(outputs))]
    while stack:
        node, inputs_done = stack.pop()
        if inputs_done:
            order[node] = None
        elif node not in order:
            stack += [(node, True), *((x.node, False) for x in reversed(node.inputs))]
    return list(order)
