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


FREEZING = {"options": {"freezing": True}}


@torch.no_grad()
def test_weights_follow_every_kind_of_change_in_one_model(plans):
    module, x = convolutional(), torch.randn(2, 3, 5, 5)
    fast = compiled(module)
    changes = [
        lambda: None,
        lambda: module.load_state_dict(convolutional().state_dict()),
        lambda: module[0].weight.data[0, 0, 0, 0].add_(1),
        lambda: module[0].weight.detach().numpy()[-1, -1, -1].fill(2),
        lambda: setattr(module[0].bias, "data", torch.randn(8)),
        lambda: module.load_state_dict(convolutional().state_dict(), assign=True),
        lambda: (module.train()(x + 3), module.eval()),
    ]
    for change in changes:
        change()
        agree(fast, module, x)
    assert len(plans) == 1


def test_a_fused_optimisers_step_and_a_partial_merge_are_seen():
    module, tokens = nn.Embedding(1024, 16), torch.tensor([0, 3])
    fast, optimiser = compiled(module), torch.optim.Adam(module.parameters(), lr=0.5, fused=True)

    def step():
        module(tokens).sum().backward()
        optimiser.step()

    for change in (lambda: None, step, lambda: module.weight.data[:256].add_(0.05)):
        change()
        with torch.no_grad():
            agree(fast, module, tokens)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.count = nn.Parameter(torch.ones(())), nn.Buffer(torch.zeros(1000))

    @torch.compiler.disable
    def between_graphs(self):
        self.count[0] += 1

    def forward(self, way):
        if way == "between graphs":
            self.between_graphs()
        elif way == "in place":
            self.count.add_(torch.arange(1000) == 0)
        else:
            self.count = self.count + (torch.arange(1000) == 0)
        return self.count.sum() * self.scale


@torch.inference_mode()
@pytest.mark.parametrize("freezing", [False, True])
@pytest.mark.parametrize("way", ["between graphs", "in place", "assigned anew"])
def test_a_buffer_that_the_model_changes_is_live_and_compiles_once(plans, way, freezing):
    fast = compiled(Counter(), options={"freezing": freezing})
    assert [fast(way).item() for _ in range(3)] == [1, 2, 3]
    assert len(plans) == 1


@torch.no_grad()
@pytest.mark.parametrize(("inductors", "ours", "inputs"), [(False, True, 1), (True, None, 1), (True, False, 7)])
def test_freezing_is_asked_for_by_our_option_or_by_inductors_setting(plans, inductors, ours, inputs):
    module, x = convolutional(), torch.randn(2, 3, 5, 5)
    with torch._inductor.config.patch(freezing=inductors):
        agree(compiled(module, options={} if ours is None else {"freezing": ours}), module, x)
    assert [len(plan.inputs) for plan in plans] == [inputs]


@torch.no_grad()
def test_frozen_modules_that_share_a_graph_keep_their_own_weights_for_as_long_as_they_live(plans):
    modules, x = [nn.Linear(4, 4) for _ in range(2)], torch.randn(2, 4)
    fast = compiled(lambda module, x: module(x).relu(), **FREEZING)
    for n in (0, 1, 0, 1):
        torch.testing.assert_close(fast(modules[n], x), modules[n](x).relu())
    assert len(plans) == 2
    pieces = [each for each in gc.get_objects() if type(each) is piece.Piece]
    before = sum(len(each._models) for each in pieces)
    del modules[1]
    assert sum(len(each._models) for each in pieces) == before - 1


@torch.no_grad()
@pytest.mark.parametrize("freezing", [False, True])
def test_a_sign_that_pytorch_has_only_noted_counts(freezing):
    module, z = nn.Linear(3, 2), torch.randn(4, 3, dtype=torch.complex64)
    module.bias = nn.Parameter(torch._neg_view(torch.tensor([1.0, 2.0])))
    fast = compiled(module, options={"freezing": freezing})
    for x in (z.conj().imag, torch._neg_view(z.real.contiguous()), z.real.contiguous()):
        torch.testing.assert_close(fast(x), module(x))


