"""The operators of neural networks."""

from tvm.topi.nn import utils
from tvm.topi.nn.bitserial import *
from tvm.topi.nn.blocked import *
from tvm.topi.nn.convolution import *
from tvm.topi.nn.hooks import *
from tvm.topi.nn.layers import *
from tvm.topi.nn.matching import *
from tvm.topi.nn.pooling import *
from tvm.topi.nn.qnn import *
from tvm.topi.nn.recurrent import *
from tvm.topi.nn.sparse import *
from tvm.topi.nn.utils import *
from tvm.topi.nn.winograd import *
from tvm.topi.utils import equal_const_int, get_const_int, simplify
