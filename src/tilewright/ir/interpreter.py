"""The reference interpreter: slow, and strict about every access. It says what a function means."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilewright.errors import Error
from tilewright.ir import gpu
from tilewright.ir.buffer import Buffer, Scope
from tilewright.ir.evaluate import Evaluator
from tilewright.ir.expr import Address, Call, Expr, Load, Var, as_index
from tilewright.ir.intrinsics import ATOMIC_ADD, BARRIER, PREFETCH
from tilewright.ir.stmt import Alias, Allocate, Block, Evaluate, For, Function, If, Let, Store, While
from tilewright.ir.traverse import nodes

_Meeting: TypeAlias = tuple[Call, list[Any]]
"""A call that several threads make together, with one thread's operands."""
_Thread: TypeAlias = Generator[_Meeting, Any, Any]
"""It pauses at each meeting, and is sent the result."""


def interpret(function: Function, arguments: Sequence[Any], warp_size: int = 32) -> None:
    """Runs `function` on contiguous NumPy arrays, which it changes in place, and on numbers."""
    machine = _Machine({}, {}, {})
    for param, argument in zip(function.params, arguments, strict=True):
        if isinstance(param, Var):
            machine.values[param] = argument
        elif argument.dtype != param.dtype.numpy or not argument.flags.c_contiguous:
            raise Error(f"'{param.name}' takes a contiguous array of {param.dtype.scalar}")
        else:
            machine.attach(param, argument)
    loops, body = gpu.split_launch(function)

    def positions(axes: Sequence[str]) -> list[dict[Var, int]]:
        bound = [loops[axis] for axis in reversed(axes) if axis in loops]
        ranges = [range(int(Evaluator(machine.values)(loop.extent))) for loop in bound]
        return [{loop.var: n for loop, n in zip(bound, point, strict=True)} for point in itertools.product(*ranges)]

    with np.errstate(all="ignore"):
        for block in positions(gpu.BLOCK_AXES):
            shared: dict[Buffer, np.ndarray] = {}
            threads = [
                _Machine({**machine.values, **block, **thread}, dict(machine.memory), shared).run(body)
                for thread in positions(gpu.THREAD_AXES)
            ]
            _run_block(threads, warp_size)


def _run_block(threads: Sequence[_Thread], warp_size: int) -> None:
    """The first threads run as far ahead as they may, so that a missing barrier shows in the result."""
    waiting = [next(thread, None) for thread in threads]
    while any(waiting):
        for first, meeting in enumerate(waiting):
            if meeting is None:
                continue
            node, intrinsic = meeting[0], meeting[0].intrinsic
            size = (intrinsic.threads or warp_size) if isinstance(intrinsic, gpu.Instruction) else len(threads)
            group = [other for other in waiting[first : first + size] if other is not None and other[0] is node]
            if first % size == 0 and len(group) == min(size, len(threads) - first):
                break
        else:
            raise Error("only some of the threads reach a barrier or a shuffle")
        results = [None] * len(group)
        if intrinsic.meaning is not None:
            # Lanes that the block lacks take part with the last one's operands.
            operands = [operands for _, operands in group + group[-1:] * (size - len(group))]
            results = intrinsic.meaning(*map(list, zip(*operands, strict=True))) or results
        for number, result in zip(range(first, first + len(group)), results, strict=False):
            try:
                waiting[number] = threads[number].send(result)
            except StopIteration:
                waiting[number] = None


def _is_meeting(node: Expr) -> bool:
    intrinsic = node.intrinsic if isinstance(node, Call) else None
    return intrinsic is BARRIER or (isinstance(intrinsic, gpu.Instruction) and intrinsic.threads != 1)


class _Machine:
    """One thread."""

    def __init__(
        self, values: dict[Var, Any], memory: dict[Buffer, np.ndarray], shared: dict[Buffer, np.ndarray]
    ) -> None:
        self.values, self.memory, self._shared = values, memory, shared
        self._met: dict[Expr, Any] = {}

    def attach(self, buffer: Buffer, array: np.ndarray) -> None:
        self.memory[buffer] = array.reshape(-1) if buffer.dtype.lanes == 1 else array.reshape(-1, buffer.dtype.lanes)

    def value(self, expr: Expr) -> _Thread:
        evaluator, self._met = Evaluator(self.values, self._read), {}
        meetings = filter(_is_meeting, nodes(expr)) if expr.is_data else ()
        for node in sorted(meetings, key=lambda node: node.order):  # operands come first
            assert isinstance(node, Call)
            self._met[node] = yield node, list(map(evaluator, node.operands))
        return evaluator(expr)

    def run(self, block: Block) -> _Thread:
        for stmt in block:
            match stmt:
                case Store(buffer, index, value):
                    stored = yield from self.value(value)
                    self.memory[buffer][self._checked(buffer, (yield from self.value(index)), True)] = stored
                case Let(var, value):
                    self.values[var] = np.array((yield from self.value(value)))
                case Allocate(buffer):
                    # Poison, so that reading what was never written shows in the result.
                    poison = np.nan if buffer.dtype.is_float else buffer.dtype.highest
                    count = max(int((yield from self.value(as_index(buffer.span)))), 0) * buffer.dtype.lanes
                    fresh = np.full(count, poison, buffer.dtype.numpy)
                    self.attach(
                        buffer, self._shared.setdefault(buffer, fresh) if buffer.scope is Scope.SHARED else fresh
                    )
                case Alias(buffer, address):
                    octets = (yield from self.value(address)).view(np.uint8)
                    whole = len(octets) // buffer.dtype.bytes * buffer.dtype.bytes
                    self.attach(buffer, octets[:whole].view(buffer.dtype.numpy))
                case Evaluate(value):
                    yield from self.value(value)
                case For(var, extent, body):
                    for iteration in range(int((yield from self.value(extent)))):
                        self.values[var] = iteration
                        yield from self.run(body)
                case While(condition, body):
                    while (yield from self.value(condition)):
                        yield from self.run(body)
                case If(condition, body, otherwise):
                    yield from self.run(body if (yield from self.value(condition)) else otherwise)

    def _read(self, node: Expr, evaluator: Evaluator) -> Any:
        if isinstance(node, Load):
            return self.memory[node.buffer][self._checked(node.buffer, evaluator(node.index), evaluator.active)]
        if isinstance(node, Address):
            return self.memory[node.buffer][int(evaluator(node.index)) :].reshape(-1)
        if node in self._met:
            return self._met[node]
        if isinstance(node, Call) and node.intrinsic is PREFETCH:
            return None
        if isinstance(node, Call) and node.intrinsic is ATOMIC_ADD:
            place, amount = map(evaluator, node.operands)
            old = place[0]
            place[0] = old + amount
            return old
        if isinstance(node, Call) and node.intrinsic.meaning is not None:
            return node.intrinsic.meaning(*map(evaluator, node.operands))
        raise Error(f"the interpreter can't run {node}")

    def _checked(self, buffer: Buffer, index: Any, active: Any) -> Any:
        size = len(self.memory[buffer])
        outside = (index < 0) | (index >= size)
        if np.any(outside & active):
            raise Error(f"index {index} is outside '{buffer.name}', which has {size} elements")
        return np.where(outside, 0, index)
