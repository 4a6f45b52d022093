"""Turns a Plan into bytecode. Every run of a Plan, from any language and on any device, follows this code."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Container, Iterable, Iterator, Sequence

from tilewright.dtype import as_dtype
from tilewright.runtime import keys
from tilewright.runtime.driver import layout
from tilewright.runtime.driver.assembler import Assembler
from tilewright.runtime.driver.bytecode import Bytecode, Call, Entries, Failure, OnObjects, Place, Visited
from tilewright.runtime.driver.layout import ADDRESS, NBYTES, SHAPE, Op
from tilewright.runtime.driver.steps import StepWriter
from tilewright.runtime.driver.tensors import Tensors
from tilewright.runtime.inputs import input_symbols, is_plain
from tilewright.runtime.plan import (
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
    State,
    Step,
    Write,
)
from tilewright.runtime.relocate import storages_of
from tilewright.runtime.sizes import symbols_in

_LARGEST_INTEGER = 2**56
"""Larger ones mean "to the end". They are cut down so that kernels' arithmetic on them can't overflow."""
_ITERATIONS_BETWEEN_PAUSES = 16


def encode(plan: Plan, fixed: Collection[int], scattered: Container[str] = ()) -> Bytecode:
    """`fixed` are the constants, and any other storages that the caller places once. See `Tensors` for `scattered`."""
    return _Encoder(plan, fixed, scattered).bytecode()


class _Encoder:
    def __init__(self, plan: Plan, fixed: Collection[int], scattered: Container[str]) -> None:
        self._plan, self._asm = plan, Assembler()
        self._tensors = Tensors(self._asm, plan, fixed, scattered)
        self._steps = StepWriter(self._asm, self._tensors, plan)
        self._given = input_symbols(plan.inputs)
        self._step_count, self._where, self._iterations = 0, "", self._asm.reserve()
        self._has_state = [self._asm.reserve() for _ in plan.states]
        bare = (size for state in plan.states for size in state.current.shape if isinstance(size, str))
        self._held_sizes = {name: self._asm.reserve() for name in dict.fromkeys(bare)}
        self._output_shapes: dict[int, Sequence[int]] = {}

    def bytecode(self) -> Bytecode:
        plan, asm, tensors = self._plan, self._asm, self._tensors
        for name in (*self._given, *self._held_sizes):
            asm.symbol(name)
        ports = [port.storage for port in (*plan.inputs, *plan.outputs) if is_plain(port)]
        described = {storage: tensors[storage] for storage in ports}
        starts = []
        for write in (self._prepare, self._run, self._commit, self._reset, self._setup):
            starts.append(asm.label())
            write()
            asm.emit(Op.EXIT_IF, asm.one, layout.DONE)
        return Bytecode(
            plan=plan,
            code=asm.code,
            words=asm.words,
            entries=Entries(starts.pop(), *starts),
            exits=self._steps.exits,
            symbols=asm.symbols,
            tensors=described | tensors.words,
            functions=[(plan.kernels[number], word) for number, word in self._steps.functions.items()],
            blocks=tensors.blocks,
            homes=tensors.homes,
            output_shapes=self._output_shapes,
            has_state=self._has_state,
            held_sizes=self._held_sizes,
        )

    def _setup(self) -> None:
        self._asm.code.extend(self._asm.setup)

    def _prepare(self) -> None:
        plan, asm = self._plan, self._asm
        for state, has_value in zip(plan.states, self._has_state, strict=True):
            with asm.only_if(asm.apply(Op.EQ, has_value, asm.zero)):
                self._start_sizes(state)
        for state, has_value in zip(plan.states, self._has_state, strict=True):
            with asm.only_if(has_value):
                self._resume_sizes(state)
        for check in plan.checks:
            self._check(check, list(dict.fromkeys([*self._given, *symbols_in([check.condition])])))
        for state, has_value in zip(plan.states, self._has_state, strict=True):
            with asm.only_if(asm.apply(Op.EQ, has_value, asm.zero)):
                self._start(state)
            self._require_fit(state)
        for port in plan.outputs:
            if plan.storages[port.storage].kind == "output":
                self._output_shapes[port.storage] = list(map(asm.extent, port.shape))

    def _run(self) -> None:
        plan, tensors = self._plan, self._tensors
        lasting = {state.current.storage for state in plan.states}
        tensors.drop(variable for variable in tensors.variables if variable not in lasting)
        for port in () if plan.is_straight else filter(is_plain, plan.inputs):
            tensors.describe(port)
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
        self._steps.exit_if(layout.TIMES, Visited(range(first, self._step_count)))

    def _work(self, work: Iterable[tuple[int, Item]]) -> None:
        """Each item with the number of its step."""
        waiting: list[tuple[int, Launch]] = []
        for step, item in work:
            if isinstance(item, Launch):
                waiting.append((step, item))
                continue
            self._steps.launch(waiting)
            waiting.clear()
            match item:
                case Copy(destination, source, nbytes):
                    places = self._tensors.place(destination), self._tensors.place(source)
                    self._steps.copy(*places, self._asm.extent(nbytes), step)
                case PythonCall() | LibraryCall():
                    for storage in storages_of([item]):
                        _ = self._tensors[storage]
                    self._steps.exit(Call(step, item))
                case Loop():
                    with self._loop(item):
                        self._work((step, each) for each in item.body)
                case Write():
                    self._write(item)
                case _:
                    raise ValueError(f"a step can't hold a {type(item).__name__}")
        self._steps.launch(waiting)

    def _control(self, item: Item) -> None:
        asm, tensors = self._asm, self._tensors
        match item:
            case Check():
                self._check(item, symbols_in([item.condition]))
            case Define(symbol, size):
                value, text = asm.size(size), f"{self._at(item.node)}its inputs' values give"
                self._fail_if(
                    asm.apply(Op.LT, value, asm.zero), f"{text} a negative size", f"{text} the negative size ", value
                )
                asm.move(asm.symbol(symbol), value)
            case Measure(symbol, variable, axis):
                asm.move(asm.symbol(symbol), tensors[variable] + SHAPE + axis)
            case Read():
                self._read(item)
            case Allocate(port):
                tensors.allocate(port.storage, port.dtype, port.shape)
            case Assign():
                self._assign(item)
            case Append():
                self._append(item)
            case SequenceOp():
                if self._plan.storages[item.output].kind == "variable":
                    tensors.claim(item.output)
                self._steps.exit(OnObjects(item, self._at(item.node)))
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
        return f"{self._where}node {node!r}: " if node else self._where

    @contextlib.contextmanager
    def _within(self, node: str) -> Iterator[None]:
        outer, self._where = self._where, self._at(node)
        yield
        self._where = outer

    def _fail_if(self, condition: int, message: str, *details: str | int) -> None:
        self._steps.exit_if(condition, Failure(message, details or (message,)))

    def _check(self, check: Check, symbols: Sequence[str]) -> None:
        asm = self._asm
        sizes = [part for name in symbols for part in (", ", f"{name} = ", asm.symbols[name])][1:]
        self._fail_if(
            asm.apply(Op.EQ, asm.size(check.condition), asm.zero),
            f"{self._where}can't run with these sizes: {check.message}",
            *(f"{self._where}can't run with ", *(sizes or ["these sizes"]), f": {check.message}"),
        )

    def _read(self, read: Read) -> None:
        asm, dtype = self._asm, as_dtype(read.dtype)
        packed = asm.reserve(len(read.symbols))
        nbytes = asm.number(len(read.symbols) * dtype.bytes)
        self._steps.copy(Place(asm.address_of(packed)), self._tensors.place(read.source), nbytes)
        largest = asm.number(_LARGEST_INTEGER)
        for position, symbol in enumerate(read.symbols):
            value, start = asm.load(asm.zero), asm.number(8 * packed + position * dtype.bytes)
            asm.emit(Op.COPY, asm.address_of(value), asm.offset(layout.SELF, start), asm.number(dtype.bytes))
            if dtype.bytes < 8 and dtype.lowest < 0:
                sign = asm.number(-int(dtype.lowest))
                low = asm.apply(Op.AND, value, asm.number(int(dtype.highest - dtype.lowest)))
                value = asm.apply(Op.SUB, asm.apply(Op.XOR, low, sign), sign)
            elif dtype.lowest == 0:
                value = asm.select(asm.apply(Op.LT, value, asm.zero), largest, value)
            value = asm.apply(Op.MAX, asm.apply(Op.MIN, value, largest), asm.number(-_LARGEST_INTEGER))
            asm.move(asm.symbol(symbol), value)

    def _write(self, write: Write) -> None:
        asm, width = self._asm, as_dtype(write.destination.dtype).bytes
        packed = asm.reserve(len(write.sizes))
        for position, size in enumerate(write.sizes):
            place = asm.offset(layout.SELF, asm.number(8 * packed + position * width))
            asm.emit(Op.COPY, place, asm.address_of(asm.size(size)), asm.number(width))
        source = Place(asm.address_of(packed))
        self._steps.copy(self._tensors.place(write.destination.start), source, asm.number(len(write.sizes) * width))

    def _draw(self, storage: int) -> None:
        asm = self._asm
        self._steps.copy(self._start_of(storage), Place(asm.address_of(layout.KEYS)), asm.number(16))
        for key in (layout.KEYS + keys.REPEATABLE, layout.KEYS + keys.FRESH):
            asm.emit(Op.OFFSET, key, key, asm.number(keys.CALL_STRIDE))

    def _start_of(self, storage: int) -> Place:
        return self._tensors.place(Pointer(storage))

    def _assign(self, assign: Assign) -> None:
        pairs = list(zip(assign.destinations, assign.sources, strict=True))
        objects = [pair for pair in pairs if self._plan.storages[pair[0]].kind == "object"]
        if objects:
            self._steps.exit(OnObjects(Assign(*zip(*objects, strict=True)), self._where))
        variables = [pair for pair in pairs if pair not in objects]
        self._tensors.assign([pair[0] for pair in variables], [pair[1] for pair in variables])

    def _append(self, append: Append) -> None:
        asm, tensors, row = self._asm, self._tensors, append.row
        (rows, *held), shape = tensors.shape(append.variable, 1 + len(row.shape)), list(map(asm.extent, row.shape))
        text = f"{self._at(append.node)}can't stack tensors of"
        details = (f"{text} the shapes ", *_shown(held), " and ", *_shown(shape))
        self._fail_if(asm.select(rows, self._differ(held, shape), asm.zero), f"{text} different shapes", *details)
        tensor, nbytes = tensors[append.variable], tensors.nbytes(row.dtype, row.shape)
        before = asm.load(tensor + NBYTES)
        asm.emit(Op.RESIZE, tensor, asm.apply(Op.ADD, before, nbytes))
        end = Place(asm.offset(tensor + ADDRESS, before), self._plan.storages[append.variable].device, tensor)
        self._steps.copy(end, self._start_of(row.storage), nbytes)
        tensors.set_shape(append.variable, [asm.apply(Op.ADD, rows, asm.one), *shape])

    def _differ(self, first: Sequence[int], second: Sequence[int]) -> int:
        differ = self._asm.zero
        for a, b in zip(first, second, strict=True):
            differ = self._asm.apply(Op.OR, differ, self._asm.apply(Op.NE, a, b))
        return differ

    def _own(self, variable: int) -> None:
        """What outlives the run can't stay in the caller's inputs."""
        asm, tensors = self._asm, self._tensors
        with asm.only_if(tensors.is_borrowed(variable)):
            old = tensors.detach(variable)
            self._steps.copy(self._start_of(variable), old, tensors[variable] + NBYTES)

    def _start_sizes(self, state: State) -> None:
        if state.initial is None and state.start is None:
            self._fail_if(self._asm.one, f"the state '{state.current.name}' needs a first value")
        for symbol, size in zip(state.current.shape, state.start or (), strict=False):
            if isinstance(symbol, str) and symbol not in self._given:
                value = self._asm.extent(size)
                self._asm.move(self._asm.symbol(symbol), value)

    def _resume_sizes(self, state: State) -> None:
        asm = self._asm
        for symbol in (size for size in state.current.shape if isinstance(size, str)):
            held, text = self._held_sizes[symbol], f"the size '{symbol}' is"
            if symbol not in self._given:
                asm.move(asm.symbol(symbol), held)
                continue
            given, name = asm.size(symbol), state.current.name
            details = (f"{text} ", held, f" in the state '{name}', but ", given, " in the inputs")
            self._fail_if(asm.apply(Op.NE, given, held), f"{text} not the one that the state '{name}' has", *details)

    def _start(self, state: State) -> None:
        asm, tensors, port = self._asm, self._tensors, state.current
        tensors.allocate(port.storage, port.dtype, state.layout)
        nbytes = asm.select(tensors.nbytes(port.dtype, port.shape), tensors.nbytes(port.dtype, state.layout), asm.zero)
        self._steps.copy(
            self._start_of(port.storage), None if state.initial is None else self._start_of(state.initial), nbytes
        )

    def _require_fit(self, state: State) -> None:
        held, wanted = (
            self._tensors.shape(state.current.storage, len(state.layout)),
            list(map(self._asm.extent, state.layout)),
        )
        text = f"the state '{state.current.name}'"
        details = (f"{text} is held with the shape ", *_shown(held), ", but these inputs need ", *_shown(wanted))
        self._fail_if(self._differ(held, wanted), f"{text} has other sizes than these inputs need", *details)

    def _commit(self) -> None:
        asm, states = self._asm, self._plan.states
        for state in states:
            for symbol, size in zip(state.current.shape, state.next.shape, strict=True):
                if isinstance(symbol, str):
                    asm.move(self._held_sizes[symbol], asm.extent(size))
        self._tensors.assign([state.current.storage for state in states], [state.next.storage for state in states])
        for has_value in self._has_state:
            asm.move(has_value, asm.one)

    def _reset(self) -> None:
        self._tensors.drop(self._tensors.variables)
        for has_value in self._has_state:
            self._asm.move(has_value, self._asm.zero)


def _shown(shape: Sequence[int]) -> list[str | int]:
    """As Python writes a tuple."""
    sizes: list[str | int] = [part for size in shape for part in (", ", size)]
    return ["(", *sizes[1:], ",)" if len(shape) == 1 else ")"]
