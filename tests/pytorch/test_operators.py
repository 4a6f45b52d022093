"""Each group of cases is one model, compared with eager PyTorch."""

import math
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw


def operands():
    torch.manual_seed(0)
    return {
        "x": torch.randn(3, 4, 6),
        "y": torch.randn(4, 6),
        "n": torch.randint(-9, 9, (4, 6)),
        "i": torch.tensor([2, 0, 2]),
        "mask": torch.rand(4, 6) > 0.4,
        "image": torch.randn(2, 4, 7, 9),
        "w": torch.randn(4, 2, 3, 3),
        "v": torch.rand(4) + 0.5,
    }


Operands = namedtuple("Operands", operands())


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def whole(numbers, *shape):
    """Small whole numbers, whose products are exact in any order."""
    return numbers.flatten()[torch.arange(math.prod(shape)) % 23].view(shape).bfloat16()


def through_a_view(x):
    x = x * 2
    x.transpose(0, 1)[1:3, 0].add_(1).relu_()
    x.diagonal(1, 2, 0).neg_()
    x.as_strided((2, 2), (7, 2), 3).mul_(3)
    return x


MATHS = {
    "promotion": lambda t: (t.n * 0.5 + t.mask, t.n / 4, t.n.int() + t.n[0, 0], t.n > 0.5, t.mask + t.mask, 2 - t.n),
    "alpha": lambda t: torch.sub(t.x, t.y, alpha=3),
    "division": lambda t: (t.n // 4, t.n % -4, t.n.div(4, rounding_mode="trunc"), t.x // 0.3, t.x.fmod(0.7), t.x % 0.7),
    "powers": lambda t: (t.x**3, 2**t.y, t.v**-0.5, t.v**t.v, t.n**2, t.v**-2),
    "unary": lambda t: (t.n.sin(), t.n.floor(), t.y.round(), t.y.expm1(), t.v.log1p(), t.y.atan2(t.y + 1), t.y.exp2()),
    "logic": lambda t: (~t.mask & (t.n < 3), t.n.logical_xor(t.y), t.n << 2, ~t.n, t.n.logical_not()),
    "choices": lambda t: (torch.where(t.mask, t.n, 0.5), t.x.masked_fill(t.mask, -math.inf), t.n.clamp(-1.5, 2)),
    "half": lambda t: (t.y.half() * 2**-10 * 1e5, t.y.bfloat16().float(), t.y.round(decimals=1)),
    "activations": lambda t: [f(3 * t.y) for f in (F.silu, F.mish, F.hardswish, F.relu6, F.selu, F.celu, F.logsigmoid)],
    "with options": lambda t: (F.gelu(t.y, approximate="tanh"), F.softplus(t.y, 2, 1), F.leaky_relu(t.y, 0.2)),
    "prelu and glu": lambda t: (F.prelu(t.image, t.v), F.glu(t.x), F.celu(t.y, 0.5)),
    "sums": lambda t: (t.x.sum(), t.mask.sum(0), t.x.mean((0, -1), keepdim=True), t.x.prod(1), t.mask.cumsum(1)),
    "extremes": lambda t: (*t.x.max(1), t.x.min(), t.x.argmin(), t.x.amax((0, 2)), t.mask.any(0), t.mask.all()),
    "moments": lambda t: (t.x.std(1), *torch.var_mean(t.x, (0, 2), correction=0), t.x.logsumexp(1)),
    "norms": lambda t: (F.normalize(t.x, dim=1), t.x.norm(1, 0), t.x.norm(math.inf), t.x.norm(3, 2)),
    "histogram": lambda t: t.n.float().histc(5, -4, 6),
    "softmax": lambda t: (t.x.softmax(1), t.x.log_softmax(-1)),
    "orders": lambda t: (*t.n.sort(dim=0, descending=True, stable=True), *t.x.topk(2), t.y.argsort()),
    "searches": lambda t: (torch.bucketize(t.y, t.v.cumsum(0) - 2), torch.searchsorted(t.y.sort()[0], t.y, right=True)),
}
MOVEMENT = {
    "views": lambda t: (t.x.flatten(1).t(), t.x[None, :, -1].expand(2, -1, -1), t.x.unflatten(2, (2, 3)).movedim(1, 3)),
    "slices": lambda t: (t.x[1:, -3:-1, ::4], t.x[:, 9:], t.x[-9:2], *t.x.chunk(2), *t.y.unbind(0)),
    "joins": lambda t: (torch.cat([t.y, t.n, torch.empty(0)], -1), torch.stack([t.y, t.y * 2], 1), t.y.repeat(2, 1, 2)),
    "turns": lambda t: (t.x.flip(0, 2), t.x.roll((1, -2), (0, 2)), t.y.roll(5), t.x.tril(1), t.x.diagonal(1, 2, 0)),
    "pads": lambda t: [F.pad(t.image, (2, 1, 0, 3), mode) for mode in ("constant", "reflect", "replicate", "circular")],
    "crop": lambda t: F.pad(t.n, (-1, 2), value=7),
    "made": lambda t: (torch.arange(2, 8) + t.n, torch.linspace(0, 1, 6) * t.y, torch.eye(4), torch.ones_like(t.n)),
    "windows": lambda t: (t.x.unfold(1, 2, 2), (t.y + 1).as_strided((3, 2), (5, 2), 1), F.pixel_shuffle(t.image, 2)),
    "patches": lambda t: F.fold(F.unfold(t.image, 3, padding=1, stride=2), (7, 9), 3, padding=1, stride=2),
    "gathers": lambda t: (F.embedding(t.i, t.y), t.x.index_select(2, t.i), t.y.gather(1, t.n.abs() % 6)),
    "indexing": lambda t: (t.x[t.i, :, t.i - 3], t.x[:, t.i[:, None], t.i], t.image[:, t.i, :, t.i], t.x[..., t.i]),
    "set slices": lambda t: (assigned(t.x, (slice(None), slice(1, 3)), 5), assigned(t.y, (..., slice(1, 6, 2)), t.i)),
    "set masked": lambda t: assigned(t.x, (slice(None), t.mask), 0.5),
    "set indexed": lambda t: assigned(t.x, (slice(None), t.i[:2], t.i[:2] - 1), t.y[:3, :2]),
    "in place": lambda t: through_a_view(t.x),
    "scatters": lambda t: (t.y.index_add(0, t.i, t.x[:, 0]), t.y.scatter(1, t.i[None, :2], 9), F.one_hot(t.i, 4)),
    "reductions": lambda t: [t.v.scatter_reduce(0, t.i, t.y[0], how, include_self=False) for how in ("amax", "mean")],
    "repeats": lambda t: (t.y.repeat_interleave(2, 0), t.y.view(torch.int32)),
}
LAYERS = {
    "conv": lambda t: (
        F.conv2d(t.image, t.w, t.v, 2, (1, 2), groups=2),
        F.conv1d(t.x, t.w[..., 0], None, 1, "same", 2, 2),
    ),
    "transposed": lambda t: F.conv_transpose2d(t.image, t.w, t.v[:2], stride=2, padding=1, output_padding=1),
    "max pool": lambda t: (*F.max_pool2d(t.image, 3, 2, 1, ceil_mode=True, return_indices=True), F.max_pool1d(t.x, 2)),
    "average pool": lambda t: (F.avg_pool2d(t.image, 2, None, 1, True), F.avg_pool2d(t.x, 3, 1, 1, False, False)),
    "adaptive": lambda t: (F.adaptive_avg_pool2d(t.image, (3, 4)), F.adaptive_max_pool2d(t.image, (1, 3))),
    "norms": lambda t: (F.batch_norm(t.image, t.v - 1, t.v), F.instance_norm(t.image), F.group_norm(t.x, 2, t.v, -t.v)),
    "layer norms": lambda t: (F.layer_norm(t.x, (4, 6), t.y, t.y), F.rms_norm(t.x, (6,), t.y[0])),
    "nearest": lambda t: [F.interpolate(t.image, (10, 5), mode=mode) for mode in ("nearest", "nearest-exact")],
    "scaled": lambda t: [F.interpolate(t.image, scale_factor=1.5, mode=m) for m in ("nearest", "bilinear", "bicubic")],
    "corners": lambda t: F.interpolate(t.x, 11, mode="linear", align_corners=True),
    "antialias": lambda t: [F.interpolate(t.image, (3, 4), mode=m, antialias=True) for m in ("bilinear", "bicubic")],
    "sampled": lambda t: F.grid_sample(t.image, t.x.reshape(2, 3, 6, 2), padding_mode="border", align_corners=False),
    "products": lambda t: (t.x @ t.y.T, t.v @ t.x, F.linear(t.x, t.y, t.v), torch.einsum("abc,bd->dca", t.x, t.y)),
    "added": lambda t: (torch.addmm(t.v, t.y, t.y.T, beta=2, alpha=3), torch.baddbmm(t.v, t.x, t.x.mT, beta=0.5)),
    "attention": lambda t: F.scaled_dot_product_attention(t.x, t.x.flip(0), t.x, t.mask[:, :4] & t.mask[:, :1]),
    "grouped": lambda t: F.scaled_dot_product_attention(
        t.image[:, :, :5], t.image[:, :2], t.image[:, 2:], is_causal=True, scale=0.5, enable_gqa=True
    ),
}
FROM_DATA = {
    "nonzero": lambda t: (t.mask.nonzero(), t.x[:, t.mask].sum(1), t.y.masked_select(t.n > 0)),
    "item": lambda t: (t.y * t.v[0].item(), torch.arange(t.mask.sum().item()) * 2),
    "repeats": lambda t: t.x.repeat_interleave(t.i, 0),
    "experts": lambda t: F.grouped_mm(whole(t.n, 4, 8), whole(t.n, 3, 8, 8), offs=t.i.cumsum(0).int()).float(),
    "cond": lambda t: [torch.cond(t.v.sum() * s > 0, lambda y: y.sin(), lambda y: y + 1, (t.y,)) for s in (1, -1)],
    "while": lambda t: torch.while_loop(lambda v: v.sum() < 100, lambda v: (v * 2,), (t.v,)),
}


class Cases(nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.cases = cases

    def forward(self, **tensors):
        results = {name: case(Operands(**tensors)) for name, case in self.cases.items()}
        named = {name: ys if isinstance(ys, tuple | list) else [ys] for name, ys in results.items()}
        return {f"{name} {n}": y for name, ys in named.items() for n, y in enumerate(ys)}


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    for name, y in expected.items():
        torch.testing.assert_close(torch.as_tensor(actual[name]), y, msg=lambda text, name=name: f"{name}: {text}")


def run_by_name(model, inputs):
    return dict(zip((y.name for y in model.outputs), model.run(inputs), strict=True))


@pytest.mark.parametrize("cases", [MATHS, MOVEMENT, LAYERS, FROM_DATA], ids=["maths", "movement", "layers", "data"])
def test_operators_match_pytorch(cases):
    module, inputs = Cases(cases).eval(), operands()
    assert_same(run_by_name(tw.compile(module, example_inputs=inputs, threads=1), inputs), module(**inputs))


def test_layers_match_through_torch_compile():
    """There, products and attention arrive in pieces."""
    module, inputs = Cases(LAYERS).eval(), operands()
    assert_same(torch.compile(module, backend="tilewright", fullgraph=True)(**inputs), module(**inputs))


def test_recurrent_layers():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(6, 5, num_layers=2, bidirectional=True, batch_first=True)
            self.gru, self.rnn = nn.GRU(6, 6), nn.RNN(6, 3, nonlinearity="relu", bias=False)

        def forward(self, x, y):
            return self.lstm(x), self.gru(x, y[None]), self.rnn(y)

    module, inputs = Recurrent().eval(), (operands()["x"], operands()["y"])
    (y, (h, c)), gru, rnn = module(*inputs)
    actual = tw.compile(module, example_inputs=inputs, threads=1)(*inputs)
    torch.testing.assert_close(list(map(torch.as_tensor, actual)), [y, h, c, *gru, *rnn])
