"""Decomposes a program by tracing each distinct call once.

PyTorch's `run_decompositions` traces a whole program again, which takes twice as long as exporting it. But most calls
have a converter and need no tracing, and the others repeat from layer to layer. So it is given a small program of the
distinct ones, and what it makes of each is copied to wherever that one occurs.

Calls that change a tensor in place are traced together, from the call that makes the tensor to the last that changes
it. A program that can't be cut up so is traced whole.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as signatures
from torch.utils import _pytree as pytree

from tilewright.frontends.pytorch.assertions import FLOW, ON_NUMBERS
from tilewright.frontends.pytorch.comparison import named_arguments
from tilewright.frontends.pytorch.importer import converter_name, decompositions, is_number
from tilewright.frontends.pytorch.sizes import SYMBOLIC, hint_of, text_of

aten = torch.ops.aten
_NEEDING_THE_WHOLE = {*FLOW, *ON_NUMBERS, aten.as_strided.default, aten.as_strided_scatter.default}
"""Their meaning depends on more than their operands' types."""
_ORIGIN = "tilewright_origin"


@dataclass(frozen=True)
class Decomposed:
    """A functional graph, with what an `ExportedProgram` says of its inputs and outputs."""

    graph: fx.Graph
    graph_signature: signatures.ExportGraphSignature
    weights: Mapping[str, object]

    @property
    def results(self) -> list[fx.node.Argument]:
        return pytree.tree_leaves(self.graph.output_node().args)


def decompose(program: ExportedProgram) -> Decomposed:
    try:
        graph = _by_distinct_calls(program)
    except _Inseparable:
        program = _run_decompositions(program)
        graph = program.graph
    return Decomposed(graph, program.graph_signature, {**program.constants, **program.state_dict})


def _run_decompositions(program: ExportedProgram) -> ExportedProgram:
    return program.run_decompositions(decompositions(torch.export.default_decompositions().items()))


class _Inseparable(Exception):
    """The program must be traced whole."""


@dataclass
class _Run:
    """Neighbouring calls that are traced together. Most are one call."""

    calls: list[fx.Node]
    inputs: list[fx.Node] = field(init=False)
    outputs: list[fx.Node] = field(init=False)

    def __post_init__(self) -> None:
        own = set(self.calls)
        self.inputs = list(dict.fromkeys(x for call in self.calls for x in call.all_input_nodes if x not in own))
        self.outputs = [call for call in self.calls if not own.issuperset(call.users)]

    @property
    def needs_tracing(self) -> bool:
        return not all(map(_is_converted, self.calls))

    def key(self) -> Hashable:
        """Equal for runs that differ only in which tensors they are given."""
        numbers = {node: f"%{number}" for number, node in enumerate([*self.inputs, *self.calls])}
        operands = [repr(fx.node.map_arg((call.args, call.kwargs), lambda x: [numbers[x]])) for call in self.calls]
        types = [x.target if x.op == "get_attr" else _type_of(x.meta.get("val")) for x in self.inputs]
        targets = [call.target for call in self.calls]
        return tuple(targets), tuple(operands), tuple(types), tuple(numbers[y] for y in self.outputs)


@dataclass
class _Template:
    """What PyTorch has made of a run. Each call has the position in the run of the one that it came from."""

    inputs: list[fx.Node | None]
    calls: list[tuple[fx.Node, int]]
    outputs: list[fx.Node]


def _by_distinct_calls(program: ExportedProgram) -> fx.Graph:
    _check_separable(program.graph)
    runs = list(_runs(program.graph))
    keys = [run.key() if run.needs_tracing else None for run in runs]
    distinct = {key: run for key, run in zip(keys, runs, strict=True) if key is not None}
    templates = dict(zip(distinct, _trace(list(distinct.values()), program), strict=True))

    copy = _Copier()
    values = {x: copy.graph.node_copy(x) for x in program.graph.find_nodes(op="placeholder")}
    for key, run in zip(keys, runs, strict=True):
        if key is None:
            for call in run.calls:
                values[call] = copy.call(call, values, call)
            continue
        template = templates[key]
        inner = {own: copy.operand(x, values) for own, x in zip(template.inputs, run.inputs, strict=True) if own}
        for call, position in template.calls:
            inner[call] = copy.call(call, inner, run.calls[position])
        values.update((y, copy.operand(own, inner)) for y, own in zip(run.outputs, template.outputs, strict=True))
    copy.graph.output(fx.node.map_arg(program.graph.output_node().args[0], lambda y: copy.operand(y, values)))
    return copy.graph


