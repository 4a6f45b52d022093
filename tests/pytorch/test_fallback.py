"""What torch.compile leaves to PyTorch, and the seams between that and our pieces."""

import copy

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.frontends.pytorch import piece


@torch.library.custom_op("tests::twisted", mutates_args=())
def twisted(x: torch.Tensor) -> torch.Tensor:
    """Its result has other strides than were traced, and depends on those of its operand."""
    return (x * x.stride(0) + x.storage_offset()).mT.contiguous().mT


@torch.library.custom_op("tests::count_into", mutates_args=["total"])
def count_into(x: torch.Tensor, total: torch.Tensor) -> None:
    total += (x > 0).sum()


twisted.register_fake(lambda x: x.new_empty(x.shape))


@pytest.fixture
def plans(monkeypatch):
    made, compile_model = [], piece.compile_model
    monkeypatch.setattr(piece, "compile_model", lambda *a, **k: made.append(compile_model(*a, **k)) or made[-1])
    return made


def compiled(function, **options):
    return torch.compile(function, backend="tilewright", fullgraph=True, **options)


def agree(ours, theirs, *inputs):
    copies = copy.deepcopy(inputs)
    torch.testing.assert_close((ours(*copies), copies), (theirs(*inputs), inputs))


def taken(subjects):
    return {subjects.pop() for _ in range(len(subjects))}


def test_pytorch_runs_what_has_no_converter_between_two_pieces_and_it_is_logged_once(plans, caplog, left_to_pytorch):
    def function(x):
        y = x * 2
        refused = F.avg_pool2d(y[None], 2, divisor_override=3)  # the operator has a converter, but not for this
        return (y.mode().values + (y + 1).mode(0).values.sum()).sin(), refused - 1, F.avg_pool2d(y[None], 2)

    agree(compiled(function), function, torch.randn(4, 6))
    assert len(plans) == 2
    assert [message for name, _, message in caplog.record_tuples if name == "tilewright.pytorch"] == [
        "Tilewright leaves aten.avg_pool2d to PyTorch: divisor_override is not supported",
        "Tilewright leaves aten.mode to PyTorch: it has no converter",
    ]
    left_to_pytorch.clear()


@pytest.mark.slow
def test_strides_views_and_changes_cross_the_seams(left_to_pytorch):
    def function(x, total):
        y = (x + 1).t()
        z = twisted(y[1:, ::2])
        count_into(z, total)
        x[0] += z.reshape(-1)[1]
        z.add_(total)
        return y, y[1], z[0], z, y.clone(), x[1], y.t()[:1].as_strided((2, 2), (7, 2)) * 3

    fast = compiled(function)
    agree(fast, function, torch.randn(4, 6), torch.zeros(()))
    x = torch.randn(4, 6)
    results = fast(x, torch.zeros(()))
    storages = [y.untyped_storage().data_ptr() for y in (*results, x)]
    assert list(map(storages.index, storages)) == [0, 0, 2, 2, 4, 5, 6, 5]
    assert taken(left_to_pytorch) == {"tests.twisted", "tests.count_into"}


def test_as_strided_finds_the_gaps_that_were_traced(left_to_pytorch):
    def function(x):
        spread = x.new_empty_strided((2, 3), (8, 2)).copy_(x * 2)
        return spread.as_strided((3, 2), (2, 8)) + 1

    agree(compiled(function), function, torch.randn(2, 3))
    assert "aten.new_empty_strided" in taken(left_to_pytorch)


@pytest.mark.slow
def test_sizes_and_numbers_cross_the_seams(plans, left_to_pytorch):
    def function(x, n):
        flat, scale = (x * 2).flatten(), x.max().item()
        pairs = torch.view_as_real(torch.view_as_complex(torch.stack([flat, flat + n], -1)).sqrt())
        runs = torch.unique_consecutive(pairs[:, 0].round())
        return pairs.view(x.shape[0], -1).sum(1) * scale / n, torch.cat([runs, runs]) + runs.shape[0], runs.shape[0]

    fast = compiled(function, dynamic=True)
    for rows, columns, n in ((3, 5, 7), (4, 9, 2), (6, 2, 11)):
        agree(fast, function, torch.randn(rows, columns) * 3, n)
    assert len(plans) <= 3
    assert taken(left_to_pytorch) == {"aten.sqrt", "aten.unique_consecutive"}


@pytest.mark.slow
def test_each_draw_is_made_once_and_follows_the_seed(left_to_pytorch):
    def function(x):
        ours = torch.rand_like(x)
        first, second = torch.poisson(x + ours), torch.poisson(x + ours)
        return ours, (ours.view(-1) + first) - first, first, second

    fast, x = compiled(function), torch.full((64,), 9.0)
    runs = [(torch.manual_seed(seed), fast(x))[1] for seed in (1, 1, 2)]
    torch.testing.assert_close(runs[0], runs[1])
    torch.testing.assert_close(runs[0][0], runs[0][1])
    assert not torch.equal(runs[0][2], runs[0][3])
    assert not any(map(torch.equal, runs[0], runs[2]))
    assert taken(left_to_pytorch) == {"aten.poisson"}


@pytest.mark.slow
def test_branches_other_devices_and_checks_are_left_whole(left_to_pytorch):
    def function(x):
        y = torch.cond(x.sum() > 0, lambda x: x.mode().values + 1, lambda x: x.sum(1), (x * 2,))
        return y + 1, torch.linalg.cholesky(x).sum(), (x.to("meta") + 1).shape

    fast = compiled(function)
    agree(fast, function, torch.eye(3) + 0.5)
    with pytest.raises(torch.linalg.LinAlgError):
        fast(-torch.eye(3))
    assert {"cond", "aten.linalg_cholesky_ex"} <= taken(left_to_pytorch)


def test_a_graph_that_cannot_be_traced_rightly_runs_as_it_is(left_to_pytorch):
    def function(x, labels):
        return F.multilabel_margin_loss(x * 2, labels)

    agree(compiled(function), function, torch.tensor([0.1, 0.2, 0.4]), torch.tensor([0, -1, 1]))
    assert "multilabel_margin_loss" in left_to_pytorch.pop()


def test_a_piece_that_fails_to_compile_runs_in_pytorch_unless_that_is_forbidden(monkeypatch, left_to_pytorch):
    def fail(*_):
        raise tw.Error("no room")

    def function(x):
        return (x + 1).view(-1), x.sum()

    monkeypatch.setattr(piece, "compile_model", fail)
    fast = compiled(function)
    for _ in range(2):
        agree(fast, function, torch.randn(2, 3))
    assert "no room" in left_to_pytorch.pop()
    with pytest.raises(tw.Error, match="no room"):
        compiled(function, options={"fallback": False})(torch.ones(2, 3))
    with pytest.raises(tw.Error, match="precision must be"):
        compiled(function, options={"precision": "exact"})(torch.ones(2, 3))
