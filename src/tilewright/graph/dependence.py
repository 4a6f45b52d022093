"""What nodes and statements need of each other: values, and the symbols that are found while running."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from tilewright.errors import Error
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.statements import Found, Opaque, Statement
from tilewright.ir.shapes import size_vars

Item: TypeAlias = Node | Statement


def _makers(values: Iterable[Value], done: Container[Any]) -> list[Item]:
    made = (x.statement if isinstance(x, Opaque) else x.node for x in values if x not in done)
    return [item for item in made if item]


def sources(item: Item, done: Container[Any] = ()) -> list[Item]:
    """What must run just before it, but for the values and the statements that are `done`."""
    if isinstance(item, Node):
        values, symbols = item.operands, item.symbols
    else:
        # A result's sizes may be known outside the regions, though no captured tensor brings them along.
        sizes = [*item.sizes, *(size for y in item.outputs for size in y.type.shape or ())]
        values, symbols = (*item.inputs, *item.captured), size_vars(sizes)
    finders = [symbol.statement for symbol in symbols if isinstance(symbol, Found)]
    return _makers(values, done) + [each for each in finders if each and each is not item and each not in done]


def _walk(roots: Sequence[Item], earlier: Callable[[Item], Sequence[Item]]) -> list[Item]:
    order: dict[Item, None] = {}
    stack = [(item, False) for item in reversed(roots)]
    while stack:
        item, ready = stack.pop()
        if ready:
            order[item] = None
        elif item not in order:
            stack.append((item, True))
            stack.extend((source, False) for source in reversed(earlier(item)))
    return list(order)


def in_order(values: Iterable[Value], done: Container[Any] = ()) -> list[Item]:
    """All that the values need, in an order in which it can run. Regions are not entered."""
    return _walk(_makers(values, done), lambda item: sources(item, done))


def used_from(outer: set[Value], results: Sequence[Value]) -> list[Value]:
    """Those of the `outer` values that the results are computed from."""
    used = list(results)
    for item in in_order(results, outer):
        used += item.operands if isinstance(item, Node) else (*item.inputs, *item.captured)
    return [value for value in dict.fromkeys(used) if value in outer]


def everything(values: Iterable[Value], stop: Callable[[Item], bool] = lambda _: False) -> Iterator[Item]:
    """All that the values need, within regions too, not looking past what is to `stop`."""

    def earlier(item: Item) -> list[Item]:
        regions = item.regions if isinstance(item, Statement) else ()
        inner = _makers((y for region in regions for y in region.results), ())
        return [each for each in sources(item) + inner if not stop(each)]

    return iter(_walk([item for item in _makers(values, ()) if not stop(item)], earlier))


def name_items(values: Iterable[Value], name: str, kind: str) -> None:
    """Gives the user's names to the nodes and statements behind `values` that have none yet."""
    for item in everything(values, lambda item: bool(item.origin)):
        if isinstance(item, Node):
            item.origin, item.kind = (name,), kind
        else:
            item.origin = name


def where_it_branches(graph: Graph) -> str:
    """For the end of an error: the first node that became a statement."""
    statements = (item for item in everything(graph.outputs) if isinstance(item, Statement) and item.origin)
    return next((f" (node {item.origin!r})" for item in statements), "")


def require_straight(graph: Graph, user: str) -> None:
    if not is_straight(graph):
        where = where_it_branches(graph)
        raise Error(f"{user} can't have control flow, sequences, optionals or sizes that depend on data{where}")


def is_straight(graph: Graph) -> bool:
    """Whether it is only operators on tensors, whose shapes all follow from the inputs' shapes."""
    values = (*graph.inputs, *graph.outputs, *graph.users)
    found = (isinstance(symbol, Found) for node in graph.nodes for symbol in node.symbols)
    return not any(isinstance(value, Opaque) for value in values) and not any(found)
