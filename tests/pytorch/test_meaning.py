"""Corners in which an operator is easily given another meaning than eager's."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw

INF, NAN = math.inf, math.nan


def half(*values):
    return torch.tensor(values, dtype=torch.float16)


def ramp(*shape):
    return torch.arange(float(math.prod(shape))).view(shape)


def image(*shape):
    return (torch.arange(math.prod(shape)) ** 2 % 251).view(shape).to(torch.uint8)


def ints(*values):
    return torch.tensor(values)


def float8s(x):
    kinds = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e8m0fnu)
    return torch.stack([x.to(kind).float() for kind in kinds])


EDGES = torch.tensor([-5.0, 5.0, -0.0, 0.0, 1.0, INF, -INF, NAN])
FORTIES = torch.full((2, 64, 64), 40.0, dtype=torch.float16)

# Each is a function and its operands. The result is eager's to the last bit.
EXACT = {
    "floor division": (lambda x: x[:, None] // x, EDGES),
    "sign": (torch.sign, EDGES),
    "root": (lambda x: x**0.5, EDGES[[2, 4, 5, 6]]),
    "float8": (float8s, torch.tensor([500.0, INF, -1e9, NAN, 1e5, 0.0, 1.5, 2e38, 3e38])),
    "to bytes": (lambda x: x.to(torch.uint8), torch.tensor([-1.5, 300.0, 255.9])),
    "range": (lambda x: torch.arange(5, 0, -1.5, dtype=torch.long) + x, ints(0)),
    "last NaN": (lambda x: F.max_pool2d(x, (1, 4), return_indices=True)[1], torch.tensor([[[NAN, 1, NAN, 2] * 2]])),
    "nearest": (lambda x: F.interpolate(x, 22), ramp(1, 1, 26)),
    "nearly twice": (lambda x: F.interpolate(x, scale_factor=(1, 2.05)), ramp(1, 1, 1, 4)),
    "nearly twice in 1-D": (lambda x: F.interpolate(x, scale_factor=2.05), ramp(1, 1, 4)),
    "bytes": (lambda x: F.interpolate(x, (5, 9), mode="bicubic", antialias=True), image(1, 2, 11, 7)),
    "integer power": (torch.pow, ints(55, 3).byte(), ints(128, 200).byte()),
    "linspace": (lambda x: torch.linspace(0, 7, 50, dtype=torch.int64) + x, ints(0)),
    "reflected tie": (
        lambda x, grid: F.grid_sample(x, grid, "nearest", "reflection", align_corners=False),
        ramp(1, 1, 1, 4),
        torch.tensor([[[[1.5, 0.0], [-1.5, 0.0], [2.0, 0.0]]]]),
    ),
    "infinity at the border": (
        lambda x, grid: F.grid_sample(x, grid, padding_mode="border", align_corners=True),
        torch.tensor([[[[1.0, 2.0], [3.0, INF]]]]),
        torch.tensor([[[[2.0, 2.0]]]]),
    ),
    "negative slope": (F.prelu, EDGES, torch.tensor([-1.0])),
    "scalar tensor": (torch.mul, half(0.01), torch.tensor(65536.0)),
    "number": (lambda x: x * 1.003, torch.arange(100, 132).bfloat16()),
    "softplus": (lambda x: F.softplus(x, beta=8), half(10000)),
}
# Eager's CPU kernels round some of these more than once. The result is that in float64, rounded.
ROUNDED_ONCE = {
    "addmm": (lambda x: torch.addmm(x[0], x[0], x[1], alpha=1 / 64, beta=0.5), FORTIES),
    "baddbmm": (lambda x: torch.baddbmm(x, x, x, alpha=1 / 64, beta=0), FORTIES),
    "bias": (F.linear, half(2048, 1)[None], half(1, 1)[None], half(-2048)),
    "conv": (F.conv1d, half(2048, 1)[None, None], half(1, 1)[None, None], half(-2048)),
    "alpha": (lambda a, b: torch.add(a, b, alpha=3), half(-60000), half(30000)),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (3,), w, b), half(1, 2, 4), half(*[1000] * 3), half(1000, 0, -1000)),
    "index_add": (lambda x, i: x.index_add(0, i, x, alpha=-2), half(40000), ints(0)),
    "mean loss": (F.nll_loss, half(40000, 40000)[:, None], ints(0, 0)),
}


class Each(nn.Module):
    def __init__(self, *functions):
        super().__init__()
        self.functions = functions

    def forward(self, operands):
        return [function(*given) for function, given in zip(self.functions, operands, strict=True)]


def run(model, *operands):
    inputs = {spec.name: x for spec, x in zip(model.inputs, operands, strict=True)}
    return [torch.from_numpy(y.astype("float64")) for y in model.run(inputs)]


@pytest.mark.parametrize("target", ["cpu", *(pytest.param(gpu, marks=pytest.mark.slow) for gpu in ("opencl", "cuda"))])
def test_results_are_eagers(target, require_gpu):
    cases = {**EXACT, **ROUNDED_ONCE}
    module = Each(*(function for function, *_ in cases.values())).eval()
    operands = [[x.clone() for x in given] for _, *given in cases.values()]
    model = tw.compile(module, target if target == "cpu" else require_gpu(target), example_inputs=(operands,))
    results = run(model, *(x for given in operands for x in given))
    for (name, (function, *given)), y in zip(cases.items(), results, strict=True):
        if name in EXACT:
            expected = function(*given).double()
        else:
            expected = function(*(x.double() if x.is_floating_point() else x for x in given)).half().double()
        torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True, msg=lambda m, n=name: f"{n}: {m}")
        assert torch.equal(y[y == 0].signbit(), expected[y == 0].signbit()), name


def test_interpolation_through_torch_compile():
    def resized(x):
        return (
            F.interpolate(x, (1, 3), mode="bilinear", antialias=True, align_corners=True),
            F.interpolate(x, (2, 9), mode="bicubic", antialias=True, align_corners=True),
            F.interpolate(x, scale_factor=(1, 2.1), recompute_scale_factor=True),
        )

    x = ramp(1, 1, 1, 7)
    torch.testing.assert_close(torch.compile(resized, backend="tilewright", fullgraph=True)(x), resized(x))


def test_interpolation_at_sizes_that_vary():
    def resized(x):
        return [F.interpolate(x, scale_factor=1.3, mode=mode) for mode in ("nearest", "nearest-exact", "bilinear")]

    compiled = torch.compile(resized, backend="tilewright", fullgraph=True, dynamic=True)
    for shape in ((5, 7), (2, 3), (3, 130), (1, 2)):
        x = ramp(1, 1, *shape) % 7
        torch.testing.assert_close(compiled(x), resized(x), rtol=0, atol=1e-4)


def test_antialiasing_reads_only_its_window():
    x = ramp(1, 1, 1, 24).index_fill(-1, ints(9), NAN)
    module = Each(lambda x: F.interpolate(x, (1, 10), mode="bilinear", antialias=True)).eval()
    (y,) = run(tw.compile(module, example_inputs=([[x]],)), x)
    torch.testing.assert_close(y.float(), module([[x]])[0], equal_nan=True)


# Each is a function of a vector of four floats and an integer, and an integer for which eager raises an error.
CHECKS = {
    "one_hot": (lambda x, i: F.one_hot(i, 4), 7),
    "embedding": (lambda x, i: F.embedding(i, x[:, None]), -1),
    "unused row": (lambda x, i: F.embedding(torch.cat([i, i * 0]), x[:, None])[1], 4),
    "unused element": (lambda x, i: x[torch.cat([i, i * 0])][1], -5),
    "index_select": (lambda x, i: x.index_select(0, i), -1),
    "gather": (lambda x, i: x.gather(0, i), -1),
    "scatter": (lambda x, i: x.scatter(0, i, 9.0), -1),
    "index_add": (lambda x, i: x.index_add(0, i, x[:1]), -1),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[:1]), -1),
    "nll_loss": (lambda x, i: F.nll_loss(x[None], i), -1),
    "unpool": (lambda x, i: F.max_unpool2d(x[:2, None, None], torch.stack([i, i * 0])[:, None], 2), 4),
    # The running total stays within the result, or eager's threads would write outside it before one of them objects.
    "repeats": (lambda x, i: x[:3].repeat_interleave(torch.cat([1 - i, i, i * i]), output_size=2), -1),
    "quotient": (lambda x, i: x.long() // i, 0),
    "remainder": (lambda x, i: x.long() % i, 0),
    "probability": (lambda x, i: F.binary_cross_entropy(i / 2, x[:1]), 3),
}


def test_what_eager_refuses_is_refused():
    module, x = Each(*(function for function, _ in CHECKS.values())).eval(), ramp(4)
    valid = [[x.clone(), ints(1)] for _ in CHECKS]
    model = tw.compile(module, example_inputs=(valid,))
    operands = [each for given in valid for each in given]
    torch.testing.assert_close(run(model, *operands), [y.double() for y in module(valid)])
    for n, (function, bad) in enumerate(CHECKS.values()):
        with pytest.raises((RuntimeError, IndexError)):
            function(x, ints(bad))
        with pytest.raises(tw.Error, match=r"out of range|negative|by zero|between 0 and 1"):
            run(model, *operands[: 2 * n + 1], ints(bad), *operands[2 * n + 2 :])


def test_one_hot_is_checked_through_torch_compile():
    compiled = torch.compile(lambda i: F.one_hot(i, 4), backend="tilewright", fullgraph=True)
    assert compiled(ints(2)).tolist() == [[0, 0, 1, 0]]
    with pytest.raises(tw.Error, match="out of range"):
        compiled(ints(7))


def test_a_bound_that_the_type_cannot_hold_is_refused():
    with pytest.raises(tw.Error, match="-1000 is out of the range of int8"):
        tw.compile(Each(lambda x: x.clamp(-1000, 1000)).eval(), example_inputs=([[ints(5).to(torch.int8)]],))


def test_a_loss_that_pytorch_decomposes_wrongly_is_refused():
    with pytest.raises(tw.Error, match="multilabel_margin_loss is not supported"):
        tw.compile(Each(F.multilabel_margin_loss).eval(), example_inputs=([[ramp(3), ints(0, -1, 1)]],))