def test_as_strided_reads_the_storage_behind_each_input(plans):
    def function(x):
        return x.as_strided((2, 2), (1, 3), 3) + 1, x[1:].as_strided((3,), (2,)) * x[0], x.as_strided((2,), (1,), 1)

    fast, whole = compiled(function, fullgraph=True), torch.arange(12.0)
    for start in (0, 2, 5):
        torch.testing.assert_close(fast(whole[start : start + 6]), function(whole[start : start + 6]))
    assert len(plans) == 1


def test_as_strided_never_writes_at_the_offset_of_another_call(left_to_pytorch):
    def function(x):
        x.as_strided((2,), (1,), 3).add_(100)
        return x * 2

    fast = compiled(function)
    agree(fast, function, torch.arange(6.0))
    ours, theirs = torch.arange(8.0), torch.arange(8.0)
    torch.testing.assert_close((fast(ours[2:]), ours), (function(theirs[2:]), theirs))
    assert "part of a larger tensor" in left_to_pytorch.pop()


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


@pytest.mark.parametrize("enabled", [True, False])
def test_results_require_gradients_where_eagers_do(enabled):
    norm, dense, x = nn.LayerNorm(4), nn.Linear(4, 4), torch.randn(3, 4)

    def function(x):
        with torch.no_grad():
            fixed = norm(x)
        with torch.enable_grad():
            tracked = norm(dense(fixed))
        y = dense(x)
        return fixed, tracked, y, y.detach(), (y * 2).detach(), x + 1, y.argmax(1), dense.weight.detach()

    with torch.set_grad_enabled(enabled):
        ours, theirs = compiled(function, fullgraph=True)(x), function(x)
        assert torch.is_grad_enabled() == enabled
    torch.testing.assert_close(ours, theirs)
    assert [y.requires_grad for y in ours] == [y.requires_grad for y in theirs]


def test_a_model_may_turn_gradients_off_for_good():
    def function(x):
        torch.set_grad_enabled(False)
        return x + 1

    with torch.enable_grad():
        compiled(function)(torch.ones(2))
        assert not torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (lambda x: torch.poisson(x).mode(), {"options": {"fallback": False}}, "aten.mode.*\n.*aten.poisson"),
        (lambda x: x + 1, {"options": {"fast": True}}, "unknown option 'fast'"),
        (lambda x: x + 1, {"options": {"freezing": "no"}}, "must be True or False"),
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


@torch.no_grad()
@pytest.mark.parametrize(
    ("kind", "dtype"), [("opencl", torch.float32), ("cuda", torch.float32), ("cuda", torch.float16)]
)
def test_weights_are_live_on_a_gpu(require_gpu, kind, dtype):
    layers = *convolutional(), nn.Conv2d(8, 8, 3, groups=8), nn.Flatten(), nn.Linear(32, 8)
    module, x = nn.Sequential(*layers).eval().to(dtype), torch.randn(2, 3, 6, 6).to(dtype)
    fast = compiled(module, options={"target": require_gpu(kind)})
    for _ in range(2):
        torch.testing.assert_close(fast(x), module(x), rtol=0, atol=1e-5 if dtype is torch.float32 else 4e-3)
        for weight in (*module.parameters(), module[1].running_mean):
            weight.data.add_(torch.randn_like(weight) * 0.1)


@torch.no_grad()
@pytest.mark.parametrize(("scale", "from_the_start"), [(3e5, True), (3e5, False), (1e-9, False)])
def test_live_weights_that_float16_cannot_hold_stay_float32(plans, scale, from_the_start):
    module, x = nn.Linear(4, 2, bias=False), torch.tensor([[1.0001, 2, 3, 4]])
    module.weight.fill_(1)
    fast = compiled(module, options={"precision": "float16"})
    if not from_the_start:
        assert fast(x).tolist() == [[10, 10]]  # rounded, so it was computed in float16
    module.weight.mul_(scale)
    for _ in range(2):
        torch.testing.assert_close(fast(x), module(x), rtol=1e-6, atol=0)
    assert len(plans) == 2
