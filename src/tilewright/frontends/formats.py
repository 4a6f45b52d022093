"""Tells which importer a model is for, without importing any."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

_CHECKPOINT_NAME = re.compile(r"(.*)-(symbol\.json|\d{4,}\.params)", re.DOTALL)


def is_pytorch(model: object) -> bool:
    if isinstance(model, str | os.PathLike):
        return os.fsdecode(model).lower().endswith(".pt2")
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module | torch.export.ExportedProgram)


def is_checkpoint(model: object) -> bool:
    """Of MXNet."""
    return isinstance(model, str | os.PathLike) and _CHECKPOINT_NAME.fullmatch(Path(model).name) is not None


def is_onnx(model: object) -> bool:
    """So is any file that is not named like another framework's."""
    if isinstance(model, str | os.PathLike):
        return not is_pytorch(model) and not is_checkpoint(model)
    onnx = sys.modules.get("onnx")
    return onnx is not None and isinstance(model, onnx.ModelProto)
