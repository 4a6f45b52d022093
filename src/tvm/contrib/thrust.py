"""Thrust is not bound, as in a TVM that was built without it. Sorts and scans are Tilewright's own kernels."""

from __future__ import annotations

import logging

from tvm.target import Target


def maybe_warn(target: Target, func_name: str) -> None:
    if {"thrust", "rocthrust"} & set(target.libs):
        logging.getLogger(__name__).warning("'%s' asks for Thrust, but Tilewright's kernel does %s", target, func_name)


def can_use_thrust(target: Target, func_name: str) -> bool:
    maybe_warn(target, func_name)
    return False


can_use_rocthrust = can_use_thrust
