"""How much work a group stands for, by its operators' definitions."""

from __future__ import annotations

from tilewright.graph import Node
from tilewright.graph.fusion import Group
from tilewright.ir import Dim, as_dim
from tilewright.ir.shapes import product
from tilewright.ops import Kind


def flops(group: Group) -> Dim:
    """Two for each term of a contraction, and one for each element of anything else that computes."""
    return as_dim(sum(map(_node_flops, group.nodes)))


def _node_flops(node: Node) -> Dim:
    if node.op.properties.flops:
        return node.op.properties.flops(node)
    if node.op.properties.contraction:
        return product([2, *node.op.properties.contraction(node).terms])
    if node.op.kind is Kind.HEAVY and node.operands:
        return product(node.operands[0].shape)
    return product(node.output.shape) if node.op.kind is Kind.ELEMENTWISE else 0


def bytes_moved(group: Group) -> Dim:
    """Of the results and the inputs. Where a group only picks from an input, it counts for no more than the results."""
    written = sum(product([*y.shape, y.dtype.bytes]) for y in group.outputs)
    picked = {node.operands[0] for node in group.nodes if node.op.properties.gathers}
    return as_dim(written + sum(written if x in picked else product([*x.shape, x.dtype.bytes]) for x in group.inputs))
