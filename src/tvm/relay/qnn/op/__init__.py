"""Operators on integers that stand for real numbers."""

from collections.abc import Callable as _Callable
from typing import Any as _Any

from tvm.relay._operator import register_op_attr as _register_op_attr
from tvm.relay.qnn._config import RequantizeConfig, current_requantize_config, requantize_config
from tvm.relay.qnn.op.activations import *
from tvm.relay.qnn.op.layers import *
from tvm.topi.nn.qnn import SQNN_DTYPE_TO_CODE


def register_qnn_legalize(op_name: str, legal_op: _Callable[..., _Any] | None = None, level: int = 10) -> _Any:
    return _register_op_attr(op_name, "FTVMQnnLegalize", legal_op, level)


def register_qnn_canonicalize(op_name: str, legal_op: _Callable[..., _Any] | None = None, level: int = 10) -> _Any:
    return _register_op_attr(op_name, "FTVMQnnCanonicalize", legal_op, level)
