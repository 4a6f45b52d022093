"""A model as a shared library that needs only libc, libm and pthreads. `header.py` describes its functions."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tilewright.deploy import linker, weights
from tilewright.deploy.entry import Entry, Native, Runner, bytecode_of
from tilewright.deploy.header import (
    FIRST_LINE,
    LARGEST_SIZE,
    MEANINGS,
    MOST_THREADS,
    Status,
    header_text,
    is_open,
    prefix_for,
)
from tilewright.deploy.processor import has_features
from tilewright.deploy.unit import Unit, has_wide_pointers
from tilewright.dtype import FLOAT64, HANDLE, INT32, INT64, VOID, as_dtype
from tilewright.errors import Error
from tilewright.files import atomic_write, scratch_folder
from tilewright.ir import (
    Buffer,
    Expr,
    ExprLike,
    Function,
    Var,
    as_index,
    cast,
    const,
    maximum,
    minimum,
    not_equal,
    select,
)
from tilewright.ir.intrinsics import (
    atomic_load,
    atomic_store,
    atomic_swap_if,
    call_extern,
    function_return,
    popcount,
)
from tilewright.runtime.cpu import layout
from tilewright.runtime.driver import layout as driver
from tilewright.runtime.driver.bytecode import Bytecode, Exit, Failure, Fault
from tilewright.runtime.inputs import describe, input_symbols
from tilewright.runtime.keys import FRESH, REPEATABLE, RUN_STRIDE
from tilewright.runtime.memory import ALIGNMENT, MOST_SPARE_BYTES
from tilewright.runtime.plan import ANY_SIZES, Allocate, Assertion, Plan, Port
from tilewright.runtime.sizes import symbols_in

# An instance's own words. The pool follows them, and then the driver's words.
_BUSY, _ERROR, _RUNS, _WORDS, _HAS_RESULTS = range(5)
_POOL = layout.LINE
_HUGE_PAGE, _MADV_HUGEPAGE = 2 << 20, 14
_MOST_BYTES = 2**60
"""No allocation of so many succeeds, and rounding them up can't overflow."""
_MOST_ELEMENTS = 2.0**56


def header_path(path: str) -> Path:
    return Path(path).with_suffix(".h")


def save_library(plan: Plan, threads: int, path: str) -> None:
    """Writes the library, and its header beside it. If linking fails, neither changes."""
    _check(plan, path)
    plan = _with_open_outputs_held(plan)
    bytecode = bytecode_of(plan)
    program, prefix, unit = linker.find_linker(plan.host.triple), prefix_for(path), Unit(plan.host.triple)
    functions = [
        _create(unit, bytecode, threads),
        _destroy(unit, bytecode),
        _Run(unit, bytecode).build(),
        _describe(unit, plan, "input", plan.inputs),
        _describe(unit, plan, "output", plan.outputs),
        _text_by_number(unit, "size_name", input_symbols(plan.inputs), None),
        _text_by_number(unit, "status_text", [MEANINGS[status] for status in Status], "unknown status"),
        _last_error(unit),
    ]
    functions += [_result(unit, bytecode)] if any(is_open(plan, port) for port in plan.outputs) else []
    functions += [_reset(unit, bytecode)] if plan.states else []
    names = [f"{prefix}_{function.name}" for function in functions]
    for name, function in zip(names, functions, strict=True):
        unit.add(replace(function, name=name))
    with atomic_write(header_path(path)) as header, scratch_folder() as folder:
        header.write(header_text(plan, prefix).encode())
        objects = linker.write_objects(folder, [unit.emit(), plan.host.pool, *(kernel.code for kernel in plan.kernels)])
        options = weights.write_apart(folder, plan.host.triple, plan.constants.data) if weights.lie_apart(plan) else []
        linker.link_shared(path, objects, plan.host.triple, options, exports=names, linker=program)


