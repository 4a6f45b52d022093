"""Sampling against its definition. Evenly spaced `uniform` numbers stand for chance, so nothing here is random."""

import functools

import numpy as np
import pytest

import tilewright as tw
from tilewright.compiler.flow import compile_model
from tilewright.dtype import FLOAT32
from tilewright.graph import Graph, Symbol, graph_input
from tilewright.llm.sampling import sample
from tilewright.llm.settings import Sampling
from tilewright.options import Options
from tilewright.target import parse_target
from tilewright.target.placement import parse_placement

SIZE = 601
NAMES = ("temperature", "top_k", "top_p", "uniform")
BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))
SETTINGS = [(1, SIZE, 1), (0.7, 40, 1), (1.3, SIZE, 0.9), (0.8, 50, 0.95), (5, 300, 0.5), (2, 1, 1), (1, SIZE, 1e-9)]


@functools.cache
def sampler(target, size=SIZE):
    rows = Symbol("rows", 1)
    inputs = [graph_input("logits", FLOAT32, (rows, size)), *(graph_input(name, FLOAT32, (rows,)) for name in NAMES)]
    options = Options(parse_placement(parse_target(target), {}), 1)
    return tw.Model(compile_model(Graph(inputs, [("tokens", sample(*inputs))]), options), 1)


def draw(target, logits, *settings):
    columns = np.broadcast_arrays(*(np.atleast_1d(np.float32(setting)) for setting in settings))
    logits = np.broadcast_to(np.float32(logits), (len(columns[0]), np.shape(logits)[-1]))
    return sampler(target, logits.shape[1]).run({"logits": logits, **dict(zip(NAMES, columns, strict=True))})[0]


def chances(logits, temperature, top_k, top_p):
    wide = np.float64(np.float32(logits))
    weights = np.exp((wide - wide.max()) / temperature) * (wide >= np.sort(wide)[-top_k])
    order = np.argsort(-wide)
    likelier = np.append(0, np.cumsum(weights[order]))[np.searchsorted(-wide[order], -wide)]
    weights *= (likelier < top_p * weights.sum()) | (top_p == 1)
    return weights / weights.sum()


def check(target, logits, setting, count):
    """Each token must be the one whose stretch of the running sum of chances holds its number."""
    uniform = np.float32([0, *(np.arange(count) + 0.5) / count, BELOW_ONE])
    tokens, expected = draw(target, logits, *setting, uniform), chances(logits, *setting)
    ends = np.cumsum(expected)[tokens]
    assert expected[tokens].all()
    assert (ends - expected[tokens] - 2e-6 <= uniform).all()
    assert (uniform <= ends + 2e-6).all()


def some_logits(size=SIZE):
    return np.random.default_rng(0).normal(3, 2.5, size)


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_distribution_is_the_definition(setting):
    check("cpu", some_logits(), setting, 1000)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cuda", "opencl", "vulkan"])
def test_on_gpus(kind, require_gpu):
    for setting in SETTINGS[2:6]:
        check(require_gpu(kind), some_logits(), setting, 4)
    assert draw(kind, some_logits(), 1, 1, 1, []).shape == (0,)


@pytest.mark.slow
@pytest.mark.parametrize("setting", [(1, 128256, 1), (0.8, 40, 0.95), (1, 128256, 0.9), (2, 70000, 1)])
def test_a_large_vocabulary(setting):
    check("cpu", some_logits(128256), setting, 40)


@pytest.mark.slow
@pytest.mark.parametrize("setting", SETTINGS)
def test_the_definition_is_that_of_transformers(setting):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    temperature, top_k, top_p = setting
    scores = torch.tensor(np.float32(some_logits())).double()[None] / temperature
    scores = transformers.TopPLogitsWarper(top_p)(None, transformers.TopKLogitsWarper(top_k)(None, scores))
    np.testing.assert_allclose(chances(some_logits(), *setting), scores.softmax(1)[0], atol=1e-12)


@pytest.mark.parametrize("setting", [(1, SIZE, 1), (1, 7, 1), (1, SIZE, 0.6), (1e-3, 20, 0.99), (1e30, 5, 1)])
def test_ties_masks_and_huge_logits(setting):
    masked = np.where(np.arange(SIZE) % 300 < 280, -np.inf, some_logits())
    for logits in (np.round(some_logits()), np.zeros(SIZE), masked, some_logits() * 1e30, some_logits() - 1e4):
        check("cpu", logits, setting, 50)


def test_each_row_has_its_own_logits_and_settings():
    logits = np.random.default_rng(1).normal(0, 2, (len(SETTINGS), SIZE))
    alone = [draw("cpu", row, *setting, 0.6)[0] for row, setting in zip(logits, SETTINGS, strict=True)]
    assert draw("cpu", logits, *np.transpose(SETTINGS), 0.6).tolist() == alone


def test_settings_that_round_to_zero_give_the_likeliest():
    assert draw("cpu", some_logits(), [0, 1], SIZE, [1, 0], 0.9).tolist() == [some_logits().argmax()] * 2


def test_logits_that_are_not_numbers_give_a_token_of_the_vocabulary():
    assert 0 <= draw("cpu", np.full(SIZE, np.nan), 1, 5, 0.5, 0.5)[0] < SIZE


def test_no_rows():
    assert draw("cpu", some_logits(), 1, 1, 1, []).shape == (0,)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [-1, np.nan, np.inf, 1e39, "1", None, True]),
        ("top_k", [0, -1, 2.5, True]),
        ("top_p", [0, 1.01, np.nan, "0.9"]),
        ("seed", [-1, 0.5, "a"]),
    ],
)
def test_bad_settings_are_named(name, values):
    for value in values:
        with pytest.raises(tw.Error, match=name):
            Sampling(**{name: value})
