"""Between a call's attributes and those that its text shows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tvm._views import plain
from tvm.error import TVMError
from tvm.relay._kinds import unboxed
from tvm.relay._operator import Argument, Op
from tvm.relay._text.fields import REQUIRED, fields_of
from tvm.relay._text.metadata import Unread
from tvm.relay.expr import Call, Constant, Expr
from tvm.runtime.devices import device

_PARAMETERS = {
    "virtual_device": "device",
    "src_virtual_device": "src_device",
    "dst_virtual_device": "dst_device",
    "sorted": "is_sorted",
}
"""Fields that an operator's function may have under another name."""
_FIXED: dict[str, dict[str, object]] = {
    "qnn.batch_matmul": {"transpose_b": True},
    "sort": {"dtype": ""},
    "nn.space_to_depth": {"mode": ""},
}
"""Fields that have one value in every call."""


def _parameter(op: Op, field: str) -> str:
    return field if field in op.signature.parameters else _PARAMETERS.get(field, field)


def _same(a: object, b: object) -> bool:
    return bool(unboxed(a) == unboxed(b))


def shown(call: Call) -> tuple[list[Expr], dict[str, object]]:
    """The positional arguments and the attributes. One that was given as an expression is that expression."""
    op, attrs = call.op, dict(call.attrs)
    if not isinstance(op, Op):
        return call.args, attrs
    computed = {name: call.args[at.position] for name, at in attrs.items() if isinstance(at, Argument)}
    attrs |= computed | _FIXED.get(op.name, {})
    found = {}
    for field, default in fields_of(op.attrs_type_key).items():
        name = _parameter(op, field)
        if name in attrs and not _same(value := attrs.pop(name), default):
            found[field] = device(value) if field.endswith("virtual_device") and isinstance(value, str | int) else value
    own_defaults = op.attributes({})
    found |= {name: value for name, value in attrs.items() if not _same(value, own_defaults.get(name, REQUIRED))}
    return call.args[: len(call.args) - len(computed)], found


def call_of(op: Op, args: Sequence[Expr], written: Mapping[str, object]) -> Call:
    if op.num_inputs == -1 or "attrs" in op.signature.parameters:  # a program's own operator
        return Call(op, args, written)
    fields, operands = fields_of(op.attrs_type_key), list(args[: len(op.inputs)])
    # TVM's arange, for one, has its attributes as arguments too.
    names = [name for name in op.signature.parameters if name not in op.inputs]
    if len(args) > len(op.inputs) + len(names):
        raise TVMError(f"{op.name} takes {len(op.inputs)} operands, not {len(args)}")
    written = {**written, **dict(zip(names, args[len(op.inputs) :], strict=False))}
    given: dict[str, object] = {}
    for field, value in {**fields, **written}.items():
        name = _parameter(op, field)
        if value is REQUIRED or name in op.inputs:
            continue
        if name not in op.signature.parameters:
            if field not in fields or not (field not in written or value in ("", _FIXED.get(op.name, {}).get(field))):
                raise TVMError(f"{op.name} has no attribute {field!r}")
        elif isinstance(value, Unread):
            raise TVMError(str(value))
        elif isinstance(value, Constant) and name not in op.tensors:
            given[name] = plain(np.asarray(value.data))
        elif isinstance(value, Expr):
            given[name] = Argument(len(operands))
            operands.append(value)
        else:
            given[name] = unboxed(value)
    for name in op.signature.parameters:
        if name not in (*op.inputs, *given, *op.defaults):
            raise TVMError(f"{op.name} needs the attribute {name!r}")
    return Call(op, operands, op.attributes(given))
