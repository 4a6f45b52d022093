"""The targets that tests run on."""

from __future__ import annotations

from tvm.relay.testing import config
from tvm.runtime.devices import Device


def ctx_list() -> list[tuple[str, Device]]:
    """Those that exist of llvm and cuda, or of the comma-separated NNVM_TEST_TARGETS."""
    return config.ctx_list("NNVM_TEST_TARGETS")
