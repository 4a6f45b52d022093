"""What all entry points have in common: a Plan's sizes and launches, computed by native code."""

from __future__ import annotations

import abc
from collections.abc import Container, Mapping, Sequence
from typing import Any

from tilewright.deploy.unit import Unit
from tilewright.dtype import HANDLE, INT32, INT64
from tilewright.ir import Buffer, Builder, Expr, ExprLike, as_index, binary, cast, logical_not, maximum, select
from tilewright.ir.expr import Binary
from tilewright.ir.intrinsics import function_return
from tilewright.ir.passes.division import lower_division
from tilewright.runtime.plan import Kernel, Launch, Plan, Pointer
from tilewright.runtime.sizes import Size, fold_size


class Native(Builder):
    """Builds a C function. Addresses are held as 64-bit integers."""

    def __init__(self, unit: Unit) -> None:
        super().__init__()
        self.unit = unit

    def at(self, address: Expr, dtype: Any = INT64) -> Buffer:
        return self.alias("memory", dtype, [1], cast(address, HANDLE))

    def store_all(self, buffer: Buffer, first: int, values: Sequence[ExprLike]) -> None:
        for position, value in enumerate(values, first):
            self.store(buffer[position], cast(value, buffer.dtype))

    def finish(self, status: ExprLike) -> None:
        self.evaluate(function_return(cast(status, INT32)))


class Entry(Native, abc.ABC):
    """A function that runs a Plan. Its subclass fills in `symbols`, and `bases` with where each storage begins."""

    def __init__(self, unit: Unit, plan: Plan) -> None:
        super().__init__(unit)
        self.plan = plan
        self.symbols: dict[str, Expr] = {}
        self.bases: dict[int, Expr] = {}

    @abc.abstractmethod
    def fail(self, message: str) -> None:
        """Tells the caller, and returns."""

    def require(self, condition: ExprLike, message: str) -> None:
        with self.if_(logical_not(condition)):
            self.fail(message)

    def require_checks(self) -> None:
        for check in self.plan.checks:
            self.require(self.size(check.condition), f"can't run with these sizes: {check.message}")

    def size(self, size: Size, symbols: Mapping[str, Expr] | None = None) -> Expr:
        def leaf(name: int | str) -> Expr:
            return as_index(name) if isinstance(name, int) else (symbols or self.symbols)[name]

        def combine(op: str, operands: list[Expr]) -> Expr:
            value = select(*operands) if op == "select" else binary(op, *operands)
            if isinstance(value, Binary) and value.op == op and op.endswith(("div", "mod")):
                return lower_division(value, nonnegative=False)
            return cast(value, INT64)

        return fold_size(size, leaf, combine)

    def extent(self, size: Size, symbols: Mapping[str, Expr] | None = None) -> Expr:
        return maximum(self.size(size, symbols), 0)

    def arguments(self, launch: Launch) -> list[Expr]:
        """As a CPU's kernel takes them."""
        return [
            self.bases[x.storage] + self.size(x.offset) if isinstance(x, Pointer) else self.size(x)
            for x in launch.arguments
        ]

    def kernel_extent(self, size: Size, launch: Launch) -> Expr:
        """One of the sizes of the launch's kernel."""
        numbers = {str(n): self.size(x) for n, x in enumerate(launch.arguments) if not isinstance(x, Pointer)}
        return self.extent(size, numbers)

    def cut(self, kinds: Container[str], alignment: int) -> tuple[dict[int, Expr], Expr]:
        """An offset in one block for each storage of those kinds, and the size of the block."""
        offsets, total = {}, as_index(0)
        for number, storage in enumerate(self.plan.storages):
            if storage.kind in kinds:
                offsets[number], total = total, self.let(total + aligned(self.extent(storage.nbytes), alignment))
        return offsets, total

    def kernel_address(self, kernel: Kernel) -> Expr:
        return cast(self.unit.external(kernel.name), INT64)


def aligned(nbytes: Expr, alignment: int) -> Expr:
    return (nbytes + (alignment - 1)) & -alignment
