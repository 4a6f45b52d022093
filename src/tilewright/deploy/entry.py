"""What all entry points have in common: they check their arguments, and hand a Plan's bytecode to the driver."""

from __future__ import annotations

import abc
from collections.abc import Sequence

from tilewright.codegen.llvm.plan_driver import plan_driver, size_operation
from tilewright.deploy.unit import Unit
from tilewright.dtype import HANDLE, INT32, INT64, DType
from tilewright.ir import (
    Buffer,
    Builder,
    Expr,
    ExprLike,
    Function,
    as_index,
    cast,
    logical_not,
    maximum,
    not_equal,
    select,
)
from tilewright.ir.intrinsics import call_extern, call_pointer, function_return
from tilewright.runtime.driver import layout
from tilewright.runtime.driver.bytecode import Bytecode, Exit, Timed, Visited
from tilewright.runtime.driver.encoder import encode
from tilewright.runtime.plan import Plan
from tilewright.runtime.sizes import Size, fold_size


def bytecode_of(plan: Plan) -> Bytecode:
    return encode(plan, [number for number, storage in enumerate(plan.storages) if storage.kind == "constant"])


def _driver(unit: Unit) -> Function:
    return plan_driver()


class Native(Builder):
    """Builds a C function. Addresses are held as 64-bit integers."""

    def __init__(self, unit: Unit) -> None:
        super().__init__()
        self.unit = unit

    def at(self, address: Expr, dtype: DType | str = INT64) -> Buffer:
        return self.alias("memory", dtype, [1], cast(address, HANDLE))

    def store_all(self, buffer: Buffer, first: int, values: Sequence[ExprLike]) -> None:
        for position, value in enumerate(values, first):
            self.store(buffer[position], cast(value, buffer.dtype))

    def finish(self, status: ExprLike) -> None:
        self.evaluate(function_return(cast(status, INT32)))

    def fill_words(self, words: Buffer, bytecode: Bytecode, threads: Expr, run_job: Expr) -> None:
        """All that a new copy of the words needs before its setup, but for the addresses of the constants."""
        content = bytecode.words.tobytes()
        self.evaluate(call_extern("memcpy", HANDLE, words.address(), self.unit.table(content), as_index(len(content))))
        given = {
            layout.CODE: self.unit.table(bytecode.code.tobytes()),
            layout.RUN_JOB: run_job,
            layout.THREADS: threads,
        }
        given |= {word: self.unit.external(kernel.name) for kernel, word in bytecode.functions}
        for word, value in given.items():
            self.store(words[word], cast(value, INT64))

    def place(self, words: Buffer, bytecode: Bytecode, storage: int, address: Expr) -> None:
        if storage in bytecode.tensors:
            self.store(words[bytecode.tensors[storage] + layout.ADDRESS], address)

    def enter(self, words: Buffer, pool: Expr, start: ExprLike) -> Expr:
        """Calls the driver, and gives its exit."""
        return self.let(call_pointer(self.unit.helper(_driver), INT64, words.address(), pool, as_index(start)))


class Entry(Native, abc.ABC):
    """A function that is given the values of a Plan's symbols. Its subclass fills in `symbols`."""

    def __init__(self, unit: Unit, plan: Plan) -> None:
        super().__init__(unit)
        self.plan = plan
        self.symbols: dict[str, Expr] = {}

    @abc.abstractmethod
    def fail(self, message: str) -> None:
        """Tells the caller, and returns."""

    def require(self, condition: ExprLike, message: str) -> None:
        with self.if_(logical_not(condition)):
            self.fail(message)

    def extent(self, size: Size) -> Expr:
        """For the shapes of arguments."""

        def leaf(name: int | str) -> Expr:
            return as_index(name) if isinstance(name, int) else self.symbols[name]

        def combine(op: str, operands: list[Expr]) -> Expr:
            return cast(select(*operands), INT64) if op == "select" else size_operation(op, *operands)

        return maximum(fold_size(size, leaf, combine), 0)


class Runner(Entry):
    """An entry that runs its Plan."""

    bytecode: Bytecode

    @abc.abstractmethod
    def grow(self, words: Buffer) -> None:
        """Serves the exit MEMORY."""

    @abc.abstractmethod
    def serve(self, words: Buffer, exit: Exit) -> None: ...

    def drive(self, words: Buffer, pool: Expr, starts: Sequence[int]) -> None:
        """Runs from each of those entries in turn."""
        for name, value in self.symbols.items():
            self.store(words[self.bytecode.symbols[name]], value)
        entries = self.allocate("entries", INT64, [len(starts)])
        self.store_all(entries, 0, starts)
        with self.loop(len(starts)) as entry:
            number = self.variable("exit", self.enter(words, pool, entries[entry]))
            with self.while_(not_equal(number, layout.DONE)):
                with self.if_(number.equal(layout.MEMORY)):
                    self.grow(words)
                for own, exit in enumerate(self.bytecode.exits, layout.FIRST_EXIT):
                    if not isinstance(exit, Timed | Visited):
                        with self.if_(number.equal(own)):
                            self.serve(words, exit)
                self.store(number, self.enter(words, pool, words[layout.RESUME]))


def aligned(nbytes: Expr, alignment: int) -> Expr:
    return (nbytes + (alignment - 1)) & -alignment
