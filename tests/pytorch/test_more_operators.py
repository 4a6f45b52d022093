"""Special functions, ranks, bags, complex numbers and torchvision's operators, at their hard values."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw

NAN, INF = math.nan, math.inf


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return torch.utils._pytree.tree_leaves(self.function(*inputs))


def agree(function, *inputs, **tolerances):
    module = Call(function).eval()
    model = tw.compile(module, example_inputs=inputs, threads=1)
    torch.testing.assert_close(
        list(map(torch.as_tensor, model(*inputs))), module(*inputs), equal_nan=True, **tolerances
    )
    return model


@pytest.mark.slow
def test_special_functions():
    def function(x, p):
        return x.lgamma(), x.digamma(), x.erfc(), p.erfinv(), x.hypot(x.flip(0))

    edges = [0.0, -0.0, 1, 2, -1, -7, 1e-300, -1e-9, 3, 9.999, 10, 26, 1e30, 1e300, INF, -INF, NAN]
    x = torch.cat([torch.tensor(edges, dtype=torch.float64), torch.randn(300, dtype=torch.float64) * 6])
    tails = torch.logspace(-15, 0, 50, dtype=torch.float64)
    agree(function, x, torch.cat([x, tails, tails - 1]), rtol=1e-6, atol=0)


@pytest.mark.slow
def test_ranks_with_ties_and_nans():
    def function(x, n):
        extremes = x.cummax(1), x.cummin(0), n.cummin(1), (n > 0).cummax(1), n.to(torch.uint8).cummin(0)
        medians = x.median(1), x.nanmedian(0, keepdim=True), x.median(), x.nanmedian(), n.median(1)
        searches = torch.searchsorted(n, n, sorter=n.argsort(), right=True)
        distinct = n.unique(return_inverse=True, return_counts=True), (n > 0).int().unique(dim=1, return_inverse=True)
        return (
            extremes,
            medians,
            searches,
            torch.bucketize(0.5, n[0].sort()[0]),
            distinct,
            x.masked_scatter(n[0] > 0, -x),
        )

    x = torch.tensor([[1, 3, 3, -INF, 0, 3], [2, NAN, 5, NAN, 1, 1], [-INF, NAN, 3, 3, INF, 1]])
    agree(function, x, torch.randint(-2, 3, (3, 6)))


@pytest.mark.slow
def test_embedding_bags():
    def function(table, indices, offsets):
        bags = [F.embedding_bag(indices, table, offsets, mode=mode, padding_idx=2) for mode in ("sum", "mean", "max")]
        weighted = F.embedding_bag(indices, table, offsets, None, 2, False, "sum", False, table[:, 0], True)
        return bags, weighted, F.embedding_bag(indices.view(2, 3), table)

    table, indices = torch.randn(6, 3), torch.tensor([0, 4, 2, 2, 4, 1])
    table[4, 1] = NAN
    model = agree(function, table, indices, torch.tensor([0, 2, 2, 4, 6]))
    with pytest.raises(tw.Error, match="beyond its indices"):
        model(table, indices, torch.tensor([0, 2, 2, 4, 7]))


@pytest.mark.slow
def test_complex_numbers_and_fourier_transforms():
    turns = torch.polar(torch.ones(3), torch.arange(3.0))

    def function(x):
        z, spectrum = torch.view_as_complex(x.unflatten(1, (3, 2))), torch.fft.rfft2(x, norm="ortho")
        results = (
            z * turns + torch.full_like(z, 1j),
            z.conj() / z.flip(0),
            torch.cat([z, x], 1).exp().sum(0),
            torch.fft.ifft(z, 5, 0),
        )
        power = torch.stft(x, 4, window=torch.hann_window(4), return_complex=True).abs()
        return list(map(torch.view_as_real, results)), z.angle(), torch.fft.irfft2(spectrum * 2, (4, 7)), power

    agree(function, torch.randn(4, 6))
    with pytest.raises(tw.Error, match="'output_0' is complex"):
        agree(torch.fft.fft, torch.ones(2))


@pytest.mark.slow
def test_complex_tensors_enter_and_leave_torch_compile_with_their_gradients():
    def function(z, x):
        return torch.fft.fft(z.conj() * x, dim=0) + z.imag

    fast, z = torch.compile(function, backend="tilewright", fullgraph=True), torch.randn(3, 4, dtype=torch.cfloat)
    inputs = z.t().requires_grad_(), torch.randn(3, requires_grad=True)
    ours, theirs = fast(*inputs), function(*inputs)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, z.t()) for y in (ours, theirs)))


@pytest.mark.slow
def test_torchvisions_operators():
    try:
        from torchvision import ops as vision
    except (ImportError, RuntimeError):  # the second, if it was built for another PyTorch
        pytest.skip("torchvision's operators are not installed")

    def function(boxes, scores, images):
        regions = [vision.roi_align(images, [boxes[:9], boxes[9:]], (2, 3), 0.5, n, n > 0) for n in (-1, 2)]
        return (
            vision.nms(boxes, scores, 0.3),
            vision.nms(boxes[:2], scores[:2], 0.3),
            vision.nms(boxes[:0], scores[:0], 0),
            regions,
        )

    starts, scores = torch.rand(40, 2) * 12 - 2, torch.rand(40).round(decimals=1)
    boxes = torch.cat([starts, starts + torch.rand(40, 2) * 8 - 1], 1)  # some are inside out
    boxes[:2], scores[5] = torch.tensor([[20, 20, 30, 21], [20, 20, 23, 21]]), NAN  # an overlap of just 0.3
    agree(function, boxes, scores, torch.randn(2, 3, 6, 7))
