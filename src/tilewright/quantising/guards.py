"""A byte has no code for NaN or infinity, so a quantised model refuses inputs that would bring one to a layer."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy as np

from tilewright import ops
from tilewright.graph import Graph, Value, effects
from tilewright.graph.nodes import producers
from tilewright.graph.state import OwnState
from tilewright.ops.properties import Magnitude
from tilewright.quantising.probe import Arrays

_TAKE_MASKS = (ops.softmax, ops.exp, ops.attention)


def input_checks(
    graph: Graph, activations: Sequence[Value], feeds: Sequence[Arrays], state: Collection[str]
) -> list[Value]:
    """For `effects.after`. State is left out: the model makes it, and reading all of a cache at each run is slow."""

    def absorbs_infinity(value: Value) -> bool:
        node = value.node
        return node is not None and (node.op in _TAKE_MASKS or node.op.properties.magnitude is Magnitude.BOUNDED)

    def sources(stop_at_masks: bool) -> set[Value]:
        nodes = producers(activations, lambda x: x.is_constant or (stop_at_masks and absorbs_infinity(x)))
        return {*activations, *(x for node in nodes for x in node.operands)}

    reaching, direct, checks = sources(False), sources(True), []
    for x in graph.inputs:
        if x in reaching and x.dtype.is_float and x.name not in state and not isinstance(x, OwnState):
            peak = ops.reduce_max(ops.absolute(ops.cast(x, dtype="float32")))
            if x in direct and all(np.isfinite(feed[x.name]).all() for feed in feeds):
                holds, what = ops.less(peak, math.inf), "a NaN or an infinity"
            else:
                holds, what = ops.less_equal(peak, math.inf), "a NaN"
            checks += effects.check(holds, f"input {x.name!r} holds {what}, which a quantised model can't take")
    return checks
