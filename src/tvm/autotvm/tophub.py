"""TVM's published logs are for its own templates, so none is downloaded."""

from __future__ import annotations

from typing import Any

from tvm._modules import missing_attribute
from tvm.autotvm.task.dispatcher import ApplyHistoryBest


def context(target: Any, extra_files: Any = None) -> ApplyHistoryBest:
    return ApplyHistoryBest(extra_files)


__getattr__ = missing_attribute(__name__)
