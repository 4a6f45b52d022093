"""Reverse-mode differentiation of a graph. A gradient is made of ordinary nodes, so it is fused and compiled like any.

A node's gradient comes from its tensor expression (`te/autodiff`), unless its operator has a rule of its own.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.graph.dependence import everything
from tilewright.graph.formulas import Formula
from tilewright.graph.nodes import Definition, Node, Value, constant
from tilewright.ir.shapes import format_shape, same_shape
from tilewright.ops.pointwise import elementwise
from tilewright.ops.properties import Properties, always
from tilewright.ops.rules import accumulator
from tilewright.te.autodiff import ScatterAdd, pull_back
from tilewright.te.tensor import ComputeOp, Operation, Tensor, operations, placeholder

stop_gradient = elementwise(lambda x: x, "stop_gradient", Properties(is_identity=always))
"""Its operand, as a constant for `gradients`."""


def gradients(
    outputs: Sequence[Value],
    cotangents: Sequence[Value],
    inputs: Sequence[Value],
    known: Mapping[Value, Value] = MappingProxyType({}),
) -> list[Value]:
    """For each input, the gradient of the sum of all elements of `output * cotangent`. Only floats have any but zeros.

    `known` gives values that equal some of the graph's, for the gradient to read in their place.
    """
    active = {x for x in inputs if x.dtype.is_float}
    items = []
    for item in everything(outputs):
        if isinstance(item, Node):
            used = list(item.operands)
        else:
            used = [*item.inputs, *item.captured, *(y for region in item.regions for y in region.results)]
        if not active.isdisjoint(used) and not (isinstance(item, Node) and item.op is stop_gradient):
            items.append(item)
            active.update(y for y in item.outputs if y.dtype.is_float)
    terms: defaultdict[Value, list[Value]] = defaultdict(list)
    for y, g in zip(outputs, cotangents, strict=True):
        if y in active:
            terms[y].append(_fitted(g, y))

    def total(value: Value) -> Value | None:
        terms[value] = [_sum(terms[value])] if len(terms[value]) > 1 else terms[value]
        return terms[value][0] if terms[value] else None

    for item in reversed(items):
        given = tuple(map(total, item.outputs))
        if not any(given):
            continue
        if not isinstance(item, Node):
            raise Error(f"can't differentiate through a {item.kind}" + f" (at {item.origin!r})" * bool(item.origin))
        wanted = tuple(n for n, x in enumerate(item.inputs) if x in active)
        for x, term in _through(item, given, wanted, known):
            terms[x].append(_fitted(term, x))
    return [total(x) or ops.broadcast_to(constant(0, x.dtype), shape=x.shape) for x in inputs]


def _fitted(cotangent: Value, value: Value) -> Value:
    """With the very type and sizes of `value`. Symbolic sizes may be equal without being the same."""
    if not same_shape(cotangent.shape, value.shape):
        pairs = zip(cotangent.shape, value.shape, strict=False)
        if cotangent.ndim != value.ndim or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
            shapes = format_shape(cotangent.shape), format_shape(value.shape)
            raise Error("a gradient of shape {} doesn't fit a value of shape {}".format(*shapes))
        cotangent = ops.reshape(cotangent, shape=value.shape)
    return cotangent if cotangent.dtype is value.dtype else ops.cast(cotangent, dtype=value.dtype)


def _sum(terms: Sequence[Value]) -> Value:
    dtype = terms[0].dtype
    parts = [x if accumulator(dtype) is dtype else ops.cast(x, dtype=accumulator(dtype)) for x in terms]
    while len(parts) > 1:
        parts = [functools.reduce(ops.add, parts[n : n + 2]) for n in range(0, len(parts), 2)]
    return _fitted(parts[0], terms[0])


@dataclass(frozen=True)
class _Backward:
    operands: Sequence[Value]
    output: Value
    attrs: Mapping[str, Any]
    cotangent: Value


def _through(
    node: Node, cotangents: Sequence[Value | None], wanted: Sequence[int], known: Mapping[Value, Value]
) -> list[tuple[Value, Value]]:
    """Some of the operands at the positions `wanted`, each with a term of its gradient."""
    inputs, outputs = ([x and known.get(x, x) for x in values] for values in (node.inputs, node.outputs))
    found: dict[int, Value | None] = {}
    if node.op.properties.gradient and cotangents[0] and outputs[0]:
        call = _Backward([x for x in inputs if x], outputs[0], node.attrs, cotangents[0])
        found = {n: term for n in wanted if isinstance(term := node.op.properties.gradient(call, n), Value)}
    rest = tuple(n for n in wanted if n not in found)
    if rest:
        try:
            program = _derive(node.definition, tuple(map(bool, cotangents)), rest, node.op.properties.shares_ties)
        except Error as error:
            raise Error(f"{node.op.name} has no gradient: {error}") from None
        found.update(zip(rest, program.add_nodes([*inputs, *outputs, *cotangents]), strict=True))
    return [(x, term) for n, x in enumerate(node.inputs) if x and (term := found.get(n))]


class _Program:
    """The stages that compute `results` from `parameters`."""

    def __init__(self, parameters: Sequence[Tensor | None], results: Sequence[Tensor | None]) -> None:
        self._parameters, self._results = parameters, results
        needed = {y for y in results if y}
        self._steps: list[tuple[Operation, Formula | None]] = []
        for op in reversed(operations(y for y in results if y)):
            if any(y in needed and y not in parameters for y in op.outputs):
                self._steps.append((op, Formula(op) if isinstance(op, ComputeOp) else None))
                needed.update(op.input_tensors)

    def add_nodes(self, arguments: Sequence[Value | None]) -> list[Value | None]:
        values = {x: value for x, value in zip(self._parameters, arguments, strict=True) if x and value}
        for op, formula in reversed(self._steps):
            operands = [values[x] for x in op.input_tensors]
            if formula:
                values.update(zip(op.outputs, formula(*operands), strict=True))
            elif isinstance(op, ScatterAdd):
                zeros = ops.broadcast_to(constant(0, op.terms.dtype), shape=op.outputs[0].shape)
                values[op.outputs[0]] = ops.scatter_nd(zeros, *operands, combine="add")
            else:
                raise Error(f"a gradient can't compute '{op.name}' again")
        return [values[y] if y else None for y in self._results]


@functools.lru_cache(maxsize=1024)
def _derive(definition: Definition, reached: tuple[bool, ...], wanted: tuple[int, ...], shares_ties: bool) -> _Program:
    """Like nodes get the same formulas, and so share kernels."""
    seeds = [
        placeholder(y.shape, y.dtype, "g") if has else None for y, has in zip(definition.outputs, reached, strict=True)
    ]
    cotangents = {y: g for y, g in zip(definition.outputs, seeds, strict=True) if g}
    inputs = [x for n, x in enumerate(definition.inputs) if x and n in wanted]
    results = pull_back(cotangents, inputs, shares_ties=shares_ties, scatters=True)
    return _Program([*definition.inputs, *definition.outputs, *seeds], results)
