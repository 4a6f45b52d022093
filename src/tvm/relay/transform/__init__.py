"""Passes over Relay modules. See docs/relay.md."""

from tvm._modules import missing_attribute
from tvm.relay._operator import refused as _refused
from tvm.relay.transform.transform import *

gradient = FirstOrderGradient = _refused("gradients are")

__getattr__ = missing_attribute(__name__)
