"""From a user's model to a compiled one. The compiler is imported only if the cache lacks the result."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tilewright.collector import seldom_collecting
from tilewright.environment import Definition, defining_operators
from tilewright.errors import Error
from tilewright.files import as_path
from tilewright.frontends.formats import is_checkpoint, is_onnx, is_pytorch, is_tflite
from tilewright.frontends.overrides import Overrides
from tilewright.frontends.snapshot import as_source
from tilewright.model import Model
from tilewright.model_cache import Compiled, find_entry
from tilewright.options import (
    Options,
    log_content,
    parse_max_sizes,
    parse_operators,
    parse_precision,
    parse_quantise,
    parse_shapes,
    parse_state,
    parse_weights,
)
from tilewright.runtime.cpu.host import thread_count
from tilewright.target import parse_target
from tilewright.target.placement import parse_placement

if TYPE_CHECKING:
    import onnx
    import torch

    from tilewright.compiler.stages import Progress
    from tilewright.compiling import Compilation
    from tilewright.graph import Graph


def compile(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto | torch.nn.Module | torch.export.ExportedProgram,
    target: str = "cpu",
    *,
    example_inputs: Any = None,
    threads: int | None = None,
    shapes: Mapping[str, Sequence[int | str | None]] | None = None,
    precision: str = "float32",
    calibration: Iterable[Mapping[str, object]] | None = None,
    max_error: float | None = None,
    weights: str | None = None,
    placement: Mapping[str, str] | None = None,
    state: Mapping[str, str] | None = None,
    max_sizes: Mapping[str, int] | None = None,
    operators: Mapping[str, Definition] | None = None,
    log: str | os.PathLike[str] | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> Model:
    """Compiles an ONNX or TFLite model, a PyTorch module, exported program or .pt2 file, or an MXNet checkpoint.

    An ONNX or TFLite model may also be given as the bytes of its file.
    `example_inputs` are what a PyTorch module is called with: a tensor, a tuple of arguments, or a dictionary of them.
    `target` is "cpu" for this machine, or a classic target string. `threads` defaults to the available cores.
    `shapes` fixes sizes that the model leaves open; those still open may differ at each run.
    `precision` lets a float32 model compute with less: "float16", "bfloat16", or on NVIDIA's GPUs "tf32".
    "int8", or from sm_89 on "float8", quantises it on `calibration`: typical inputs, each as `Model.run` takes them.
    Layers then stay wide as needed to keep the outputs' relative error on those within `max_error`, by default 0.1.
    `weights` quantises dense layers and embeddings by block: "int8" or "int4".
    `placement` gives other targets for some nodes, by their names or their operators: {"Conv": "cuda"}.
    `state` ties inputs to the outputs that replace them at each run of a session: {"past": "present"}.
    `max_sizes` bounds open sizes, by their names: {"past_length": 4096}.
    `operators` defines ONNX or PyTorch operators by name, each as a function of `tw.te` tensors.
    `log` is what `tune` wrote for this model, target and number of threads.
    `progress` is told the name of each stage, how much of it is done, and how much there is.
    """
    parsed = parse_target(target)
    quantise = parse_quantise(precision, calibration, max_error, weights, parsed)
    parsed, narrow = (parsed, None) if quantise else parse_precision(precision, parsed)
    log_name = "" if log is None else as_path(log)
    model = _decoded(model) if isinstance(model, bytes | bytearray | memoryview) else model
    with seldom_collecting(), defining_operators(operators := parse_operators(operators)):
        options = Options(
            parse_placement(parsed, placement or {}),
            thread_count(threads),
            narrow=narrow,
            weights=parse_weights(weights),
            quantise=quantise,
            state=parse_state(state),
            max_sizes=parse_max_sizes(max_sizes),
            shapes=parse_shapes(shapes),
            log=None if log is None else log_content(log),
        )
        if (is_onnx(model) or is_tflite(model)) and example_inputs is None:
            compiled = _compile_cached(model, options, log_name, progress)  # type: ignore[arg-type]
        else:
            graph = read_model(model, dict(options.shapes) or None, example_inputs)
            compiled = _compilation(options, log_name, progress).of_graph(graph)
    if compiled.complaint:
        warnings.warn(f"the log '{log}' {compiled.complaint}", stacklevel=2)
    plan = compiled.plan if threads is None else replace(compiled.plan, threads=options.threads)
    # Scales that were calibrated with an input's default don't hold for other values of it.
    if quantise or not compiled.defaults or compiled.snapshot is None:
        return Model(plan, options.threads, quantisation=compiled.quantisation)
    again = functools.partial(
        compile,
        target=target,
        threads=options.threads,
        precision=precision,
        weights=weights,
        placement=dict(placement or {}),
        state=dict(options.state),
        max_sizes=dict(options.max_sizes),
        operators=operators,
    )
    overrides = Overrides(as_source(model), compiled.snapshot, compiled.defaults, options.shapes, again)  # type: ignore[arg-type]
    return Model(plan, options.threads, overrides)


def _decoded(content: bytes | bytearray | memoryview) -> bytes | onnx.ModelProto:
    """A TFLite model is read where it lies."""
    if is_tflite(content := bytes(content)):
        return content
    from tilewright.frontends.onnx.reader import parse_model

    return parse_model(content)


def _compile_cached(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto, options: Options, log_name: str, progress: Progress | None
) -> Compiled:
    compilation = functools.partial(_compilation, options, log_name, progress)
    entry = find_entry(as_source(model), options)
    if entry is None:
        return compilation().of_source(model, None)
    found = entry.load(lambda description: compilation().pack_again(entry, description))
    if found is None:
        return compilation().of_source(model, entry)
    if progress is not None:
        progress("compiling kernels", len(found.plan.kernels), len(found.plan.kernels))
    return found


def _compilation(options: Options, log_name: str, progress: Progress | None) -> Compilation:
    from tilewright.compiling import Compilation

    return Compilation(options, log_name, progress)


def read_model(
    model: object, shapes: Mapping[str, Sequence[int | str | None]] | None = None, example_inputs: Any = None
) -> Graph:
    from tilewright.frontends.mxnet import import_checkpoint
    from tilewright.frontends.onnx import import_onnx
    from tilewright.frontends.pytorch import import_pytorch
    from tilewright.frontends.tflite import import_tflite

    model = _decoded(model) if isinstance(model, bytes | bytearray | memoryview) else model
    if is_pytorch(model):
        return import_pytorch(model, shapes, example_inputs)
    if not (is_onnx(model) or is_tflite(model) or is_checkpoint(model)):
        kinds = "the path or the bytes of a model's file, an onnx.ModelProto, or a PyTorch module or exported program"
        raise Error(f"expected {kinds}, not a {type(model).__name__}")
    if example_inputs is not None:
        raise Error("example_inputs are only for a PyTorch module; shapes fixes the open sizes of any other model")
    importer: Callable[..., Graph] = import_onnx
    if not is_onnx(model):
        importer = import_checkpoint if is_checkpoint(model) else import_tflite
    return importer(model, shapes)
