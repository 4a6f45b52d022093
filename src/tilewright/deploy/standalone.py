"""A model as a shared library that needs only libc, libm and pthreads. `header.py` describes its functions."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tilewright.deploy import linker, weights
from tilewright.deploy.entry import Entry, Native, aligned
from tilewright.deploy.header import (
    FIRST_LINE,
    LARGEST_SIZE,
    MEANINGS,
    MOST_THREADS,
    Status,
    header_text,
    open_sizes,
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
from tilewright.runtime.inputs import describe
from tilewright.runtime.keys import FRESH, REPEATABLE, RUN_STRIDE
from tilewright.runtime.memory import ALIGNMENT
from tilewright.runtime.plan import THREADS, Assertion, Launch, Plan, Port

# An instance's words. The pool follows them, and the arena begins with the table of launches and their arguments.
_THREADS, _BUSY, _ERROR, _ARENA, _ARENA_BYTES, _RUNS, _JOB = range(7)
_POOL = layout.LINE
_PAGE, _HUGE_PAGE, _MADV_HUGEPAGE = 4096, 2 << 20, 14
_MOST_ELEMENTS = 2.0**56


def header_path(path: str) -> Path:
    return Path(path).with_suffix(".h")


def save_library(plan: Plan, threads: int, path: str) -> None:
    """Writes the library, and its header beside it. If linking fails, neither changes."""
    _check(plan, path)
    program, prefix, unit = linker.find_linker(plan.host.triple), prefix_for(path), Unit(plan.host.triple)
    functions = [
        _create(unit, plan, threads),
        _destroy(unit),
        _Run(unit, plan).build(),
        _describe(unit, plan, "input", plan.inputs),
        _describe(unit, plan, "output", plan.outputs),
        _text_by_number(unit, "size_name", open_sizes(plan), None),
        _text_by_number(unit, "status_text", [MEANINGS[status] for status in Status], "unknown status"),
        _last_error(unit),
    ]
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
    if plan.libraries:
        raise Error(f"a standalone library can't call {plan.libraries[0]}; compile without -libs, or use a .tw file")
    if not has_wide_pointers(plan.host.triple):
        raise Error(f"a standalone library needs a 64-bit x86, Arm or RISC-V target, not {plan.host.triple}")
    with contextlib.suppress(OSError):
        if header_path(path).is_file() and not header_path(path).read_bytes().startswith(FIRST_LINE.encode()):
            raise Error(f"the header would replace '{header_path(path)}', which Tilewright did not write; move it away")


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


def _create(unit: Unit, plan: Plan, usual_threads: int) -> Function:
    b, asked, result = Native(unit), Var("threads", INT32), _words("result")
    _reject(b, _is_null(result))
    b.store(result[0], 0)
    _reject(b, (asked < 0) | (asked > MOST_THREADS))
    _reject(b, ~has_features(b, plan.host), Status.WRONG_CPU)
    threads = b.let(select(asked > 0, as_index(asked), minimum(_cpus(b), usual_threads)))
    nbytes = 8 * (_POOL + layout.POOL_HEADER + threads * layout.LINE)
    block = _allocate(b, 8 * layout.LINE, nbytes)
    _reject(b, block.equal(0), Status.OUT_OF_MEMORY)
    instance = b.at(block)
    b.evaluate(call_extern("memset", HANDLE, instance.address(), 0, nbytes))
    b.store(instance[_THREADS], threads)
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


def _destroy(unit: Unit) -> Function:
    b, instance = Native(unit), _words("instance")
    with b.if_(~_is_null(instance)):
        b.evaluate(call_extern("tw_pool_stop", VOID, instance.address(_POOL)))
        _free(b, instance[_ARENA])
        _free(b, instance.address())
    return b.function("destroy", [instance])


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
        if names := open_sizes(self.plan):
            self.require(~_is_null(self.sizes), f"the model needs the sizes {', '.join(names)}")
        self.status = Status.BAD_SIZES
        for position, name in enumerate(names):
            size = self.symbols[name] = self.let(self.sizes[position])
            self.require((size >= 0) & (size <= LARGEST_SIZE), f"the size '{name}' must be from 0 to {LARGEST_SIZE}")
        for port in self.plan.inputs + self.plan.outputs:
            # In floats, where the product can't wrap.
            elements = math.prod(cast(self.extent(size), FLOAT64) for size in port.shape)
            self.require(elements < _MOST_ELEMENTS, f"with these sizes, {describe(port)} has too many elements")

    def nbytes(self, port: Port) -> Expr:
        return self.extent(self.plan.storages[port.storage].nbytes)


def _describe(unit: Unit, plan: Plan, name: str, ports: Sequence[Port]) -> Function:
    b, index, tensor = _Sized(unit, plan), Var("index", INT32), _words("tensor")
    _reject(b, _is_null(tensor) | (index < 0) | (index >= len(ports)))
    b.bind_sizes()
    for number, port in enumerate(ports):
        with b.if_(index.equal(number)):
            fields: list[ExprLike] = [unit.text(port.name), unit.text(port.dtype), b.nbytes(port), len(port.shape)]
            b.store_all(tensor, 0, [*fields, *map(b.extent, port.shape)])
    b.finish(Status.OK.value)
    return b.function(name, [index, b.sizes, tensor], result=INT32)


class _Run(_Sized):
    """Writes the table of launches anew for each run, which takes a few stores for each launch."""

    def __init__(self, unit: Unit, plan: Plan) -> None:
        super().__init__(unit, plan)
        self.instance = _words("instance")
        self.launches = [(step, item) for step in plan.steps for item in step.launches if isinstance(item, Launch)]
        assert len(self.launches) == sum(len(step.launches) for step in plan.steps), "a CPU's model only launches"
        # Where the words of each launch begin, after the table.
        counts = (1 + len(launch.arguments) for _, launch in self.launches)
        self.starts = list(itertools.accumulate(counts, initial=len(self.launches) * layout.LAUNCH_WORDS))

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
        self.symbols[THREADS] = self.let(instance[_THREADS])
        self.bind_sizes()
        self.require_checks()
        self._take("input", self.plan.inputs, inputs)
        self._take("output", self.plan.outputs, outputs)
        table = self._place_memory()
        self._write_table(table)
        if self.plan.keys is not None:
            self._write_keys(self.at(self.bases[self.plan.keys], "uint64"))
        self.evaluate(call_extern("tw_pool_run", VOID, instance.address(_POOL), instance.address(_JOB)))
        for (step, launch), start in zip(self.launches, self.starts, strict=False):
            if self.plan.kernels[launch.kernel].checks_indices:
                self.status = Status.BAD_VALUES if isinstance(launch, Assertion) else Status.BAD_INDEX
                self.require(table[start].equal(0), step.fault)
        self._leave(Status.OK, as_index(0))
        return self.function("run", [instance, self.sizes, inputs, outputs], result=INT32)

    def _take(self, role: str, ports: Sequence[Port], pointers: Buffer) -> None:
        self.status = Status.BAD_ARGUMENT
        if ports:
            self.require(~_is_null(pointers), f"the list of {role}s is null")
        for position, port in enumerate(ports):
            address = self.bases[port.storage] = self.let(pointers[position])
            is_given = not_equal(address, 0) | self.nbytes(port).equal(0)
            is_aligned = (address & (as_dtype(port.dtype).bytes - 1)).equal(0)
            self.require(is_given & is_aligned, f"{role} {describe(port)} is null, or not aligned for its type")

    def _place_memory(self) -> Buffer:
        """Cuts the arena into the table, which it gives, the temporaries and each thread's scratch."""
        plan, instance = self.plan, self.instance
        scratch = as_index(0)
        for _, launch in self.launches:
            scratch = self.let(maximum(scratch, self.kernel_extent(plan.kernels[launch.kernel].scratch_bytes, launch)))
        offsets, temporaries = self.cut(["temporary", "keys"], ALIGNMENT)
        table_bytes, stride = aligned(as_index(8 * self.starts[-1]), _PAGE), aligned(scratch, _PAGE)
        scratch_offset = table_bytes + aligned(temporaries, _PAGE)
        arena = self._reserve(self.let(scratch_offset + stride * self.symbols[THREADS] + _PAGE))
        self.bases |= {number: arena + table_bytes + offset for number, offset in offsets.items()}
        start = cast(weights.address(self.unit, plan), INT64)
        self.bases |= {n: start + x.offset for n, x in enumerate(plan.storages) if x.kind == "constant"}
        self.store(instance[_JOB + layout.JOB_LAUNCHES], arena)
        self.store(instance[_JOB + layout.JOB_COUNT], len(self.launches))
        self.store(instance[_JOB + layout.JOB_SCRATCH], arena + scratch_offset)
        self.store(instance[_JOB + layout.JOB_SCRATCH_STRIDE], stride)
        return self.at(arena)

    def _reserve(self, nbytes: Expr) -> Expr:
        """The arena only grows. A large one asks for huge pages, as `runtime.memory` does."""
        instance, self.status = self.instance, Status.OUT_OF_MEMORY
        with self.if_(nbytes > instance[_ARENA_BYTES]):
            _free(self, instance[_ARENA])
            is_huge = nbytes >= _HUGE_PAGE // 4
            padded = self.let(select(is_huge, aligned(nbytes, _HUGE_PAGE), nbytes))
            block = _allocate(self, select(is_huge, _HUGE_PAGE, _PAGE), padded)
            self.store_all(instance, _ARENA, [block, select(block, padded, 0)])
            self.require(block, "out of memory: can't allocate the temporaries for these sizes")
            with self.if_(is_huge):
                self.evaluate(call_extern("madvise", INT32, cast(block, HANDLE), padded, _MADV_HUGEPAGE))
        return self.let(instance[_ARENA])

    def _write_keys(self, keys: Buffer) -> None:
        """As `runtime.keys` makes them."""
        runs, self.status = self.let(self.instance[_RUNS]), Status.NO_ENTROPY
        self.store(self.instance[_RUNS], runs + 1)
        self.store(keys[REPEATABLE], cast(runs, "uint64") * RUN_STRIDE)
        failed = self.let(call_extern("getentropy", INT32, keys.address(FRESH), as_index(8)))
        self.require(failed.equal(0), MEANINGS[Status.NO_ENTROPY])

    def _write_table(self, table: Buffer) -> None:
        for number, (_, launch) in enumerate(self.launches):
            kernel, row, start = self.plan.kernels[launch.kernel], number * layout.LAUNCH_WORDS, self.starts[number]
            self.store(table[row + layout.LAUNCH_FUNCTION], self.kernel_address(kernel))
            self.store(table[row + layout.LAUNCH_ARGUMENTS], cast(table.address(start), INT64))
            self.store(table[row + layout.LAUNCH_TASKS], self.kernel_extent(kernel.grid[0], launch))
            self.store_all(table, start, [0, *self.arguments(launch)])
