"""Poses a group of the graph as a problem for the families, hiding its other nodes behind reads and stores."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence

from tilewright.graph import Node, Value
from tilewright.graph.constants import scalar_value
from tilewright.graph.fusion import Group
from tilewright.graph.layout import Layout
from tilewright.ir import Buffer, Builder, Expr, const
from tilewright.kernels.fused import Fused, Result
from tilewright.kernels.operand import Operand, inline
from tilewright.kernels.recorder import Parameter
from tilewright.kernels.transposed import may_need_repairs


def group_key(group: Group, layout: Layout) -> Hashable:
    """All that a group's kernels depend on. It holds no name, so the layers of a model share their kernels."""
    numbers = {value: n for n, value in enumerate([*group.inputs, *(y for node in group.nodes for y in node.outputs)])}
    return (
        tuple((node.definition, *(numbers[x] for x in node.operands)) for node in group.nodes),
        tuple(numbers[node.output] for part in group.parts for node in (part.anchor, *part.epilogue)),
        tuple(
            (numbers[x], x.is_constant, x.is_late, repr(scalar_value(x)), layout.place(x).strides) for x in group.inputs
        ),
        tuple((numbers[y], layout.place(y).strides) for y in group.outputs),
        tuple(map(layout.order, group.anchor.outputs)),
        tuple(layout.place(value).alignment for value in group.inputs + group.outputs),
        may_need_repairs(group.anchor),
    )


def parameters_of(group: Group, layout: Layout) -> list[Parameter]:
    """The group's inputs, then its outputs."""
    parameters = []
    for slot, value in enumerate(group.inputs + group.outputs):
        name, place = f"{'x' if slot < len(group.inputs) else 'y'}{slot}", layout.place(value)
        parameters.append(Parameter(value, Buffer(name, value.dtype, value.shape, place.strides), place.alignment))
    return parameters


def pose(group: Group, layout: Layout, parameters: Sequence[Parameter]) -> Fused:
    return _Inliner(group, layout, {each.value: Operand.of(each.buffer) for each in parameters}).fused()


class _Inliner:
    """Computes a group's other nodes where its anchor reads and stores. `memory` has the values that are stored."""

    def __init__(self, group: Group, layout: Layout, memory: Mapping[Value, Operand]) -> None:
        self._group, self._layout, self._memory = group, layout, memory
        self._elements: dict[tuple[Hashable, ...], Expr] = {}

    def fused(self) -> Fused:
        anchor = self._group.anchor
        results = tuple(map(self._result, anchor.outputs))
        return Fused(anchor, self._inputs(anchor), results, self._lead if self._group.lead else None)

    def _lead(self, place: Operand) -> Fused:
        lead = self._group.lead
        assert lead is not None
        return _Inliner(lead, self._layout, {**self._memory, lead.outputs[0]: place}).fused()

    def _result(self, value: Value) -> Result:
        is_read = value in self._memory or any(value in node.operands for node in self._group.epilogue)
        is_wanted = len(self._group.anchor.outputs) == 1 or is_read
        memory = None if self._group.epilogue else self._memory.get(value)
        return Result(self._layout.order(value), functools.partial(self._store, value), is_wanted, memory)

    def _store(self, result: Value, b: Builder, indices: Sequence[Expr], element: Expr) -> None:
        at = {result: indices}
        known = {result: b.let(element.astype(result.dtype))}
        for node in self._group.epilogue:
            x, y = next((x for x in node.operands if x in known), None), node.output
            if x is None:  # it follows another of the anchor's results
                continue
            if move := node.op.properties.destination:
                at[y], known[y] = move(node, at[x]), known[x]
            else:
                operands = [_uniform(v, known[v]) if v in known else self._operand(v) for v in node.operands]
                at[y], known[y] = at[x], b.let(_define(node, 0, at[x], operands))
        for y in self._group.outputs:
            if y in known:
                b.store(self._memory[y][at[y]], known[y])

    def _inputs(self, node: Node) -> tuple[Operand | None, ...]:
        return tuple(None if x is None else self._operand(x) for x in node.inputs)

    def _operand(self, value: Value) -> Operand:
        return Operand(value.dtype, value.shape, lambda indices: self._read(value, indices), value)

    def _read(self, value: Value, indices: Sequence[Expr]) -> Expr:
        key = (value, *indices)
        if key not in self._elements:
            number = scalar_value(value)
            if number is not None:
                self._elements[key] = const(number, value.dtype)
            elif value in self._memory:
                self._elements[key] = self._memory[value][indices]
            else:
                assert value.node is not None
                self._elements[key] = _define(value.node, value.index, indices, self._inputs(value.node))
        return self._elements[key]


def _uniform(value: Value, element: Expr) -> Operand:
    return Operand(value.dtype, value.shape, lambda _: element)


def _define(node: Node, result: int, indices: Sequence[Expr], operands: Sequence[Operand | None]) -> Expr:
    return inline(node.definition.outputs[result], dict(zip(node.definition.inputs, operands, strict=True)), indices)
