"""PyTorch's random operators have eager's distributions, and draw anew at each call."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from pytorch.test_programs import Call

COUNT = 20_000
WEIGHTS = torch.tensor([1.0, 0.0, 6.0, 3.0])
USUAL = {
    "rand": lambda x: torch.rand(x.shape),
    "randn_like": torch.randn_like,
    "randint": lambda x: torch.randint(-3, 4, x.shape),
    "bernoulli": torch.bernoulli,
    "dropout": lambda x: F.dropout(x, 0.3),
    "multinomial": lambda x: torch.multinomial(WEIGHTS.expand(x.shape[0], 4), 1),
}
RARER = {
    "randn": lambda x: torch.randn(x.shape, dtype=torch.float64),
    "rand_like": lambda x: torch.rand_like(x, dtype=torch.float16),
    "randint to a size": lambda x: torch.randint(x.shape[0], x.shape),
    "wide randint": lambda x: torch.randint(-(2**62), 2**62, x.shape),
    "randint_like": lambda x: torch.randint_like(x, 5),
    "randint_like from": lambda x: torch.randint_like(x, 250, 256, dtype=torch.uint8),
    "randperm": lambda x: torch.randperm(x.shape[0]),
    "bernoulli_": lambda x: x.clone().bernoulli_(0.1),
    "bernoulli_ of a tensor": lambda x: x.long().bernoulli_(x / 2),
    "uniform_": lambda x: x.clone().uniform_(-2, 5),
    "normal_": lambda x: x.clone().normal_(1, 3),
    "normal": lambda x: torch.normal(x, 2 * x),
    "normal of a size": lambda x: torch.normal(1.0, 2.0, x.shape),
    "normal of means": lambda x: torch.normal(x),
    "exponential_": lambda x: x.clone().exponential_(3),
    "cauchy_": lambda x: x.clone().cauchy_(1, 2),
    "log_normal_": lambda x: x.clone().log_normal_(),
    "geometric_": lambda x: x.long().geometric_(0.2),
    "random_": lambda x: x.to(torch.int8).random_(),
    "random_ of floats": lambda x: x.clone().random_(),
    "random_ to": lambda x: x.long().random_(7),
    "dropout of all": lambda x: F.dropout(x, 1.0),
    "channel dropout": lambda x: F.dropout1d(x.view(1, -1, 1), 0.3),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, training=True).round(decimals=3),
    "with replacement": lambda x: torch.multinomial(WEIGHTS, x.shape[0], replacement=True),
    "without replacement": lambda x: torch.multinomial(WEIGHTS.expand(x.shape[0], 4), 2) @ torch.tensor([4, 1]),
    "gumbel_softmax": lambda x: F.gumbel_softmax(torch.stack([x, -x], 1))[:, 0],
}


def distance(first, second):
    """Kolmogorov and Smirnov's. Two samples of 20,000 from one distribution exceed 0.035 once in 10^10 times."""
    first, second = (np.sort(np.asarray(x, "float64").ravel()) for x in (first, second))
    both = np.concatenate([first, second])
    return abs(
        np.searchsorted(first, both, "right") / first.size - np.searchsorted(second, both, "right") / second.size
    ).max()


def check_distributions(draws, target="cpu"):
    x = torch.full((COUNT,), 0.7)
    module = Call(lambda x: {name: draw(x) for name, draw in draws.items()})
    model = tw.compile(module, target, example_inputs=x, shapes={"x": ("n",)}, threads=1)
    for (name, theirs), ours, again in zip(module(x).items(), model(x), model(x), strict=True):
        assert torch.as_tensor(ours).dtype == theirs.dtype and ours.shape == theirs.shape, name
        assert distance(ours, theirs) < 0.035, name
        assert (ours != again).any() or name == "dropout of all", name


def test_the_usual_distributions():
    check_distributions(USUAL)


@pytest.mark.slow
def test_the_rarer_distributions():
    check_distributions(RARER)


@pytest.mark.slow
def test_distributions_on_a_gpu(gpu):
    check_distributions(USUAL, gpu)


def test_manual_seed_repeats_the_calls_of_torch_compile():
    fast = torch.compile(lambda x: torch.stack([torch.rand_like(x), torch.rand_like(x)]), backend="tilewright")

    def two_calls(seed):
        torch.manual_seed(seed)
        return torch.stack([fast(torch.zeros(16)) for _ in range(2)])

    first, other, again = map(two_calls, (1, 2, 1))
    assert torch.equal(first, again) and torch.cat([first, other]).unique().numel() == 128


@pytest.mark.slow
def test_each_turn_of_a_while_loop_draws_anew():
    def function(x):
        def turn(count, rows):
            return count + 1, torch.cat([rows[1:], torch.rand(1, 16)])

        return torch.while_loop(lambda count, _: count < 4, turn, (torch.tensor(0), x))[1]

    x = torch.zeros(4, 16)
    assert np.unique(tw.compile(Call(function), example_inputs=x, threads=1)(x)).size > 60


@pytest.mark.slow
@pytest.mark.parametrize(
    ("draw", "bad", "message"),
    [
        (torch.bernoulli, 1.5, r"in \[0, 1\]"),
        (lambda x: torch.normal(0.0, x), -1, "std >= 0"),
        (lambda x: torch.multinomial(x, 1), torch.nan, "contains either"),
        (lambda x: torch.multinomial(x, 1), 0, "sum of probabilities"),
    ],
)
def test_what_eager_refuses_to_draw_from_is_refused(draw, bad, message):
    x = torch.full((3,), float(bad))
    with pytest.raises(RuntimeError):
        draw(x)
    with pytest.raises(tw.Error, match=message):
        tw.compile(Call(draw), example_inputs=x, threads=1)(x)


def test_a_module_that_seeds_its_own_noise_is_refused():
    def function(x):
        torch.manual_seed(3)
        return torch.randn_like(x)

    with pytest.raises(tw.Error, match="seeds PyTorch's generator"):
        tw.compile(Call(function), example_inputs=torch.ones(3))