def _check(plan: Plan, path: str) -> None:
    devices = sorted({storage.device for storage in plan.storages} - {"cpu"})
    if devices:
        raise Error(f"a standalone library runs on a CPU, but this model uses {devices[0]}; save it as a .tw file")
    if any(storage.kind == "object" for storage in plan.storages):
        raise Error("a standalone library can't have sequences or optionals; save this model as a .tw file")
    if unknown := [x.current.name for x in plan.states if x.initial is None and x.start is None]:
        raise Error(f"a standalone library can't know what shape the state '{unknown[0]}' starts with; fix its sizes")
    if plan.libraries:
        raise Error(f"a standalone library can't call {plan.libraries[0]}; compile without -libs, or use a .tw file")
    if not has_wide_pointers(plan.host.triple):
        raise Error(f"a standalone library needs a 64-bit x86, Arm or RISC-V target, not {plan.host.triple}")
    with contextlib.suppress(OSError):
        if header_path(path).is_file() and not header_path(path).read_bytes().startswith(FIRST_LINE.encode()):
            raise Error(f"the header would replace '{header_path(path)}', which Tilewright did not write; move it away")


def _with_open_outputs_held(plan: Plan) -> Plan:
    """The caller can't allocate an output whose shape depends on the state, so it becomes a variable."""
    held = {
        port.storage: port
        for port in plan.outputs
        if plan.storages[port.storage].kind == "output" and is_open(plan, port)
    }
    storages = tuple(
        replace(storage, kind="variable") if n in held else storage for n, storage in enumerate(plan.storages)
    )
    return replace(plan, storages=storages, body=(*map(Allocate, held.values()), *plan.body))


def _reject(b: Native, condition: Expr, status: Status = Status.BAD_ARGUMENT) -> None:
    with b.if_(condition):
        b.finish(status.value)


def _is_null(pointer: Buffer) -> Expr:
    return cast(pointer.address(), INT64).equal(0)


def _allocate(b: Native, alignment: ExprLike, nbytes: Expr) -> Expr:
    """Zero if there is no memory."""
    block = b.allocate("block", INT64)
    failed = b.let(call_extern("posix_memalign", INT32, block.address(), as_index(alignment), nbytes))
    return b.let(select(failed, as_index(0), block[()]))


def _free(b: Native, block: Expr) -> None:
    b.evaluate(call_extern("free", VOID, cast(block, HANDLE)))


def _words(name: str) -> Buffer:
    return Buffer(name, INT64, [1])


def _create(unit: Unit, bytecode: Bytecode, usual_threads: int) -> Function:
    plan = bytecode.plan
    b, asked, result = Native(unit), Var("threads", INT32), _words("result")
    _reject(b, _is_null(result))
    b.store(result[0], 0)
    _reject(b, (asked < 0) | (asked > MOST_THREADS))
    _reject(b, ~has_features(b, plan.host), Status.WRONG_CPU)
    threads = b.let(select(asked > 0, as_index(asked), minimum(_cpus(b), usual_threads)))
    nbytes = 8 * (_POOL + layout.POOL_HEADER + threads * layout.LINE)
    block = _allocate(b, 8 * layout.LINE, nbytes + 8 * len(bytecode.words))
    _reject(b, block.equal(0), Status.OUT_OF_MEMORY)
    instance = b.at(block)
    b.evaluate(call_extern("memset", HANDLE, instance.address(), 0, nbytes))
    b.store(instance[_WORDS], block + nbytes)
    words, constants = b.at(instance[_WORDS]), cast(weights.address(unit, plan), INT64)
    b.fill_words(words, bytecode, threads, unit.external("tw_pool_run"))
    for number, storage in enumerate(plan.storages):
        if storage.kind == "constant":
            b.place(words, bytecode, number, constants + storage.offset)
    b.enter(words, instance.address(_POOL), bytecode.entries.setup)
    b.evaluate(call_extern("tw_pool_start", VOID, instance.address(_POOL), threads))
    b.store(result[0], block)
    b.finish(Status.OK.value)
    return b.function("create", [asked, result], result=INT32)


