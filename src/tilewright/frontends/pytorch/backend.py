"""The back end of torch.compile(model, backend="tilewright").

PyTorch's AOTAutograd gives a functional graph of ATen operators, and itself applies any changes to the inputs.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd

from tilewright.errors import Error
from tilewright.frontends.pytorch.importer import Importer, decompositions, is_number, results_of
from tilewright.frontends.pytorch.piece import Options, Piece
from tilewright.frontends.pytorch.sizes import Sizes

_NO_GRADIENTS = "Tilewright compiles for inference only, so no gradient can pass through this part of the model"


def compile_fx(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Called for each stretch of the model between graph breaks. The modes are Inductor's, and change nothing here."""
    settings = Options.parse(options or {})
    wants_gradients = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in examples)
    _keep_interpolation_whole(module)
    table = decompositions(core_aten_decompositions().items())
    compiler = functools.partial(_compile_aten, options=settings)
    with torch.no_grad():
        run = aot_autograd(fw_compiler=compiler, bw_compiler=_refuse_gradients, decompositions=table)(module, examples)
    return functools.partial(_WithoutGradients.apply, run) if wants_gradients else run


def _refuse_gradients(*_: Any) -> Any:
    raise Error(_NO_GRADIENTS)


class _WithoutGradients(torch.autograd.Function):
    """A model called outside torch.no_grad() runs, and only asking for its gradients fails."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], *arguments: Any) -> Any:
        return tuple(y.detach() if isinstance(y, torch.Tensor) else y for y in run(*arguments))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        _refuse_gradients()


def _compile_aten(module: fx.GraphModule, _examples: Sequence[Any], options: Options) -> Callable[..., Any]:
    """Results that are views or sizes are left to PyTorch, so that they share memory as they would without us."""
    outer: set[fx.Node] = set()
    computed: dict[fx.Node, None] = {}
    stack = [y for y in reversed(results_of(module)) if isinstance(y, fx.Node)]
    while stack:
        node = stack.pop()
        if node.op == "call_function" and not (_is_view(node) or is_number(node)):
            computed[node] = None
        elif node not in outer:
            outer.add(node)
            stack += node.all_input_nodes
    Importer(Sizes()).check(computed)

    placeholders = module.graph.find_nodes(op="placeholder")
    facts: Any = torch._guards.TracingContext.get().fw_metadata
    weights = set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices)
    piece: Any = Piece(placeholders, list(computed), weights, options) if computed else lambda arguments: []

    def run_piece(*arguments: Any) -> Any:
        return piece(arguments)

    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in placeholders}
    results = graph.call_function(run_piece, tuple(copies.values()))
    copies.update((node, graph.call_function(operator.getitem, (results, n))) for n, node in enumerate(computed))
    for node in sorted(outer - copies.keys()):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.node.map_arg(tuple(results_of(module)), copies.__getitem__))
    forward = fx.GraphModule(module, graph).forward

    def run(arguments: list[Any]) -> Any:
        return forward(*arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _is_view(node: fx.Node) -> bool:
    """Whether it shares memory with an input or with another result. Any other view is better fused."""
    source: Any = node.args[0] if node.target is operator.getitem else node
    if not getattr(source.target, "is_view", False):
        return False
    others = [*node.graph.find_nodes(op="placeholder"), *node.graph.output_node().all_input_nodes]
    return (node is source and not isinstance(node.meta["val"], torch.Tensor)) or any(
        other is not node and _storage(other) == _storage(node) for other in others
    )


def _storage(node: fx.Node) -> Any:
    example = node.meta.get("val")
    return example.untyped_storage()._cdata if isinstance(example, torch.Tensor) else None


def _interpolate(
    x: torch.Tensor, size: Sequence[int] | None, scales: Sequence[float] | None, mode: str, align_corners: bool | None
) -> torch.Tensor:
    return torch.nn.functional.interpolate(x, size, scales, mode, align_corners)


# AOTAutograd turns PyTorch's own upsampling into gathers, whatever it is told, but leaves another's operator alone.
torch.library.custom_op("tilewright::interpolate", _interpolate, mutates_args=()).register_fake(_interpolate)


def _whole_interpolation(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    size, scales = ([x] * (input.ndim - 2) if not isinstance(x, Sequence | None) else x for x in (size, scale_factor))
    plain = all(isinstance(x, int | torch.SymInt) for x in size or ()) and all(
        isinstance(x, int | float) for x in scales or ()
    )
    rare = (
        recompute_scale_factor
        or antialias
        or mode in ("area", "lanczos")
        or torch.is_autocast_enabled(input.device.type)
    )
    if plain and not rare:
        return torch.ops.tilewright.interpolate(input, size, scales and list(map(float, scales)), mode, align_corners)
    return torch.nn.functional.interpolate(input, size, scales, mode, align_corners, recompute_scale_factor, antialias)


def _keep_interpolation_whole(module: fx.GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_function", target=torch.nn.functional.interpolate):
        node.target = _whole_interpolation
    module.recompile()
