"""Turns a Plan into bytecode. Every run of a Plan, from any language and on any device, follows this code."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Collection, Container, Iterable, Iterator, Sequence

from tilewright.runtime import keys
from tilewright.runtime.driver import layout
from tilewright.runtime.driver.assembler import Assembler
from tilewright.runtime.driver.bytecode import Bytecode, Call, Entries, OnObjects, Place, Visited
from tilewright.runtime.driver.exits import ExitWriter, shown
from tilewright.runtime.driver.launches import LaunchWriter
from tilewright.runtime.driver.layout import ADDRESS, NBYTES, SHAPE, Op
from tilewright.runtime.driver.states import StateWriter
from tilewright.runtime.driver.tensors import Tensors
from tilewright.runtime.inputs import input_symbols, is_plain
from tilewright.runtime.plan import (
    ANY_SIZE,
    Allocate,
    Append,
    Assign,
    Branch,
    Check,
    Copy,
    Define,
    Item,
    Launch,
    LibraryCall,
    Loop,
    Measure,
    Plan,
    Pointer,
    PythonCall,
    Read,
    SequenceOp,
    Step,
    View,
    Write,
)
from tilewright.runtime.relocate import storages_of
from tilewright.runtime.sizes import FOUND, symbols_in

_ITERATIONS_BETWEEN_PAUSES = 16
_FOUND_SIZE = re.compile(rf"({FOUND}\d+)")


def encode(plan: Plan, fixed: Collection[int], scattered: Container[str] = ()) -> Bytecode:
    """`fixed` are the constants, and any other storages that the caller places once. See `Tensors` for `scattered`."""
    return _Encoder(plan, fixed, scattered).bytecode()


class _Encoder:
    def __init__(self, plan: Plan, fixed: Collection[int], scattered: Container[str]) -> None:
        self._plan, self._asm = plan, Assembler()
        self._tensors = Tensors(self._asm, plan, fixed, scattered)
        self._exits = ExitWriter(self._asm)
        self._launches = LaunchWriter(self._asm, self._tensors, self._exits, plan)
        self._states = StateWriter(self._asm, self._tensors, self._exits, plan)
        self._given = input_symbols(plan.inputs)
        self._step_count, self._where, self._iterations = 0, "", self._asm.reserve()
        self._output_shapes: dict[int, Sequence[int]] = {}

    def bytecode(self) -> Bytecode:
        plan, asm, tensors = self._plan, self._asm, self._tensors
        for name in (*self._given, *self._states.held_sizes):
            asm.symbol(name)
        for port in filter(is_plain, (*plan.inputs, *plan.outputs)):
            tensors.include(port.storage)
        starts = []
        for write in (self._prepare, self._run, self._states.commit, self._states.reset, self._setup):
            starts.append(asm.label())
            write()
            asm.emit(Op.EXIT_IF, asm.one, layout.DONE)
        return Bytecode(
            plan=plan,
            code=asm.code,
            words=asm.words,
            entries=Entries(starts.pop(), *starts),
            exits=self._exits.exits,
            symbols=asm.symbols,
            tensors=tensors.words,
            functions=[(plan.kernels[number], word) for number, word in self._launches.functions.items()],
            blocks=tensors.blocks,
            homes=tensors.homes,
            output_shapes=self._output_shapes,
            has_state=list(self._states.has_value.values()),
            held_sizes=self._states.held_sizes,
        )

    def _setup(self) -> None:
        self._asm.code.extend(self._asm.setup)

    def _prepare(self) -> None:
        plan, asm = self._plan, self._asm
        self._states.find_sizes()
        for check in plan.checks:
            self._check(check, list(dict.fromkeys([*self._given, *symbols_in([check.condition])])))
        self._states.find_values()
        for port in plan.outputs:
            if plan.storages[port.storage].kind == "output":
                self._output_shapes[port.storage] = list(map(asm.extent, port.shape))

    def _run(self) -> None:
        plan, tensors = self._plan, self._tensors
        lasting = {state.current.storage for state in plan.states}
        tensors.drop(variable for variable in tensors.variables if variable not in lasting)
        for port in () if plan.is_straight else filter(is_plain, plan.inputs):
            tensors.describe(port)
        if not plan.is_straight:  # Pauses end a GPU's jobs, which recur only if each run pauses at the same places.
            self._asm.move(self._iterations, self._asm.zero)
        self._block(plan.body)
        for storage in dict.fromkeys(port.storage for port in (*plan.outputs, *(x.next for x in plan.states))):
            if plan.storages[storage].kind == "variable" and storage not in lasting:
                self._own(storage)

    def _block(self, items: Sequence[Item]) -> None:
        for is_straight, run in itertools.groupby(items, lambda item: isinstance(item, Step | Write)):
            if is_straight:
                self._straight(list(run))
            else:
                for item in run:
                    self._control(item)

    def _straight(self, items: Sequence[Item]) -> None:
        """Steps and Writes, which share their temporaries."""
        touched, first = set(storages_of(items)), self._step_count
        self._tensors.cut(filter(self._tensors.is_temporary, touched))
        for storage in sorted(touched):
            if self._plan.storages[storage].kind == "keys":
                self._draw(storage)
        work: list[tuple[int, Item]] = []
        for item in items:
            work += [(self._step_count, each) for each in (item.launches if isinstance(item, Step) else [item])]
            self._step_count += isinstance(item, Step)
        self._work(work)
        self._exits.exit_if(layout.TIMES, Visited(range(first, self._step_count)))

    def _work(self, work: Iterable[tuple[int, Item]]) -> None:
        """Each item with the number of its step."""
        waiting: list[tuple[int, Launch]] = []
        for step, item in work:
            if isinstance(item, Launch):
                waiting.append((step, item))
                continue
            self._launches.launch(waiting)
            waiting.clear()
            match item:
                case Copy(destination, source, nbytes):
                    places = self._tensors.place(destination), self._tensors.place(source)
                    self._exits.copy(*places, self._asm.extent(nbytes), step)
                case PythonCall() | LibraryCall():
                    for storage in storages_of([item]):
                        self._tensors.include(storage)
                    self._exits.exit(Call(step, item))
                case Loop():
                    with self._loop(item):
                        self._work((step, each) for each in item.body)
                case Write(View(start, dtype), sizes):
                    self._exits.write_integers(self._tensors.place(start), dtype, list(map(self._asm.size, sizes)))
                case _:
                    raise ValueError(f"a step can't hold a {type(item).__name__}")
        self._launches.launch(waiting)

    def _control(self, item: Item) -> None:
        asm, tensors = self._asm, self._tensors
        match item:
            case Check():
                self._check(item, symbols_in([item.condition]))
            case Define():
                self._define(item)
            case Measure(symbol, variable, axis):
                asm.define(symbol, tensors[variable] + SHAPE + axis)
            case Read(symbols, source, dtype):
                values = self._exits.read_integers(tensors.place(source), dtype, len(symbols))
                for symbol, value in zip(symbols, values, strict=True):
                    asm.define(symbol, value)
            case Allocate(port):
                tensors.allocate(port.storage, port.dtype, port.shape)
            case Assign():
                self._assign(item)
            case Append():
                self._append(item)
            case SequenceOp():
                if self._plan.storages[item.output].kind == "variable":
                    tensors.claim(item.output)
                self._exits.exit(OnObjects(item, self._at(item.node)))
            case Branch(condition, then, otherwise):
                holds = asm.load(asm.size(condition))
                with self._within(item.node):
                    with asm.only_if(holds):
                        self._block(then)
                    with asm.only_if(asm.apply(Op.EQ, holds, asm.zero)):
                        self._block(otherwise)
            case Loop():
                with self._within(item.node), self._loop(item):
                    self._block(item.body)
                    asm.emit(Op.OFFSET, self._iterations, self._iterations, asm.one)
                    phase = asm.apply(Op.AND, asm.load(self._iterations), asm.number(_ITERATIONS_BETWEEN_PAUSES - 1))
                    asm.emit(Op.EXIT_IF, asm.apply(Op.EQ, phase, asm.zero), layout.PAUSE)
            case _:
                raise ValueError(f"a {type(item).__name__} must be in a step")

    @contextlib.contextmanager
    def _loop(self, loop: Loop) -> Iterator[None]:
        asm = self._asm
        count = asm.load(asm.size(loop.count))
        asm.move(counter := asm.symbol(loop.symbol), asm.zero)
        top = asm.label()
        with asm.only_if(asm.select(asm.size(loop.condition), asm.apply(Op.LT, counter, count), asm.zero)):
            yield
            asm.emit(Op.OFFSET, counter, counter, asm.one)
            asm.jump(top)

    def _at(self, node: str) -> str:
        """A loop's own stacking happens within it, but names it only once."""
        label = f"node {node!r}: " if node else ""
        return self._where.removesuffix(label) + label

    @contextlib.contextmanager
    def _within(self, node: str) -> Iterator[None]:
        outer, self._where = self._where, self._at(node)
        yield
        self._where = outer

    def _check(self, check: Check, symbols: Sequence[str]) -> None:
        """Its message lists those symbols that have the user's names. The others give way to their values."""
        asm = self._asm
        fails = asm.apply(Op.EQ, asm.size(check.condition), asm.zero)
        named = [name for name in symbols if not _FOUND_SIZE.fullmatch(name)]
        sizes = [part for name in named for part in (", ", f"{name} = ", asm.symbols[name])][1:]
        details = [self._where, "can't run with ", *(sizes or ["these sizes"]), ": "]
        for part in _FOUND_SIZE.split(check.message):
            details.append(asm.symbols.get(part, ANY_SIZE) if _FOUND_SIZE.fullmatch(part) else part)
        self._exits.fail_if(fails, self._where + _FOUND_SIZE.sub(ANY_SIZE, check.message), details)

    def _define(self, define: Define) -> None:
        asm, text = self._asm, f"{self._at(define.node)}its inputs' values give"
        value = asm.size(define.size)
        is_negative = asm.apply(Op.LT, value, asm.zero)
        self._exits.fail_if(is_negative, f"{text} a negative size", (f"{text} the negative size ", value))
        asm.define(define.symbol, value)

    def _draw(self, storage: int) -> None:
        asm = self._asm
        self._exits.copy(self._start_of(storage), Place(asm.address_of(layout.KEYS)), asm.number(16))
        for key in (layout.KEYS + keys.REPEATABLE, layout.KEYS + keys.FRESH):
            asm.emit(Op.OFFSET, key, key, asm.number(keys.CALL_STRIDE))

    def _start_of(self, storage: int) -> Place:
        return self._tensors.place(Pointer(storage))

    def _assign(self, assign: Assign) -> None:
        pairs = list(zip(assign.destinations, assign.sources, strict=True))
        objects = [pair for pair in pairs if self._plan.storages[pair[0]].kind == "object"]
        if objects:
            self._exits.exit(OnObjects(Assign(*zip(*objects, strict=True)), self._where))
        variables = [pair for pair in pairs if pair not in objects]
        self._tensors.assign([pair[0] for pair in variables], [pair[1] for pair in variables])

    def _append(self, append: Append) -> None:
        asm, tensors, row = self._asm, self._tensors, append.row
        (rows, *held), shape = tensors.shape(append.variable, 1 + len(row.shape)), list(map(asm.extent, row.shape))
        text = f"{self._at(append.node)}can't stack tensors of"
        details = (f"{text} the shapes ", *shown(held), " and ", *shown(shape))
        self._exits.fail_if(asm.select(rows, asm.differ(held, shape), asm.zero), f"{text} different shapes", details)
        tensor, nbytes = tensors[append.variable], tensors.nbytes(row.dtype, row.shape)
        before = asm.load(tensor + NBYTES)
        asm.emit(Op.RESIZE, tensor, asm.apply(Op.ADD, before, nbytes))
        end = Place(asm.offset(tensor + ADDRESS, before), self._plan.storages[append.variable].device, tensor)
        self._exits.copy(end, self._start_of(row.storage), nbytes)
        tensors.set_shape(append.variable, [asm.apply(Op.ADD, rows, asm.one), *shape])

    def _own(self, variable: int) -> None:
        """What outlives the run can't stay in the caller's inputs."""
        asm, tensors = self._asm, self._tensors
        with asm.only_if(tensors.is_borrowed(variable)):
            old = tensors.detach(variable)
            self._exits.copy(self._start_of(variable), old, tensors[variable] + NBYTES)
