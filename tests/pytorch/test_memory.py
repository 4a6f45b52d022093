"""A module that remembers something outside its buffers is refused. One that only sets attributes is not."""

import pytest
import torch
from torch import nn

import tilewright as tw
from tilewright.frontends.pytorch import import_pytorch

X = torch.arange(3.0)


def module_of(forward):
    module = type("Model", (nn.Module,), {"forward": forward})().eval()
    module.register_buffer("cache", None)
    module.register_buffer("slots", torch.zeros(4, 3))
    module.level, module.history, module.position, module.table = torch.zeros(3), [], 0, None
    return module


def buffer_from_none(self, x):
    self.cache = x if self.cache is None else self.cache + x
    return self.cache * 2


def tensor_attribute(self, x):
    self.level = self.level + x
    return self.level * 2


def growing_list(self, x):
    self.history.append(x)
    return torch.stack(self.history).sum(0)


def counter(self, x):
    self.slots[self.position] = x
    self.position += 1
    return self.slots.sum(0)


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize(
    ("forward", "name"),
    [(buffer_from_none, "cache"), (tensor_attribute, "level"), (growing_list, "history"), (counter, "position")],
)
def test_what_the_next_call_needs_is_refused(forward, name):
    module = module_of(forward)
    with pytest.raises(tw.Error, match=f"changes its '{name}' as it runs"):
        import_pytorch(module, None, X)
    assert (module.cache, module.history, module.position, module.level.tolist()) == (None, [], 0, [0, 0, 0])
    assert type(module.slots) is torch.Tensor and not module.slots.any()


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_a_table_a_kept_result_and_a_count_of_calls_are_harmless():
    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(3).type_as(x).cos() + x.new_ones(3)
        self.level = (x * self.table + torch.tensor([1.0, 2.0, 3.0])).relu_()
        self.position += 1
        self.slots += 1
        return self.level + self.slots[0]

    session, eager = tw.compile(module_of(forward), example_inputs=X).session(), module_of(forward)
    for x in (X, -X):
        torch.testing.assert_close(torch.from_numpy(session(x)), eager(x))
