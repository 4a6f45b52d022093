"""Rules whose course or sizes depend on data, so that the model runs in several parts."""

import numpy as np
from onnx import helper

from random_graphs.bounded import each, exact, moved, require
from random_graphs.graph import element_type, is_static


def subgraph(nodes, inputs, outputs):
    """Each input and output is a name with its type."""
    declared = [[helper.make_tensor_value_info(n, element_type(t), None) for n, t in x] for x in (inputs, outputs)]
    return helper.make_graph([helper.make_node(*node) for node in nodes], "inner", *declared)


def branch(g, x):
    require(x.is_float)

    def taken(operator):
        result = g.name("branch")
        return subgraph([(operator, [x.name], [result])], [], [(result, x.dtype)])

    def meaning(condition, a):
        return each(np.abs if condition.value else np.negative, a)

    condition = g.source((), "bool", weight=0.2)
    return g.If(condition, captured=[x], meaning=meaning, then_branch=taken("Abs"), else_branch=taken("Neg"))


def loop(g, x):
    require(x.dtype != "bool")
    turn, going, old, new, still = (g.name("loop") for _ in range(5))
    step, count = g.operand(x.shape[-1:], x.dtype), g.source((), "int64", lambda _: g.pick(0, 1, 2, 3), weight=0.3)
    nodes = [("Add", [old, step.name], [new]), ("Identity", [going], [still])]
    body = subgraph(nodes, [(turn, "int64"), (going, "bool"), (old, x.dtype)], [(still, "bool"), (new, x.dtype)])

    def meaning(count, a, step):
        return sum([step] * int(count.value), a)

    return g.Loop(count, None, x, captured=[step], meaning=meaning, body=body)


def compress(g, x):
    axis = g.axis(x)
    keep = g.source([x.shape[axis]], "bool", weight=0)
    y = g.Compress(x, keep, meaning=lambda a, keep: moved(lambda v: v.compress(keep.value, axis), a), axis=axis)
    require(not is_static(y.shape[axis]))  # or later rules would take it for a known size
    return y


def nonzero(g, x):
    require(x.rank and not x.is_float)
    y = g.NonZero(x, meaning=lambda a: exact(np.array(a.value.nonzero(), "int64")))
    require(not is_static(y.shape[1]))
    return y


RULES = {branch: 0.5, loop: 0.5, compress: 0.5, nonzero: 0.5}
