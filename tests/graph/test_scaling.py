"""Compiling does work in proportion to the graph. Work is counted in calls, so that no clock is involved."""

import cProfile
import pstats

import numpy as np
import pytest

from nets import Net
from tilewright import ops
from tilewright.compiler.arena import Life, share_slots
from tilewright.frontends.onnx import import_onnx
from tilewright.graph import constant
from tilewright.graph.constants import constant_array
from tilewright.graph.fusion import fuse, separate_storage
from tilewright.graph.layout import Layout
from tilewright.graph.passes import optimise


def calls(work, *arguments):
    profile = cProfile.Profile()
    profile.runcall(work, *arguments)
    return pstats.Stats(profile).total_calls


def shape_chain(net, x, links):
    shape = net.Shape(x)
    for _ in range(links):
        shape = net.Abs(shape)
        x = net.Relu(net.Reshape(x, shape))
    return x


def factors(net, x, links):
    x = net.MatMul(x, net.random(4, 4))
    for _ in range(links):
        x = net.Add(net.Mul(x, -1.0), net.random(4))
    return x


def after_a_broadcast(net, x, links):
    x = net.Expand(x, [3, 1, 1])
    for _ in range(links):
        x = net.Neg(x)
    return x


def readers_of_one_join(net, x, links):
    joined = net.Concat(*(net.Softmax(x) for _ in range(links)), axis=1)
    return net.Sum(*(net.Softmax(joined) for _ in range(links)))


def rewrite_and_fuse(model):
    graph = separate_storage(optimise(import_onnx(model)))
    return fuse(graph), Layout(graph)


@pytest.mark.parametrize("form", [shape_chain, factors, after_a_broadcast, readers_of_one_join])
def test_four_times_the_nodes(form):
    def work(links):
        net = Net()
        return calls(rewrite_and_fuse, net.model(form(net, net.input("n", 4), links)))

    assert work(160) < 4.4 * work(40)


def test_a_chain_far_deeper_than_the_stack():
    net = Net()
    x = net.input("n", 6)
    for _ in range(600):
        x = net.Transpose(net.Reshape(x, [-1, 2, 3]), perm=[0, 2, 1])
    groups, _ = rewrite_and_fuse(net.model(net.MatMul(x, net.random(2, 4))))
    assert sum(node.op is ops.transpose for group in groups for node in group.nodes) == 600


def test_each_link_of_a_chain_of_large_constants():
    loads, chain = [], [constant(np.ones(5000, "float32"))]
    chain[0].load = lambda: loads.append(1) or np.ones(5000, "float32")
    for _ in range(48):
        chain.append(ops.negative(chain[-1]))
    assert [constant_array(link)[0] for link in chain[1:]] == [-1, 1] * 24
    assert len(loads) <= 32


def test_slots_when_many_are_free():
    def work(count):
        alive_together = [Life(n, 64, 0, 0) for n in range(count)]
        return calls(share_slots, alive_together + [Life(count + n, 64, 1, 1) for n in range(count)])

    assert work(400) < 4.4 * work(100)
