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
