"""Without PyTorch these tests are skipped, but in CI that is a failure."""

import importlib.util
import os

import pytest

if importlib.util.find_spec("torch") is None and not os.environ.get("CI"):

    def pytest_pycollect_makemodule(module_path, parent):
        return WithoutTorch.from_parent(parent, path=module_path)


class WithoutTorch(pytest.Module):
    def collect(self):
        pytest.skip("torch is not installed")


@pytest.fixture(autouse=True)
def seeded_and_fresh():
    import torch

    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def left_to_pytorch(monkeypatch):
    """What torch.compile has fallen back for. A test must take it all out, so that none passes by PyTorch's work."""
    from tilewright.frontends.pytorch import fallback

    subjects = set()
    monkeypatch.setattr(fallback, "_logged", subjects)
    yield subjects
    assert not subjects
