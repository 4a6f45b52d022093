"""The value of an expression, computed with NumPy. A variable may hold an array, to evaluate many points at once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.ir import semantics
from tilewright.ir.expr import Binary, Broadcast, Call, Cast, Const, Expr, Pack, Ramp, Select, Var
from tilewright.ir.intrinsics import CHECKED_INDEX, REINTERPRET


class Evaluator:
    """Evaluates under one binding of the variables. `read(node, evaluator)` gives the values that come from memory.

    `active` marks the points (or lanes) whose values count: a lazy select evaluates each branch for its own.
    """

    def __init__(
        self, values: Mapping[Any, Any], read: Callable[[Expr, Evaluator], Any] | None = None, active: Any = True
    ) -> None:
        self.values, self.active, self._read = values, active, read
        self._known: dict[Expr, Any] = {}

    def __call__(self, node: Expr) -> Any:
        if node not in self._known:
            self._known[node] = self._evaluate(node)
        return self._known[node]

    def _evaluate(self, node: Expr) -> Any:
        if isinstance(node, Const):
            return node.dtype.numpy.type(node.value)
        if isinstance(node, Var):
            if node not in self.values:
                raise Error(f"the value of '{node.name}' is not known")
            return np.asarray(self.values[node], node.dtype.numpy)
        if isinstance(node, Binary):
            return semantics.apply(node.op, self(node.a), self(node.b))
        if isinstance(node, Cast):
            return self(node.value).astype(node.dtype.numpy)
        if isinstance(node, Select):
            return self._select(node)
        if isinstance(node, Ramp):
            return self(node.base) + self(node.stride) * np.arange(node.dtype.lanes, dtype=node.dtype.numpy)
        if isinstance(node, Broadcast):
            return np.full(node.dtype.lanes, self(node.value))
        if isinstance(node, Pack):
            return np.array([self(lane) for lane in node.operands], node.dtype.numpy)
        if isinstance(node, Call) and node.intrinsic is REINTERPRET:
            return np.asarray(self(node.operands[0])).view(node.dtype.numpy)
        if isinstance(node, Call) and node.intrinsic.meaning is not None and not node.intrinsic.has_effects:
            arguments = [self(operand) for operand in node.operands]
            if node.intrinsic is CHECKED_INDEX:
                arguments[0] = np.where(self.active, arguments[0], 0)
            return np.asarray(node.intrinsic.meaning(*arguments)).astype(node.dtype.numpy, copy=False)
        if self._read is None:
            raise Error(f"{node} can't be evaluated without running a kernel")
        return self._read(node, self)

    def _select(self, node: Select) -> Any:
        condition = self(node.operands[0])
        if not node.lazy:
            return np.where(condition, self(node.operands[1]), self(node.operands[2]))
        branches = []
        for taken, branch in ((condition, node.operands[1]), (~condition, node.operands[2])):
            active = self.active & taken
            value = Evaluator(self.values, self._read, active)(branch) if np.any(active) else 0
            branches.append(np.asarray(value, node.dtype.numpy))
        return np.where(condition, *branches)


def evaluate(expr: Expr, values: Mapping[Any, Any] | None = None) -> Any:
    """The value of an expression that reads no memory."""
    with np.errstate(all="ignore"):
        return Evaluator(values or {})(expr)
