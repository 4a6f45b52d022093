"""PyTorch's attention with hard values. tests/numerics/test_attention.py tries each kernel."""

import math

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

import tilewright as tw
from tilewright.frontends.pytorch import import_pytorch
from tilewright.frontends.pytorch.importer import Importer, results_of
from tilewright.frontends.pytorch.sizes import Sizes
from tilewright.graph import Graph
from tilewright.graph.constants import evaluate_graph
from tilewright.graph.nodes import graph_input
from tilewright.graph.passes import optimise

aten = torch.ops.aten


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(*inputs)


def exported(function, *examples):
    model = tw.compile(Call(function).eval(), example_inputs=(list(examples),), threads=1)
    names = [spec.name for spec in model.inputs]
    return lambda *inputs: list(map(torch.from_numpy, model.run(dict(zip(names, inputs, strict=True)))))


def compiled(function, *_):
    return torch.compile(function, backend="tilewright")


def agree(ours, theirs):
    torch.testing.assert_close(list(ours), list(theirs), equal_nan=True)


def spoilt(x, row, value):
    x = x.clone()
    x[..., row, 0] = value
    return x


def operands():
    """No query sees key 6, the first sees nothing, and all others see key 2."""
    seen = torch.rand(8, 8) < 0.6
    seen[:, 2], seen[:, 6], seen[0] = True, False, False
    return *torch.randn(3, 1, 2, 8, 16), seen


def filled(q, k, v, seen):
    fills = (-math.inf, -1e30, torch.finfo(q.dtype).min, -1e4)
    return [(q @ k.mT / (4 + n)).masked_fill(~seen, fill).softmax(-1) @ v for n, fill in enumerate(fills)]


@pytest.mark.parametrize("way", [exported, pytest.param(compiled, marks=pytest.mark.slow)])
def test_masked_fill_hides_whatever_a_key_holds(way):
    q, k, v, seen = operands()
    ours = way(filled, q, k, v, seen)
    for row, value in ((6, math.nan), (6, math.inf), (6, 1e33), (2, math.nan)):
        inputs = q, spoilt(k, row, value), v, seen
        agree(ours(*inputs), filled(*inputs))


@pytest.mark.parametrize("way", [exported, compiled])
def test_a_nan_reaches_only_the_queries_that_see_it(way):
    def attend(q, k, v, seen):
        return [
            F.scaled_dot_product_attention(q, k, v, is_causal=True),
            F.scaled_dot_product_attention(q, k, v, seen),
            F.scaled_dot_product_attention(q[0], k[0], v[0], is_causal=True)[None],
            F.scaled_dot_product_attention(q[0], k[0], v[0], seen)[None],
        ]

    q, k, v, seen = operands()
    ours = way(attend, q, k, v, seen)
    for row in (6, 2):
        expected = attend(q, k, v, seen)
        for y, sees_it in zip(expected, [torch.arange(8) >= row, seen[:, row]] * 2, strict=True):
            y[:, :, sees_it] = math.nan
        agree(ours(q, spoilt(k, row, math.nan), v, seen), expected)


@pytest.mark.parametrize("way", [exported, compiled])
def test_a_float_mask_is_added(way):
    def attend(q, k, v, seen):
        bias = torch.where(seen, 0.0, -math.inf)
        return [F.scaled_dot_product_attention(q, k, v, bias), F.scaled_dot_product_attention(q[0], k[0], v[0], bias)]

    q, k, v, seen = operands()
    ours = way(attend, q, k, v, seen)
    for keys, values in ((k, v), (spoilt(k, 6, math.nan), v), (k, spoilt(v, 6, math.nan))):
        agree(ours(q, keys, values, seen), attend(q, keys, values, seen))


def by_definition(function, *inputs):
    """Our results for operators that PyTorch can trace here, but not run."""
    with FakeTensorMode() as mode:
        module = make_fx(function)(*map(mode.from_tensor, inputs))
    values = [graph_input(f"x{n}", str(x.dtype).removeprefix("torch."), x.shape) for n, x in enumerate(inputs)]
    given = dict(zip(module.graph.find_nodes(op="placeholder"), values, strict=True))
    results = Importer(Sizes()).convert(results_of(module), given)
    graph = Graph(values, [(f"y{n}", y) for n, y in enumerate(results)])
    return list(map(torch.tensor, evaluate_graph(graph, [x.numpy() for x in inputs])))


@pytest.mark.parametrize(("queries", "keys"), [(2, 5), (5, 2)])
def test_only_flash_attention_is_causal_from_the_lower_right(queries, keys):
    def attend(q, k, v):
        return [
            aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)[0],
            aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True)[0],
            aten._scaled_dot_product_efficient_attention(q, k, v, None, False, 0.0, True)[0],
            aten._scaled_dot_product_cudnn_attention(q, k, v, None, False, 0.0, True)[0],
        ]

    q, k, v = (torch.randn(1, 2, count, 8) for count in (queries, keys, keys))
    lower_right = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    upper_left = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    agree(by_definition(attend, q, k, v), [F.scaled_dot_product_attention(q, k, v, lower_right), *[upper_left] * 3])


@torch.no_grad()
def test_the_fast_path_of_multihead_attention_gives_nan_for_a_wholly_padded_sequence():
    layer = nn.MultiheadAttention(8, 2)
    weights = [x.detach() for x in layer.parameters()]

    def attend(x, keys, padding, *weights):
        return aten._native_multi_head_attention(x, keys, x, 8, 2, *weights, padding, True, True, 1)

    x, padding = torch.randn(2, 4, 8), torch.tensor([[False, False, False, True], [True] * 4])
    inputs = x, spoilt(x, 3, math.nan), padding, *weights
    agree(by_definition(attend, *inputs), attend(*inputs))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_attention_and_gelu_in_pieces_are_recovered_through_their_widened_numbers(dtype):
    def layer(q, k, v, seen):
        x = ((q * 0.3) @ k.mT / math.sqrt(6)).masked_fill(~seen, -1e4).softmax(-1) @ v
        return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))

    *floats, seen = operands()
    inputs = [*(x.to(dtype) for x in floats), seen]
    program = torch.export.export(Call(layer), (inputs,))
    assert [node.op.name for node in optimise(import_pytorch(program)).nodes] == ["transpose", "attention", "gelu"]


@torch.no_grad()
def test_a_scale_that_is_known_only_when_it_runs_does_not_round_narrow_queries():
    q, k, v = (torch.randn(3, 1, 2, 8, 24) * torch.tensor([6.0, 6.0, 1.0]).view(3, 1, 1, 1, 1)).half()
    ours = torch.compile(lambda *x: F.scaled_dot_product_attention(*x), backend="tilewright", dynamic=True)(q, k, v)
    torch.testing.assert_close(ours, F.scaled_dot_product_attention(q.double(), k.double(), v.double()).half())


@pytest.mark.slow
@torch.no_grad()
def test_causal_attention_with_shared_heads_under_autocast_at_any_length():
    def attend(q, k):
        return F.scaled_dot_product_attention(query=q, key=k, value=k, is_causal=True, scale=0.3, enable_gqa=True)

    ours = torch.compile(attend, backend="tilewright", dynamic=True)
    for length in (5, 9):
        q, k = torch.randn(2, length, 4, 16).transpose(1, 2), torch.randn(2, 2, length, 16)
        with torch.autocast("cpu", torch.bfloat16):
            actual = ours(q, k)
        torch.testing.assert_close(actual, attend(q.bfloat16().float(), k.bfloat16().float()).bfloat16())
