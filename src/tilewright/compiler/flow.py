"""Splits a graph at its statements, and compiles each straight piece to a Plan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from tilewright.codegen.sizes import to_size
from tilewright.compiler.choices import Choices
from tilewright.compiler.model import compile_graph
from tilewright.compiler.stages import Progress
from tilewright.graph import Graph, Node, Value, graph_input
from tilewright.graph.dependence import Item, in_order, is_straight, sources
from tilewright.graph.effects import RandomKey
from tilewright.graph.nodes import producers
from tilewright.graph.statements import Found, Opaque, Region, Statement, type_of
from tilewright.ir import Dim, Function
from tilewright.ir.shapes import size_vars
from tilewright.ops.assertions import assertion
from tilewright.options import Options
from tilewright.runtime.flow import ANY_SIZE, ANY_SIZES, Block, Flow, Instruction, Slot
from tilewright.runtime.plan import Check, Plan
from tilewright.runtime.sizes import Size


def compile_model(
    graph: Graph,
    options: Options,
    progress: Progress | None = None,
    *,
    functions: dict[str, Function] | None = None,
    choices: Choices | None = None,
) -> Plan | Flow:
    """With the arguments of `compile_graph`. A graph with no statements is one piece, and so just a Plan."""

    def compile_piece(piece: Graph) -> Plan:
        return compile_graph(piece, options, progress, functions=functions, choices=choices)

    if is_straight(graph):
        return compile_piece(graph)
    splitter = _Splitter(compile_piece)
    block = splitter.block(graph.inputs, graph.outputs, set())
    inputs = [_slot(x.name, x, n) for x, n in zip(graph.inputs, block.parameters, strict=True)]
    outputs = [_slot(*each) for each in zip(graph.output_names, graph.outputs, block.results, strict=True)]
    checks = [Check(_size(each.condition), each.message) for each in graph.requires if _is_given(each.condition)]
    return Flow(
        str(options.placement),
        options.placement.fallback,
        tuple(inputs),
        tuple(outputs),
        tuple(checks),
        block.instructions,
        tuple(splitter.plans),
    )


def _size(dim: Dim) -> Size:
    return to_size(dim, {var: var.name for var in size_vars([dim])})


def _is_given(size: Dim) -> bool:
    """Whether it follows from the inputs' shapes."""
    return not any(isinstance(var, Found) for var in size_vars([size]))


def _slot(name: str, value: Value, register: int) -> Slot:
    kind = type_of(value)
    sizes = [_size(size) if size is not None and _is_given(size) else ANY_SIZE for size in kind.shape or ()]
    shape = (ANY_SIZES,) if kind.shape is None else tuple(sizes)
    return Slot(name, kind.dtype, shape, register, sequence=kind.sequence, optional=kind.optional)


class _Splitter:
    """Everything runs as early as it can, so there are as few pieces as can be: one before each wave of statements."""

    def __init__(self, compile_piece: Callable[[Graph], Plan]) -> None:
        self.plans: list[Plan] = []
        self._compile_piece = compile_piece
        self._registers: dict[Value, int] = {}
        self._free: set[Node] = set()
        """Nodes that need only constants and symbols. Each piece computes them again, which lets it fuse them."""

    def block(self, parameters: Sequence[Value], results: Sequence[Value], done: set[Value | Statement]) -> Block:
        """`done` are the values that the registers hold by now, and the statements that have run."""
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
        instructions = self._extents(parameters)
        for wave in range(max(waves.values(), default=0) + 1):
            if handed[wave]:
                instructions.append(self._piece(handed[wave], done))
                done.update(handed[wave])
            for statement in statements[wave]:
                instructions += self._statement(statement, done)
                done.update([statement, *statement.outputs])
        return Block(self._numbers(parameters), tuple(instructions), self._numbers(results))

    def _is_free(self, value: Value) -> bool:
        return value.is_constant or value.node in self._free

    def _handed_on(
        self, waves: dict[Item, int], results: Sequence[Value], done: set[Value | Statement]
    ) -> defaultdict[int, list[Value]]:
        """For each wave, the values that its piece must leave in registers."""

        def wave_of(value: Value) -> int:
            return waves.get(value.node, 0) if value.node else 0

        wanted = list(results)
        for item, wave in waves.items():
            if isinstance(item, Statement):
                wanted += [*item.inputs, *(x for x in item.captured if not self._is_free(x))]
            else:
                wanted += [x for x in item.operands if not self._is_free(x) and wave_of(x) < wave]
        handed = defaultdict(list)
        for value in dict.fromkeys(wanted):
            if value not in done and not isinstance(value, Opaque | RandomKey):
                handed[wave_of(value)].append(value)
        return handed

    def _piece(self, outputs: Sequence[Value], done: set[Value | Statement]) -> Instruction:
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
        self.plans.append(self._compile_piece(graph))
        return Instruction("run", self._numbers(held), self._numbers(outputs), sizes=(len(self.plans) - 1,))

    def _statement(self, statement: Statement, done: set[Value | Statement]) -> list[Instruction]:
        def compiled(region: Region) -> Block:
            return self.block(region.parameters, region.results, done)

        instruction = Instruction(
            statement.kind,
            self._numbers(statement.inputs),
            self._numbers(statement.outputs),
            tuple(symbol.name for symbol in statement.symbols),
            tuple(map(_size, statement.sizes)),
            tuple(map(compiled, statement.regions)),
            statement.outputs[0].dtype if statement.outputs else "",
            statement.origin,
        )
        return [instruction, *self._extents(statement.outputs)]

    def _extents(self, values: Iterable[Value]) -> list[Instruction]:
        return [
            Instruction("extent", self._numbers([value]), symbols=(symbol.name,), sizes=(axis,))
            for value in values
            if isinstance(value, Opaque)
            for axis, symbol in value.found.items()
        ]

    def _numbers(self, values: Iterable[Value]) -> tuple[int, ...]:
        return tuple(self._registers.setdefault(value, len(self._registers)) for value in values)
