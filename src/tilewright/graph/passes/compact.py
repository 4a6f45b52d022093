"""Keeps large constants in their small form where kernels can read that, rather than folding them to a larger one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from tilewright import ops
from tilewright.dtype import BFLOAT16, FLOAT16, FLOAT32, DType
from tilewright.graph.constants import constant_array
from tilewright.graph.nodes import Graph, Node, Value, typical
from tilewright.graph.passes.matching import New
from tilewright.ops.rules import accumulator, normal_axis
from tilewright.ops.strips import from_strips, strip_matmul, to_strips

_LARGE = 1 << 16
"""A constant with fewer elements is folded, whatever it is made from."""
_MOST_STEPS = 8
_VIEWS = (ops.reshape, ops.transpose, ops.strided_view, ops.broadcast_to)


def is_fixed(value: Value) -> bool:
    return value.is_constant and not value.is_late


def narrow_form(value: Value, steps: int = _MOST_STEPS) -> Value | None:
    """The 16-bit constant with the same values, if this one was widened from such and then only moved."""
    node = value.node
    if node is None or not is_fixed(value) or value.dtype is not FLOAT32 or not steps:
        return None
    if node.op is ops.cast:
        source = node.operands[0]
        return source if source.dtype in (FLOAT16, BFLOAT16) else narrow_form(source, steps - 1)
    if node.op not in (*_VIEWS, ops.concatenate):
        return None
    parts = [part for x in node.operands if (part := narrow_form(x, steps - 1))]
    are_alike = len(parts) == len(node.operands) and len({part.dtype for part in parts}) == 1
    return node.op(*parts, **node.attrs) if are_alike else None


def narrow_weights(graph: Graph) -> Graph:
    """Products take 16-bit weights as they are, and widen them where they are read."""

    def rule(node: Node, new: New) -> Value | None:
        if node.op is not ops.matmul or not node.output.dtype is node.operands[0].dtype is FLOAT32:
            return None
        weights = narrow_form(node.operands[1])
        return weights and ops.matmul(new(node.operands[0]), weights, out_dtype=FLOAT32)

    return graph.rewrite(rule)


def unfold_expansions(graph: Graph) -> Graph:
    """Lookups and elementwise nodes compute a constant that is widened or broadcast where they read it."""
    twins: dict[Value, Value] = {}

    def rule(node: Node, new: New) -> tuple[Value, ...] | None:
        if not (node.op.properties.gathers or node.op.kind is ops.Kind.ELEMENTWISE):
            return None
        for x in node.operands:
            if is_fixed(x) and _count(x) >= _LARGE and x not in twins:
                twin, nbytes = _unfolded(narrow_and_widened(x))
                twins[x] = twin if 2 * nbytes <= _bytes(x) else x
        if all(twins.get(x, x) is x for x in node.operands):
            return None
        return Node(node.op, [x and twins.get(x, new(x)) for x in node.inputs], node.attrs).outputs

    def narrow_and_widened(x: Value) -> Value:
        narrow = narrow_form(x)
        return x if narrow is None else ops.cast(narrow, dtype=x.dtype)

    return graph.rewrite(rule)


def _unfolded(value: Value, steps: int = _MOST_STEPS) -> tuple[Value, int]:
    """The value as one that kernels compute, if that takes fewer bytes of constants, and how many it takes."""
    node = value.node
    if node and steps and (node.op in _VIEWS or node.op.properties.widens(node)):
        operands, sizes = zip(*(_unfolded(x, steps - 1) for x in node.operands), strict=True)
        if sum(sizes) < _bytes(value):
            return _at_run_time(node.op(*operands, **node.attrs)), sum(sizes)
    return value, _bytes(value)


def _at_run_time(value: Value) -> Value:
    """It still counts as a constant when layouts are chosen."""
    assert value.node is not None
    value.is_constant, value.node.is_constant = False, True
    return value


def _count(value: Value) -> int:
    return math.prod(map(typical, value.shape))


def _bytes(value: Value) -> int:
    return _count(value) * value.dtype.bytes


def embedding_tables(graph: Graph) -> list[Value]:
    """The large ones, of floats of at most 32 bits."""
    tables = dict.fromkeys(node.operands[0] for node in graph.nodes if is_lookup(node))
    return [table for table in tables if _count(table) >= _LARGE and table.dtype in (FLOAT32, FLOAT16, BFLOAT16)]


def tied_table(node: Node, tables: Sequence[Value]) -> Value | None:
    """The one of these tables by whose transpose the node multiplies."""
    if node.op is not ops.matmul or not is_fixed(node.operands[1]):
        return None
    return next((table for table in tables if _is_transpose(node.operands[1], table)), None)


def is_lookup(node: Node) -> bool:
    """Whether it takes rows of a constant matrix."""
    if node.op is not ops.take or not is_fixed(node.operands[0]):
        return False
    return node.operands[0].ndim == 2 and normal_axis(node.attrs.get("axis", 0), 2) == 0


def _is_transpose(weights: Value, table: Value) -> bool:
    if weights.shape != table.shape[::-1]:
        return False
    weights, table = narrow_form(weights) or weights, narrow_form(table) or table
    (source, casts, is_flipped), (table_source, table_casts, table_is_flipped) = (
        matrix_origin(weights),
        matrix_origin(table),
    )
    if source is table_source:
        return casts == table_casts and is_flipped != table_is_flipped
    # Exporters write a tied matrix twice.
    bits = f"uint{table.dtype.bits}"
    return weights.dtype is table.dtype and np.array_equal(
        constant_array(weights).view(bits).T, constant_array(table).view(bits)
    )


def matrix_origin(matrix: Value) -> tuple[Value, list[DType], bool]:
    """What a matrix is made from, the types that it is cast to on the way, and whether it is transposed."""
    casts, is_flipped = [], False
    while (node := matrix.node) and node.op in (ops.cast, ops.transpose):
        if node.op is ops.transpose:
            is_flipped ^= normal_axis(node.attrs["axes"][0], 2) == 1
        elif matrix.dtype is not node.operands[0].dtype:
            casts.append(matrix.dtype)
        matrix = node.operands[0]
    return matrix, casts, is_flipped


def share_tables(graph: Graph, lanes: int) -> Graph:
    """An embedding and the products tied to it read one copy of the table, in strips of so many `lanes`."""
    tables = [table for table in embedding_tables(graph) if typical(table.shape[0]) >= lanes]
    products = [node for node in graph.nodes if accumulator(node.output.dtype) is FLOAT32]
    tied = {node: table for node in products if (table := tied_table(node, tables))}
    strips = {table: to_strips(narrow_form(table) or table, lanes=lanes) for table in tied.values()}

    def rule(node: Node, new: New) -> Value | None:
        if node in tied:
            x, table = new(node.operands[0]), tied[node]
            return strip_matmul(x, strips[table], columns=table.shape[0], out_dtype=node.output.dtype)
        if not is_lookup(node) or (table := node.operands[0]) not in strips:
            return None
        rows = ops.take(_at_run_time(from_strips(strips[table], rows=table.shape[0])), new(node.operands[1]))
        return rows if rows.dtype is table.dtype else ops.cast(rows, dtype=table.dtype)

    return graph.rewrite(rule)


def read_tables_in_place(graph: Graph, may_pack: Callable[[Node], bool]) -> Graph:
    """For GPUs. A product that is tied to an embedding reads that table as it would an input, unless it `may_pack`."""
    tables = embedding_tables(graph)

    def rule(node: Node, new: New) -> Value | None:
        if (table := tied_table(node, tables)) is None:
            return None
        stored = table if table.dtype is node.operands[1].dtype else narrow_form(table)
        if stored is None:
            return None
        weights = ops.transpose(stored, axes=(1, 0))
        return ops.matmul(new(node.operands[0]), weights if may_pack(node) else _at_run_time(weights), **node.attrs)

    return graph.rewrite(rule)
