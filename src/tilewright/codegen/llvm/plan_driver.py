"""The driver, which runs the bytecode of any Plan. `runtime/driver/layout.py` says what each instruction means."""

from __future__ import annotations

from tilewright.dtype import FLOAT64, HANDLE, INT32, INT64, VOID
from tilewright.ir import (
    Buffer,
    Builder,
    Expr,
    ExprLike,
    Function,
    Var,
    as_index,
    binary,
    cast,
    const,
    not_equal,
    select,
)
from tilewright.ir.expr import Binary
from tilewright.ir.intrinsics import absolute, call_extern, call_pointer, function_return
from tilewright.ir.passes.division import lower_division
from tilewright.runtime.driver import layout
from tilewright.runtime.driver.layout import ADDRESS, BASE, BLOCK, BLOCK_WORDS, CAPACITY, NBYTES, USERS, Op


def size_operation(op: str, a: Expr, b: Expr) -> Expr:
    """One of the binary operators of sizes."""
    value = binary(op, a, b)
    if isinstance(value, Binary) and value.op == op and op.endswith(("div", "mod")):
        return lower_division(value, nonnegative=False)
    return cast(value, INT64)


def _saturating(op: str, a: Expr, b: Expr) -> Expr:
    wrapped, near = binary(op, a, b), binary(op, cast(a, FLOAT64), cast(b, FLOAT64))
    has_wrapped = absolute(near - cast(wrapped, FLOAT64)) > 2.0**62
    return select(has_wrapped, select(near > 0, as_index(INT64.highest), as_index(INT64.lowest)), wrapped)


def plan_driver() -> Function:
    return _Driver().build()


class _Driver(Builder):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.pool = Buffer("words", INT64, [1]), Var("pool", HANDLE)

    def build(self) -> Function:
        words, start = self.words, Var("start")
        self.set(layout.SELF, cast(words.address(), INT64))
        code = self.alias("code", INT32, [1], cast(words[layout.CODE], HANDLE))
        self.position = self.variable("position", start)
        with self.while_(const(True)):
            here = self.let(self.position)
            op, *operands = (self.let(as_index(code[here + n])) for n in range(layout.INSTRUCTION_WORDS))
            self.store(self.position, here + layout.INSTRUCTION_WORDS)
            self._dispatch(list(Op), op, here, operands)
        return self.function("tw_drive", [words, self.pool, start], result=INT64)

    def _dispatch(self, choices: list[Op], op: Expr, here: Expr, operands: list[Expr]) -> None:
        """A chain of comparisons, of which LLVM makes a table."""
        with self.if_(op.equal(choices[0].value)):
            self._execute(choices[0], here, *operands)
        if choices[1:]:
            with self.else_():
                self._dispatch(choices[1:], op, here, operands)

    def set(self, word: ExprLike, value: Expr) -> None:
        """Only if that changes it, so that the other threads keep their copies of the table of launches."""
        value = self.let(value)
        with self.if_(not_equal(self.words[word], value)):
            self.store(self.words[word], value)

    def add(self, word: Expr, amount: int) -> None:
        self.store(self.words[word], self.words[word] + amount)

    def leave(self, exit: ExprLike, resume: Expr) -> None:
        self.store(self.words[layout.RESUME], resume)
        self.evaluate(function_return(as_index(exit)))

    def _execute(self, op: Op, here: Expr, a: Expr, b: Expr, c: Expr) -> None:
        words = self.words
        match op:
            case Op.ADD | Op.SUB | Op.MUL:
                self.set(a, _saturating(op.name.lower(), words[b], words[c]))
            case Op.OFFSET:
                self.set(a, words[b] + words[c])
            case Op.MOVE_IF:
                self.set(a, select(not_equal(words[c], 0), words[b], words[a]))
            case Op.JUMP_UNLESS:
                with self.if_(words[a].equal(0)):
                    self.store(self.position, b)
            case Op.EXIT_IF:
                with self.if_(words[a]):
                    self.leave(b, self.position)
            case Op.COPY:
                self.evaluate(
                    call_extern("memmove", HANDLE, cast(words[a], HANDLE), cast(words[b], HANDLE), _size_t(words[c]))
                )
            case Op.CLEAR:
                self.evaluate(call_extern("memset", HANDLE, cast(words[a], HANDLE), 0, _size_t(words[b])))
            case Op.RUN:
                self.evaluate(call_pointer(cast(words[layout.RUN_JOB], HANDLE), VOID, self.pool, words.address(a)))
            case Op.ASSIGN:
                self.add(words[b + BLOCK] + USERS, 1)
                self.add(words[a + BLOCK] + USERS, -1)
                with self.loop(c) as word:
                    self.store(words[a + word], words[b + word])
            case Op.CLAIM:
                self._claim(a, b, c)
            case Op.RESIZE:
                self._resize(here, a, self.let(words[b]))
            case _:
                self.set(a, size_operation(op.name.lower(), words[b], words[c]))

    def _claim(self, tensor: Expr, home: Expr, first: Expr) -> None:
        words = self.words
        self.add(words[tensor + BLOCK] + USERS, -1)
        block = self.variable("block", select(words[home + USERS].equal(0), home, first))
        with self.while_(not_equal(words[block + USERS], 0)):
            self.store(block, block + BLOCK_WORDS)
        self.add(block + USERS, 1)
        self.store(words[tensor + BLOCK], block)
        self.store(words[tensor + NBYTES], 0)

    def _resize(self, here: Expr, tensor: Expr, nbytes: Expr) -> None:
        words = self.words
        block = self.let(words[tensor + BLOCK])
        with self.if_(words[block + CAPACITY] < nbytes):
            self.store(words[layout.WANTED_BLOCK], block)
            self.store(words[layout.WANTED_BYTES], nbytes)
            self.store(words[layout.KEPT_BYTES], words[tensor + NBYTES])
            self.leave(layout.MEMORY, here)
        self.store(words[tensor + ADDRESS], words[block + BASE])
        self.store(words[tensor + NBYTES], nbytes)


def _size_t(nbytes: Expr) -> Expr:
    """As wide as a pointer, which on a 32-bit processor is not a word."""
    return cast(nbytes, HANDLE)
