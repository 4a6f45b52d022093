"""Operators that a user defines with tw.te."""

import numpy as np
import onnx
import pytest

import tilewright as tw
from tilewright import te

MODEL = """
    <ir_version: 10, opset_import: ["" : 21, "com.example" : 1]>
    model (float[rows, 37] x, int64[rows] picks) => (float[rows, 37] y, float[rows] picked) {
        positive = Relu(x)
        smooth, picked = com.example.Smooth <width = 3, gain = 0.5> (positive, picks)
        y = Add(smooth, x)
    }"""


def smooth(x, picks, *, width, gain):
    rows, columns = x.shape
    padded = te.compute((rows, columns + width - 1), lambda i, j: te.if_then_else(j < columns, x[i, j], 0.0))
    k = te.reduce_axis(width)
    sums = te.compute(x.shape, lambda i, j: te.sum(padded[i, j + k], k))
    return te.compute(x.shape, lambda i, j: sums[i, j] * gain / rows), te.compute((rows,), lambda i: x[i, picks[i]])


def compiled(define):
    return tw.compile(onnx.parser.parse_model(MODEL), operators={"com.example.Smooth": define})


def test_an_onnx_operator_of_several_stages_and_results(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MODELS", "1")
    x, picks = np.random.default_rng(0).standard_normal((5, 37), "float32"), np.array([0, 36, 3, 3, 20])
    positive = np.maximum(x, 0)
    sums = sum(np.pad(positive, [(0, 0), (0, 2)])[:, k : k + 37] for k in range(3))
    for define, gain in ((smooth, 0.5), (lambda *inputs, width, gain: smooth(*inputs, width=width, gain=2.0), 2)):
        model = compiled(define)  # the second must not come from the cache
        y, picked = model(x, picks)
        np.testing.assert_allclose(y, sums * gain / 5 + x, rtol=1e-5, atol=1e-6)
        np.testing.assert_array_equal(picked, positive[range(5), picks])
    with pytest.raises(tw.Error, match="out of range"):
        model(x, picks + 1)
    with pytest.raises(tw.Error, match="not supported"):
        tw.compile(onnx.parser.parse_model(MODEL))


def test_an_index_into_a_single_element_is_checked():
    text = '<ir_version: 10, opset_import: ["" : 21, "c" : 1]> g (float[1] x, int64[3] picks) => (float[3] y)'
    operators = {"c.Pick": lambda x, picks: te.compute(picks.shape, lambda i: x[picks[i]])}
    model = tw.compile(onnx.parser.parse_model(text + "{ y = c.Pick(x, picks) }"), operators=operators)
    assert model(np.float32([7]), np.array([0, 0, 0])).tolist() == [7, 7, 7]
    with pytest.raises(tw.Error, match="out of range"):
        model(np.float32([7]), np.array([0, 1, 0]))


@pytest.mark.parametrize(
    ("define", "problem"),
    [
        (lambda x, picks: x, "raised TypeError.*unexpected keyword"),
        (lambda x, picks, **_: 1.0, "must give a tensor"),
        (lambda x, picks, **_: x, "output 'picked' is not supported"),
        (lambda x, picks, **_: (te.placeholder((3,), name="other"), x), "'other' is neither"),
        (lambda x, picks, **_: (te.compute((te.var("n"),), lambda i: x[0, 0]), x), "variable 'n'"),
    ],
)
def test_a_faulty_definition_is_named(define, problem):
    with pytest.raises(tw.Error, match=f"node .*Smooth.*{problem}"):
        compiled(define)


@pytest.mark.slow
def test_a_pytorch_operator():
    import torch

    @torch.library.custom_op("tests::shifted", mutates_args=())
    def shifted(parts: list[torch.Tensor], by: int = 2, *, fill: float = -1.0) -> torch.Tensor:
        return torch.nn.functional.pad(sum(parts)[:, by:], (0, by), value=fill)

    shifted.register_fake(lambda parts, by=2, *, fill=-1.0: torch.empty_like(parts[0]))

    def define(parts, by, *, fill):
        shape = parts[0].shape
        total = te.compute(shape, lambda *i: sum(part[i] for part in parts))
        return te.compute(shape, lambda i, j: te.if_then_else(j + by < shape[1], total[i, j + by], fill))

    class Model(torch.nn.Module):
        def forward(self, x):
            return shifted([x, x.exp()]) * shifted([x], 1, fill=3.0)

    x = torch.randn(4, 9, generator=torch.Generator().manual_seed(0))
    program = torch.export.export(Model(), (x,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    model = tw.compile(program, operators={"tests::shifted": define})
    np.testing.assert_allclose(model(x[:3].numpy()), Model()(x[:3]), rtol=1e-5)
    with pytest.raises(tw.Error, match=r"gives float32\(2,\), but PyTorch expects"):
        tw.compile(program, operators={"tests.shifted": lambda *_, fill: te.compute((2,), lambda i: te.const(fill))})
