"""Language models: from a checkpoint to text. Internal, but for `compile_llm` and `LanguageModel`."""

import importlib.util

from tilewright.errors import Error


def require_packages(*names: str) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise Error(f"language models need the package {name}: pip install 'tilewright[llm]'")
