"""Values, the nodes that make them, and graphs. Calling an operator on values adds a node; nothing is ever changed."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np

from tilewright.dtype import DType, as_dtype
from tilewright.ir import Dim, Expr, Var, as_dim
from tilewright.ir.evaluate import evaluate
from tilewright.ir.shapes import Shape, format_shape, is_static, size_vars
from tilewright.ops.assertions import assertion
from tilewright.ops.definition import Operator, Traced
from tilewright.ops.rules import Requirements
from tilewright.te import Tensor, placeholder
from tilewright.te.tensor import Requirement, operations


class Symbol(Var):
    """A size that the inputs' shapes give at each run. Tiles are chosen for its `typical` value."""

    __slots__ = ("typical",)

    def __init__(self, name: str, typical: int) -> None:
        super().__init__(name, is_size=True)
        self.typical = typical


def typical(size: Dim) -> int:
    """A size, with the typical value put in for each symbol."""
    if isinstance(size, int):
        return size
    if size.is_data:  # the length of a loop that a kernel reads from its operands
        return 16
    return int(evaluate(size, {var: getattr(var, "typical", 1) for var in size.free_vars}))


class Value(Traced):
    """An input of the graph, a stored constant, or a result of a node.

    A result is constant too if it depends on constants alone. It is computed only when someone asks for it.
    """

    __slots__ = ("__weakref__", "dtype", "index", "is_constant", "is_late", "known", "load", "name", "node", "shape")

    def __init__(self, dtype: Any, shape: Iterable[Dim], name: str = "") -> None:
        self.dtype: DType = as_dtype(dtype)
        self.shape: Shape = tuple(map(as_dim, shape))
        self.name, self.is_constant = name, False
        self.is_late = False
        """Whether it is a constant that depends on an input, so that its elements can't be known when compiling."""
        self.node: Node | None = None
        self.index = 0
        self.load: Callable[[], np.ndarray] | None = None
        self.known: np.ndarray | None = None
        """The elements of a small constant, once they have been computed."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def trace(self, op: Operator, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        return apply(op, *inputs, **attrs)

    def __repr__(self) -> str:
        return (
            f"{self.name or (self.node.op.name if self.node else 'constant')}: {self.dtype}{format_shape(self.shape)}"
        )


def graph_input(name: str, dtype: Any, shape: Iterable[Dim]) -> Value:
    return Value(dtype, shape, name)


def lazy_constant(dtype: Any, shape: Iterable[int], load: Callable[[], np.ndarray], name: str = "") -> Value:
    """A constant that stays on disk until it is needed, and is not kept afterwards."""
    value = Value(dtype, shape, name)
    value.is_constant, value.load = True, load
    return value


def constant(data: Any, dtype: Any = None, name: str = "") -> Value:
    array = np.asarray(data, None if dtype is None else as_dtype(dtype).numpy)
    return lazy_constant(array.dtype, array.shape, lambda: array, name)


@dataclass(frozen=True, eq=False)
class Definition:
    """An operator applied to placeholders. Nodes with the same operator, types and attributes share one."""

    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    requires: tuple[Requirement, ...]
    gives_tuple: bool


class Node:
    def __init__(self, op: Operator, inputs: Sequence[Value | None], attrs: Mapping[str, Any]) -> None:
        self.op, self.inputs, self.attrs = op, tuple(inputs), dict(attrs)
        types = tuple(x and (x.dtype, x.shape) for x in inputs)
        self.definition = _define(op, types, _Keyed(self.attrs))
        self.operands = tuple(x for x in inputs if x is not None)
        self.origin: tuple[str, ...] = ()
        """The user's names of the nodes that this one stands for."""
        self.kind = ""
        """The user's name for the operator that it came from."""
        self.symbols = size_vars(_flattened(self.attrs.values()))
        """Those in its attributes."""
        self.is_constant = all(x.is_constant for x in self.operands) and not self.symbols and op is not assertion
        self.outputs = tuple(Value(tensor.dtype, tensor.shape) for tensor in self.definition.outputs)
        for index, value in enumerate(self.outputs):
            value.node, value.index, value.is_constant = self, index, self.is_constant and is_static(value.shape)
            value.is_late = value.is_constant and any(x.is_late for x in self.operands)

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def requires(self) -> list[Requirement]:
        """Those of its definition, with the user's name for it."""
        where = f" (at {', '.join(map(repr, self.origin))})" if self.origin and self.definition.requires else ""
        return [Requirement(each.condition, each.message + where) for each in self.definition.requires]

    def __repr__(self) -> str:
        arguments = [*map(repr, self.inputs), *(f"{name}={value}" for name, value in self.attrs.items())]
        return f"{self.op.name}({', '.join(arguments)})"


def apply(op: Operator, *inputs: Any, **attrs: Any) -> Any:
    """Adds a node. Calling the operator does the same, if one of its operands is a value."""
    dtype = next((x.dtype for x in reversed(inputs) if isinstance(x, Value)), None)
    node = Node(op, [x if x is None or isinstance(x, Value) else constant(x, dtype) for x in inputs], attrs)
    return node.outputs if node.definition.gives_tuple else node.output


