"""What is known of a value before the model runs: its elements, as numbers or in terms of the symbolic sizes."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tilewright import ops
from tilewright.errors import Error
from tilewright.graph.nodes import Graph, Node, Symbol, Value, producers, typical
from tilewright.graph.shortcuts import SHORTCUTS
from tilewright.ir import Const, Expr, Var, const, select, simplify, substitute
from tilewright.ir.expr import Call
from tilewright.ir.intrinsics import CHECKED_INDEX
from tilewright.ir.shapes import is_empty, is_static
from tilewright.ir.traverse import rewriter
from tilewright.ops import Kind
from tilewright.runtime import memory
from tilewright.runtime.cpu import available_cores
from tilewright.te import Tensor
from tilewright.te.evaluate import Deferred, can_defer, evaluate_tensors
from tilewright.te.inline import inliner
from tilewright.te.reduction import Reduce

_SMALL = 4096
"""Constants up to this many elements are kept once computed."""
_LONGEST_RECIPE = 32
"""So is a larger one that takes this many steps, lest each link of a long chain be computed from its start."""
_MOST_SIZES = 64
_SPARSE = 16
"""An element that is computed alone costs up to so many that are computed together."""
_MOST_THREADS = 4
_LEAST_SHARES = 12
"""A constant with more than one such share of all bytes is computed alone, to keep the peak of memory down."""

_uniform: WeakKeyDictionary[Value, Any] = WeakKeyDictionary()
_symbolic: WeakKeyDictionary[Value, dict[tuple[int, ...], Expr] | None] = WeakKeyDictionary()


def evaluate_node(
    node: Node,
    arrays: Mapping[Value, np.ndarray | Deferred],
    sizes: Mapping[Var, int] | None = None,
    *,
    shortcuts: bool = False,
) -> Any:
    """The node's results with NumPy: by its definition, or if that is allowed, by its shortcut."""
    shortcuts = shortcuts and all(map(_count, (*node.operands, *node.outputs)))
    try:
        if shortcuts and node.op is ops.reshape and isinstance(array := arrays[node.operands[0]], np.ndarray):
            return [array.reshape(tuple(map(typical, node.output.shape)))]
        if shortcuts and node.op in SHORTCUTS:
            with np.errstate(all="ignore"):
                return [SHORTCUTS[node.op](*(arrays[x] for x in node.operands), **node.attrs)]
        return evaluate_tensors(node.definition.outputs, _by_tensor(node, arrays), sizes)
    except Error as error:
        raise Error(f"{error} (at {', '.join(map(repr, node.origin or [node.op.name]))})") from None


def _by_tensor(node: Node, arrays: Mapping[Value, np.ndarray | Deferred]) -> dict[Tensor, np.ndarray | Deferred]:
    return {tensor: arrays[x] for tensor, x in zip(node.definition.inputs, node.inputs, strict=True) if tensor and x}


def _seldom_read(recipe: Sequence[Node], result: Value) -> set[Node]:
    """The nodes of whose many elements the result needs so few that it is cheaper to compute only those."""
    reads: Counter[Value] = Counter({result: _count(result)})
    depths: Counter[Value] = Counter()
    found = set()
    for node in reversed(recipe):
        y, is_cheap = node.output, node.op.kind is not Kind.HEAVY and len(node.outputs) == 1
        is_sparse = _count(y) > max(_SMALL, _SPARSE * reads[y]) and depths[y] < _LONGEST_RECIPE
        if is_cheap and is_sparse and can_defer(node.definition.outputs[0], node.definition.inputs):
            found.add(node)
        for x in node.operands:
            reads[x] += reads[y] if node in found else _count(y) if is_cheap else _count(x)
            depths[x] = max(depths[x], depths[y] + 1 if node in found else 0)
    return found


def _count(value: Value) -> int:
    return math.prod(map(typical, value.shape))


def constant_array(value: Value) -> np.ndarray:
    """The elements of a constant. The array may be a read-only view."""
    assert value.is_constant and not value.is_late
    arrays: dict[Value, np.ndarray] = {}
    steps: dict[Value, int] = {}

    def keep(result: Value, array: np.ndarray) -> None:
        arrays[result] = array
        steps[result] = 1 + max((steps.get(x, 0) for x in result.node.operands), default=0) if result.node else 0
        if result.known is None and (array.size <= _SMALL or steps[result] >= _LONGEST_RECIPE):
            result.known = np.array(array)
        if result.known is not None:
            steps[result] = 0

    def fetch(source: Value) -> np.ndarray:
        if source not in arrays:
            keep(source, source.known if source.known is not None or source.load is None else source.load())  # type: ignore[arg-type]
        return arrays[source]

    recipe = producers([value], lambda x: x.known is not None)
    seldom_read = _seldom_read(recipe, value)
    deferred: dict[Value, Deferred] = {}
    for node in recipe:
        operands = {x: deferred[x] if x in deferred else fetch(x) for x in node.operands}
        if node in seldom_read:
            deferred[node.output] = Deferred(node.definition.outputs[0], _by_tensor(node, operands))
            continue
        results = evaluate_node(node, operands, shortcuts=True)
        for result, array in zip(node.outputs, results, strict=True):
            keep(result, array)
    return fetch(value)


