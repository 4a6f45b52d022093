"""Buffers that a module changes become state, beside eager."""

import copy

import pytest
import torch
from torch import nn

import tilewright as tw


class Holder(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.inner = step, nn.Module()
        self.register_buffer("total", torch.arange(6.0).reshape(2, 3))
        self.register_buffer("fixed", torch.tensor(3.0))
        self.inner.register_buffer("calls", torch.tensor(0), persistent=False)
        self.eval()

    def forward(self, x):
        return self.step(self, x)


def in_place(self, x):
    before = self.total * self.fixed
    self.total.index_copy_(0, self.inner.calls[None] % 2, x.sum(0, keepdim=True))
    self.inner.calls.add_(1)
    return before + self.total + self.inner.calls


def assigned(self, x):
    self.total = self.total * 0.5 + x.sum(0)
    self.inner.calls += 1
    return self.total * self.inner.calls


def growing(self, x):
    self.total = torch.cat([self.total, x + self.total.shape[0]])
    return self.total.cumsum(0)


def follow(model, module, rows=(2, 2, 2)):
    session, generator = model.session(), torch.Generator().manual_seed(0)
    for _ in range(2):
        eager = copy.deepcopy(module)
        for count in rows:
            x = torch.randn(count, 3, generator=generator)
            torch.testing.assert_close(torch.as_tensor(session(x)), eager(x))
        for name, array in session.read().items():
            torch.testing.assert_close(torch.as_tensor(array), eager.get_buffer(name))
        session.reset()


@pytest.mark.parametrize("step", [pytest.param(in_place, marks=pytest.mark.slow), assigned])
def test_changed_buffers_are_state(step):
    module = Holder(step)
    model = tw.compile(module, example_inputs=torch.ones(2, 3), threads=1)
    assert [x.name for x in model.inputs] == ["x", "inner.calls", "total"]
    assert module.inner.calls == 0
    assert module.total.sum() == 15
    follow(model, module)
    with pytest.raises(tw.Error, match=r"model.session\(\)"):
        model(torch.ones(2, 3))


@pytest.mark.slow
@pytest.mark.parametrize("max_sizes", [{}, {"total[0]": 9}], ids=["replaced", "in place"])
def test_a_buffer_may_grow(max_sizes):
    module, options = Holder(growing), {"shapes": {"x": ("rows", 3)}, "max_sizes": max_sizes}
    model = tw.compile(module, example_inputs=torch.ones(2, 3), threads=1, **options)
    (state,) = model._plan.states
    assert (state.next.storage == state.current.storage) == bool(max_sizes)
    follow(model, module, rows=(2, 1, 0, 4))


@pytest.mark.slow
def test_a_buffer_beyond_its_bound_is_refused():
    with pytest.raises(tw.Error, match=r"'total' has the shape \(2, 3\), beyond max_sizes"):
        tw.compile(Holder(growing), example_inputs=torch.ones(2, 3), max_sizes={"total[0]": 1})


@pytest.mark.slow
@pytest.mark.parametrize("form", ["program", "file", "decomposed file"])
def test_an_exported_program_keeps_its_buffers(form, tmp_path):
    module = Holder(in_place)
    program = torch.export.export(module, (torch.ones(2, 3),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    if form != "program":
        torch.export.save(program if form == "file" else program.run_decompositions(), tmp_path / "holder.pt2")
    follow(tw.compile(program if form == "program" else tmp_path / "holder.pt2", threads=1), module, rows=(2, 3, 1))


@pytest.mark.slow
def test_a_buffer_that_is_only_written_is_no_state():
    def step(self, x):
        self.total = x * 2
        return self.total + 1

    assert tw.compile(Holder(step), example_inputs=torch.ones(2, 3), threads=1)(torch.ones(2, 3)).sum() == 18


def test_an_assignment_that_tracing_misses_is_refused():
    def step(self, x):
        self.total.data = self.total + x
        return self.total * 2

    with pytest.raises(tw.Error, match=r"assigns to `total.data`"):
        tw.compile(Holder(step), example_inputs=torch.ones(2, 3))


@pytest.mark.slow
@pytest.mark.parametrize("step", [in_place, assigned])
def test_torch_compile_changes_the_modules_own_buffers(step):
    module, eager = Holder(step), Holder(step)
    compiled = torch.compile(module, backend="tilewright")
    with torch.no_grad():
        for n in range(3):
            torch.testing.assert_close(compiled(torch.full((2, 3), n + 1.0)), eager(torch.full((2, 3), n + 1.0)))
    torch.testing.assert_close(dict(module.named_buffers()), dict(eager.named_buffers()))


@pytest.mark.slow
def test_buffers_that_come_to_share_memory_are_not_changed_in_place():
    def remembering(keep):
        def step(self, x):
            self.total.add_(x)
            change, self.last = self.total - self.last, keep(self.total)
            return change

        module = Holder(step)
        module.register_buffer("last", torch.zeros(2, 3))
        return module

    with pytest.raises(tw.Error, match="'last' and 'total' share memory"):
        tw.compile(remembering(lambda x: x[:]), example_inputs=torch.ones(2, 3))
    module = remembering(torch.clone)
    follow(tw.compile(module, example_inputs=torch.ones(2, 3), threads=1), module)
