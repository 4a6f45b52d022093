"""Measures how fast a device can multiply and add, and read its memory, with kernels that do nothing else."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tilewright import ops
from tilewright.codegen import compile_kernel
from tilewright.codegen.llvm import compile_host
from tilewright.compiler.model import compile_graph
from tilewright.dtype import FLOAT32, as_dtype
from tilewright.graph import Graph, constant, graph_input
from tilewright.ir import Attributes, Buffer, Builder, Expr, Var
from tilewright.ir.intrinsics import multiply_add
from tilewright.kernels.gpu import grid
from tilewright.options import Options
from tilewright.runtime.array import Array
from tilewright.runtime.device import get_device
from tilewright.runtime.executor import Executor
from tilewright.runtime.plan import Kernel, Launch, Plan, Pointer, Port, Step, Storage
from tilewright.target import CpuTarget, Target
from tilewright.target.placement import Placement

MOST_BYTES = 256 << 20
"""More than caches hold, so that reading yet more would be no slower."""
_TRIAL_SECONDS = 0.01
_TRIALS = 4
_RUNS_OF_A_JOB = 3
"""A GPU spends the first ones on preparing the launches."""
_MATRIX_SIZES = (64, 256, 1024, 4096)


def peak_flops(target: Target, threads: int) -> float:
    """float32 operations a second, counting two for each multiply-add."""
    # Enough independent chains to hide the latency, and few enough to stay in registers.
    chains, rounds = (target.registers * 3 // 4, 1) if isinstance(target, CpuTarget) else (8, 16)
    probe = _Probe(target, threads, chains)
    b, repeats = Builder(), Var("repeats", is_size=True)
    with probe.each_worker(b) as (_, sums):
        with b.loop(repeats), b.unroll(rounds), probe.each_sum(b) as at:
            b.store(sums[at], multiply_add(sums[at], 0.75, 0.25))
    run = probe.load(b, repeats)
    return 2 * rounds * chains * probe.workers * probe.lanes * _best_rate(lambda count: run(count, 1))


def peak_bandwidth(target: Target, threads: int, nbytes: int = MOST_BYTES) -> float:
    """Bytes a second, in reading about `nbytes` again and again: from a cache if they fit in one, else from memory."""
    probe = _Probe(target, threads, chains=4)
    turn_bytes = probe.workers * probe.chains * probe.lanes * FLOAT32.bytes
    most_turns = min(MOST_BYTES, probe.device.limits.max_allocation // 2) // turn_bytes
    b, turns = Builder(), Var("turns", is_size=True)
    source = Buffer("source", FLOAT32, [turns, probe.chains, probe.workers, probe.lanes])
    if isinstance(target, CpuTarget):  # a core reads a stretch of its own, but a GPU's threads read side by side
        source.strides = (probe.chains * probe.lanes, probe.lanes, turns * probe.chains * probe.lanes, 1)
    with probe.each_worker(b) as (worker, sums):
        with b.loop(turns) as turn, probe.each_sum(b) as (chain, lane):
            b.store(sums[chain, lane], sums[chain, lane] + source[turn, chain, worker, lane])
    count = max(1, min(nbytes // turn_bytes, most_turns))
    run = probe.load(b, turns, source, count * turn_bytes)
    # The sums themselves, read and written once, are as many bytes as two turns.
    return (count + 2) * turn_bytes * _best_rate(lambda launches: run(count, launches))


def matmul_flops(target: Target, threads: int, dtype: str) -> float:
    """Operations a second in a large matrix product, which is what shows the speed of a device's matrix units."""
    for size in _MATRIX_SIZES:
        matrix = np.random.default_rng(0).standard_normal((size, size), np.float32).astype(as_dtype(dtype).numpy)
        x = graph_input("x", dtype, matrix.shape)
        executor = Executor(
            compile_graph(Graph([x], [("y", ops.matmul(x, constant(matrix)))]), Options(Placement.on(target), threads)),
            threads,
        )
        seconds = min(sum(executor.time_steps({"x": matrix})) for _ in range(3))
        if seconds > _TRIAL_SECONDS:
            break
    return 2 * size**3 / seconds


