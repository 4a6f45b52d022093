"""How much work a group stands for, by its operators' definitions."""

from __future__ import annotations

from tilewright import ops
from tilewright.graph import Node
from tilewright.graph.fusion import Group
from tilewright.ir import Dim, as_dim
from tilewright.ir.shapes import product
from tilewright.ops.recurrent import recur


def flops(group: Group) -> Dim:
    """Two for each term of a contraction, and one for each element of anything else that computes."""
    return as_dim(sum(map(_node_flops, group.nodes)))


def _node_flops(node: Node) -> Dim:
    results, shapes = product(node.output.shape), [x.shape for x in node.operands]
    if node.op is ops.matmul:
        return 2 * results * shapes[0][-1]
    if node.op is ops.conv:
        return 2 * results * product(shapes[1][1:])
    if node.op is ops.conv_transpose:
        return 2 * product(shapes[0]) * product(shapes[1][1:])
    if node.op is recur:
        return 2 * results * shapes[1][1]
    if node.op is ops.attention:
        return 2 * product(node.output.shape[:-1]) * shapes[1][-1] * (shapes[1][-2] + shapes[2][-1])
    if node.op.kind is ops.Kind.HEAVY and shapes:
        return product(shapes[0])
    return results if node.op.kind is ops.Kind.ELEMENTWISE else 0


def bytes_moved(group: Group) -> Dim:
    """Of the results and the inputs. Where a group only picks from an input, it counts for no more than the results."""
    written = sum(product([*y.shape, y.dtype.bytes]) for y in group.outputs)
    picked = {node.operands[0] for node in group.nodes if node.op in (ops.take, ops.take_along_axis, ops.gather_nd)}
    return as_dim(written + sum(written if x in picked else product([*x.shape, x.dtype.bytes]) for x in group.inputs))
