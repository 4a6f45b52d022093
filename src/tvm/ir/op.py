"""Operators by name, for programs that have not imported Relay."""

from __future__ import annotations

from typing import Any

from tvm.ir.expr import RelayExpr
from tvm.tir.intrinsic_rules import register_intrin_lowering as register_intrin_lowering


class Op(RelayExpr):
    """Every operator is of the subclass in `relay/_operator.py`, which also holds its registered attributes."""

    _fields = ("name",)
    name: str

    @staticmethod
    def get(op_name: str) -> Op:
        from tvm.relay import _operator

        return _operator.get(op_name)

    @staticmethod
    def list_op_names() -> list[str]:
        from tvm.relay import _operator

        return _operator.operator_names()


def register_op_attr(op_name: str, attr_key: str, value: object = None, level: int = 10) -> Any:
    """Without a value, it is a decorator."""
    from tvm.relay import _operator

    return _operator.register_op_attr(op_name, attr_key, value, level)
