"""Whether what lies between a GPU's quantised layers can be float16, as attention on tensor cores needs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilewright import ops
from tilewright.dtype import FLOAT16, FLOAT32
from tilewright.graph import Graph
from tilewright.graph.passes import optimise
from tilewright.graph.passes.precision import lower_precision
from tilewright.quantising.probe import Arrays, Probe

_LEAST, _MOST = 2.0**-8, 2.0**12
"""For a tensor's largest magnitude. Other inputs may reach 16 times as far, and small elements keep some digits."""


def fits_float16(graph: Graph, feeds: Sequence[Arrays], threads: int) -> bool:
    """Of a quantised graph: whether each value that would be narrowed is well within the range on all the feeds."""
    lowered = lower_precision(optimise(graph), FLOAT16)
    casts = (node for node in lowered.nodes if node.op is ops.cast and node.output.dtype is FLOAT16)
    narrowed = [x for node in casts for x in node.operands if x.dtype is FLOAT32 and not x.is_constant]
    if not narrowed:
        return True
    # The zero is for a tensor with no elements.
    flat = (ops.pad(ops.reshape(ops.absolute(x), shape=(-1,)), widths=((0, 1),)) for x in narrowed)
    probe = Probe(lowered, [ops.reduce_max(x) for x in flat], threads)
    peaks = np.max([probe.run(feed) for feed in feeds], axis=0)
    return bool(((peaks == 0) | ((peaks >= _LEAST) & (peaks <= _MOST))).all())
