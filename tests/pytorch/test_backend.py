"""torch.compile(backend="tilewright")."""

import copy
import gc

import pytest
import torch
from torch import nn

import tilewright as tw
from tilewright.frontends.pytorch import piece


@pytest.fixture
def plans(monkeypatch):
    """Each model that the back end compiles."""
    made, compile_model = [], piece.compile_model
    monkeypatch.setattr(piece, "compile_model", lambda *a, **k: made.append(compile_model(*a, **k)) or made[-1])
    return made


def compiled(function, **options):
    return torch.compile(function, backend="tilewright", **options)


def agree(ours, theirs, *inputs):
    torch.testing.assert_close(ours(*copy.deepcopy(inputs)), theirs(*inputs))


def convolutional():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True)).eval()


@torch.no_grad()
def test_weights_are_packed_once_and_follow_every_kind_of_change(plans):
    module, x = convolutional(), torch.randn(2, 3, 5, 5)
    fast = compiled(module)
    changes = [
        lambda: None,
        lambda: module.load_state_dict(convolutional().state_dict()),
        lambda: module[0].weight[0, 0, 0, 0].add_(1),
        lambda: module[0].weight.data.mul_(2),
        lambda: setattr(module[0].bias, "data", torch.randn(8)),
        lambda: module.load_state_dict(convolutional().state_dict(), assign=True),
        lambda: (module.train()(x + 3), module.eval()),
    ]
    for count, change in enumerate(changes, start=1):
        change()
        for _ in range(2):
            agree(fast, module, x)
        assert len(plans) == count and len(plans[-1].inputs) == 1


@torch.no_grad()
def test_a_weight_that_always_changes_becomes_an_input(plans):
    module, x = nn.Linear(4, 4), torch.randn(2, 4)
    fast = compiled(module)
    for _ in range(8):
        module.bias.add_(1)
        agree(fast, module, x)
    assert len(plans) == 4 and len(plans[-1].inputs) == 2


@torch.no_grad()
def test_modules_that_share_a_graph_keep_their_own_weights_for_as_long_as_they_live(plans):
    modules, x = [nn.Linear(4, 4) for _ in range(2)], torch.randn(2, 4)
    fast = compiled(lambda module, x: module(x).relu())
    for n in (0, 1, 0, 1):
        torch.testing.assert_close(fast(modules[n], x), modules[n](x).relu())
    assert len(plans) == 2
    pieces = [each for each in gc.get_objects() if type(each) is piece.Piece]
    before = sum(len(each._packed) for each in pieces)
    del modules[1]
    assert sum(len(each._packed) for each in pieces) == before - 1


def test_views_and_changes_in_place_reach_across_graph_breaks():
    def function(x, total):
        y = x * 2
        row, size = y[1], x.shape[0]
        torch._dynamo.graph_break()
        y.add_(1)
        total += row
        return y.view(-1), row * size, total, x[:1]

    agree(compiled(function), function, torch.randn(3, 4), torch.ones(4))


@torch.no_grad()
def test_one_model_serves_all_sizes_and_numbers(plans):
    dense = nn.Linear(6, 6)

    def function(x, start):
        return dense(x).softmax(1).flatten(0, 1)[1:] / x.shape[1] + start

    fast = compiled(function, dynamic=True)
    for batch, length, start in ((2, 5, 7), (3, 9, 4), (4, 2, 11)):
        agree(fast, function, torch.randn(batch, length, 6), start)
    assert len(plans) == 1
    agree(fast, function, torch.randn(2, 3, 6), -4)


@torch.inference_mode()
def test_channels_last_stays_so_in_inference_mode():
    module = convolutional().to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, 5, 5).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(compiled(module)(x), module(x), check_stride=True)


def test_only_asking_for_gradients_fails():
    module, x = nn.Linear(4, 2), torch.randn(3, 4)
    y = compiled(module)(x)
    torch.testing.assert_close(y.relu_(), module(x).relu())
    with pytest.raises(tw.Error, match="inference only"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (convolutional().train(), {}, "training mode"),
        (lambda x: x.lgamma().digamma(), {}, "aten.digamma.*\n.*aten.lgamma"),
        (lambda x: x + 1, {"options": {"fast": True}}, "unknown option 'fast'"),
    ],
)
def test_what_cannot_be_compiled_is_refused(module, options, message):
    with pytest.raises(Exception, match=message):
        compiled(module, **options)(torch.ones(2, 3, 5, 5))


@torch.no_grad()
def test_another_target_can_be_named(plans, require_gpu):
    module = nn.Linear(4, 2)
    agree(compiled(module, options={"target": require_gpu("opencl")}), module, torch.randn(3, 4))
    assert plans[0].target.startswith("opencl")


@torch.no_grad()
def test_the_fast_paths_of_pytorchs_own_transformer_layers():
    options = {"d_model": 8, "nhead": 2, "dim_feedforward": 16, "batch_first": True}
    first = nn.TransformerEncoderLayer(**options).eval()
    second = nn.TransformerEncoderLayer(**options, activation="gelu", norm_first=True).eval()
    for parameter in (*first.parameters(), *second.parameters()):
        parameter.normal_(std=0.5)

    def function(x, padding, hidden):
        y = second(first(x, src_key_padding_mask=padding), hidden)
        return first.self_attn(y, y, y, key_padding_mask=padding)

    padding, hidden = torch.arange(5) >= torch.tensor([[5], [3]]), torch.ones(5, 5, dtype=torch.bool).triu(1)
    agree(compiled(function, fullgraph=True), function, torch.randn(2, 5, 8), padding, hidden)


@torch.no_grad()
def test_a_transformer_layer_gets_the_same_kernels_by_either_way(plans):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)

        def forward(self, x):
            heads = self.qkv(self.norm(x)).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
            mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
            return x + nn.functional.gelu(self.out(mixed.transpose(1, 2).flatten(2)))

    module, x = Layer().eval(), torch.randn(2, 8, 32)
    agree(compiled(module), module, x)
    # The norm, two products, and attention.
    assert len(plans[0].steps) == len(tw.compile(module, example_inputs=x)._plan.steps) == 4
