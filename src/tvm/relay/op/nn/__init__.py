"""The operators of neural networks."""

from tvm._modules import missing_attribute as _missing_attribute
from tvm.relay.op.nn.compact import *
from tvm.relay.op.nn.layers import *
from tvm.relay.op.nn.training import *
from tvm.relay.op.nn.utils import *
from tvm.relay.op.nn.windows import *

__getattr__ = _missing_attribute(__name__)
