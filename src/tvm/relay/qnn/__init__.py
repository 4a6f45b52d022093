"""Relay's operators on quantized tensors."""

from tvm.relay.qnn import op, transform
from tvm.relay.qnn.op import *
