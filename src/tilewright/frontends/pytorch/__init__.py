"""PyTorch's modules, exported programs and .pt2 files. PyTorch itself is imported only when one is given."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping
from typing import Any

from tilewright.errors import Error
from tilewright.frontends.inputs import Declared
from tilewright.graph import Graph


def import_pytorch(model: Any, shapes: Mapping[str, Declared] | None = None, example_inputs: Any = None) -> Graph:
    if importlib.util.find_spec("torch") is None:
        raise Error("reading a .pt2 file needs PyTorch: pip install 'tilewright[torch]'")
    import torch

    from tilewright.frontends.pytorch.archive import import_archive
    from tilewright.frontends.pytorch.exported import import_module, import_program

    if isinstance(model, torch.nn.Module):
        return import_module(model, example_inputs, shapes)
    if example_inputs is not None:
        raise Error("an exported program knows its inputs, so leave out example_inputs; shapes fixes its open sizes")
    return import_archive(model, shapes) if isinstance(model, str | os.PathLike) else import_program(model, shapes)
