"""Open sizes at 0 and 1, which PyTorch doesn't trace."""

import pytest
import torch
from torch import nn

import tilewright as tw
from pytorch.test_programs import AUTO, Call


def squeezed(x):
    return x.squeeze().softmax(0)


def checked(x):
    if x.shape[0] == 1:
        raise ValueError("needs a real batch")
    return x - x.mean(0)


def check(model, function, *shapes):
    for shape in shapes:
        x = torch.randn(shape)
        torch.testing.assert_close(torch.as_tensor(model(x)), function(x))


def compiled(function, shape=("batch", 4), target="cpu"):
    return tw.compile(Call(function), target, example_inputs=torch.ones(3, 4), shapes={"x": shape}, threads=1)


def test_a_squeeze_drops_a_batch_of_one(tmp_path):
    compiled(squeezed).save(tmp_path / "squeezed.tw")
    model = tw.load(tmp_path / "squeezed.tw")
    assert model(torch.ones(1, 4)).tolist() == [0.25] * 4
    check(model, squeezed, (0, 4), (1, 4), (2, 4), (5, 4))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cuda", "opencl"])
def test_a_squeeze_on_a_gpu(kind, require_gpu):
    check(compiled(squeezed, target=require_gpu(kind)), squeezed, (1, 4), (3, 4))


@pytest.mark.slow
def test_a_squeeze_in_a_program_and_its_file(tmp_path):
    program = torch.export.export(Call(squeezed), (torch.ones(3, 4),), dynamic_shapes=({0: AUTO},))
    torch.export.save(program, tmp_path / "squeezed.pt2")
    for source in (program, tmp_path / "squeezed.pt2"):
        check(tw.compile(source, threads=1), squeezed, (1, 4), (3, 4))


ASKING = {
    "equal": lambda x: x + 1 if x.shape[0] == 1 else x - 1,
    "truth": lambda x: x.sum(0) if x.numel() else x.new_ones(4),
    "shape": lambda x: x * (2 if x.shape == (1, 4) else 3),
    "max": lambda x: x.sum(0) + 1 / max(x.shape[0], 1),
    "abs": lambda x: x.sum(0) + abs(x.shape[0] - 1),
    "half": lambda x: x + (1 if x.shape[0] / 2 < 1 else 2),
    "constant": lambda x: x + torch.tensor([1.0 if x.shape[0] > 1 else 2.0]),
    "max of a list": lambda x: x.sum(0) + max([x.shape[0], 2, 1]),
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x != "equal")) for x in ASKING])
def test_what_a_model_asks_of_a_size_is_answered_rightly(name):
    check(compiled(ASKING[name]), ASKING[name], (0, 4), (1, 4), (2, 4), (5, 4))


@pytest.mark.slow
def test_two_sizes_together():
    def function(x):
        return x.squeeze(1) + (5 if x.numel() == 1 else 0)

    check(compiled(function, ("rows", "columns")), function, (1, 1), (1, 3), (3, 1), (2, 2), (0, 1))


@pytest.mark.slow
@pytest.mark.parametrize("function", [lambda x: x[:2] * 2, lambda x: x.sum(0) + x[-2:].shape[0]])
def test_a_slice_may_be_longer_than_its_axis(function):
    model = compiled(function)
    check(model, function, (1, 4), (2, 4), (3, 4))
    with pytest.raises(tw.Error, match="slice of an empty axis"):
        model(torch.ones(0, 4))


TOO_SHORT = {
    "circular": (lambda x: nn.functional.pad(x.T[None], (2, 2), mode="circular"), 1),
    "reflect": (lambda x: nn.functional.pad(x.T[None], (1, 1), mode="reflect"), 1),
    "unfold": (lambda x: x.unfold(0, 2, 1).sum(0), 1),
    "select": (lambda x: torch.zeros_like(x[1]), 1),
    "select_scatter": (lambda x: x.select_scatter(torch.ones(4), 0, -2), 1),
    "amax": (lambda x: x.amax(0), 0),
    "min": (lambda x: torch.min(x, -x).min(), 0),
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x != "circular")) for x in TOO_SHORT])
def test_an_axis_that_is_too_short_for_an_operator_is_refused(name):
    function, rows = TOO_SHORT[name]
    model = compiled(function)
    check(model, function, (rows + 1, 4), (5, 4))
    with pytest.raises((RuntimeError, IndexError)):
        function(torch.ones(rows, 4))
    with pytest.raises(tw.Error, match=f"batch = {rows}"):
        model(torch.ones(rows, 4))


def test_a_size_that_the_model_refuses_is_refused():
    model = compiled(checked)
    with pytest.raises(tw.Error, match=r"batch = 1.*needs a real batch"):
        model(torch.ones(1, 4))
    check(model, checked, (2, 4))


def test_a_model_that_asks_but_does_the_same_stays_in_one_piece():
    def attend(x):
        heads = x.view(1, 2, -1, 2).transpose(2, 3).contiguous().transpose(2, 3)
        return nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=bool(x.shape[0] > 1))

    model = compiled(attend)
    assert model.outputs[0].shape == (1, 2, "batch", 2)
    check(model, attend, (1, 4), (3, 4))
