"""The exceptions, in the module that ONNX Runtime has them in."""

from tilewright.onnxruntime.errors import *  # noqa: F403
