"""Cuts a functional graph into pieces that we compile, and joins them with the calls that PyTorch runs.

Views, numbers and constants *float*: they belong to no piece, and whoever needs one makes it again from its operands.
So only whole tensors cross a seam, and PyTorch's calls see the strides and the storage that they were traced with.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from tilewright.errors import Error
from tilewright.frontends.pytorch.assertions import assertions_in
from tilewright.frontends.pytorch.fallback import Refusal, fall_back, is_selection, unconvertible
from tilewright.frontends.pytorch.importer import is_number, needed, results_of
from tilewright.frontends.pytorch.piece import BackendOptions, Piece, Uncompilable
from tilewright.frontends.pytorch.sizes import hint_of

aten = torch.ops.aten
_STRIDED = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)


class UnexpectedOffset(Error):
    """An input doesn't start its storage, as the graph needs it to."""


def stitch(
    module: fx.GraphModule,
    options: BackendOptions,
    weights: Collection[fx.Node] = (),
    mutated: Collection[fx.Node] = (),
    *,
    keeps_strides: bool = False,
) -> Callable[[list[Any]], Any]:
    """The graph as a function of a list. Unless it `keeps_strides`, a result that is a view may be a dense copy."""
    inputs, results = module.graph.find_nodes(op="placeholder"), results_of(module)
    nodes = needed([*inputs, *results, *filter(_has_effect, module.graph.nodes), *assertions_in(module.graph)])
    refused = _with_storage_exposed(nodes, unconvertible(nodes))
    computing = [node for node in refused if not (_is_view(node) or _is_size(node))]
    fall_back((Refusal.of_call(node, refused[node]) for node in computing), options.fallback)

    foreign = {node for node in nodes if _source(node) in refused}
    floating = {node for node in nodes if _floats(node)} - foreign
    if not (foreign or keeps_strides):
        floating -= _lone_views(inputs, results)
    stages = _stages(nodes, foreign, floating)

    outer = _Copy(module, floating)
    outer.take_inputs(inputs)
    for node in _inputs_with_offsets_assumed(module, mutated):
        outer.graph.call_function(_require_no_offset, (outer[node],))
    for stage, members in itertools.groupby(sorted(stages, key=stages.__getitem__), stages.__getitem__):
        if stage % 2:
            _add_piece(outer, list(members), stages, weights, options)
        else:
            outer.take(members)
    forward = outer.finish(results)

    def run(arguments: list[Any]) -> Any:
        return forward(*arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _has_effect(node: fx.Node) -> bool:
    """A draw of random numbers that nobody reads doesn't count."""
    draws = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return node.op == "call_function" and node.is_impure() and not draws


def _source(node: fx.Node) -> Any:
    """The call that gives it."""
    return _source(node.all_input_nodes[0]) if is_selection(node) else node


def _is_view(node: fx.Node) -> bool:
    return getattr(_source(node).target, "is_view", False)


def _is_size(node: fx.Node) -> bool:
    return is_number(node) and not node.meta.get("unbacked_bindings")


def _floats(node: fx.Node) -> bool:
    if node.op != "call_function":
        return node.op == "get_attr"
    return _is_view(node) or node.target is aten._local_scalar_dense.default or is_number(_source(node))


def _base(node: fx.Node) -> fx.Node:
    while _is_view(node):
        node = node.all_input_nodes[0]
    return node


def _fills_storage(node: fx.Node) -> bool:
    x = node.meta["val"]
    return hint_of(x.numel() * x.element_size()) == hint_of(x.untyped_storage().nbytes())


def _with_storage_exposed(nodes: Sequence[fx.Node], refused: dict[fx.Node, str]) -> dict[fx.Node, str]:
    """`as_strided` speaks of all the storage behind its operand, of which we hold only the operand's own elements.

    So PyTorch takes it if there is more, or if it is an input's, which may start elsewhere at each call.
    """
    found, reason = dict(refused), "as_strided reads the gaps between its elements"
    for node in reversed(nodes):
        is_strided = node.target is aten.as_strided.default
        if is_strided and (_base(node).op == "placeholder" or not _fills_storage(node.all_input_nodes[0])):
            found[node] = reason
        if node in found and node.all_input_nodes and (node.target in _STRIDED or found[node] == reason):
            base = _base(node.all_input_nodes[0])
            if base.op == "call_function" and not _fills_storage(base):
                found[_source(base)] = reason
    return found


def _storage(node: Any) -> Any:
    example = node.meta.get("val")
    is_dense = isinstance(example, torch.Tensor) and example.layout == torch.strided
    return example.untyped_storage()._cdata if is_dense else None


def _lone_views(inputs: Sequence[fx.Node], results: Sequence[Any]) -> set[fx.Node]:
    """The results that are views, but share memory with no input and no other result. They are better fused."""
    nodes = {y for y in results if isinstance(y, fx.Node)}
    sharers = Counter(map(_storage, {*inputs, *nodes}))
    return {y for y in nodes if _is_view(y) and sharers[_storage(y)] == 1}


def _stages(nodes: Sequence[fx.Node], foreign: set[fx.Node], floating: set[fx.Node]) -> dict[fx.Node, int]:
    """When each call runs: PyTorch's in the even stages and in their own order, and ours in the odd ones.

    Ours join the latest piece, until one needs what PyTorch makes of that piece's results.
    """
    stages: dict[fx.Node, int] = {}
    theirs, ours = 0, 1
    for node in nodes:
        ready = max((stages[x] for x in node.all_input_nodes), default=0)
        if node.op == "placeholder" or node in floating or (is_selection(node) and _source(node) not in floating):
            stages[node] = ready
        elif node in foreign and _has_effect(node):  # nothing may pass it
            stages[node] = theirs = ours + 1
            ours += 2
        elif node in foreign:
            stages[node] = theirs = max(theirs, ready + ready % 2)
        else:
            stages[node] = ours = max(ours, ready + 1 - ready % 2)
    return {node: stage for node, stage in stages.items() if node.op != "placeholder" and node not in floating}


class _Copy:
    """A graph that is made of some nodes of another. An operand that it lacks is an input, unless that floats."""

    def __init__(self, module: fx.GraphModule, floating: set[fx.Node]) -> None:
        self.module, self.floating = module, floating
        self.graph = fx.Graph(owning_module=module)
        self.copies: dict[fx.Node, fx.Node] = {}
        self.inputs: list[fx.Node] = []

    def __getitem__(self, node: fx.Node) -> fx.Node:
        if node not in self.copies:
            (self.take if node in self.floating else self.take_inputs)([node])
        return self.copies[node]

    def take_inputs(self, nodes: Iterable[fx.Node]) -> None:
        for node in nodes:
            self.inputs.append(node)
            self.copies[node] = self.graph.placeholder(node.name)
            self.copies[node].meta = node.meta

    def take(self, nodes: Iterable[fx.Node]) -> None:
        for node in nodes:
            self.copies[node] = self.graph.node_copy(node, self.__getitem__)

    def finish(self, results: Sequence[Any]) -> Callable[..., Any]:
        """As a function that PyTorch runs. Its kernels don't always give the strides that were traced."""
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        outputs = fx.node.map_arg(tuple(results), self.__getitem__)
        for node in self.graph.nodes:
            if node.target is aten.view.default:
                copies[node] = graph.call_function(aten.reshape.default, fx.node.map_arg(node.args, copies.__getitem__))
            else:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(fx.node.map_arg(outputs, copies.__getitem__))
        return fx.GraphModule(self.module, graph).forward


def _add_piece(
    outer: _Copy,
    members: Sequence[fx.Node],
    stages: dict[fx.Node, int],
    weights: Collection[fx.Node],
    options: BackendOptions,
) -> None:
    inner = _Copy(outer.module, outer.floating)
    inner.take_inputs(x for x in outer.inputs if isinstance(x.meta.get("val"), torch.SymInt))
    inner.take(members)

    @functools.cache
    def is_read_elsewhere(node: fx.Node) -> bool:
        return any(
            is_read_elsewhere(user)
            if user in outer.floating
            else user.op == "output" or stages.get(user, stages[members[0]]) != stages[members[0]]
            for user in node.users
        )

    results = list(filter(is_read_elsewhere, members))
    # Assertions come along with any result.
    computed = [inner[y] for y in results] or assertions_in(inner.graph)
    if not computed:
        return
    positions = [n for n, x in enumerate(inner.inputs) if x in weights]
    run: Callable[[Sequence[Any]], Any] = Piece([inner[x] for x in inner.inputs], computed, positions, options)

    def run_piece(*arguments: Any) -> Any:
        nonlocal run
        try:
            return run(arguments)
        except Uncompilable as error:
            fall_back([Refusal.of_graph(error)], options.fallback)
            eager = inner.finish(results)
            run = lambda arguments: eager(*arguments)  # noqa: E731
        return run(arguments)

    call = outer.graph.call_function(run_piece, tuple(outer[x] for x in inner.inputs))
    outer.copies.update((y, outer.graph.call_function(operator.getitem, (call, n))) for n, y in enumerate(results))


def _inputs_with_offsets_assumed(module: fx.GraphModule, mutated: Collection[fx.Node]) -> list[fx.Node]:
    """Those that are written, or copied with changes, at an offset into their storage."""
    found: dict[fx.Node, None] = {}
    for target, position in ((aten.as_strided.default, 3), (aten.as_strided_scatter.default, 4)):
        for node in module.graph.find_nodes(op="call_function", target=target):
            has_offset = node.kwargs.get("storage_offset", (*node.args, None)[position]) is not None
            if has_offset and _base(node).op != "placeholder":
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
        raise UnexpectedOffset("as_strided with an offset changes a part of a larger tensor")
