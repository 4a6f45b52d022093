"""Launches on a CPU, shared among the threads of the runtime that loaded the library."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.deploy.entry import Native, aligned
from tilewright.deploy.processor import has_features
from tilewright.deploy.unit import Unit
from tilewright.dtype import HANDLE, INT32, INT64, VOID
from tilewright.ir import Buffer, Expr, Function, Var, as_index, binary, cast, minimum
from tilewright.ir.intrinsics import atomic_store, call_pointer
from tilewright.runtime.cpu import layout
from tilewright.runtime.driver.bytecode import Exit, Fault
from tilewright.runtime.memory import ALIGNMENT
from tilewright.runtime.plan import Host
from tvm._export.packed import PackedFunction, service

# What stands for our pool. After _STATUS, it tells the threads of the launch that they are to share.
_STATUS, _THREADS, _JOB, _LAUNCH, _POOL_WORDS = range(5)
_ENV_THREADS = 2
"""Among the 32-bit words of what the runtime passes to each thread."""


class CpuFunction(PackedFunction):
    DEVICE = "cpu"

    def run(self, words: Buffer) -> None:
        plan, features = self.plan, ", ".join(self.plan.host.features)
        has_them = call_pointer(self.unit.helper(_feature_test(plan.host)), INT32)
        self.require(has_them, f"this CPU lacks some of the instructions that '{self.name}' was built for ({features})")
        pool = self.allocate("pool", INT64, [_POOL_WORDS])
        self.store_all(pool, _STATUS, [0, 1])
        if any(kernel.grid != (1,) for kernel in plan.kernels):
            self.succeed(_in_parallel(self, self.unit.helper(_count), pool.address(_THREADS)))
        self.fill_words(words, self.bytecode, pool[_THREADS], self.unit.helper(_run_job))
        for number, storage in enumerate(plan.storages):
            if storage.kind == "constant":
                constants = self.unit.data(f"constants.{self.name}", plan.constants.data)
                self.arrays[number] = cast(constants, INT64), as_index(storage.offset)
        for number, (block, offset) in self.arrays.items():
            self.place(words, self.bytecode, number, block + offset)
        self.run_all(words, pool.address())
        self.succeed(pool[_STATUS])

    def base(self, block: Expr) -> Expr:
        return aligned(block, ALIGNMENT)

    def serve(self, words: Buffer, exit: Exit) -> None:
        if isinstance(exit, Fault):
            where = f"'{self.plan.steps[exit.step].name}' of '{self.name}'"
            self.fail(f"an index is out of range for its tensor in {where}; check the inputs' values")
        else:
            super().serve(words, exit)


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


def _run_job(unit: Unit) -> Function:
    """If the runtime fails, no later launch is made."""
    b, pool, job = Native(unit), Buffer("pool", INT64, [1]), Buffer("job", INT64, [1])
    alone = b.allocate("alone", INT32, [_ENV_THREADS + 1])
    b.store(alone[_ENV_THREADS], 1)
    b.store(pool[_JOB], cast(job.address(), INT64))
    with b.loop(job[layout.JOB_COUNT]) as number, b.if_(pool[_STATUS].equal(0)):
        b.store(pool[_LAUNCH], job[layout.JOB_LAUNCHES] + 8 * layout.LAUNCH_WORDS * number)
        with b.if_(b.at(pool[_LAUNCH])[layout.LAUNCH_TASKS] > 1):
            b.store(pool[_STATUS], cast(_in_parallel(b, unit.helper(_share), pool.address()), INT64))
        with b.else_():
            b.evaluate(call_pointer(unit.helper(_share), INT32, 0, alone.address(), pool.address()))
    return b.function("run_job", [pool, job])


def _share(unit: Unit) -> Function:
    """Runs one thread's part of a launch's tasks. Only the threads that were counted have scratch memory."""
    b, thread, env, pool = Native(unit), Var("thread", INT32), Buffer("env", INT32, [1]), Buffer("pool", INT64, [1])
    job, launch = b.at(pool[_JOB]), b.at(pool[_LAUNCH])
    own, threads = as_index(thread), b.let(minimum(as_index(env[_ENV_THREADS]), pool[_THREADS]))
    with b.if_(own < threads):
        begin, end = (b.let(binary("div", (own + n) * launch[layout.LAUNCH_TASKS], threads)) for n in (0, 1))
        kernel, arguments = (
            b.let(cast(launch[word], HANDLE)) for word in (layout.LAUNCH_FUNCTION, layout.LAUNCH_ARGUMENTS)
        )
        scratch = b.let(cast(job[layout.JOB_SCRATCH] + own * job[layout.JOB_SCRATCH_STRIDE], HANDLE))
        with b.loop(end - begin) as task:
            b.evaluate(call_pointer(kernel, VOID, arguments, begin + task, scratch))
    b.finish(0)
    return b.function("share", [thread, env, pool], result=INT32)


def _count(unit: Unit) -> Function:
    """A task that notes how many threads the runtime has."""
    b, env, count = Native(unit), Buffer("env", INT32, [1]), Var("count", HANDLE)
    b.evaluate(atomic_store(count, as_index(env[_ENV_THREADS])))
    b.finish(0)
    return b.function("count", [Var("thread", INT32), env, count], result=INT32)
