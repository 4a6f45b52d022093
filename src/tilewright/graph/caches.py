"""Appends to state in place, where it grows by concatenation up to a bound.

The state lies in memory that is laid out for the bound. Each concatenation that extends it is placed there, with its
first part already in position, so only the new part is written, and only beyond the current length.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright import ops
from tilewright.dtype import FLOAT32, DType
from tilewright.graph.layout import Cache, Order, Place, Prefix
from tilewright.graph.nodes import Graph, Node, Symbol, Value, typical
from tilewright.graph.passes.matching import New, made_by
from tilewright.graph.state import Tie, equalities
from tilewright.ir import Analyzer, Dim, Expr, Var, all_of, as_dim, as_index, equal, simplify, substitute
from tilewright.ir.shapes import Shape, is_one, same_size, size_vars
from tilewright.ops.rules import normal_axis, replaced
from tilewright.te.inline import element
from tilewright.te.tensor import ComputeOp, Read

Indices: TypeAlias = Sequence[Expr]
Locate: TypeAlias = Callable[[Indices], Indices]
"""From the indices of a part of the next state to those in the whole."""


@dataclass(frozen=True)
class _Join:
    """A concatenation along `axis` whose first part is a view of the state. Stacked keys and values have several."""

    node: Node
    axis: int
    parts: Sequence[Value]
    offset: Dim
    strides: tuple[Dim, ...]


def append_in_place(
    graph: Graph, ties: Sequence[Tie], bounds: Sequence[int], narrow: DType | None
) -> tuple[Graph, dict[Tie, Cache]]:
    """The tied output of each that can be is replaced by its concatenations, of which an unchanged state has none.

    A float32 cache is held as `narrow` if all its readers would narrow it.
    """
    if not ties:
        return graph, {}
    facts, outputs = _Facts(graph), dict(zip(graph.output_names, graph.outputs, strict=True))
    found: dict[Tie, Cache] = {}
    joins: dict[Tie, list[_Join]] = {}
    for tie in ties:
        x, y = tie.input, outputs[tie.output_name]
        capacity = _capacity(facts, x, y, bounds)
        if capacity is None:
            continue
        cache = Cache(x.name, x.dtype, x.shape, capacity, _memory_order(x.shape, capacity))
        if (own := [] if y is x else _joins(facts, x, cache, y, lambda indices: indices)) is not None:
            found[tie], joins[tie] = cache, own
    if not found:
        return graph, {}
    placed = _placed(graph, found, joins)
    narrowed = {
        tie: cache.retyped(narrow) for tie, cache in found.items() if narrow and _is_only_read_as(narrow, placed, cache)
    }
    if narrowed:
        found |= narrowed
        placed = _placed(graph, found, joins)
    return placed.rewrite(_group_heads), found


class _Facts:
    """What the Plan checks of its sizes before it runs. Each equation is solved for one symbol, if it can be."""

    def __init__(self, graph: Graph) -> None:
        self._solved: dict[Var, Expr] = {}
        conditions = [each.condition for each in graph.requires]
        for a, b in (pair for condition in conditions for pair in equalities(condition)):
            self._solve(self._reduced(as_index(a) - b))
        self._conditions = list(dict.fromkeys(map(self._reduced, conditions)))

    def _solve(self, zero: Expr) -> None:
        for var in size_vars([zero]):
            for solution in (simplify(var - zero), simplify(var + zero)):
                if var not in solution.free_vars:
                    self._solved = {other: substitute(old, {var: solution}) for other, old in self._solved.items()}
                    self._solved[var] = solution
                    return

    def _reduced(self, expr: Expr) -> Expr:
        return simplify(substitute(expr, self._solved))

    def are_equal(self, a: Dim, b: Dim) -> bool:
        return same_size(as_dim(self._reduced(as_index(a) - b)), 0)

    def is_at_most(self, size: Dim, bound: int) -> bool:
        analyzer, condition = Analyzer(), self._reduced(as_index(size) <= bound)
        with analyzer.assuming(all_of(*(each for each in self._conditions if each.free_vars & condition.free_vars))):
            return analyzer.prove(condition)


def _capacity(facts: _Facts, x: Value, y: Value, bounds: Sequence[int]) -> Shape | None:
    """The state's shape with the bound in place of the one size that changes, if it has such a size."""
    if y is x:
        return x.shape
    changing = [axis for axis in range(x.ndim) if not facts.are_equal(x.shape[axis], y.shape[axis])]
    if len(changing) != 1 or not isinstance(x.shape[changing[0]], Symbol):
        return None
    (axis,) = changing
    bound = next((bound for bound in sorted(bounds) if facts.is_at_most(y.shape[axis], bound)), None)
    return None if bound is None else replaced(x.shape, axis, bound)


