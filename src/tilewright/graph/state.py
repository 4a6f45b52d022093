"""State: inputs that outputs replace at each run of a session. Checks the ties, and the bounds of sizes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewright import ops
from tilewright.errors import Error
from tilewright.graph import effects
from tilewright.graph.broadcasting import members_of
from tilewright.graph.dependence import everything
from tilewright.graph.measuring import comes_from_data
from tilewright.graph.nodes import Graph, Node, Symbol, Value, typical
from tilewright.graph.statements import is_tensor, type_of
from tilewright.ir import Dim, Expr, as_dim, as_index, equal, logical_not, prove
from tilewright.ir.expr import Binary
from tilewright.ir.shapes import Shape, format_shape, same_size, size_vars
from tilewright.te.tensor import Requirement


class OwnState(Value):
    """An input that is state by the model's own word, as is a buffer that a PyTorch module changes."""

    __slots__ = ("initial", "output_name")

    def __init__(self, name: str, shape: Shape, initial: Value) -> None:
        super().__init__(initial.dtype, shape, name)
        self.initial, self.output_name = initial, f"next {name}"


@dataclass(frozen=True)
class Tie:
    """An input, and the name of the output that replaces it."""

    input: Value
    output_name: str
    next_shape: Shape
    positions: tuple[int, int]
    """Among the model's inputs, and among its outputs."""
    start: Shape | None
    """The shape that it starts with, in the sizes of the inputs that are fed. None if only the user can say."""


def tie_state(
    graph: Graph, state: Sequence[tuple[str, str]], max_sizes: Sequence[tuple[str, int]]
) -> tuple[Graph, list[Tie]]:
    """The graph with the conditions that its state and its bounds add, and its ties in the order of its inputs."""
    bounds, names = bounds_of(graph, max_sizes), _tied_names(graph, state)
    if not bounds and not names:
        return graph, []
    outputs = dict(zip(graph.output_names, graph.outputs, strict=True))
    _refuse_large_buffers(graph, bounds)
    pairs = [(x, outputs[names[x.name]]) for x in graph.inputs if x.name in names]
    requires = [
        Requirement(symbol <= bound, f"max_sizes allows {symbol.name!r} to be at most {bound}")
        for symbol, bound in bounds.items()
    ]
    checked: dict[str, Value] = {}
    next_sizes: dict[Symbol, tuple[Dim, str]] = {}
    for x, y in pairs:
        conditions = list(_conditions(x, y, names[x.name], bounds, next_sizes))
        requires += [each for each in conditions if not comes_from_data(each.condition)]
        late = [effects.check(each.condition, each.message) for each in conditions if comes_from_data(each.condition)]
        checked[names[x.name]] = effects.after(y, [check for checks in late for check in checks])
    starts = _starting_sizes(graph, pairs)
    ties = []
    for x, y in pairs:
        positions = graph.inputs.index(x), graph.output_names.index(names[x.name])
        ties.append(Tie(x, names[x.name], y.shape, positions, _start(x, starts)))
    named = [(name, checked.get(name, y)) for name, y in zip(graph.output_names, graph.outputs, strict=True)]
    return Graph(graph.inputs, named, [*requires, *graph.requires]), ties


def bounds_of(graph: Graph, max_sizes: Sequence[tuple[str, int]]) -> dict[Symbol, int]:
    symbols = {size.name: size for x in graph.inputs for size in x.shape if isinstance(size, Symbol)}
    for name, _ in max_sizes:
        if name not in symbols:
            known = f"its inputs' open sizes are {_listed(symbols)}" if symbols else "its inputs have no open size"
            raise Error(f"max_sizes names {name!r}, which the model doesn't have: {known}")
    return {symbols[name]: bound for name, bound in max_sizes}


def _refuse_large_buffers(graph: Graph, bounds: Mapping[Symbol, int]) -> None:
    for x in (x for x in graph.inputs if isinstance(x, OwnState)):
        for size, first in zip(x.shape, x.initial.shape, strict=True):
            if isinstance(size, Symbol) and typical(first) > bounds.get(size, math.inf):
                raise Error(f"the buffer {x.name!r} has the shape {format_shape(x.initial.shape)}, beyond max_sizes")


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


def _tied_names(graph: Graph, state: Sequence[tuple[str, str]]) -> dict[str, str]:
    """The output for each input that is state."""
    names = {x.name: x.output_name for x in graph.inputs if isinstance(x, OwnState)}
    inputs = [x.name for x in graph.inputs]
    for name, output in state:
        if name not in inputs:
            is_swapped = name in graph.output_names and output in inputs
            hint = f"; write {{{output!r}: {name!r}}}" if is_swapped else ""
            raise Error(f"state names the input {name!r}, but the model's inputs are {_listed(inputs)}{hint}")
        if output not in graph.output_names:
            raise Error(f"state names the output {output!r}, but the model's outputs are {_listed(graph.output_names)}")
        if graph.output_names.count(output) > 1:
            raise Error(f"state names the output {output!r}, but the model has several of that name")
        if names.get(name, output) != output:
            raise Error(f"{name!r} is a buffer that the model changes, and so is state already")
        for other, taken in names.items():
            if taken == output and other != name:
                raise Error(f"state ties the output {output!r} to both {other!r} and {name!r}; it can replace only one")
        names[name] = output
    return names


