"""Without the extra `llm` these tests are skipped, but in CI that is a failure."""

import importlib.util
import os

import pytest

if importlib.util.find_spec("gguf") is None and not os.environ.get("CI"):

    def pytest_pycollect_makemodule(module_path, parent):
        return WithoutExtra.from_parent(parent, path=module_path)


class WithoutExtra(pytest.Module):
    def collect(self):
        pytest.skip("the extra llm is not installed")
