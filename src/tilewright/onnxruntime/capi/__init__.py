"""Where libraries find ONNX Runtime's exceptions. Under another name it is imported again, so it defines nothing."""

from tilewright.onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_pybind11_state
