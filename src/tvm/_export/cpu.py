"""Launches on a CPU, shared among the threads of the runtime that loaded the library."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.deploy.entry import Native, aligned
from tilewright.deploy.processor import has_features
from tilewright.deploy.unit import Unit
from tilewright.dtype import HANDLE, INT32, INT64, VOID
from tilewright.ir import Buffer, Expr, ExprLike, Function, Var, as_index, binary, cast, const, not_equal
from tilewright.ir.intrinsics import atomic_load, atomic_store, call_pointer
from tilewright.runtime.memory import ALIGNMENT
from tilewright.runtime.plan import THREADS, Host, Launch
from tvm._export.packed import PackedFunction, allocate, free, service
from tvm.runtime.devices import Device

# What the threads are told of a launch. The kernel's own words, first that for a fault, begin at _FAULT.
_KERNEL, _TASKS, _SCRATCH_BYTES, _OUT_OF_MEMORY, _FAULT = range(5)
_ENV_THREADS = 2
"""Among the 32-bit words of what the runtime passes to each thread."""
_CPU = Device.STR2MASK["cpu"]


class CpuFunction(PackedFunction):
    DEVICE = "cpu"

    def place(self, storage: int, block: Expr, offset: Expr) -> None:
        self.bases[storage] = self.let(block + offset)

    def prepare(self) -> None:
        features = ", ".join(self.plan.host.features)
        has_them = call_pointer(self.unit.helper(_feature_test(self.plan.host)), INT32)
        self.require(has_them, f"this CPU lacks some of the instructions that '{self.name}' was built for ({features})")
        self.symbols[THREADS] = self.let(cast(call_pointer(self.unit.helper(_threads), INT32), INT64))
        self.borrow(["temporary"])
        for number, storage in enumerate(self.plan.storages):
            if storage.kind == "constant":
                constants = self.unit.data(f"constants.{self.name}", self.plan.constants.data)
                self.place(number, cast(constants, INT64), as_index(storage.offset))

    def launch(self, launch: Launch, step: str) -> None:
        kernel = self.plan.kernels[launch.kernel]
        tasks, scratch = (self.kernel_extent(size, launch) for size in (kernel.grid[0], kernel.scratch_bytes))
        words: list[ExprLike] = [self.kernel_address(kernel), tasks, scratch, 0, 0, *self.arguments(launch)]
        record = self.allocate("launch", INT64, [len(words)])
        self.store_all(record, 0, words)
        self.succeed(call_pointer(self.unit.helper(_launch), INT32, record.address()))
        self.require(record[_OUT_OF_MEMORY].equal(0), f"out of memory: '{self.name}' can't allocate its scratch")
        if kernel.checks_indices:
            message = f"an index is out of range for its tensor in '{step}' of '{self.name}'; check the inputs' values"
            self.require(record[_FAULT].equal(0), message)


def _feature_test(needed: Host) -> Callable[[Unit], Function]:
    name = f"has.{'.'.join(needed.features)}"

    def build(unit: Unit) -> Function:
        """Asks the processor only until it has said yes, since that is slow in a virtual machine."""
        b = Native(unit)
        answer = unit.variable(b, f"answer.{name}", INT32, exported=False)
        with b.if_(answer[()].equal(0)):
            b.store(answer[()], cast(has_features(b, needed), INT32))
        b.finish(answer[()])
        return b.function(name, [], result=INT32)

    build.__name__ = name
    return build


def _in_parallel(b: Native, task: Expr, data: Expr) -> Expr:
    return service(b, "BackendParallelLaunch", INT32, task, data, 0)


def _launch(unit: Unit) -> Function:
    b, record = Native(unit), Buffer("record", INT64, [1])
    with b.if_(record[_TASKS] > 1):
        b.finish(_in_parallel(b, unit.helper(_share), record.address()))
    alone = b.allocate("alone", INT32, [_ENV_THREADS + 1])
    b.store(alone[_ENV_THREADS], 1)
    b.finish(call_pointer(unit.helper(_share), INT32, 0, alone.address(), record.address()))
    return b.function("launch", [record], result=INT32)


def _share(unit: Unit) -> Function:
    """Runs one thread's part of a launch's tasks."""
    b, thread, env, record = Native(unit), Var("thread", INT32), Buffer("env", INT32, [1]), Buffer("record", INT64, [1])
    threads = as_index(env[_ENV_THREADS])
    begin, end = (b.let(binary("div", (as_index(thread) + n) * record[_TASKS], threads)) for n in (0, 1))
    block = b.variable("block", as_index(0))
    with b.if_((begin < end) & (record[_SCRATCH_BYTES] > 0)):
        b.store(block, allocate(b, _CPU, const(0), record[_SCRATCH_BYTES] + ALIGNMENT))
        with b.if_(block.equal(0)):
            b.evaluate(atomic_store(record.address(_OUT_OF_MEMORY), as_index(1)))
            b.finish(0)
    kernel, scratch = b.let(cast(record[_KERNEL], HANDLE)), b.let(cast(aligned(block, ALIGNMENT), HANDLE))
    with b.loop(end - begin) as task:
        b.evaluate(call_pointer(kernel, VOID, record.address(_FAULT), begin + task, scratch))
    with b.if_(not_equal(block, 0)):
        free(b, _CPU, const(0), block)
    b.finish(0)
    return b.function("share", [thread, env, record], result=INT32)


def _threads(unit: Unit) -> Function:
    """How many threads the runtime has. It only sizes tasks, so the first answer is kept."""
    b = Native(unit)
    known = unit.variable(b, "threads.known", INT32, exported=False)
    with (
        b.if_(atomic_load(known.address(), INT32).equal(0)),
        b.if_(_in_parallel(b, unit.helper(_count), known.address())),
    ):
        b.finish(1)
    b.finish(atomic_load(known.address(), INT32))
    return b.function("threads", [], result=INT32)


def _count(unit: Unit) -> Function:
    b, env, known = Native(unit), Buffer("env", INT32, [1]), Var("known", HANDLE)
    b.evaluate(atomic_store(known, env[_ENV_THREADS]))
    b.finish(0)
    return b.function("count", [Var("thread", INT32), env, known], result=INT32)
