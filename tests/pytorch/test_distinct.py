"""Each distinct call of a program is decomposed once, and the program still means what eager does."""

import numpy as np
import pytest
import torch
from torch import nn

from tilewright.frontends.pytorch import distinct, import_pytorch
from tilewright.graph.constants import evaluate_graph


def module_of(function):
    return type("Model", (nn.Module,), {"forward": lambda _, x: function(x)})().eval()


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(4, 4)

    def forward(self, x):
        y = self.dense(x).relu_()
        y[:, :2] += x.t().contiguous().t()[:, 2:] * x.shape[0]
        return y.flatten().view_as(x) @ self.dense.weight / 8


@pytest.fixture
def traced(monkeypatch):
    """The programs that PyTorch is asked to decompose."""
    programs, original = [], distinct._run_decompositions
    monkeypatch.setattr(distinct, "_run_decompositions", lambda each: programs.append(each) or original(each))
    return programs


def check(module, program, x):
    graph = import_pytorch(program)
    with torch.no_grad():
        wanted = module(x.clone()).numpy()
    (found,) = evaluate_graph(graph, [x.numpy()])
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(np.signbit(found), np.signbit(wanted))
    return graph


def test_more_layers_take_no_more_tracing(traced):
    for count in (1, 3):
        module = nn.Sequential(*(Layer() for _ in range(count))).eval()
        program = torch.export.export(module, (torch.randn(3, 4),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
        graph = check(module, program, torch.randn(5, 4))
    one, three = traced
    assert len(one.graph.nodes) == len(three.graph.nodes)
    assert {name.partition("/")[0] for node in graph.nodes for name in node.origin} >= {"0", "1", "2", "2.dense"}


def viewed_before_it_changes(x):
    y = x * 2
    row, before = y[0], y.sum()
    y.mul_(3).t()[1].add_(1)
    return row + before + y


def changed_through_a_hidden_view(x):
    y = x * 2
    y.type_as(x).add_(1)
    return y


def alike_but_for_constants(x):
    return torch.stack([torch.where(x > 0, x, zero) for zero in (0.0, -0.0)] + [x.matmul(x.t()).matmul(x)])


def autocast_off(x):
    with torch.autocast("cpu", enabled=False):
        y = x @ x.t()
    return y @ x


def strided(x):
    return (x.flatten() * 2).as_strided((2, 2), (3, 1), 1)


@pytest.mark.parametrize(
    ("function", "is_whole"),
    [
        (viewed_before_it_changes, False),
        (alike_but_for_constants, False),
        (autocast_off, False),
        (changed_through_a_hidden_view, True),
        (strided, True),
    ],
)
def test_calls_are_traced_apart_only_where_that_keeps_their_meaning(function, is_whole, traced):
    module, x = module_of(function), torch.randn(3, 4)
    program = torch.export.export(module, (x,))
    check(module, program, x)
    assert any(each is program for each in traced) == is_whole


def test_each_size_from_data_is_its_own(traced):
    program = torch.export.export(module_of(lambda x: (x[x > 0], x[x < 0])), (torch.randn(6),))
    positive, negative = import_pytorch(program).outputs
    assert positive.shape[0] is not negative.shape[0]
    assert traced == [program]
