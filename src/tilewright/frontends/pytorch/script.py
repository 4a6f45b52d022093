"""TorchScript modules with their inputs' shapes, as classic TVM's importer takes them."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Sequence
from typing import Any

import torch

from tilewright.errors import Error
from tilewright.frontends.pytorch.exported import import_module
from tilewright.graph import Graph
from tilewright.graph.state import OwnState


class _Function(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.forward, self.training = function, False  # type: ignore[method-assign]


def import_script(script: Any, input_infos: Sequence[Any], default_dtype: str) -> Graph:
    """An input with no type has the one that it was traced with, or else the default."""
    if not isinstance(script, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise Error(f"expected a module from torch.jit.trace, not a {type(script).__name__}")
    is_module = isinstance(script, torch.jit.ScriptModule)
    kinds = [value.type() for value in script.graph.inputs()][is_module:]
    if not isinstance(input_infos, list | tuple) or len(input_infos) != len(kinds):
        raise Error(f"input_infos must have a name and a shape for each of the model's {len(kinds)} inputs")
    names, examples = [], []
    for info, kind in zip(input_infos, kinds, strict=True):
        if not (isinstance(info, list | tuple) and len(info) == 2 and isinstance(info[0], str)):
            raise Error(f"each of input_infos must be (name, shape) or (name, (shape, dtype)), not {info!r}")
        traced = kind.dtype() if isinstance(kind, torch.TensorType) else None
        names.append(info[0])
        examples.append(_example(info[0], info[1], traced or _dtype(default_dtype)))
    module = _with_parameters(script) if isinstance(script, torch.nn.Module) else _Function(script)
    graph = import_module(module, tuple(examples), None, names)
    for x in graph.inputs:
        if isinstance(x, OwnState):
            raise Error(f"the model changes its {x.name!r} as it runs; call its eval(), or pass that state in and out")
    return graph


def _with_parameters(script: torch.nn.Module) -> torch.nn.Module:
    """The weights of a module that was read from a file are plain tensors, which `torch.export` refuses."""
    if all(isinstance(weight, torch.nn.Parameter) for weight in script.parameters()):
        return script
    twin = copy.deepcopy(script)
    for module in twin.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(weight.detach(), requires_grad=False))
    return twin


def _dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise Error(f"PyTorch has no element type {name!r}")
    return dtype


def _example(name: str, info: Any, dtype: torch.dtype) -> Any:
    """A tensor for a shape, and a tuple or a list for several."""
    if isinstance(info, str) or not hasattr(info, "__iter__"):
        raise Error(f"the shape of {name!r} must be a sequence of sizes, not {info!r}")
    parts = list(info)
    if len(parts) == 2 and isinstance(parts[1], str):
        return _example(name, parts[0], _dtype(parts[1]))
    if all(isinstance(size, numbers.Integral) and int(size) >= 0 for size in parts):
        return torch.empty(parts, dtype=dtype)
    examples = [_example(name, part, dtype) for part in parts]
    return examples if isinstance(info, list) else tuple(examples)
