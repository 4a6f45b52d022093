"""What every kind of function has."""

from __future__ import annotations

import enum

from tvm.ir.attrs import WithAttrs
from tvm.ir.expr import RelayExpr


class CallingConv(enum.IntEnum):
    DEFAULT = 0
    C_PACKED_FUNC = 1
    DEVICE_KERNEL_LAUNCH = 2


class BaseFunc(WithAttrs, RelayExpr):
    pass
