"""The targets that tests run on."""

from __future__ import annotations

import os

from tvm.runtime.devices import Device, device


def ctx_list(variable: str = "RELAY_TEST_TARGETS") -> list[tuple[str, Device]]:
    """Those that exist of llvm and cuda, or of the comma-separated targets in an environment variable."""
    targets = [target.strip() for target in (os.environ.get(variable) or "llvm,cuda").split(",")]
    return [(target, device(target)) for target in targets if device(target).exist]