def _check_separable(graph: fx.Graph) -> None:
    """A size from data is a new symbol at each call, so no call can stand for another."""
    for node in graph.nodes:
        if node.target in _NEEDING_THE_WHOLE:
            raise _Inseparable
        for value in pytree.tree_leaves(node.meta.get("val")):
            is_tensor = isinstance(value, torch.Tensor)
            if is_tensor and (type(value) is not FakeTensor or value.layout != torch.strided or value.is_neg()):
                raise _Inseparable
            sizes = value.shape if is_tensor else [value]
            if any(isinstance(size, SYMBOLIC) and hint_of(size) is None for size in sizes):
                raise _Inseparable


def _is_converted(call: fx.Node) -> bool:
    return call.target is operator.getitem or (converter_name(call.target) is not None and not any(changed_by(call)))


def _type_of(value: object) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.device, *map(text_of, value.shape), *map(text_of, value.stride())
    if isinstance(value, torch.SymInt):
        return text_of(value)
    raise _Inseparable


def _runs(graph: fx.Graph) -> Iterator[_Run]:
    """All calls in their order, but for arithmetic on sizes."""
    calls = [node for node in graph.nodes if node.op == "call_function" and not is_number(node)]
    positions = {call: position for position, call in enumerate(calls)}
    reach = list(range(len(calls)))
    for position, call in enumerate(calls):
        tied = [call.args[0]] if call.target is operator.getitem else map(maker, changed_by(call))
        for earlier in tied:
            if earlier not in positions:
                raise _Inseparable
            reach[positions[earlier]] = position
    start = end = 0
    for position in range(len(calls)):
        end = max(end, reach[position])
        if position == end:
            yield _Run(calls[start : end + 1])
            start = end + 1


def changed_by(call: fx.Node) -> Iterator[fx.Node]:
    if isinstance(call.target, torch._ops.OpOverload) and call.target._schema.is_mutable:
        given = named_arguments(call)
        for parameter in call.target._schema.arguments:
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                yield from (x for x in pytree.tree_leaves(given.get(parameter.name)) if isinstance(x, fx.Node))


def maker(node: fx.Node) -> fx.Node:
    """The node behind any views. If a schema hides one, tracing finds that the run changes its input."""
    while node.all_input_nodes and (node.target is operator.getitem or _may_be_view(node.target)):
        node = node.all_input_nodes[0]
    return node


def _may_be_view(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload) and any(y.alias_info for y in target._schema.returns)


def _trace(runs: Sequence[_Run], whole: ExportedProgram) -> list[_Template]:
    if not runs:
        return []
    try:
        given = _side_by_side(runs, whole)
        traced = _run_decompositions(given)
    except Exception as error:  # Whatever is wrong, the whole program shows it in the user's terms.
        raise _Inseparable from error
    before, after = given.graph_signature, traced.graph_signature
    if (len(before.input_specs), len(before.output_specs)) != (len(after.input_specs), len(after.output_specs)):
        raise _Inseparable  # A run changes its input, or has made a constant.
    _check_separable(traced.graph)

    inputs, outputs = iter(traced.graph.find_nodes(op="placeholder")), iter(traced.graph.output_node().args[0])
    templates = [
        _Template(
            [None if x.op == "get_attr" else next(inputs) for x in run.inputs], [], [next(outputs) for _ in run.outputs]
        )
        for run in runs
    ]
    origins = {x: (number, 0) for number, template in enumerate(templates) for x in template.inputs if x}
    for node in traced.graph.nodes:
        if node.op not in ("placeholder", "output") and not is_number(node):
            number, position = origins[node] = _origin_of(node, origins)
            templates[number].calls.append((node, position))
    return templates


