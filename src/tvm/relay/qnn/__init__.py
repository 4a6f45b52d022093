"""Relay's operators on quantized tensors."""

from tvm._modules import missing_attribute as _missing_attribute
from tvm.relay.qnn import op, transform
from tvm.relay.qnn.op import (
    add,
    batch_matmul,
    concatenate,
    conv2d,
    dense,
    dequantize,
    mul,
    quantize,
    requantize,
    subtract,
)

__getattr__ = _missing_attribute(__name__)
