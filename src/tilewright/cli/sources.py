"""Tells the source of a language model from that of any other, without importing either's readers."""

from __future__ import annotations

import os
import re
from pathlib import Path

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIX = re.compile(r"\.[a-z][a-z0-9]*")
"""Not the end of a name such as Qwen2.5-0.5B."""


def is_language_source(path: Path) -> bool:
    """A mistyped path to an ONNX file is not looked for on the Hub."""
    if path.suffix.lower() in (".gguf", ".safetensors") or os.path.isfile(path / "config.json"):
        return True
    if os.path.isfile(path):
        with open(path, "rb") as file:
            return file.read(4) == b"GGUF"
    is_local = os.path.isdir(path.parent) or _FILE_SUFFIX.fullmatch(path.suffix.lower())
    return not is_local and _HUB_NAME.fullmatch(path.as_posix()) is not None