def _cpus(b: Native) -> Expr:
    """How many this process may run on."""
    words = MOST_THREADS // 64
    mask, count = b.allocate("mask", INT64, [words]), b.variable("count", as_index(0))
    b.store_all(mask, 0, [0] * words)
    b.evaluate(call_extern("sched_getaffinity", INT32, 0, as_index(8 * words), mask.address()))
    with b.loop(words) as word:
        b.store(count, count + popcount(mask[word]))
    return select(count > 0, count, MOST_THREADS)


def _destroy(unit: Unit, bytecode: Bytecode) -> Function:
    b, instance = Native(unit), _words("instance")
    with b.if_(~_is_null(instance)):
        b.evaluate(call_extern("tw_pool_stop", VOID, instance.address(_POOL)))
        words = b.at(instance[_WORDS])
        for block in bytecode.blocks:
            _free(b, words[block.word + driver.BASE])
        _free(b, instance.address())
    return b.function("destroy", [instance])


def _reset(unit: Unit, bytecode: Bytecode) -> Function:
    b, instance = Native(unit), _words("instance")
    _reject(b, _is_null(instance))
    _reject(b, ~atomic_swap_if(instance.address(_BUSY), as_index(0), as_index(1)), Status.BUSY)
    b.enter(b.at(instance[_WORDS]), instance.address(_POOL), bytecode.entries.reset)
    for word in (_RUNS, _HAS_RESULTS):
        b.store(instance[word], 0)
    b.evaluate(atomic_store(instance.address(_BUSY), as_index(0)))
    b.finish(Status.OK.value)
    return b.function("reset", [instance], result=INT32)


def _result(unit: Unit, bytecode: Bytecode) -> Function:
    b, index, plan = Native(unit), Var("index", INT32), bytecode.plan
    instance, tensor, data = map(_words, ("instance", "tensor", "data"))
    _reject(b, _is_null(instance) | _is_null(tensor) | _is_null(data))
    _reject(b, not_equal(atomic_load(instance.address(_BUSY), INT64), 0), Status.BUSY)
    _reject(b, instance[_HAS_RESULTS].equal(0))
    for number, port in enumerate(plan.outputs):
        if is_open(plan, port):
            with b.if_(index.equal(number)):
                held = b.at(instance[_WORDS] + 8 * bytecode.tensors[port.storage])
                fields = [unit.text(port.name), unit.text(port.dtype), held[driver.NBYTES], held[driver.RANK]]
                b.store_all(tensor, 0, fields)
                with b.loop(held[driver.RANK]) as axis:
                    b.store(tensor[len(fields) + axis], held[driver.SHAPE + axis])
                b.store(data[0], held[driver.ADDRESS])
                b.finish(Status.OK.value)
    b.finish(Status.BAD_ARGUMENT.value)
    return b.function("result", [instance, index, tensor, data], result=INT32)


def _last_error(unit: Unit) -> Function:
    b, instance = Native(unit), _words("instance")
    with b.if_(~_is_null(instance)):
        message = b.let(atomic_load(instance.address(_ERROR), INT64))
        with b.if_(message):
            b.evaluate(function_return(cast(message, HANDLE)))
    b.evaluate(function_return(unit.text("")))
    return b.function("last_error", [instance], result=HANDLE)


def _text_by_number(unit: Unit, name: str, texts: Sequence[str], otherwise: str | None) -> Function:
    b, index = Native(unit), Var("index", INT32)
    for number, text in enumerate(texts):
        with b.if_(index.equal(number)):
            b.evaluate(function_return(unit.text(text)))
    b.evaluate(function_return(const(0, HANDLE) if otherwise is None else unit.text(otherwise)))
    return b.function(name, [index], result=HANDLE)