def fill_constants(places: Mapping[Value, np.ndarray]) -> Iterator[int]:
    """Computes each constant straight into its place, so that weights are never held twice. Yields the bytes of each.

    The largest go first, while there is still most room for their temporaries. The small ones share the cores.
    """

    def fill(value: Value) -> int:
        place = places[value]
        np.copyto(place, constant_array(value))
        memory.return_freed(place.nbytes)
        return place.nbytes

    total = sum(place.nbytes for place in places.values())
    ordered = sorted(places, key=lambda value: -places[value].nbytes)
    large = [value for value in ordered if places[value].nbytes > total // _LEAST_SHARES]
    yield from map(fill, large)
    # A tiny one may be a statistic of a whole weight, so those go early too.
    shared = sorted(ordered[len(large) :], key=lambda value: places[value].size > _SMALL)
    pool = ThreadPoolExecutor(min(available_cores(), _MOST_THREADS))
    try:
        yield from pool.map(fill, shared)
    finally:
        pool.shutdown(cancel_futures=True)


def uniform_value(value: Value) -> Any:
    """The one number that fills a small constant, or None."""
    if not value.is_constant or value.is_late:
        return None
    if value not in _uniform:
        number = None
        if 0 < _count(value) <= _SMALL * 64:
            array = constant_array(value)
            first = array[(0,) * array.ndim]
            number = first.item() if array.size == 1 or bool((array == first).all()) else None
        _uniform[value] = number
    return _uniform[value]


def scalar_value(value: Value | None) -> Any:
    """The number in a constant of one element, or None."""
    return uniform_value(value) if value and value.is_constant and all(size == 1 for size in value.shape) else None


def elements(value: Value) -> list[Any] | None:
    """A small value's elements in row-major order, as numbers or expressions of symbols. None if they need data.

    This is how chains such as Shape, Gather, Concat, Reshape are resolved: by their operators' own definitions.
    """
    if is_empty(value.shape):
        return []
    if value.is_constant:
        return constant_array(value).reshape(-1).tolist()
    for node in producers([value], lambda x: x.is_constant or x in _symbolic or not _is_short(x)):
        known = {x: found for x in node.operands if (found := _known_elements(x)) is not None}
        if all(x in known for x in node.operands) and all(map(_is_short, node.outputs)):
            _symbolic.update(zip(node.outputs, _symbolic_results(node, known), strict=True))
        else:
            _symbolic.update(dict.fromkeys(node.outputs))
    found = _symbolic.get(value)
    if found is None or any(not isinstance(var, Symbol) for e in found.values() for var in e.free_vars):
        return None
    return [element.value if isinstance(element, Const) else element for element in found.values()]


def _known_elements(value: Value) -> dict[tuple[int, ...], Expr] | None:
    if value.is_constant and not value.is_late and _is_short(value):
        return {at: const(number.item(), value.dtype) for at, number in np.ndenumerate(constant_array(value))}
    return _symbolic.get(value)


def _is_short(value: Value) -> bool:
    return is_static(value.shape) and _count(value) <= _MOST_SIZES


def _symbolic_results(
    node: Node, known: Mapping[Value, Mapping[tuple[int, ...], Expr]]
) -> list[dict[tuple[int, ...], Expr]]:
    operands = {tensor: known[x] for tensor, x in zip(node.definition.inputs, node.inputs, strict=True) if x}

    def read(tensor: Tensor, indices: Sequence[Expr]) -> Expr | None:
        if tensor not in operands:
            return None
        result = const(0, tensor.dtype)
        for at, element in operands[tensor].items():
            chosen = const(True)
            for index, position in zip(indices, at, strict=True):
                chosen = chosen & index.equal(position)
            result = select(chosen, element, result)
        return result

    inline, settle = inliner(read), rewriter(_settle)
    return [
        {at: simplify(settle(inline(tensor[at]))) for at in np.ndindex(*map(typical, tensor.shape))}
        for tensor in node.definition.outputs
    ]


def _settle(node: Expr) -> Expr:
    """Writes out reductions and checks indices, now that their ranges are numbers."""
    if isinstance(node, Call) and node.intrinsic is CHECKED_INDEX and isinstance(node.operands[0], Const):
        if not 0 <= node.operands[0].value < typical(node.operands[1]):
            raise Error(f"index {node.operands[0].value} is out of range for {node.operands[1]} elements")
        return node.operands[0]
    if not isinstance(node, Reduce) or any(var.free_vars for pair in node.ranges for var in pair):
        return node
    running = list(node.reducer.identity)
    for point in itertools.product(*(range(typical(begin), typical(begin + size)) for begin, size in node.ranges)):
        condition, *sources = (
            substitute(x, dict(zip(node.axes, point, strict=True))) for x in (node.condition, *node.sources)
        )
        combined = node.reducer.combine(running, sources)
        running = [select(condition, new, old) for new, old in zip(combined, running, strict=True)]
    return running[node.value_index]


def evaluate_graph(graph: Graph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The outputs by the operators' definitions alone: a slow reference for everything that comes after them."""
    arrays = dict(zip(graph.inputs, inputs, strict=True))
    sizes = {
        symbol: size
        for value, array in arrays.items()
        for symbol, size in zip(value.shape, array.shape, strict=True)
        if isinstance(symbol, Var)
    }
    for node in graph.nodes:
        operands = {x: constant_array(x) if x.is_constant else arrays[x] for x in node.operands}
        arrays.update(zip(node.outputs, evaluate_node(node, operands, sizes), strict=True))
    return [constant_array(y) if y.is_constant else arrays[y] for y in graph.outputs]
