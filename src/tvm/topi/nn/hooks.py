"""Generic functions through which a program rewrites an operator's calls for some targets. By default they don't."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvm.target.generic_func import generic_func

_LEGALIZED = "batch_matmul bitserial_conv2d conv2d conv2d_transpose conv3d_transpose dense matmul"
_ALTERED = "conv2d conv2d_transpose conv3d dense"
_LOWEST_LEVEL = 1


def _unchanged_call(attrs: object, inputs: object, types: object) -> None:
    return None


def _unchanged_layout(attrs: object, inputs: object, tinfos: object, out_type: object) -> None:
    return None


def _hook(operator: str, attribute: str, default: Callable[..., None]) -> Any:
    """It becomes the operator's attribute only once it is specialised, so that other builds skip its pass."""
    hook = generic_func(default)
    specialise = hook.register

    def register(*args: Any, **named: Any) -> Any:
        from tvm.relay.op import get

        if not get(operator).has_attr(attribute):
            get(operator).set_attr(attribute, hook, _LOWEST_LEVEL)
        return specialise(*args, **named)

    hook.register = register
    return hook


_HOOKS = {f"{name}_legalize": _hook(f"nn.{name}", "FTVMLegalize", _unchanged_call) for name in _LEGALIZED.split()}
_HOOKS |= {f"{x}_alter_layout": _hook(f"nn.{x}", "FTVMAlterOpLayout", _unchanged_layout) for x in _ALTERED.split()}
globals().update(_HOOKS)
__all__ = list(_HOOKS)
