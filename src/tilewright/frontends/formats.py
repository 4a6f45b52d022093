"""Tells which importer a model is for, without importing any."""

from __future__ import annotations

import contextlib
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


def has_tflite_mark(start: bytes) -> bool:
    return start[4:8] == b"TFL3"


def is_tflite(model: object) -> bool:
    """By a file's name, or else by its first bytes."""
    if isinstance(model, bytes):
        return has_tflite_mark(model)
    if not isinstance(model, str | os.PathLike):
        return False
    if os.fsdecode(model).lower().endswith(".tflite"):
        return True
    if os.path.isfile(model):  # reading a pipe would use it up
        with contextlib.suppress(OSError), open(model, "rb") as file:
            return has_tflite_mark(file.read(8))
    return False


def is_onnx(model: object) -> bool:
    """So is any file that is not recognised as another framework's."""
    if isinstance(model, str | os.PathLike):
        return not (is_pytorch(model) or is_checkpoint(model) or is_tflite(model))
    onnx = sys.modules.get("onnx")
    return onnx is not None and isinstance(model, onnx.ModelProto)
