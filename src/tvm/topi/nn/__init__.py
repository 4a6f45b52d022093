"""The operators of neural networks."""

from tvm._modules import alias, missing_attribute
from tvm.topi.nn import utils
from tvm.topi.nn.convolution import *
from tvm.topi.nn.layers import *
from tvm.topi.nn.pooling import *
from tvm.topi.nn.utils import get_pad_tuple as get_pad_tuple

alias(utils, f"{__name__}.util")
__getattr__ = missing_attribute(__name__)
