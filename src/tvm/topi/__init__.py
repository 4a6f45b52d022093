"""The classic operator library. Each operator is Tilewright's one definition of it, under its classic signature."""

from tvm.topi import (
    _devices,
    image,
    math,
    nn,
    random,
    reduction,
    schedules,
    signal,
    sparse,
    tag,
    transform,
    utils,
    vision,
)
from tvm.topi.math import *
from tvm.topi.reduction import *
from tvm.topi.signal import dft, pi, stft
from tvm.topi.sparse import sparse_fill_empty_rows, sparse_reshape
from tvm.topi.transform import *
from tvm.topi.utils import InvalidShapeError, const_vector, get_const_tuple, make_idx, within_index

_devices.add_modules(__name__)
