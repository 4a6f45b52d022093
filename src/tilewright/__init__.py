"""Tilewright compiles trained models to fast native code.

The names in `__all__` are the public API. Everything else is internal, and may change in any release.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tilewright import _imported  # noqa: F401  (it notes the time)
from tilewright.errors import Error

if TYPE_CHECKING:
    from tilewright import te
    from tilewright.api import compile
    from tilewright.compiler.build import build, lower
    from tilewright.llm.api import compile_llm
    from tilewright.llm.model import LanguageModel
    from tilewright.loading import load
    from tilewright.model import Model
    from tilewright.quantisation import Quantisation
    from tilewright.session import Session
    from tilewright.signature import TensorSpec
    from tilewright.tuner import tune
    from tilewright.tuning.report import Tuning

__version__ = "0.1.0"
__all__ = [
    "Error",
    "LanguageModel",
    "Model",
    "Quantisation",
    "Session",
    "TensorSpec",
    "Tuning",
    "build",
    "compile",
    "compile_llm",
    "load",
    "lower",
    "te",
    "tune",
]

# Imported at their first use: running a saved model needs neither the compiler nor onnx.
_HOMES = {
    "build": "compiler.build",
    "lower": "compiler.build",
    "compile": "api",
    "Model": "model",
    "Quantisation": "quantisation",
    "Session": "session",
    "TensorSpec": "signature",
    "load": "loading",
    "compile_llm": "llm.api",
    "LanguageModel": "llm.model",
    "te": "te",
    "tune": "tuner",
    "Tuning": "tuning.report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tilewright' has no attribute {name!r}")
    module = importlib.import_module(f"tilewright.{_HOMES[name]}")
    globals()[name] = module if name == _HOMES[name] else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*__all__, "__version__"})
