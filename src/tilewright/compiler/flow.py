"""Splits a graph at its statements, compiles each straight subgraph, and links those into one Plan."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from tilewright.codegen.llvm import host_for
from tilewright.codegen.sizes import to_size
from tilewright.compiler.choices import Choices
from tilewright.compiler.constants import ConstantPool
from tilewright.compiler.model import compile_subgraph
from tilewright.compiler.stages import Progress
from tilewright.compiler.state import with_state
from tilewright.graph import Graph, Node, Value, graph_input
from tilewright.graph.dependence import Item, everything, in_order, is_straight, sources
from tilewright.graph.effects import RandomKey
from tilewright.graph.flow import known_scalar
from tilewright.graph.nodes import producers
from tilewright.graph.state import tie_state
from tilewright.graph.statements import Found, Opaque, Statement, type_of
from tilewright.ir import Dim, Function
from tilewright.ir.shapes import size_vars
from tilewright.ops.assertions import assertion
from tilewright.options import Options
from tilewright.runtime import plan as records
from tilewright.runtime.linker import Body, Known, Linker
from tilewright.runtime.plan import (
    ANY_SIZE,
    ANY_SIZES,
    Allocate,
    Append,
    Check,
    Define,
    Measure,
    Plan,
    Pointer,
    Port,
    Read,
    SequenceOp,
)
from tilewright.runtime.sizes import Size


def compile_model(
    graph: Graph,
    options: Options,
    progress: Progress | None = None,
    *,
    functions: dict[str, Function] | None = None,
    choices: Choices | None = None,
    pool: ConstantPool | None = None,
) -> Plan:
    """With the arguments of `compile_graph`. An empty `pool` is left with where each constant lies."""
    constants = pool or ConstantPool()
    graph, ties = tie_state(graph, options.state, options.max_sizes)

    def compile_straight(subgraph: Graph) -> Plan:
        return compile_subgraph(subgraph, options, constants, progress, functions=functions, choices=choices)

    # Between linked subgraphs all tensors lie on one device, as a state and its replacement must.
    if is_straight(graph) and not (ties and options.placement.rules):
        plan = compile_subgraph(graph, options, constants, progress, functions=functions, choices=choices, ties=ties)
    else:
        plan = with_state(_linked(graph, options, compile_straight), ties, {}, constants)
    return replace(plan, constants=constants.pack(progress))


def _linked(graph: Graph, options: Options, compile_straight: Callable[[Graph], Plan]) -> Plan:
    linker = Linker(options.placement.fallback)
    inputs = tuple(linker.input(_port(x.name, x)) for x in graph.inputs)
    hosts = [host_for(options.placement.host, [])]

    def compile_and_note(subgraph: Graph) -> Plan:
        plan = compile_straight(subgraph)
        hosts.append(plan.host)
        return plan

    splitter = _Splitter(graph, linker, compile_and_note, [port.storage for port in inputs])
    body = splitter.block(graph.inputs, graph.outputs, set())
    named = zip(graph.output_names, graph.outputs, splitter.storages(graph.outputs), strict=True)
    return Plan(
        target=str(options.placement),
        host=max(hosts, key=lambda host: len(host.features)),
        inputs=inputs,
        outputs=tuple(_port(*each) for each in named),
        checks=tuple(Check(_size(x.condition), x.message) for x in graph.requires if _is_given(x.condition)),
        storages=tuple(linker.storages),
        kernels=tuple(linker.kernels),
        body=tuple(body),
        constants=np.empty(0, np.uint8),
    )


def _size(dim: Dim) -> Size:
    return to_size(dim, {var: var.name for var in size_vars([dim])})


def _is_given(size: Dim) -> bool:
    """Whether it follows from the inputs' shapes."""
    return not any(isinstance(var, Found) for var in size_vars([size]))


def _port(name: str, value: Value, storage: int = -1) -> Port:
    kind = type_of(value)
    sizes = [_size(size) if size is not None and _is_given(size) else ANY_SIZE for size in kind.shape or ()]
    shape = (ANY_SIZES,) if kind.shape is None else tuple(sizes)
    return Port(name, kind.dtype, shape, storage, sequence=kind.sequence, optional=kind.optional)


