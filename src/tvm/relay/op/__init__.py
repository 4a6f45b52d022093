"""Relay's operators. Each is written as a function of graph values, mostly by way of topi: see `Op`."""

from tvm.relay._operator import get
from tvm.relay.op import annotation, image, nn, op, op_attrs, random, vision
from tvm.relay.op.annotation import device_copy, on_device
from tvm.relay.op.elementwise import *
from tvm.relay.op.movement import *
from tvm.relay.op.op import *
from tvm.relay.op.reductions import *

__all__ = [
    name
    for name, value in list(globals().items())
    if getattr(value, "__module__", "").startswith(__name__) and value.__module__ != op.__name__
]