def _conditions(
    x: Value, y: Value, output: str, bounds: Mapping[Symbol, int], next_sizes: dict[Symbol, tuple[Dim, str]]
) -> Iterator[Requirement]:
    """What must hold for `y` to be the next run's `x`. `next_sizes` gains each symbol's next value and its source."""
    misfit = f"the output {output!r}, {type_of(y)}, can't replace the state {x.name!r}, {type_of(x)}"
    if not (is_tensor(x) and is_tensor(y)):
        raise Error(f"{misfit}: state must be a tensor of a fixed rank")
    if x.dtype is not y.dtype:
        raise Error(f"{misfit}: their types differ")
    if x.ndim != y.ndim:
        raise Error(f"{misfit}: their ranks differ")
    for axis, (size, next_size) in enumerate(zip(x.shape, y.shape, strict=True)):
        wanted, reason = size, f"axis {axis} must stay {size} long"
        if isinstance(size, Symbol):
            wanted, source = next_sizes.setdefault(size, (next_size, output))
            reason = f"the size {size.name!r} must be the same as in the output {source!r}"
        fits = equal(as_index(next_size), as_index(wanted))
        if prove(logical_not(fits)):
            raise Error(f"{misfit}: {reason}")
        if not prove(fits):
            yield Requirement(fits, f"the output {output!r} can't replace the state {x.name!r}: {reason}")
        if isinstance(size, Symbol) and size in bounds and not same_size(size, next_size):
            message = f"the state {x.name!r} is full: max_sizes allows {size.name!r} to be at most {bounds[size]}"
            if prove(as_index(next_size) > bounds[size]):
                raise Error(f"{message}, but the output {output!r} has the shape {format_shape(y.shape)}")
            yield Requirement(as_index(next_size) <= bounds[size], message)


def _start(x: Value, starts: Mapping[Dim, Dim]) -> Shape | None:
    if isinstance(x, OwnState):
        return x.initial.shape
    if any(isinstance(size, Symbol) and size not in starts for size in x.shape):
        return None
    return tuple(starts[size] if isinstance(size, Symbol) else size for size in x.shape)


def _starting_sizes(graph: Graph, pairs: Sequence[tuple[Value, Value]]) -> dict[Dim, Dim]:
    """A size that grows starts at 0. One that must match a size that is fed, as a batch does, starts as that."""
    held = [x for x, _ in pairs]
    fed = set(size_vars(size for x in graph.inputs if x not in held for size in x.shape))
    following = {
        size: next_size
        for x, y in pairs
        for size, next_size in zip(x.shape, y.shape, strict=True)
        if isinstance(size, Symbol)
    }
    kept = {size for size, next_size in following.items() if any(same_size(size, m) for m in members_of(next_size))}
    starts: dict[Dim, Dim] = {}
    for size, next_size in following.items():
        if size in fed:
            starts[size] = size
        elif size not in kept and size in size_vars([next_size]):
            starts[size] = 0
    matches = list(_matching_sizes(graph)) if len(starts) < len(following) else []
    while True:
        found = {
            size: starts.get(other, other)
            for size, other in matches
            if size in following and size not in starts and (other in starts or fed.issuperset(size_vars([other])))
        }
        if not found:
            return dict.fromkeys(following.keys() - kept, 0) | starts
        starts |= found


def _matching_sizes(graph: Graph) -> Iterator[tuple[Dim, Dim]]:
    """Pairs that some node requires to be equal or broadcasts together, each in both orders."""
    nodes = [item for item in everything(graph.outputs) if isinstance(item, Node)]
    conditions = [each.condition for each in (*graph.requires, *(each for node in nodes for each in node.requires))]
    pairs = [pair for condition in conditions for pair in equalities(condition)]
    for node in nodes:
        if node.op is ops.stretch:
            pairs += zip(node.operands[0].shape, node.output.shape, strict=True)
    for first, second in pairs:
        members = [*members_of(first), *members_of(second)]
        yield from ((a, b) for a in members for b in members if isinstance(a, Symbol) and a is not b)


def equalities(condition: Expr) -> list[tuple[Dim, Dim]]:
    if isinstance(condition, Binary) and condition.op == "and":
        return equalities(condition.a) + equalities(condition.b)
    if isinstance(condition, Binary) and condition.op == "eq" and condition.a.dtype.is_integer:
        return [(as_dim(condition.a), as_dim(condition.b))]
    return []
