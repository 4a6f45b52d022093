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
from tilewright.frontends.pytorch.aliases import idle_dropouts_as_views
from tilewright.frontends.pytorch.assertions import assertions_in, keeping_flow
from tilewright.frontends.pytorch.importer import Importer, decompositions, is_number, results_of
from tilewright.frontends.pytorch.piece import BackendOptions, Piece
from tilewright.frontends.pytorch.sizes import Sizes
from tilewright.frontends.pytorch.whole import keep_whole

_NO_GRADIENTS = "Tilewright compiles for inference only, so no gradient can pass through this part of the model"
_ATEN = torch.ops.aten
with torch.inference_mode(False):
    _TRACKED = torch.empty(0, device="cpu", requires_grad=True)


def compile_fx(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Called for each stretch of the model between graph breaks. The modes are Inductor's, and change nothing here."""
    settings = BackendOptions.parse(options or {})
    tracked = [n for n, y in enumerate(results_of(module)) if _requires_gradient(y)]
    last_mode = _remove_gradient_modes(module)
    keep_whole(module)
    table = decompositions(core_aten_decompositions().items())
    compiler = functools.partial(_compile_aten, options=settings)
    with torch.no_grad(), keeping_flow(), idle_dropouts_as_views(module):
        run = aot_autograd(fw_compiler=compiler, bw_compiler=_refuse_gradients, decompositions=table)(module, examples)
    if not tracked and last_mode is None and not torch.is_grad_enabled():
        return run
    return functools.partial(_run_without_gradients, run, tracked, last_mode)


def _requires_gradient(result: Any) -> bool:
    example = result.meta.get("example_value") if isinstance(result, fx.Node) else None
    return isinstance(example, torch.Tensor) and example.requires_grad


def _remove_gradient_modes(module: fx.GraphModule) -> bool | None:
    """Leaves gradients off throughout. Gives the mode in which the graph would have ended, if it sets any."""
    last_mode = None
    for node in module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled):
        last_mode = bool(node.args[0])
        module.graph.erase_node(node)
    return last_mode


def _run_without_gradients(
    run: Callable[..., Any], tracked: Sequence[int], last_mode: bool | None, *arguments: Any
) -> list[Any]:
    """A model called outside torch.no_grad() runs, and only asking for the gradients of `tracked` results fails."""
    with torch.no_grad():
        results = list(run(*arguments))
    with torch.enable_grad():
        for n in tracked:
            results[n] = _RefusesGradients.apply(_TRACKED, [results[n]])
    if last_mode is not None:
        torch.set_grad_enabled(last_mode)
    return results


def _refuse_gradients(*_: Any) -> Any:
    raise Error(_NO_GRADIENTS)


class _RefusesGradients(torch.autograd.Function):
    """The result comes in a list, so that autograd doesn't take ours for a view of it."""

    @staticmethod
    def forward(ctx: Any, _tracked: torch.Tensor, result: Sequence[torch.Tensor]) -> torch.Tensor:
        return result[0].detach()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        _refuse_gradients()


def _compile_aten(module: fx.GraphModule, _examples: Sequence[Any], options: BackendOptions) -> Callable[..., Any]:
    """Results that are views or sizes are left to PyTorch, so that they share memory as they would without us."""
    facts: Any = torch._guards.TracingContext.get().fw_metadata
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in module.graph.find_nodes(op="placeholder")}
    mutated = [node for n, node in enumerate(copies) if n in facts.mutated_inp_runtime_indices]
    _take_strided_views_first(module, graph, copies)
    placeholders = module.graph.find_nodes(op="placeholder")
    for node in _inputs_with_offsets_assumed(module, mutated):
        graph.call_function(_require_no_offset, (copies[node],))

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
    computed = computed or dict.fromkeys(assertions_in(module.graph))  # they come along with any result
    Importer(Sizes()).check(computed)

    weights = set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices)
    piece: Any = Piece(placeholders, list(computed), weights, options) if computed else lambda arguments: []

    def run_piece(*arguments: Any) -> Any:
        return piece(arguments)

    results = graph.call_function(run_piece, tuple(map(copies.__getitem__, placeholders)))
    copies.update((node, graph.call_function(operator.getitem, (results, n))) for n, node in enumerate(computed))
    for node in sorted(outer - copies.keys()):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.node.map_arg(tuple(results_of(module)), copies.__getitem__))
    forward = fx.GraphModule(module, graph).forward

    def run(arguments: list[Any]) -> Any:
        return forward(*arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _take_strided_views_first(module: fx.GraphModule, outer: fx.Graph, copies: dict[fx.Node, fx.Node]) -> None:
    """Moves each `as_strided` of an input to the `outer` graph, and makes it one more input.

    It speaks of the storage behind the input, which only PyTorch sees, and whose offset may differ at each call.
    """
    for node in module.graph.find_nodes(op="call_function", target=_ATEN.as_strided.default):
        steps = _ancestry(node)
        if not all(step.op == "placeholder" or is_number(step) or _is_view(step) for step in steps):
            continue
        for step in steps:
            if step not in copies:
                copies[step] = outer.node_copy(step, copies.__getitem__)
        with module.graph.inserting_after(module.graph.find_nodes(op="placeholder")[-1]):
            view = module.graph.placeholder(f"{node.name}_view")
        view.meta, copies[view] = node.meta, copies[node]
        node.replace_all_uses_with(view)
        module.graph.erase_node(node)


def _inputs_with_offsets_assumed(module: fx.GraphModule, mutated: Sequence[fx.Node]) -> list[fx.Node]:
    """Those that are written, or copied with changes, at an offset into their storage."""
    found: dict[fx.Node, None] = {}
    for target, position in ((_ATEN.as_strided.default, 3), (_ATEN.as_strided_scatter.default, 4)):
        for node in module.graph.find_nodes(op="call_function", target=target):
            if node.kwargs.get("storage_offset", (*node.args, None)[position]) is not None:
                sources = [x for x in _ancestry(node.args[0]) if x.op == "placeholder"]
                found.update((x, None) for x in sources if x in mutated or _storage(x) == _storage(node.args[0]))
    return list(found)


def _ancestry(node: Any) -> list[fx.Node]:
    """The node and all that it is computed from, in the graph's order."""
    found = {node}
    for earlier in reversed(node.graph.nodes):
        if earlier in found:
            found.update(earlier.all_input_nodes)
    return sorted(found)


def _require_no_offset(x: torch.Tensor) -> None:
    if x.storage_offset():
        raise Error("as_strided with an offset can't change a part of a larger tensor; pass the whole, or a copy")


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