def _origin_of(node: fx.Node, origins: Mapping[fx.Node, tuple[int, int]]) -> tuple[int, int]:
    """The number of its run, and its position there. A view that is made again after a change has no note of that."""
    inherited = [origins[x] for x in node.all_input_nodes if not is_number(x)]
    origin = node.meta.get("custom", {}).get(_ORIGIN) or next(iter(inherited), None)
    if node.op != "call_function" or origin is None or any(number != origin[0] for number, _ in inherited):
        raise _Inseparable
    return origin


def _side_by_side(runs: Sequence[_Run], whole: ExportedProgram) -> ExportedProgram:
    """A program that gives each run inputs of its own, and returns the outputs of all."""
    graph = fx.Graph()
    inputs: list[fx.Node] = []
    outputs: list[fx.Node] = []
    copies: list[dict[fx.Node, fx.Node]] = [{} for _ in runs]
    for run, values in zip(runs, copies, strict=True):
        for x in (x for x in run.inputs if x.op != "get_attr"):
            values[x] = graph.placeholder(f"operand_{len(inputs)}")
            values[x].meta["val"] = _another(x.meta["val"])
            inputs.append(values[x])
    for number, (run, values) in enumerate(zip(runs, copies, strict=True)):
        values.update({x: graph.node_copy(x) for x in run.inputs if x.op == "get_attr"})
        for position, call in enumerate(run.calls):
            values[call] = graph.node_copy(call, values.__getitem__)
            values[call].meta["custom"] = {_ORIGIN: (number, position)}
        outputs += [values[y] for y in run.outputs]
    graph.output(tuple(outputs))

    signature = signatures.ExportGraphSignature(
        [signatures.InputSpec(signatures.InputKind.USER_INPUT, _argument(x), None) for x in inputs],
        [signatures.OutputSpec(signatures.OutputKind.USER_OUTPUT, _argument(y), None) for y in outputs],
    )
    call_signature = ModuleCallSignature(
        [], [], pytree.tree_structure((tuple(inputs), {})), pytree.tree_structure(tuple(outputs))
    )
    entries = [ModuleCallEntry("", call_signature)]
    return ExportedProgram(whole.graph_module, graph, signature, {}, {}, entries, verifiers=whole.verifiers)


def _another(value: FakeTensor | torch.SymInt) -> torch.Tensor | torch.SymInt:
    """Of the same type. PyTorch would take one tensor that is given twice for one input."""
    if not isinstance(value, FakeTensor):
        return value
    with value.fake_mode:
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)


def _argument(node: fx.Node) -> signatures.TensorArgument | signatures.SymIntArgument:
    is_size = isinstance(node.meta["val"], torch.SymInt)
    return signatures.SymIntArgument(node.name) if is_size else signatures.TensorArgument(node.name)


def _formula(text: str) -> str:
    """Stands for any arithmetic on sizes, whose meaning the importer reads from the node's value."""
    return text


class _Copier:
    def __init__(self) -> None:
        self.graph = fx.Graph()
        self._numbers: dict[str, fx.Node] = {}

    def call(self, call: fx.Node, values: Mapping[fx.Node, fx.Node], origin: fx.Node) -> fx.Node:
        """`origin` says which of the user's modules it belongs to."""
        arguments, keywords = fx.node.map_arg((call.args, call.kwargs), lambda x: self.operand(x, values))
        name = getattr(call.target, "__name__", "call").partition(".")[0]
        node = self.graph.create_node("call_function", call.target, arguments, keywords, name)
        node.meta = {"val": call.meta.get("val"), "nn_module_stack": origin.meta.get("nn_module_stack", {})}
        return node

    def operand(self, node: fx.Node, values: Mapping[fx.Node, fx.Node]) -> fx.Node:
        if not is_number(node):
            return values[node]
        number = node.meta["val"]
        text = f"{type(number).__name__} {text_of(number) if isinstance(number, SYMBOLIC) else number}"
        if text not in self._numbers:
            self._numbers[text] = self.graph.call_function(_formula, (text,))
            self._numbers[text].meta["val"] = number
        return self._numbers[text]
