"""TVM's published logs are for its own templates, so none is downloaded. One that is on disk can be read."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tvm.autotvm.record import load_from_file
from tvm.autotvm.task.dispatcher import ApplyHistoryBest

AUTOTVM_TOPHUB_LOC_VAR, AUTOTVM_TOPHUB_NONE_LOC = "TOPHUB_LOCATION", "NONE"
AUTOTVM_TOPHUB_ROOT_PATH = Path("~/.tvm/tophub").expanduser()


def context(target: Any, extra_files: Any = None) -> ApplyHistoryBest:
    return ApplyHistoryBest(extra_files)


def load_reference_log(backend: str, model: str, workload_name: str) -> list[Any]:
    """That workload's records for the model of device or, if there are none, for any."""
    paths = sorted(AUTOTVM_TOPHUB_ROOT_PATH.glob(f"{backend}_v*.log"))[-1:]
    pairs = [pair for pair in load_from_file(paths) if pair[0].task.name == workload_name]
    return [pair for pair in pairs if getattr(pair[0].target, "model", None) == model] or pairs
