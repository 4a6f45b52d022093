"""A model as a shared library that needs only libc, libm and pthreads. `header.py` describes its functions."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tilewright.deploy import linker, weights
from tilewright.deploy.entry import Native, bytecode_of
from tilewright.deploy.header import (
    FIRST_LINE,
    MEANINGS,
    MOST_THREADS,
    Status,
    header_text,
    is_open,
    prefix_for,
)
from tilewright.deploy.instance import (
    BUSY,
    ERROR,
    HAS_RESULTS,
    POOL,
    RUNS,
    WORDS,
    Sized,
    allocate,
    free,
    is_null,
    pointer,
    reject,
)
from tilewright.deploy.processor import has_features
from tilewright.deploy.run import Run
from tilewright.deploy.unit import Unit, has_wide_pointers
from tilewright.dtype import HANDLE, INT32, INT64, VOID
from tilewright.errors import Error
from tilewright.files import atomic_write, scratch_folder
from tilewright.ir import (
    Expr,
    Function,
    Var,
    as_index,
    cast,
    const,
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
from tilewright.runtime.driver.bytecode import Bytecode
from tilewright.runtime.inputs import input_symbols
from tilewright.runtime.plan import Allocate, Plan, Port, SequenceOp, walk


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
        Run(unit, bytecode).build(),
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
        ports = (port for port in (*plan.inputs, *plan.outputs) if port.sequence or port.optional)
        nodes = (item.node for item in walk(plan.body) if isinstance(item, SequenceOp) and item.node)
        culprits = [*(repr(port.name) for port in ports), *(f"node {node!r}" for node in nodes)]
        where = f", as {culprits[0]} does" if culprits else ""
        raise Error(f"a standalone library can't have sequences or optionals{where}; save this model as a .tw file")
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


def _create(unit: Unit, bytecode: Bytecode, usual_threads: int) -> Function:
    plan = bytecode.plan
    b, asked, result = Native(unit), Var("threads", INT32), pointer("result")
    reject(b, is_null(result))
    b.store(result[0], 0)
    reject(b, (asked < 0) | (asked > MOST_THREADS))
    reject(b, ~has_features(b, plan.host), Status.WRONG_CPU)
    threads = b.let(select(asked > 0, as_index(asked), minimum(_cpus(b), usual_threads)))
    nbytes = 8 * (POOL + layout.POOL_HEADER + threads * layout.LINE)
    block = allocate(b, 8 * layout.LINE, nbytes + 8 * len(bytecode.words))
    reject(b, block.equal(0), Status.OUT_OF_MEMORY)
    instance = b.at(block)
    b.evaluate(call_extern("memset", HANDLE, instance.address(), 0, nbytes))
    b.store(instance[WORDS], block + nbytes)
    words, constants = b.at(instance[WORDS]), cast(weights.address(unit, plan), INT64)
    b.fill_words(words, bytecode, threads, unit.external("tw_pool_run"))
    for number, storage in enumerate(plan.storages):
        if storage.kind == "constant":
            b.place(words, bytecode, number, constants + storage.offset)
    b.enter(words, instance.address(POOL), bytecode.entries.setup)
    b.evaluate(call_extern("tw_pool_start", VOID, instance.address(POOL), threads))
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
    b, instance = Native(unit), pointer("instance")
    with b.if_(~is_null(instance)):
        b.evaluate(call_extern("tw_pool_stop", VOID, instance.address(POOL)))
        words = b.at(instance[WORDS])
        for block in bytecode.blocks:
            free(b, words[block.word + driver.BASE])
        free(b, instance.address())
    return b.function("destroy", [instance])


def _reset(unit: Unit, bytecode: Bytecode) -> Function:
    b, instance = Native(unit), pointer("instance")
    reject(b, is_null(instance))
    reject(b, ~atomic_swap_if(instance.address(BUSY), as_index(0), as_index(1)), Status.BUSY)
    b.enter(b.at(instance[WORDS]), instance.address(POOL), bytecode.entries.reset)
    for word in (RUNS, HAS_RESULTS):
        b.store(instance[word], 0)
    b.evaluate(atomic_store(instance.address(BUSY), as_index(0)))
    b.finish(Status.OK.value)
    return b.function("reset", [instance], result=INT32)


def _result(unit: Unit, bytecode: Bytecode) -> Function:
    b, index, plan = Native(unit), Var("index", INT32), bytecode.plan
    instance, tensor, data = map(pointer, ("instance", "tensor", "data"))
    reject(b, is_null(instance) | is_null(tensor) | is_null(data))
    reject(b, not_equal(atomic_load(instance.address(BUSY), INT64), 0), Status.BUSY)
    reject(b, instance[HAS_RESULTS].equal(0))
    for number, port in enumerate(plan.outputs):
        if is_open(plan, port):
            with b.if_(index.equal(number)):
                held = b.at(instance[WORDS] + 8 * bytecode.tensors[port.storage])
                fields = [unit.text(port.name), unit.text(port.dtype), held[driver.NBYTES], held[driver.RANK]]
                b.store_all(tensor, 0, fields)
                with b.loop(held[driver.RANK]) as axis:
                    b.store(tensor[len(fields) + axis], held[driver.SHAPE + axis])
                b.store(data[0], held[driver.ADDRESS])
                b.finish(Status.OK.value)
    b.finish(Status.BAD_ARGUMENT.value)
    return b.function("result", [instance, index, tensor, data], result=INT32)


def _last_error(unit: Unit) -> Function:
    b, instance = Native(unit), pointer("instance")
    with b.if_(~is_null(instance)):
        message = b.let(atomic_load(instance.address(ERROR), INT64))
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


def _describe(unit: Unit, plan: Plan, name: str, ports: Sequence[Port]) -> Function:
    b, index, tensor = Sized(unit, plan), Var("index", INT32), pointer("tensor")
    reject(b, is_null(tensor) | (index < 0) | (index >= len(ports)))
    b.bind_sizes()
    for number, port in enumerate(ports):
        with b.if_(index.equal(number)):
            b.store_all(tensor, 0, [unit.text(port.name), unit.text(port.dtype), *b.description(port)])
    b.finish(Status.OK.value)
    return b.function(name, [index, b.sizes, tensor], result=INT32)
