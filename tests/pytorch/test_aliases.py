"""Calls that give their operand's own memory, whose changes in place must reach it."""

import pytest
import torch
from torch.nn import functional

import tilewright as tw
from pytorch.test_programs import Call

X = torch.arange(6.0).reshape(2, 3)


def changes_across_dropouts(x):
    y, z = x * 2, x * 3
    functional.dropout(y, 0.5, training=False).add_(1)
    same = torch.dropout(z, 0.0, True)
    z.mul_(5)
    return y + same


def test_a_change_reaches_across_a_dropout_that_drops_nothing():
    program = torch.export.export(Call(changes_across_dropouts), (X,))
    before, wanted = str(program.graph), changes_across_dropouts(X)
    assert tw.compile(program)(X).tolist() == wanted.tolist()
    assert str(program.graph) == before
    assert torch.equal(torch.compile(changes_across_dropouts, backend="tilewright")(X), wanted)


@pytest.mark.parametrize("equation", ["ab->ba", "ab->b"])
def test_a_change_of_an_einsum_is_right_or_refused(equation):
    def change(x):
        y = x * 2
        return torch.einsum(equation, y).add_(1).sum() + y

    if equation == "ab->ba":
        with pytest.raises(tw.Error, match="einsum gives a view"):
            tw.compile(Call(change), example_inputs=X)
    else:
        assert tw.compile(Call(change), example_inputs=X)(X).tolist() == change(X).tolist()
