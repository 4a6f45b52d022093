"""For the authors of importers: another framework's attributes and names, in Relay's terms."""

from __future__ import annotations

import ast
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tvm.error import OpAttributeInvalid, OpAttributeRequired, OpAttributeUnImplemented, OpNotImplemented, TVMError
from tvm.relay import op
from tvm.relay.expr import Expr, var

_log = logging.getLogger("tvm.relay.frontend")
_BOOKKEEPING = {"tvm_custom", "_output_shapes", "_input_shapes", "T", "use_cudnn_on_gpu", "_node_name", "is_training"}
_BOOKKEEPING |= {"_target_layout"}


def get_relay_op(op_name: str) -> Any:
    """The function that makes calls of an operator, which may be named without its `nn.` or the like."""
    *groups, name = op_name.split(".")
    homes = [getattr(op, ".".join(groups), None)] if groups else [op, op.nn, op.image, op.vision]
    found = next((getattr(home, name) for home in homes if callable(getattr(home, name, None))), None)
    if found is None:
        raise OpNotImplemented(f"there is no operator {op_name!r}")
    return found


class RequiredAttr:
    """The default of an attribute that has none."""


_REQUIRED = RequiredAttr()


def _numbers(kind: type, text: str) -> tuple[Any, ...]:
    items = [item.strip() for item in text.strip("()[] ").split(",")]
    return tuple(None if item == "None" else kind(item) for item in items if item)


def _getter(parse: Callable[[str], Any]) -> Callable[..., Any]:
    def get(self: StrAttrsDict, key: str, default: Any = _REQUIRED) -> Any:
        if key in self.attrs:
            return parse(self.attrs[key])
        if isinstance(default, RequiredAttr):
            raise OpAttributeRequired(f"the attribute {key!r} is required")
        return default

    return get


class StrAttrsDict:
    """Attributes that are all text, as MXNet's are."""

    def __init__(self, attrs: Mapping[str, str]) -> None:
        self.attrs = attrs

    def has_attr(self, key: str) -> bool:
        return key in self.attrs

    get_str = _getter(lambda text: text)
    get_float = _getter(float)
    get_int = _getter(lambda text: None if text == "None" else int(text))
    get_bool = _getter(lambda text: text.strip().lower() in ("true", "1", "t", "y", "yes"))
    get_int_tuple = get_int_list = _getter(lambda text: _numbers(int, text))
    get_float_tuple = _getter(lambda text: _numbers(float, text))
    get_tuple_tuple_int = _getter(lambda text: tuple(map(tuple, ast.literal_eval(text))))


class AttrCvt:
    """Calls an operator with converted attributes.

    A transform is the new name, or (new name, default), or (new name, default, function of the value).
    """

    def __init__(
        self,
        op_name: str | Callable[[Mapping[str, Any]], str],
        transforms: Mapping[str, Any] | None = None,
        excludes: Sequence[str] | None = None,
        disables: Sequence[str] | None = None,
        ignores: Sequence[str] | None = None,
        extras: Mapping[str, Any] | None = None,
        custom_check: tuple[Callable[[Mapping[str, Any]], bool], str] | None = None,
    ) -> None:
        self._name, self._transforms, self._extras, self._check = op_name, transforms or {}, extras or {}, custom_check
        self._excluded, self._disabled, self._ignored = (set(names or ()) for names in (excludes, disables, ignores))

    def __call__(self, inputs: Sequence[Expr], attrs: Mapping[str, Any], *args: object) -> Any:
        if self._check and not self._check[0](attrs):
            raise OpAttributeInvalid(self._check[1])
        name, converted = self._name if isinstance(self._name, str) else self._name(attrs), {}
        for key, value in attrs.items():
            if key in self._excluded:
                raise OpAttributeUnImplemented(f"{name} doesn't support the attribute {key!r}")
            if key in self._disabled:
                _log.debug("the attribute %r of %s is disabled", key, name)
            elif key not in self._ignored and key not in _BOOKKEEPING:
                converted.update(self._converted(key, value))
        return get_relay_op(name)(*inputs, **{**converted, **self._extras})

    def _converted(self, key: str, value: Any) -> dict[str, Any]:
        transform = self._transforms.get(key, key)
        name, *rest = [transform] if isinstance(transform, str) else transform
        default, function = [*rest, None, None][:2]
        value = default if value is None else value
        return {name: function(value) if function and value is not None else value}


class Renamer(AttrCvt):
    def __init__(self, new_name: str) -> None:
        super().__init__(new_name)


class ExprTable:
    """A model's expressions by name, and the values of its weights."""

    def __init__(self) -> None:
        self.exprs: dict[str, Expr] = {}
        self.params: dict[str, Any] = {}
        self.const_ctr, self.in_padding = 1, False

    def new_const(self, value: Any, shape: Any = None, dtype: str = "float32", source_name: str | None = None) -> Expr:
        from tvm.relay.frontend.common import set_span

        name, self.const_ctr = f"_param_{self.const_ctr}", self.const_ctr + 1
        made = var(name, shape=np.shape(value) if hasattr(value, "shape") else shape, dtype=dtype)
        self.params[name], self.exprs[name] = value, set_span(made, source_name) if source_name else made
        return self.exprs[name]

    def get_expr(self, name: str) -> Expr:
        return self.exprs[name]

    def set_expr(self, name: str, expr: Expr, force_override: bool = False) -> None:
        if not isinstance(expr, Expr):
            raise TVMError(f"{name!r} must be a Relay expression, not a {type(expr).__name__}")
        if force_override or name not in self.exprs:
            self.exprs[name] = expr

    def has_expr(self, name: str) -> bool:
        return name in self.exprs

    def set_padding(self, paddings: object) -> None:
        self.paddings, self.in_padding = paddings, True

    def clear_padding(self) -> None:
        self.in_padding = False


class DuplicateFilter:
    """Lets each message through to a log once."""

    def __init__(self) -> None:
        self._seen: set[object] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.msg not in self._seen
        self._seen.add(record.msg)
        return is_new
