"""Of a model with control flow, the part before it is quantised: a detector's network, say, and not its NMS."""

from __future__ import annotations

from collections.abc import Iterable

from tilewright import ops
from tilewright.errors import Error
from tilewright.graph import Graph, Node, Value
from tilewright.graph.dependence import Item, everything, in_order, sources
from tilewright.graph.statements import Found, is_tensor, type_of
from tilewright.ir.shapes import size_vars


class Prefix:
    """`graph` has the nodes that always run and wait for no statement. In a straight model those are all."""

    def __init__(self, whole: Graph) -> None:
        for x in whole.inputs:
            if not is_tensor(x):
                raise Error(f"a quantised model takes only tensors, but the input {x.name!r} is {type_of(x)}")
        early: set[Item] = set()
        for item in in_order(whole.outputs):
            if isinstance(item, Node) and early.issuperset(sources(item)):
                early.add(item)
        later = [item for item in everything(whole.outputs) if item not in early]
        self.later_nodes = [item for item in later if isinstance(item, Node) and not item.is_constant]
        self._whole, self._is_all = whole, not later
        named = {y: name for name, y in zip(whole.output_names, whole.outputs, strict=True)}
        read = dict.fromkeys([*named, *(x for item in later for x in _read_by(item))])
        ends = [x for x in read if x.node in early and not x.is_constant]
        requires = [x for x in whole.requires if not any(isinstance(var, Found) for var in size_vars([x.condition]))]
        outputs = [(named.get(x) or _name(x, n), x) for n, x in enumerate(ends)]
        self.graph = whole if self._is_all else Graph(whole.inputs, outputs, requires)

    def replaced_by(self, graph: Graph) -> Graph:
        """The model with another prefix. It uses up the old one.

        Statements can't be copied, as their symbols point back at them, so what they read becomes a copy of the new.
        """
        if self._is_all:
            return graph
        for old, new in zip(self.graph.outputs, graph.outputs, strict=True):
            if new is not old and old.node is not None:
                copy = Node(ops.copy, [new], {})
                copy.outputs, copy.origin, copy.kind = (old,), old.node.origin, old.node.kind
                old.node, old.index = copy, 0
        whole = self._whole
        return Graph(whole.inputs, list(zip(whole.output_names, whole.outputs, strict=True)), whole.requires)


def _read_by(item: Item) -> Iterable[Value]:
    if isinstance(item, Node):
        return item.operands
    return [*item.inputs, *item.captured, *(y for region in item.regions for y in region.results)]


def _name(value: Value, number: int) -> str:
    origin = value.node.origin if value.node else ()
    return f"{origin[-1] if origin else 'a value'} (#{number + 1} into control flow)"