def kernel_plan(
    kernel: Kernel, host: CpuTarget, arrays: Sequence[Array], numbers: Sequence[int], launches: int = 1
) -> Plan:
    """A Plan that only launches a kernel, in place on such arrays and with these numbers after them."""
    ports = tuple(Port(f"argument {n + 1}", x.dtype, x.shape, n) for n, x in enumerate(arrays))
    storages = tuple(Storage("input", port.nbytes, kernel.device) for port in ports)
    step = Step(kernel.name, (), (Launch(0, (*map(Pointer, range(len(ports))), *numbers)),) * launches)
    return Plan(kernel.device, compile_host(host), ports, (), (), storages, (kernel,), (step,), np.empty(0, np.uint8))


def _best_rate(seconds_for: Callable[[int], float]) -> float:
    """How often a piece of work can be done in a second, given the time for doing it some number of times."""
    count = 1
    while seconds_for(count) < _TRIAL_SECONDS:
        count *= 2
    return count / min(seconds_for(count) for _ in range(_TRIALS))


class _Probe:
    """A kernel whose workers fill the device, each with `chains` vectors of sums in its registers."""

    def __init__(self, target: Target, threads: int, chains: int) -> None:
        self.target, self.threads, self.chains = target, threads, chains
        if isinstance(target, CpuTarget):
            self.device, self.host = get_device("cpu"), target
            self.workers, self.lanes = threads, target.vector_bits // FLOAT32.bits
        else:
            self.device, self.host = get_device(target.kind, target.index).require(), target.host
            self.workers = grid.block_threads(target) if self.device.emulated else 2 * grid.saturating_threads(target)
            self.lanes = grid.WIDEST_BYTES // FLOAT32.bytes
        self.state = Buffer("state", FLOAT32, [chains, self.workers, self.lanes])

    @contextlib.contextmanager
    def each_worker(self, b: Builder) -> Iterator[tuple[Expr, Buffer]]:
        """Gives the worker's number and its sums, which come from memory and return there so that none is dropped."""
        target = self.target
        workers = b.parallel if isinstance(target, CpuTarget) else functools.partial(grid.each_thread, b, target)
        with workers(self.workers) as worker:
            sums = b.allocate("sums", FLOAT32, [self.chains, self.lanes])
            with self.each_sum(b) as (chain, lane):
                b.store(sums[chain, lane], self.state[chain, worker, lane])
            yield worker, sums
            with self.each_sum(b) as (chain, lane):
                b.store(self.state[chain, worker, lane], sums[chain, lane])

    @contextlib.contextmanager
    def each_sum(self, b: Builder) -> Iterator[tuple[Expr, Expr]]:
        with b.unroll(self.chains) as chain, b.vectorize(self.lanes) as lane:
            yield chain, lane

    def load(self, b: Builder, size: Var, source: Buffer | None = None, nbytes: int = 0) -> Callable[[int, int], float]:
        """What was built, as a function from the value of `size` and a number of launches to their seconds."""
        buffers = {self.state: self.chains * self.workers * self.lanes * FLOAT32.bytes}
        buffers |= {source: nbytes} if source else {}
        kernel = compile_kernel(b.function("probe", [*buffers, size], Attributes(tiled=True)), self.target)
        # Pages that were never written may all be the same one.
        arrays = [
            Array.from_numpy(np.ones(length // FLOAT32.bytes, np.float32), self.device) for length in buffers.values()
        ]

        def seconds(value: int, launches: int) -> float:
            executor = Executor(kernel_plan(kernel, self.host, arrays, [value], launches), self.threads, [self.device])
            run = functools.partial(executor.run_in_place, arrays, ())
            run()
            return min(self.device.time(run) for _ in range(_RUNS_OF_A_JOB))

        return seconds
