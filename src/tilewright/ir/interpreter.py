"""The reference interpreter: slow, and strict about every access. It says what a function means."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.ir.buffer import Buffer
from tilewright.ir.evaluate import Evaluator
from tilewright.ir.expr import Address, Call, Expr, Load, Var, as_index
from tilewright.ir.intrinsics import PREFETCH
from tilewright.ir.stmt import Alias, Allocate, Block, Evaluate, For, Function, If, Let, Store, While


def interpret(function: Function, arguments: Sequence[Any]) -> None:
    """Runs `function` on contiguous NumPy arrays, which it changes in place, and on numbers."""
    machine = _Machine()
    for param, argument in zip(function.params, arguments, strict=True):
        if isinstance(param, Var):
            machine.values[param] = argument
        elif argument.dtype != param.dtype.numpy or not argument.flags.c_contiguous:
            raise Error(f"'{param.name}' takes a contiguous array of {param.dtype.scalar}")
        else:
            machine.attach(param, argument)
    with np.errstate(all="ignore"):
        machine.run(function.body)


class _Machine:
    def __init__(self) -> None:
        self.values: dict[Var, Any] = {}
        self.memory: dict[Buffer, np.ndarray] = {}

    def attach(self, buffer: Buffer, array: np.ndarray) -> None:
        self.memory[buffer] = array.reshape(-1) if buffer.dtype.lanes == 1 else array.reshape(-1, buffer.dtype.lanes)

    def value(self, expr: Expr) -> Any:
        return Evaluator(self.values, self._read)(expr)

    def run(self, block: Block) -> None:
        for stmt in block:
            match stmt:
                case Store(buffer, index, value):
                    self.memory[buffer][self._checked(buffer, self.value(index), True)] = self.value(value)
                case Let(var, value):
                    self.values[var] = np.array(self.value(value))
                case Allocate(buffer):
                    # Poison, so that reading what was never written shows in the result.
                    poison = np.nan if buffer.dtype.is_float else buffer.dtype.highest
                    count = max(int(self.value(as_index(buffer.span))), 0) * buffer.dtype.lanes
                    self.attach(buffer, np.full(count, poison, buffer.dtype.numpy))
                case Alias(buffer, address):
                    octets = self.value(address).view(np.uint8)
                    whole = len(octets) // buffer.dtype.bytes * buffer.dtype.bytes
                    self.attach(buffer, octets[:whole].view(buffer.dtype.numpy))
                case Evaluate(value):
                    self.value(value)
                case For(var, extent, body):
                    for iteration in range(int(self.value(extent))):
                        self.values[var] = iteration
                        self.run(body)
                case While(condition, body):
                    while self.value(condition):
                        self.run(body)
                case If(condition, body, otherwise):
                    self.run(body if self.value(condition) else otherwise)

    def _read(self, node: Expr, evaluator: Evaluator) -> Any:
        if isinstance(node, Load):
            return self.memory[node.buffer][self._checked(node.buffer, evaluator(node.index), evaluator.active)]
        if isinstance(node, Address):
            return self.memory[node.buffer][int(evaluator(node.index)) :].reshape(-1)
        if isinstance(node, Call) and node.intrinsic is PREFETCH:
            return None
        if isinstance(node, Call) and node.intrinsic.meaning is not None:
            return node.intrinsic.meaning(*map(evaluator, node.operands))
        raise Error(f"the interpreter can't run {node}")

    def _checked(self, buffer: Buffer, index: Any, active: Any) -> Any:
        size = len(self.memory[buffer])
        outside = (index < 0) | (index >= size)
        if np.any(outside & active):
            raise Error(f"index {index} is outside '{buffer.name}', which has {size} elements")
        return np.where(outside, 0, index)
