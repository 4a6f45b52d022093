"""The operators of neural networks."""

from tvm._modules import alias, missing_attribute, spread
from tvm.topi.nn import utils
from tvm.topi.nn.convolution import *
from tvm.topi.nn.layers import *
from tvm.topi.nn.pooling import *
from tvm.topi.nn.utils import get_pad_tuple as get_pad_tuple

alias(utils, f"{__name__}.util")
spread(__name__, "batch_matmul conv1d conv2d conv2d_transpose conv3d dense depthwise_conv2d dilate elemwise flatten")
spread(__name__, "mapping pad softmax upsampling")
__getattr__ = missing_attribute(__name__)