def _flattened(things: Iterable[Any]) -> Iterable[Any]:
    for thing in things:
        if isinstance(thing, tuple | list) or is_dataclass(thing):
            yield from _flattened(thing if isinstance(thing, tuple | list) else vars(thing).values())
        else:
            yield thing


class _Keyed:
    """Attributes as a key that tells 1 from 1.0 and 0.0 from -0.0, and takes lists."""

    def __init__(self, attrs: Mapping[str, Any]) -> None:
        self.attrs = attrs
        self.key = tuple((name, self._key(attrs[name])) for name in sorted(attrs))

    def _key(self, thing: Any) -> Any:
        if isinstance(thing, tuple | list):
            return tuple(map(self._key, thing))
        return thing if isinstance(thing, Expr) else (type(thing), thing.hex() if isinstance(thing, float) else thing)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Keyed) and self.key == other.key


@functools.lru_cache(maxsize=4096)
def _define(op: Operator, types: tuple[Any, ...], attrs: _Keyed) -> Definition:
    inputs = tuple(kind and placeholder(kind[1], kind[0], f"x{n}") for n, kind in enumerate(types))
    result = op.definition(*inputs, **attrs.attrs)
    outputs = (result,) if isinstance(result, Tensor) else tuple(result)
    requires = Requirements(requirement for op in operations(outputs) for requirement in op.requires)
    given = {size for x in inputs if x for size in x.shape}
    for shape, size in ((y.shape, size) for y in outputs for size in y.shape):
        if isinstance(size, Expr) and size not in given:
            requires.that(size >= 0, f"the shape {format_shape(shape)} has a negative size")
    return Definition(inputs, outputs, tuple(requires), gives_tuple=not isinstance(result, Tensor))


def producers(values: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False) -> list[Node]:
    """The nodes that the values need, in an order in which they can run, not looking past values that `stop`."""
    order: dict[Node, None] = {}
    stack = [(value.node, False) for value in reversed(list(values)) if value.node and not stop(value)]
    while stack:
        node, operands_done = stack.pop()
        if operands_done:
            order[node] = None
        elif node not in order:
            stack.append((node, True))
            stack.extend((x.node, False) for x in reversed(node.operands) if x.node and not stop(x))
    return list(order)


def name_nodes(values: Iterable[Value], origin: Sequence[str], kind: str = "") -> None:
    """Gives the user's names to the nodes behind `values` that have none yet."""
    for node in producers(values, lambda value: value.node is not None and bool(value.node.origin)):
        node.origin, node.kind = tuple(origin), kind


class Graph:
    """`nodes` are those that must run: constants are left out. `requires` outlives the nodes that it came from."""

    def __init__(
        self, inputs: Sequence[Value], outputs: Sequence[tuple[str, Value]], requires: Iterable[Requirement] = ()
    ) -> None:
        self.inputs = tuple(inputs)
        self.output_names = tuple(name for name, _ in outputs)
        self.outputs = tuple(value for _, value in outputs)
        self.nodes = producers(self.outputs, lambda value: value.is_constant)
        self.users: defaultdict[Value, list[Node]] = defaultdict(list)
        conditions = {requirement.condition: requirement for requirement in requires}
        for node in self.nodes:
            for operand in dict.fromkeys(node.operands):
                self.users[operand].append(node)
            for requirement in node.requires:
                conditions.setdefault(requirement.condition, requirement)
        self.requires = tuple(conditions.values())

    def use_count(self, value: Value) -> int:
        return len(self.users.get(value, ())) + (value in self.outputs)

    def rewrite(self, rule: Callable[[Node, Callable[[Value], Value]], Value | Sequence[Value] | None]) -> Graph:
        """The graph with each node replaced by what `rule(node, new)` gives, unless that is None.

        The rule sees the node as it is in this graph. `new` gives what any earlier value has become.
        """
        changed: dict[Value, Value] = {}

        def new(value: Value) -> Value:
            return changed.get(value, value)

        for node in self.nodes:
            result = rule(node, new)
            if result is None and any(x in changed for x in node.operands):
                result = Node(node.op, [x and new(x) for x in node.inputs], node.attrs).outputs
            if result is not None:
                values = (result,) if isinstance(result, Value) else result
                name_nodes(values, node.origin, node.kind)
                changed.update(zip(node.outputs, values, strict=True))
        if not changed:
            return self
        return Graph(self.inputs, list(zip(self.output_names, map(new, self.outputs), strict=True)), self.requires)

    def __str__(self) -> str:
        names = {value: value.name for value in self.inputs}
        lines = [f"graph({', '.join(map(repr, self.inputs))}):"]
        for node in self.nodes:
            arguments = [names.get(x, repr(x)) if x else "None" for x in node.inputs]
            arguments += [f"{name}={value}" for name, value in node.attrs.items()]
            names.update((value, f"%{len(names) + value.index}") for value in list(node.outputs))
            results = ", ".join(f"{names[y]}: {y.dtype}{format_shape(y.shape)}" for y in node.outputs)
            lines.append(f"    {results} = {node.op.name}({', '.join(arguments)})")
        return "\n".join([*lines, f"    return {', '.join(names.get(y, repr(y)) for y in self.outputs)}"])
