"""The targets to test on."""

from __future__ import annotations

import os
from typing import Any

from tvm.runtime.devices import Device, device

DEFAULT_TEST_TARGETS = ["llvm", "cuda", "opencl", "vulkan", "metal", "rocm"]
GPUS = ("cuda", "opencl", "vulkan", "metal", "rocm")


def listed_targets() -> list[str]:
    """Those of TVM_TEST_TARGETS, whether or not they can run here."""
    listed = [target.strip() for target in os.environ.get("TVM_TEST_TARGETS", "").split(";")]
    return list(dict.fromkeys(filter(None, listed))) or DEFAULT_TEST_TARGETS


def target_kind(target: Any) -> str:
    return (str(target).split() or [""])[0]


def device_enabled(target: Any) -> bool:
    kind = target_kind(target)
    return kind in map(target_kind, listed_targets()) and kind in Device.STR2MASK and device(kind).exist


def enabled_targets() -> list[tuple[str, Device]]:
    return [(target, device(target)) for target in listed_targets() if device_enabled(target)]
