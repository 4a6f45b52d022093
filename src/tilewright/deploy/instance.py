"""What the functions of a standalone library share: the words of an instance, and the checking of arguments."""

from __future__ import annotations

import math

from tilewright.deploy.entry import Entry, Native
from tilewright.deploy.header import (
    LARGEST_SIZE,
    Status,
    is_open,
)
from tilewright.deploy.unit import Unit
from tilewright.dtype import FLOAT64, HANDLE, INT32, INT64, VOID
from tilewright.ir import (
    Buffer,
    Expr,
    ExprLike,
    as_index,
    cast,
    select,
)
from tilewright.ir.intrinsics import (
    call_extern,
)
from tilewright.runtime.cpu import layout
from tilewright.runtime.inputs import describe, input_symbols
from tilewright.runtime.plan import ANY_SIZES, Plan, Port
from tilewright.runtime.sizes import symbols_in

# An instance's own words. The pool follows them, and then the driver's words.
BUSY, ERROR, RUNS, WORDS, HAS_RESULTS = range(5)
POOL = layout.LINE
_MOST_ELEMENTS = 2.0**56


def reject(b: Native, condition: Expr, status: Status = Status.BAD_ARGUMENT) -> None:
    with b.if_(condition):
        b.finish(status.value)


def is_null(pointer: Buffer) -> Expr:
    return cast(pointer.address(), INT64).equal(0)


def allocate(b: Native, alignment: ExprLike, nbytes: Expr) -> Expr:
    """Zero if there is no memory."""
    block = b.allocate("block", INT64)
    failed = b.let(call_extern("posix_memalign", INT32, block.address(), as_index(alignment), nbytes))
    return b.let(select(failed, as_index(0), block[()]))


def free(b: Native, block: Expr) -> None:
    b.evaluate(call_extern("free", VOID, cast(block, HANDLE)))


def pointer(name: str) -> Buffer:
    return Buffer(name, INT64, [1])


class Sized(Entry):
    """A function that is given the model's open sizes. `status` is what its next failures return."""

    def __init__(self, unit: Unit, plan: Plan) -> None:
        super().__init__(unit, plan)
        self.sizes, self.status = pointer("sizes"), Status.BAD_ARGUMENT

    def fail(self, message: str) -> None:
        self.finish(self.status.value)

    def bind_sizes(self) -> None:
        if names := input_symbols(self.plan.inputs):
            self.require(~is_null(self.sizes), f"the model needs the sizes {', '.join(names)}")
        self.status = Status.BAD_SIZES
        for position, name in enumerate(names):
            size = self.symbols[name] = self.let(self.sizes[position])
            self.require((size >= 0) & (size <= LARGEST_SIZE), f"the size '{name}' must be from 0 to {LARGEST_SIZE}")
        for port in filter(self.is_known, self.plan.inputs + self.plan.outputs):
            # In floats, where the product can't wrap.
            elements = math.prod(cast(self.extent(size), FLOAT64) for size in port.shape)
            self.require(elements < _MOST_ELEMENTS, f"with these sizes, {describe(port)} has too many elements")

    def is_known(self, port: Port) -> bool:
        return not is_open(self.plan, port)

    def nbytes(self, port: Port) -> Expr:
        return self.extent(port.nbytes)

    def description(self, port: Port) -> list[ExprLike]:
        """Its bytes, its rank and its sizes, with -1 for what only a run tells."""
        if port.shape == (ANY_SIZES,):
            return [-1, -1]
        sizes = [self.extent(size) if set(symbols_in([size])) <= self.symbols.keys() else -1 for size in port.shape]
        return [self.nbytes(port) if self.is_known(port) else -1, len(sizes), *sizes]
