"""From a user's model to a compiled one."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence

import onnx

from tilewright.compiler.flow import compile_model
from tilewright.compiler.placement import parse_placement
from tilewright.compiler.precision import parse_precision
from tilewright.errors import Error
from tilewright.frontends.mxnet import import_checkpoint, is_checkpoint
from tilewright.frontends.onnx import import_onnx
from tilewright.graph import Graph
from tilewright.model import Model
from tilewright.runtime.cpu.host import thread_count
from tilewright.target import parse_target
from tilewright.tuning.ledger import LoggedChoices
from tilewright.tuning.log import read as read_log


def compile(
    model: str | os.PathLike[str] | onnx.ModelProto,
    target: str = "cpu",
    *,
    threads: int | None = None,
    shapes: Mapping[str, Sequence[int | str | None]] | None = None,
    precision: str = "float32",
    placement: Mapping[str, str] | None = None,
    log: str | os.PathLike[str] | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> Model:
    """Compiles an ONNX model, or an MXNet checkpoint given by its `<prefix>-symbol.json`.

    `target` is "cpu" for this machine, or a classic target string. `threads` defaults to the available cores.
    `shapes` fixes sizes that the model leaves open; those still open may differ at each run.
    `precision` lets a float32 model compute with less: "float16", "bfloat16", or on NVIDIA's GPUs "tf32".
    `placement` gives other targets for some nodes, by their names or their operators: {"Conv": "cuda"}.
    `log` is what `tune` wrote for this model, target and number of threads.
    `progress` is told the name of each stage, how much of it is done, and how much there is.
    """
    parsed, count = parse_target(target), thread_count(threads)
    parsed, narrow = parse_precision(precision, parsed)
    choices, graph = None if log is None else LoggedChoices(read_log(log)), read_model(model, shapes)
    placed = parse_placement(graph, parsed, placement or {})
    compiled = compile_model(graph, placed, count, progress, narrow=narrow, choices=choices)
    if choices and (complaint := choices.complaint()):
        warnings.warn(f"the log '{log}' {complaint}", stacklevel=2)
    return Model(compiled, count)


def read_model(model: object, shapes: Mapping[str, Sequence[int | str | None]] | None = None) -> Graph:
    if not isinstance(model, str | os.PathLike | onnx.ModelProto):
        raise Error(f"expected the path of an ONNX file or an onnx.ModelProto, not a {type(model).__name__}")
    return import_checkpoint(model, shapes) if is_checkpoint(model) else import_onnx(model, shapes)
