"""From a user's model to a compiled one."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import onnx

from tilewright.compiler.flow import compile_model
from tilewright.compiler.placement import check_rules
from tilewright.compiler.precision import parse_precision
from tilewright.errors import Error
from tilewright.frontends.formats import is_checkpoint, is_pytorch
from tilewright.frontends.mxnet import import_checkpoint
from tilewright.frontends.onnx import import_onnx
from tilewright.frontends.onnx.overrides import find_overrides
from tilewright.frontends.pytorch import import_pytorch
from tilewright.graph import Graph
from tilewright.model import Model
from tilewright.options import Options, parse_max_sizes, parse_state
from tilewright.runtime.cpu.host import thread_count
from tilewright.target import parse_target
from tilewright.target.placement import parse_placement
from tilewright.tuning.ledger import LoggedChoices
from tilewright.tuning.log import read as read_log

if TYPE_CHECKING:
    import torch


def compile(
    model: str | os.PathLike[str] | onnx.ModelProto | torch.nn.Module | torch.export.ExportedProgram,
    target: str = "cpu",
    *,
    example_inputs: Any = None,
    threads: int | None = None,
    shapes: Mapping[str, Sequence[int | str | None]] | None = None,
    precision: str = "float32",
    placement: Mapping[str, str] | None = None,
    state: Mapping[str, str] | None = None,
    max_sizes: Mapping[str, int] | None = None,
    log: str | os.PathLike[str] | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> Model:
    """Compiles an ONNX model, a PyTorch module, exported program or .pt2 file, or an MXNet `<prefix>-symbol.json`.

    `example_inputs` are what a PyTorch module is called with: a tensor, a tuple of arguments, or a dictionary of them.
    `target` is "cpu" for this machine, or a classic target string. `threads` defaults to the available cores.
    `shapes` fixes sizes that the model leaves open; those still open may differ at each run.
    `precision` lets a float32 model compute with less: "float16", "bfloat16", or on NVIDIA's GPUs "tf32".
    `placement` gives other targets for some nodes, by their names or their operators: {"Conv": "cuda"}.
    `state` ties inputs to the outputs that replace them at each run of a session: {"past": "present"}.
    `max_sizes` bounds open sizes, by their names: {"past_length": 4096}.
    `log` is what `tune` wrote for this model, target and number of threads.
    `progress` is told the name of each stage, how much of it is done, and how much there is.
    """
    parsed, count = parse_target(target), thread_count(threads)
    parsed, narrow = parse_precision(precision, parsed)
    placed = parse_placement(parsed, placement or {})
    options = Options(placed, count, narrow=narrow, state=parse_state(state), max_sizes=parse_max_sizes(max_sizes))
    choices = None if log is None else LoggedChoices(read_log(log))
    graph = read_model(model, shapes, example_inputs)
    check_rules(options.placement, graph)
    compiled = compile_model(graph, options, progress, choices=choices)
    if choices and (complaint := choices.complaint()):
        warnings.warn(f"the log '{log}' {complaint}", stacklevel=2)
    if is_pytorch(model) or is_checkpoint(model):
        return Model(compiled, count)
    again = functools.partial(
        compile,
        target=target,
        threads=count,
        precision=precision,
        placement=placement,
        state=state,
        max_sizes=max_sizes,
    )
    return Model(compiled, count, find_overrides(model, shapes, again))  # type: ignore[arg-type]


def read_model(
    model: object, shapes: Mapping[str, Sequence[int | str | None]] | None = None, example_inputs: Any = None
) -> Graph:
    if is_pytorch(model):
        return import_pytorch(model, shapes, example_inputs)
    if not isinstance(model, str | os.PathLike | onnx.ModelProto):
        kinds = "the path of an ONNX file or an onnx.ModelProto, or a PyTorch module or exported program"
        raise Error(f"expected {kinds}, not a {type(model).__name__}")
    if example_inputs is not None:
        raise Error("example_inputs are only for a PyTorch module; shapes fixes the open sizes of any other model")
    return import_checkpoint(model, shapes) if is_checkpoint(model) else import_onnx(model, shapes)