class _Sized(Entry):
    """A function that is given the model's open sizes. `status` is what its next failures return."""

    def __init__(self, unit: Unit, plan: Plan) -> None:
        super().__init__(unit, plan)
        self.sizes, self.status = _words("sizes"), Status.BAD_ARGUMENT

    def fail(self, message: str) -> None:
        self.finish(self.status.value)

    def bind_sizes(self) -> None:
        if names := input_symbols(self.plan.inputs):
            self.require(~_is_null(self.sizes), f"the model needs the sizes {', '.join(names)}")
        self.status = Status.BAD_SIZES
        for position, name in enumerate(names):
            size = self.symbols[name] = self.let(self.sizes[position])
            self.require((size >= 0) & (size <= LARGEST_SIZE), f"the size '{name}' must be from 0 to {LARGEST_SIZE}")
        for port in filter(self.is_known, self.plan.inputs + self.plan.outputs):
            # In floats, where the product can't wrap.
            elements = math.prod(cast(self.extent(size), FLOAT64) for size in port.shape)
            self.require(elements < _MOST_ELEMENTS, f"with these sizes, {describe(port)} has too many elements")

    def is_known(self, port: Port) -> bool:
        return not is_open(self.plan, port)

    def nbytes(self, port: Port) -> Expr:
        return self.extent(port.nbytes)

    def description(self, port: Port) -> list[ExprLike]:
        """Its bytes, its rank and its sizes, with -1 for what only a run tells."""
        if port.shape == (ANY_SIZES,):
            return [-1, -1]
        sizes = [self.extent(size) if set(symbols_in([size])) <= self.symbols.keys() else -1 for size in port.shape]
        return [self.nbytes(port) if self.is_known(port) else -1, len(sizes), *sizes]


def _describe(unit: Unit, plan: Plan, name: str, ports: Sequence[Port]) -> Function:
    b, index, tensor = _Sized(unit, plan), Var("index", INT32), _words("tensor")
    _reject(b, _is_null(tensor) | (index < 0) | (index >= len(ports)))
    b.bind_sizes()
    for number, port in enumerate(ports):
        with b.if_(index.equal(number)):
            b.store_all(tensor, 0, [unit.text(port.name), unit.text(port.dtype), *b.description(port)])
    b.finish(Status.OK.value)
    return b.function(name, [index, b.sizes, tensor], result=INT32)


