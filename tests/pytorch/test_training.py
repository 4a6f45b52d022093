"""Gradients through torch.compile(backend="tilewright"). None of it may fall back."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


def compiled(function, **options):
    return torch.compile(function, backend="tilewright", fullgraph=True, **options)


def with_gradients(function, inputs):
    """The results, and the gradients for cotangents that are the same at each call."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    results, generator = function(*inputs), torch.Generator().manual_seed(0)
    cotangents = [torch.randn(y.shape, generator=generator).to(y.dtype) for y in results]
    return results, torch.autograd.grad(results, [x for x in inputs if x.requires_grad], cotangents)


def agree(ours, theirs, *inputs):
    """In float64, so that the default tolerance is a hard one."""
    inputs = [x.double() if x.is_floating_point() else x for x in inputs]
    torch.testing.assert_close(with_gradients(ours, inputs), with_gradients(theirs, inputs))


def test_gradients_accumulate_and_a_graph_can_be_kept():
    module, x = nn.Linear(4, 2), torch.randn(3, 4)
    reference, fast = copy.deepcopy(module), compiled(module, options={"freezing": True})
    for run, owner in ((fast, module), (reference, reference)):
        run(x).relu_().sum().backward()
        owner.weight.data.mul_(2)  # freezing is for inference alone
        loss = run(x).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
    torch.testing.assert_close([p.grad for p in module.parameters()], [p.grad for p in reference.parameters()])


@pytest.mark.slow
def test_convolutions_and_pooling():
    def function(x, w, b):
        return (
            F.conv2d(x, w, b, stride=2, padding=(1, 0), dilation=(1, 2), groups=2),
            F.conv2d(x, w[:, :1], groups=4),
            F.conv_transpose2d(x, w, stride=2, padding=1, output_padding=1),
            F.conv1d(x[0], x[0] * 2),
            F.max_pool2d(x.round(), 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x[0], 3, 2, 1, count_include_pad=False),
            F.adaptive_avg_pool2d(x, (3, 2)),
            F.pad(x, (2, -1, 0, 3), "replicate"),
            F.interpolate(x, scale_factor=1.5),
            F.interpolate(x, (5, 11), mode="bilinear"),
        )

    agree(compiled(function), function, torch.randn(2, 4, 7, 8), torch.randn(4, 2, 3, 3), torch.randn(4))


@pytest.mark.slow
def test_norms_embeddings_and_losses_at_sizes_that_vary():
    def function(x, w, b, labels):
        rows = F.embedding(labels, x[0], padding_idx=1)
        return (
            F.layer_norm(x.mT, (4,), w, b),
            F.group_norm(x, 2, w, b),
            F.batch_norm(x, None, None, w, b, training=True),
            F.batch_norm(x, b.detach(), w.detach().exp(), w, b),
            F.cross_entropy(F.gelu(rows), labels, ignore_index=2),
        )

    fast = compiled(function, dynamic=True)
    for batch, length in ((3, 5), (2, 7)):
        agree(fast, function, torch.randn(batch, 4, length), *torch.randn(2, 4), torch.tensor([0, 1, 2, 3, 3, 0]))


@pytest.mark.slow
def test_attention():
    def function(q, k, v, bias, seen):
        attend = F.scaled_dot_product_attention
        return (
            attend(q, k, v, is_causal=True, enable_gqa=True),
            attend(q[:, :2], k[:1], v[:1], seen, scale=0.3),
            attend(q[:, 2:], k, v, bias.detach()),
            attend(q[:, 2:], v, k, bias),
        )

    seen = torch.ones(3, 5, dtype=torch.bool).tril(-1)  # the first query sees nothing
    agree(compiled(function), function, torch.randn(2, 4, 3, 8), *torch.randn(2, 2, 2, 5, 8), torch.randn(3, 5), seen)


@pytest.mark.slow
def test_a_gradient_sees_what_dropout_has_dropped(left_to_pytorch):
    def function(x, v):
        weights = F.scaled_dot_product_attention(x.detach(), x.detach(), v, dropout_p=0.5)
        return F.dropout(x, 0.25), weights

    x, v = torch.rand(1, 1, 32, 32).add(1).requires_grad_(), torch.eye(32)[None, None].requires_grad_()
    fast = compiled(function)
    y, weights = fast(x, v)
    (y.sum() + weights.sum()).backward()
    torch.testing.assert_close(x.grad, y / x)
    torch.testing.assert_close(v.grad[..., 0], weights.sum(-2))
    assert [(z == 0).float().mean().item() for z in (y, weights)] == pytest.approx([0.25, 0.5], abs=0.06)
    assert not torch.equal(fast(x, v)[0], y)

    x.grad = None
    y = compiled(lambda x: checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=False))(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, 2 * y / x)
    left_to_pytorch.discard("aten.native_dropout")  # PyTorch replays its own generator for this


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
def test_a_network_with_batch_norms_follows_eager(autocast):
    layers = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(128, 5)
    module, x, labels = nn.Sequential(*layers), torch.randn(8, 3, 6, 6) + 2, torch.arange(8) % 5

    def train(module, run):
        optimiser, losses = torch.optim.SGD(module.parameters(), 0.01, momentum=0.9), []
        for _ in range(8):
            with torch.autocast("cpu", enabled=autocast):
                losses.append(F.cross_entropy(run(x), labels))
            optimiser.zero_grad()
            losses[-1].backward()
            optimiser.step()
        return losses, module.state_dict()

    reference = copy.deepcopy(module)
    tolerances = {"rtol": 1.6e-2, "atol": 2e-3} if autocast else {}
    torch.testing.assert_close(train(module, compiled(module)), train(reference, reference), **tolerances)
