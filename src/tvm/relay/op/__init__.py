"""Relay's operators. Each is written as a function of graph values, mostly by way of topi: see `Op`."""

from tvm._modules import alias as _alias
from tvm._modules import missing_attribute as _missing_attribute
from tvm.relay._operator import get
from tvm.relay.op import annotation, image, nn, op, op_attrs, reduce, tensor, transform, vision
from tvm.relay.op.annotation import device_copy, on_device
from tvm.relay.op.op import *
from tvm.relay.op.reduce import *
from tvm.relay.op.tensor import *
from tvm.relay.op.transform import *

__all__ = [
    name
    for name, value in list(globals().items())
    if getattr(value, "__module__", "").startswith(__name__) and value.__module__ != op.__name__
]

_alias(op, f"{__name__}.reg")
_alias(reduce, f"{__name__}.algorithm")
__getattr__ = _missing_attribute(__name__)