def _memory_order(shape: Shape, capacity: Shape) -> Order:
    """Transposed keys are held like any others: kernels read each key as one run of memory."""
    order = tuple(range(len(shape)))
    is_transposed = len(shape) > 2 and not same_size(shape[-1], capacity[-1])
    return (*order[:-2], order[-1], order[-2]) if is_transposed else order


def _joins(facts: _Facts, x: Value, cache: Cache, part: Value, locate: Locate) -> list[_Join] | None:
    """Those that make up a part of the next state. None unless it begins with the same part of `x`."""
    node = made_by(part, ops.concatenate, ops.reshape, ops.transpose)
    if node is None:
        return None
    source = node.operands[0]
    if node.op is ops.reshape:
        return _joins(facts, x, cache, source, lambda i: locate(ops.reshape_indices(i, source.shape, part.shape)))
    if node.op is ops.transpose:
        return _joins(facts, x, cache, source, lambda i: locate([i[axis] for axis in node.attrs["axes"]]))
    if join := _as_join(facts, x, cache, node, locate):
        return [join]
    axis, start, joins = normal_axis(node.attrs["axis"], part.ndim), as_index(0), []
    for each in node.operands:
        inner = _joins(facts, x, cache, each, _shifted(locate, axis, start))
        if inner is None:
            return None
        joins += inner
        start = start + each.shape[axis]
    return joins


def _shifted(locate: Locate, axis: int, start: Expr) -> Locate:
    return lambda indices: locate(replaced(indices, axis, indices[axis] + start))


def _as_join(facts: _Facts, x: Value, cache: Cache, node: Node, locate: Locate) -> _Join | None:
    axis, parts = normal_axis(node.attrs["axis"], node.output.ndim), list(node.operands)
    while (inner := made_by(parts[0], ops.concatenate)) and normal_axis(inner.attrs["axis"], parts[0].ndim) == axis:
        parts[:1] = inner.operands
    growing = next(n for n in range(x.ndim) if not same_size(x.shape[n], cache.capacity[n]))
    analyzer, indices = _ranging_over(node.output.shape)
    located = locate(indices)
    if not (
        analyzer.prove(equal(located[growing], indices[axis]))
        and facts.are_equal(parts[0].shape[axis], x.shape[growing])
    ):
        return None

    old_analyzer, old_indices = _ranging_over(parts[0].shape)
    source, at = _source(parts[0], old_indices)
    if source is not x or not all(map(old_analyzer.prove, map(equal, at, locate(old_indices)))):
        return None

    def offset(indices: Iterable[Dim]) -> Expr:
        at = locate(list(map(as_index, indices)))
        return sum((index * stride for index, stride in zip(at, cache.strides, strict=True)), as_index(0))

    zeros = [0] * len(indices)
    steps = [offset(replaced(zeros, n, 1)) - offset(zeros) for n in range(len(indices))]
    linear = sum((index * step for index, step in zip(indices, steps, strict=True)), offset(zeros))
    if not analyzer.prove(equal(offset(indices), linear)):
        return None
    return _Join(node, axis, parts, as_dim(offset(zeros)), tuple(map(as_dim, steps)))


def _ranging_over(shape: Shape) -> tuple[Analyzer, list[Expr]]:
    analyzer, indices = Analyzer(), [Var(f"i{n}") for n in range(len(shape))]
    for index, size in zip(indices, shape, strict=True):
        analyzer.bind(index, size)
    return analyzer, [as_index(0) if is_one(size) else index for index, size in zip(indices, shape, strict=True)]


def _is_view(node: Node) -> bool:
    return node.op.kind is ops.Kind.MOVEMENT and len(node.operands) == 1 and node.op is not ops.concatenate


def _source(value: Value, indices: Indices) -> tuple[Value, Indices]:
    """The element that one is a copy of, back through reshapes, transposes, slices and broadcasts."""
    while value.node and _is_view(value.node):
        definition = value.node.definition
        tensor = definition.outputs[0]
        read = element(tensor, indices) if isinstance(tensor.op, ComputeOp) else None
        if not isinstance(read, Read) or read.tensor is not definition.inputs[0]:
            break
        value, indices = value.node.operands[0], read.operands
    return value, indices


