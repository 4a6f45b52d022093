"""ONNX Runtime's Python interface. `sys.modules["onnxruntime"] = tilewright.onnxruntime` gives it to any library."""

from tilewright.onnxruntime import capi as capi
from tilewright.onnxruntime.binding import IOBinding
from tilewright.onnxruntime.declarations import ModelMetadata, NodeArg
from tilewright.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tilewright.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from tilewright.onnxruntime.session import InferenceSession
from tilewright.onnxruntime.values import OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]

__version__ = "1.32.0"
"""The release of ONNX Runtime whose interface this is. Libraries compare it with the oldest that they support."""


def get_version_string() -> str:
    return __version__


def _nothing_to_do(*arguments: object, **named: object) -> None:
    """Tilewright has no log and no telemetry, and finds its own libraries."""


disable_telemetry_events = enable_telemetry_events = preload_dlls = _nothing_to_do
set_default_logger_severity = set_default_logger_verbosity = _nothing_to_do
