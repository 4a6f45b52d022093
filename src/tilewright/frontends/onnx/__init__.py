"""The ONNX importer."""

from tilewright.frontends.onnx import (  # noqa: F401  (they fill CONVERTERS)
    attention,
    blocks,
    casts,
    layers,
    maths,
    microsoft,
    microsoft_attention,
    pooling,
    quantised,
    random,
    recurrent,
    sampling,
    shaping,
    signal,
)
from tilewright.frontends.onnx.importer import apply_onnx, import_onnx

__all__ = ["apply_onnx", "import_onnx"]