class _Run(_Sized, Runner):
    def __init__(self, unit: Unit, bytecode: Bytecode) -> None:
        super().__init__(unit, bytecode.plan)
        self.bytecode, self.instance = bytecode, _words("instance")

    def fail(self, message: str) -> None:
        self._leave(self.status, cast(self.unit.text(message), INT64))

    def _leave(self, status: Status, message: Expr) -> None:
        self.evaluate(atomic_store(self.instance.address(_ERROR), message))
        self.evaluate(atomic_store(self.instance.address(_BUSY), as_index(0)))
        self.finish(status.value)

    def build(self) -> Function:
        instance, inputs, outputs = self.instance, _words("inputs"), _words("outputs")
        _reject(self, _is_null(instance))
        _reject(self, ~atomic_swap_if(instance.address(_BUSY), as_index(0), as_index(1)), Status.BUSY)
        self.store(instance[_HAS_RESULTS], 0)
        self.bind_sizes()
        plan, bytecode, words = self.plan, self.bytecode, self.at(instance[_WORDS])
        given = self._take("input", plan.inputs, inputs) + self._take("output", plan.outputs, outputs)
        for port, address in given[: len(plan.inputs)] + [x for x in given if x[0].storage in bytecode.output_shapes]:
            self.place(words, bytecode, port.storage, address)
        if plan.draws:
            self._write_keys(self.at(cast(words.address(driver.KEYS), INT64), "uint64"))
        entries = bytecode.entries
        self.drive(words, instance.address(_POOL), [entries.prepare, entries.run, entries.commit])
        for port, address in given[len(plan.inputs) :]:
            if port.storage not in bytecode.output_shapes:
                self._copy(address, words[bytecode.tensors[port.storage] + driver.ADDRESS], self.nbytes(port))
        self.store(instance[_HAS_RESULTS], 1)
        self._leave(Status.OK, as_index(0))
        return self.function("run", [instance, self.sizes, inputs, outputs], result=INT32)

    def _take(self, role: str, ports: Sequence[Port], pointers: Buffer) -> list[tuple[Port, Expr]]:
        """The address of each that the caller allocates."""
        self.status, given = Status.BAD_ARGUMENT, []
        if any(map(self.is_known, ports)):
            self.require(~_is_null(pointers), f"the list of {role}s is null")
        for position, port in enumerate(ports):
            if self.is_known(port):
                given.append((port, address := self.let(pointers[position])))
                is_given = not_equal(address, 0) | self.nbytes(port).equal(0)
                is_aligned = (address & (as_dtype(port.dtype).bytes - 1)).equal(0)
                self.require(is_given & is_aligned, f"{role} {describe(port)} is null, or not aligned for its type")
        return given

    def _copy(self, destination: Expr, source: Expr, nbytes: Expr) -> None:
        self.evaluate(call_extern("memcpy", HANDLE, cast(destination, HANDLE), cast(source, HANDLE), nbytes))

    def serve(self, words: Buffer, exit: Exit) -> None:
        if isinstance(exit, Fault):
            self.status = Status.BAD_VALUES if isinstance(exit.launch, Assertion) else Status.BAD_INDEX
            self.fail(self.plan.steps[exit.step].fault)
        else:
            assert isinstance(exit, Failure), "nothing else leaves the driver on a CPU"
            self.status = Status.BAD_SIZES
            self.fail(exit.message)

    def grow(self, words: Buffer) -> None:
        """Blocks only grow. A large one asks for huge pages, as `runtime.memory` does."""
        block, self.status = self.at(cast(words.address(words[driver.WANTED_BLOCK]), INT64)), Status.OUT_OF_MEMORY
        kept, wanted = self.let(words[driver.KEPT_BYTES]), self.let(minimum(words[driver.WANTED_BYTES], _MOST_BYTES))
        with self.if_(kept.equal(0)):
            _free(self, block[driver.BASE])
            self.store(block[driver.BASE], 0)
        # Sizes that creep up would otherwise need a new block each time.
        spare = select(kept, wanted, minimum(wanted, MOST_SPARE_BYTES))
        nbytes = self.let(
            maximum(wanted, minimum(block[driver.CAPACITY] + (block[driver.CAPACITY] >> 1), wanted + spare))
        )
        alignment = self.let(select(nbytes >= _HUGE_PAGE // 4, as_index(_HUGE_PAGE), ALIGNMENT))
        padded = self.let((maximum(nbytes, 1) + alignment - 1) & -alignment)
        self.store(block[driver.CAPACITY], driver.NO_MEMORY)
        memory = _allocate(self, alignment, padded)
        self.require(memory, "out of memory: can't allocate the temporaries for these sizes")
        with self.if_(alignment.equal(_HUGE_PAGE)):
            self.evaluate(call_extern("madvise", INT32, cast(memory, HANDLE), padded, _MADV_HUGEPAGE))
        self._copy(memory, block[driver.BASE], kept)
        _free(self, block[driver.BASE])
        self.store_all(block, driver.BASE, [memory, padded])

    def _write_keys(self, keys: Buffer) -> None:
        """As `runtime.keys` makes them."""
        runs, self.status = self.let(self.instance[_RUNS]), Status.NO_ENTROPY
        self.store(self.instance[_RUNS], runs + 1)
        self.store(keys[REPEATABLE], cast(runs, "uint64") * RUN_STRIDE)
        failed = self.let(call_extern("getentropy", INT32, keys.address(FRESH), as_index(8)))
        self.require(failed.equal(0), MEANINGS[Status.NO_ENTROPY])
