"""The thread pool and launcher, generated so that users need no C compiler.

Every thread walks a job's launches. It runs its own share of a launch's tasks, so that it keeps the same rows from
layer to layer, then takes what others have not begun, and goes on once all are finished. A thread that the system has
put aside therefore holds up at most one task. Waiting threads spin, then yield, then sleep.

Counters only ever grow: tasks are numbered through all launches and jobs, so nothing is reset between them.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator

from tilewright.codegen.llvm import machine
from tilewright.codegen.llvm.functions import Module
from tilewright.codegen.llvm.plan_driver import plan_driver
from tilewright.dtype import HANDLE, INT32, INT64, UINT8, VOID
from tilewright.ir import Buffer, Builder, Expr, Function, Var, as_index, binary, cast, const, maximum, not_equal
from tilewright.ir.expr import ExprLike, call
from tilewright.ir.intrinsics import (
    SPIN_HINT,
    atomic_add,
    atomic_load,
    atomic_store,
    atomic_swap_if,
    call_extern,
    call_pointer,
    function_address,
)
from tilewright.runtime.cache import cached
from tilewright.runtime.cpu import host, layout
from tilewright.runtime.cpu.layout import LINE
from tilewright.runtime.driver.layout import VERSION as DRIVER_VERSION
from tilewright.runtime.plan import Host
from tilewright.target import CpuTarget, cpu_target

# The pool's words. EPOCH is odd while a job is open, INSIDE counts the workers in it, and DONE the finished tasks.
THREADS, STARTED, JOB, FIRST_TASK, STOPPING = range(5)
EPOCH, INSIDE, DONE, SLEEPERS, MUTEX, CONDITION = (line * LINE for line in range(1, 7))

_SPINS = 1000
_YIELDS = 3000
_NULL = const(0, HANDLE)


@functools.cache
def compile_host(target: CpuTarget) -> Host:
    def build() -> bytes:
        module = Module(target)
        for function in (_start(), _stop(), _worker(), _work(), _run(), plan_driver()):
            module.add_function(function)
        return machine.emit(module.text(), target, transform_loops=False)

    code = cached(("pool", str(target), machine.TOOLCHAIN), build)
    return Host(target.triple, tuple(sorted(target.features)), code, DRIVER_VERSION)


def compile_own_host() -> Host:
    """For any processor with this machine's triple."""
    return compile_host(cpu_target(host.triple()))


class _Pool(Builder):
    """Builds a function whose first parameter is the pool."""

    def __init__(self) -> None:
        super().__init__()
        self.words = Buffer("pool", INT64, [layout.POOL_HEADER])

    def read(self, word: ExprLike) -> Expr:
        return atomic_load(self.words.address(word), INT64)

    def add(self, word: int, amount: ExprLike) -> Expr:
        return self.let(atomic_add(self.words.address(word), as_index(amount)))

    def pthread(self, name: str, *arguments: int | Expr) -> None:
        pointers = [self.words.address(word) if isinstance(word, int) else word for word in arguments]
        self.evaluate(call_extern(f"pthread_{name}", INT32, *pointers))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.pthread("mutex_lock", MUTEX)
        yield
        self.pthread("mutex_unlock", MUTEX)

    def wait_while(self, condition: Expr) -> None:
        """Whoever makes `condition` false must then call `wake`."""
        rounds = self.variable("rounds", as_index(0))
        with self.while_(condition & (rounds < _SPINS + _YIELDS)):
            with self.if_(rounds < _SPINS):
                self.evaluate(call(SPIN_HINT, VOID))
            with self.else_():
                self.evaluate(call_extern("sched_yield", INT32))
            self.store(rounds, rounds + 1)
        with self.if_(condition), self.locked():
            self.add(SLEEPERS, 1)
            with self.while_(condition):
                self.pthread("cond_wait", CONDITION, MUTEX)
            self.add(SLEEPERS, -1)

    def wake(self) -> None:
        with self.if_(self.read(SLEEPERS) > 0), self.locked():
            self.pthread("cond_broadcast", CONDITION)

    def work(self, thread: ExprLike) -> None:
        self.evaluate(call_extern("tw_pool_work", VOID, self.words.address(), as_index(thread)))


def _start() -> Function:
    """Starts the workers in zeroed memory. If the system refuses some, the others take their shares."""
    b, threads = _Pool(), Var("threads")
    b.store(b.words[THREADS], threads)
    b.pthread("mutex_init", MUTEX, _NULL)
    b.pthread("cond_init", CONDITION, _NULL)
    with b.loop(threads - 1) as worker:
        handle, entry = b.words.address(_handle(worker)), function_address("tw_pool_worker")
        with b.if_(call_extern("pthread_create", INT32, handle, _NULL, entry, b.words.address())):
            b.store(b.words[_handle(worker)], 0)
    return b.function("tw_pool_start", [b.words, threads])


def _stop() -> Function:
    """Ends the workers of a pool that runs no job. After that its memory and its code may go."""
    b = _Pool()
    b.add(STOPPING, 1)
    b.add(EPOCH, 2)
    b.wake()
    with b.loop(b.words[THREADS] - 1) as worker, b.if_(b.words[_handle(worker)]):
        b.pthread("join", cast(b.words[_handle(worker)], HANDLE), _NULL)
    b.pthread("cond_destroy", CONDITION)
    b.pthread("mutex_destroy", MUTEX)
    return b.function("tw_pool_stop", [b.words])