def _placed(graph: Graph, found: Mapping[Tie, Cache], joins: Mapping[Tie, Sequence[_Join]]) -> Graph:
    caches: dict[Value, Value] = {tie.input: cache for tie, cache in found.items()}
    extending = {join.node: (found[tie], join) for tie in found for join in joins[tie]}

    def rule(node: Node, new: New) -> Value | Sequence[Value] | None:
        inputs = [x and caches.get(x, new(x)) for x in node.inputs]
        if node in extending:
            cache, join = extending[node]
            prefix = Prefix(join.parts[0].shape, Place(cache, join.offset, join.strides))
            added = [_converted(caches.get(part, new(part)), cache.dtype) for part in join.parts[1:]]
            return ops.concatenate(prefix, *added, axis=join.axis)
        if inputs == list(node.inputs):
            return None
        if node.op is ops.cast and inputs[0] and inputs[0].dtype is node.output.dtype:
            return inputs[0]
        return Node(node.op, inputs, node.attrs).outputs

    # Whatever stacked the concatenations is no longer needed.
    tied = {tie.output_name for tie in found}
    others = [(name, y) for name, y in zip(graph.output_names, graph.outputs, strict=True) if name not in tied]
    extended = [(tie.output_name, join.node.output) for tie in found for join in joins[tie]]
    others = [(name, ops.copy(y) if y.node in extending or y in caches else y) for name, y in others]
    inputs = [caches.get(x, x) for x in graph.inputs]
    return Graph(inputs, [*others, *extended], graph.requires).rewrite(rule)


def _converted(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else ops.cast(x, dtype=dtype)


def _cache_of(value: Value) -> Value | None:
    """The cache that a value is, as it was or as it is extended."""
    if isinstance(value, Cache):
        return value
    first = value.node.operands[0] if value.node and value.node.op is ops.concatenate else None
    return first.place.base if isinstance(first, Prefix) else None


def _is_only_read_as(narrow: DType, graph: Graph, cache: Cache) -> bool:
    pending: list[Value] = [cache, *(y for y in graph.outputs if _cache_of(y) is cache)]
    is_read = False
    while pending:
        for user in graph.users[pending.pop()]:
            if user.op is ops.cast and user.output.dtype is narrow:
                is_read = True
            elif _is_view(user) and user.output not in graph.outputs:
                pending.append(user.output)
            else:
                return False
    return is_read and cache.dtype is FLOAT32


def _group_heads(node: Node, new: New) -> Value | None:
    """Heads of queries that share cached keys and values get an axis of their own, along which those broadcast.

    Exporters repeat the keys for each head instead, and kernels would copy them, as they lie at no fixed step.
    """
    if node.op is not ops.attention or node.output.ndim < 3:
        return None
    heads, shared = node.output.shape[-3], node.operands[1:3]
    if not all(x.ndim > 2 and same_size(x.shape[-3], heads) for x in shared):
        return None
    factors = [n for n in range(typical(heads), 1, -1) if same_size(as_dim(heads % n), 0)]
    repeats = next((n for n in factors if all(_repeats_cached_heads(x, n) for x in shared)), None)
    if repeats is None:
        return None

    def grouped(x: Value) -> Value:
        if x.ndim < 3:
            return x
        parts = (1, 1) if is_one(x.shape[-3]) else (as_dim(heads // repeats), repeats)
        return ops.reshape(x, shape=(*x.shape[:-3], *parts, *x.shape[-2:]))

    queries, *others = (x and grouped(new(x)) for x in node.inputs)
    keys, values = (ops.strided_view(x, axis=x.ndim - 3, start=0, size=1) for x in others[:2] if x)
    return ops.reshape(ops.attention(queries, keys, values, *others[2:], **node.attrs), shape=node.output.shape)


def _repeats_cached_heads(x: Value, repeats: int) -> bool:
    analyzer, (*batch, group, member, row, column) = _ranging_over(
        (*x.shape[:-3], as_dim(x.shape[-3] // repeats), repeats, *x.shape[-2:])
    )
    source, at = _source(x, [*batch, group * repeats + member, row, column])
    return _cache_of(source) is not None and all(
        member.free_vars.isdisjoint(analyzer.simplify(i).free_vars) for i in at
    )
