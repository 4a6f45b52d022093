"""Relay's functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tvm.error import refuse_options
from tvm.ir import BaseFunc as BaseFunc
from tvm.ir import Span, Type, TypeVar
from tvm.relay.expr import Call as Call
from tvm.relay.expr import Expr, Var, with_fields
from tvm.relay.expr import Function as Function


def FunctionWithFields(
    function: Function,
    params: Sequence[Var] | None = None,
    body: Expr | None = None,
    ret_type: Type | None = None,
    ty_params: Sequence[TypeVar] | None = None,
    attrs: Mapping[str, object] | None = None,
    virtual_device: object = None,
    span: Span | None = None,
) -> Function:
    refuse_options("FunctionWithFields", virtual_device=virtual_device)
    return with_fields(function, params, body, ret_type, ty_params, attrs, span=span)