def _handle(worker: Expr) -> Expr:
    """The word that holds a worker's pthread_t, or zero."""
    return layout.POOL_HEADER + (worker + 1) * LINE + 1


def _worker() -> Function:
    b = _Pool()
    thread = b.add(STARTED, 1) + 1
    seen = b.variable("seen", as_index(0))
    with b.while_(b.read(STOPPING).equal(0)):
        b.wait_while(b.read(EPOCH).equal(seen))
        b.store(seen, b.read(EPOCH))
        with b.if_((seen & 1).equal(1)):
            b.add(INSIDE, 1)
            with b.if_(b.read(EPOCH).equal(seen)):  # else the job has closed, and its memory may be gone
                b.work(thread)
            b.add(INSIDE, -1)
            b.wake()
    return b.function("tw_pool_worker", [b.words])


class _Job:
    """A job's launches, as one thread sees them."""

    def __init__(self, b: _Pool, address: Expr, thread: Expr) -> None:
        self._b = b
        self.words = job = b.alias("job", INT64, [layout.JOB_WORDS], cast(address, HANDLE))
        self.count = b.let(job[layout.JOB_COUNT])
        shape = (self.count, layout.LAUNCH_WORDS)
        self._launches = b.alias("launches", INT64, shape, cast(job[layout.JOB_LAUNCHES], HANDLE))
        self._scratch = b.let(cast(job[layout.JOB_SCRATCH] + thread * job[layout.JOB_SCRATCH_STRIDE], HANDLE))

    def tasks(self, launch: Expr) -> Expr:
        return self._launches[launch, layout.LAUNCH_TASKS]

    def run_task(self, launch: Expr, task: Expr) -> None:
        kernel, arguments = (
            cast(self._launches[launch, word], HANDLE) for word in (layout.LAUNCH_FUNCTION, layout.LAUNCH_ARGUMENTS)
        )
        self._b.evaluate(call_pointer(kernel, VOID, arguments, task, self._scratch))


def _run() -> Function:
    """A job with nothing to share leaves the workers asleep."""
    b, address, caller = _Pool(), Var("job", HANDLE), as_index(0)
    job, most = _Job(b, address, caller), b.variable("most", as_index(0))
    with b.loop(job.count, "launch") as launch:
        b.store(most, maximum(most, job.tasks(launch)))
    with b.if_(most <= 1):
        _stamp(b, job.words, caller, 0)
        with b.loop(job.count, "launch") as launch:
            with b.if_(job.tasks(launch) > 0):
                job.run_task(launch, as_index(0))
            _stamp(b, job.words, caller, launch + 1)
    with b.else_():
        b.store(b.words[JOB], cast(address, INT64))
        b.evaluate(atomic_store(b.words.address(FIRST_TASK), b.read(DONE)))
        b.add(EPOCH, 1)
        b.wake()
        b.work(0)
        b.add(EPOCH, 1)
        b.wait_while(b.read(INSIDE) > 0)
    return b.function("tw_pool_run", [b.words, address])


def _work() -> Function:
    b, thread = _Pool(), Var("thread")
    threads, job = b.let(b.words[THREADS]), _Job(b, b.words[JOB], thread)
    first = b.variable("first", b.words[FIRST_TASK])
    _stamp(b, job.words, thread, 0)
    with b.loop(job.count, "launch") as launch:
        tasks = b.let(job.tasks(launch))
        end = b.let(first + tasks)
        owner, visited = b.variable("owner", thread), b.variable("visited", as_index(0))
        with b.while_((visited < threads) & (b.read(DONE) < end)):
            begin, stop = (b.let(binary("div", (owner + n) * tasks + threads - 1, threads)) for n in (0, 1))
            finished = b.variable("finished", as_index(0))
            with _claims(b, layout.POOL_HEADER + owner * LINE, first + begin, first + stop) as task:
                job.run_task(launch, task - first)
                b.store(finished, finished + 1)
            with b.if_(finished > 0), b.if_((b.add(DONE, finished) + finished).equal(end)):
                b.wake()
            b.store(owner, binary("mod", owner + 1, threads))
            b.store(visited, visited + 1)
        b.wait_while(b.read(DONE) < end)
        b.store(first, end)
        _stamp(b, job.words, thread, launch + 1)
    return b.function("tw_pool_work", [b.words, thread])


@contextlib.contextmanager
def _claims(b: _Pool, counter: Expr, begin: Expr, stop: Expr) -> Iterator[Expr]:
    """A loop over the tasks in [begin, stop) that this thread wins. `counter` holds the next that nobody has."""
    seen = b.variable("seen", b.read(counter))
    with b.while_(maximum(seen, begin) < stop):
        task = b.let(maximum(seen, begin))
        with b.if_(atomic_swap_if(b.words.address(counter), seen, task + 1)):
            yield task
        b.store(seen, b.read(counter))


def _stamp(b: _Pool, job: Buffer, thread: Expr, position: ExprLike) -> None:
    with b.if_(thread.equal(0) & not_equal(job[layout.JOB_TIMES], 0)):
        times = b.alias("times", UINT8, [1, 16], cast(job[layout.JOB_TIMES], HANDLE))
        b.evaluate(call_extern("clock_gettime", INT32, const(time.CLOCK_MONOTONIC), times.address(position, 0)))