def _known(value: Value) -> Known | None:
    number = known_scalar(value) if value.is_constant else None
    return None if number is None else Known(number)


def _needed(statement: Statement) -> Sequence[Value]:
    """Its inputs that must be tensors."""
    if statement.kind != "loop":
        return statement.inputs
    return [*(x for x in statement.inputs[:2] if not _known(x)), *statement.inputs[2:]]


class _Splitter:
    """Everything runs as early as it can, so there is only one subgraph before each wave of statements."""

    def __init__(
        self, graph: Graph, linker: Linker, compile_straight: Callable[[Graph], Plan], inputs: Sequence[int]
    ) -> None:
        self._linker, self._compile_straight = linker, compile_straight
        self._storages = dict(zip(graph.inputs, inputs, strict=True))
        self._free: set[Node] = set()
        """Nodes that need only constants and symbols. Each subgraph computes them again, which lets it fuse them."""
        self._uses, stacks = Counter(graph.outputs), []
        for item in everything(graph.outputs):
            if isinstance(item, Node):
                self._uses.update(item.operands)
            else:
                self._uses.update([*item.inputs, *item.captured, *(y for each in item.regions for y in each.results)])
                stacks += [item] if item.kind == "stack" else []
        self._stacks = {each.inputs[0]: each for each in stacks if self._is_only_gathered(each.inputs[0])}
        """What loops gather only for it to be stacked. They append to that tensor, and so need no sequence."""

    def _is_only_gathered(self, sequence: Value) -> bool:
        loop = sequence.statement if isinstance(sequence, Opaque) else None
        if loop is None or loop.kind != "loop":
            return False
        return self._uses[sequence] == 1 and sequence in loop.outputs[len(loop.inputs) - 2 :]

    def block(
        self, parameters: Sequence[Value], results: Sequence[Value], done: set[Value | Statement]
    ) -> list[records.Item]:
        """`done` are the values that storages hold by now, and the statements that have run."""
        done = {*done, *parameters}
        waves: dict[Item, int] = {}
        for item in in_order(results, done):
            earlier = [waves[x] + (isinstance(x, Statement) and isinstance(item, Node)) for x in sources(item, done)]
            waves[item] = max(earlier, default=0)
            if isinstance(item, Node) and item.op is not assertion and all(map(self._is_free, item.operands)):
                self._free.add(item)
        handed = self._handed_on(waves, results, done)
        statements = defaultdict(list)
        for item, wave in waves.items():
            if isinstance(item, Statement):
                statements[wave].append(item)
        items = self._measures(parameters)
        for wave in range(max(waves.values(), default=0) + 1):
            if handed[wave]:
                items += self._subgraph(handed[wave], done)
                done.update(handed[wave])
            for statement in statements[wave]:
                items += self._statement(statement, done) + self._measures(statement.outputs)
                done.update([statement, *statement.outputs])
        return items

    def _is_free(self, value: Value) -> bool:
        return value.is_constant or value.node in self._free

    def _handed_on(
        self, waves: dict[Item, int], results: Sequence[Value], done: set[Value | Statement]
    ) -> defaultdict[int, list[Value]]:
        """For each wave, the values that its subgraph must leave in variables."""

        def wave_of(value: Value) -> int:
            return waves.get(value.node, 0) if value.node else 0

        wanted = list(results)
        for item, wave in waves.items():
            if isinstance(item, Statement):
                wanted += [*_needed(item), *(x for x in item.captured if not self._is_free(x))]
            else:
                wanted += [x for x in item.operands if not self._is_free(x) and wave_of(x) < wave]
        handed = defaultdict(list)
        for value in dict.fromkeys(wanted):
            if value not in done and not isinstance(value, Opaque | RandomKey):
                handed[wave_of(value)].append(value)
        return handed

    def _subgraph(self, outputs: Sequence[Value], done: set[Value | Statement]) -> list[records.Item]:
        def is_held(value: Value) -> bool:
            return value in done and not self._is_free(value)

        nodes = producers(outputs, lambda value: value.is_constant or is_held(value))
        held = list(dict.fromkeys(x for node in nodes for x in node.operands if is_held(x)))
        twins = {x: graph_input(x.name or f"%{n}", x.dtype, x.shape) for n, x in enumerate(held)}
        inputs = list(twins.values())
        for node in nodes:
            twin = Node(node.op, [x and twins.get(x, x) for x in node.inputs], node.attrs)
            twin.origin, twin.kind = node.origin, node.kind
            for old, new in zip(node.outputs, twin.outputs, strict=True):
                twins.setdefault(old, new)
        graph = Graph(inputs, [(f"result {n}", twins.get(y, y)) for n, y in enumerate(outputs)])
        return self._linker.subgraph(self._compile_straight(graph), self.storages(held), self.storages(outputs))

    def _statement(self, statement: Statement, done: set[Value | Statement]) -> list[records.Item]:
        if statement.kind == "loop":
            return self._loop(statement, done)
        if statement.kind == "stack" and statement.inputs[0] in self._stacks:
            return []
        inputs, outputs = self.storages(statement.inputs), self.storages(statement.outputs)
        symbols, sizes = tuple(symbol.name for symbol in statement.symbols), tuple(map(_size, statement.sizes))
        match statement.kind:
            case "read":
                return [Read(symbols, Pointer(inputs[0]), statement.inputs[0].dtype)]
            case "define":
                return [Define(symbols[0], sizes[0], statement.origin)]
            case "branch":
                arms = [(self.block((), each.results, done), self.storages(each.results)) for each in statement.regions]
                return self._linker.branch(inputs[0], outputs, arms, statement.origin)
        return [SequenceOp(statement.kind, inputs, outputs[0], statement.outputs[0].dtype, sizes, statement.origin)]

    def _loop(self, loop: Statement, done: set[Value | Statement]) -> list[records.Item]:
        (region,), (count, starts, *first) = loop.regions, loop.inputs
        (iteration, *carried), (goes_on, *results) = region.parameters, region.results
        items = self.block(region.parameters, results if _known(goes_on) else region.results, done)
        before: list[records.Item] = []
        for gathered, row in list(zip(loop.outputs, results, strict=True))[len(carried) :]:
            if self._uses[gathered]:
                start, each = self._gathering(gathered, row)
                before.append(start)
                items.append(each)
        body = Body(
            self._storage(iteration) if self._uses[iteration] else None,
            self.storages(carried),
            items,
            self._scalar(goes_on),
            self.storages(results[: len(carried)]),
        )
        ends = self.storages(first), body, self.storages(loop.outputs[: len(carried)])
        return before + self._linker.loop(self._scalar(count), self._scalar(starts), *ends, loop.origin)

    def _gathering(self, gathered: Value, row: Value) -> tuple[records.Item, records.Item]:
        """What to do before a loop, and at the end of each iteration."""
        if (stack := self._stacks.get(gathered)) is None:
            sequence = self._storage(gathered)
            insert = SequenceOp("insert", (sequence, self._storage(row)), sequence, row.dtype)
            return SequenceOp("sequence", (), sequence, row.dtype), insert
        whole = Port("", row.dtype, tuple(map(_size, stack.sizes)), self._storage(stack.outputs[0]))
        part = Port("", row.dtype, tuple(map(_size, row.shape)), self._storage(row))
        return Allocate(whole), Append(whole.storage, part, stack.origin)

    def _measures(self, values: Iterable[Value]) -> list[records.Item]:
        return [
            Measure(symbol.name, self._storage(value), axis)
            for value in values
            if isinstance(value, Opaque)
            for axis, symbol in value.found.items()
        ]

    def _scalar(self, value: Value) -> int | Known:
        return _known(value) or self._storage(value)

    def storages(self, values: Iterable[Value]) -> tuple[int, ...]:
        return tuple(map(self._storage, values))

    def _storage(self, value: Value) -> int:
        if value not in self._storages:
            kind = type_of(value)
            self._storages[value] = self._linker.variable(is_object=kind.sequence or kind.optional)
        return self._storages[value]
