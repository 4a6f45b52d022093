"""The back end of torch.compile(model, backend="tilewright").

PyTorch's AOTAutograd gives functional graphs of ATen operators, and itself applies any changes to the inputs. There is
one graph for inference, or where gradients are wanted, one forward and one backward.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch._functorch.partitioners import min_cut_rematerialization_partition

from tilewright.frontends.pytorch.aliases import idle_dropouts_as_views
from tilewright.frontends.pytorch.assertions import keeping_flow
from tilewright.frontends.pytorch.attention_gradient import ATTENTION_GRADIENTS
from tilewright.frontends.pytorch.fallback import Refusal, fall_back
from tilewright.frontends.pytorch.importer import decompositions
from tilewright.frontends.pytorch.piece import BackendOptions
from tilewright.frontends.pytorch.seams import UnexpectedOffset, stitch
from tilewright.frontends.pytorch.whole import keeping_whole


def compile_fx(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Called for each stretch of the model between graph breaks. The modes are Inductor's, and change nothing here."""
    settings = BackendOptions.parse(options or {})
    try:
        compiled = _trace_and_compile(module, examples, settings)
    except (RestartAnalysis, SkipFrame):  # these are requests to Dynamo
        raise
    except Exception as error:
        if not settings.fallback:
            raise
        fall_back([Refusal.of_graph(error)], allowed=True)
        return module.forward

    def run(*arguments: Any) -> Any:
        try:
            return compiled(*arguments)
        except UnexpectedOffset as error:  # nothing has run yet
            fall_back([Refusal.of_graph(error)], settings.fallback)
            return module.forward(*arguments)

    return run


def _trace_and_compile(module: fx.GraphModule, examples: Sequence[Any], options: BackendOptions) -> Callable[..., Any]:
    # Weights that are trained change at each step, and gradients are too small for float16 unless they are scaled.
    forward_options = dataclasses.replace(options, freezing=False)
    backward_precision = "float32" if options.precision == "float16" else options.precision
    backward_options = dataclasses.replace(forward_options, precision=backward_precision)

    def inference(graph: fx.GraphModule, _examples: Sequence[Any]) -> Callable[..., Any]:
        return stitch(graph, options, *_weights_and_mutated(graph))

    def forward(graph: fx.GraphModule, _examples: Sequence[Any]) -> Callable[..., Any]:
        return stitch(graph, forward_options, *_weights_and_mutated(graph), keeps_strides=True)

    def backward(graph: fx.GraphModule, _examples: Sequence[Any]) -> Callable[..., Any]:
        _facts().bw_donated_idxs = []  # no saved tensor is overwritten, so retain_graph may be asked for at any time
        return stitch(graph, backward_options)

    backend = aot_autograd(
        inference_compiler=inference,
        fw_compiler=forward,
        bw_compiler=backward,
        partition_fn=min_cut_rematerialization_partition,
        decompositions=_decompositions(),
    )
    with keeping_whole(module), keeping_flow(), idle_dropouts_as_views(module):
        return backend(module, examples)


def _decompositions() -> dict[Any, Any]:
    """The converters refuse a batch norm in training mode, which for `tw.compile` is a mistake."""
    training = get_decompositions([torch.ops.aten._native_batch_norm_legit_functional])
    return decompositions(core_aten_decompositions().items()) | training | ATTENTION_GRADIENTS


def _facts() -> Any:
    """What AOTAutograd has found out about the graph that it is compiling."""
    return torch._guards.TracingContext.get().fw_metadata


def _weights_and_mutated(graph: fx.GraphModule) -> tuple[set[fx.Node], set[fx.Node]]:
    """The parameters and buffers that stay as they are, and the inputs that change."""
    facts, inputs = _facts(), graph.graph.find_nodes(op="placeholder")
    tokens = len(facts.tokens)  # one for each kind of side effect comes first
    mutated = {node for n, node in enumerate(inputs) if n - tokens in facts.mutated_inp_runtime_indices}
    return {node for n, node in enumerate(inputs) if n in facts.static_input_indices} - mutated, mutated
