"""Writes instructions, and the words that they work on."""

from __future__ import annotations

import array
import contextlib
from collections.abc import Iterator, Mapping, Sequence

from tilewright.errors import Error
from tilewright.runtime.driver import layout
from tilewright.runtime.driver.layout import Op
from tilewright.runtime.plan import THREADS
from tilewright.runtime.sizes import OPERATORS, Size, fold_size

_LOWEST, _HIGHEST = -(2**63), 2**63 - 1


class Assembler:
    """A value is the number of the word that holds it.

    A value that is `fixed` never changes once the caller has set the program up, so what follows from such values alone
    is computed once, by the `setup` code. Any other is computed once for each stretch of code without labels.
    """

    def __init__(self) -> None:
        self.words = array.array("q", [0] * layout.HEADER_WORDS)
        self.code, self.setup = array.array("i"), array.array("i")
        self.symbols = {THREADS: layout.THREADS}
        self.fixed = {layout.SELF, layout.THREADS}
        self._numbers: dict[int, int] = {}
        self._values: dict[int, int] = {}
        """Of the words that hold numbers."""
        self._settled: dict[tuple[Op, int, int], int] = {}
        self._recent: dict[tuple[Op, int, int] | Size, int] = {}
        self.zero, self.one = self.number(0), self.number(1)

    def reserve(self, count: int = 1) -> int:
        """The first of some new words."""
        self.words.extend([0] * count)
        return len(self.words) - count

    def number(self, value: int) -> int:
        if value not in self._numbers:
            word = self._numbers[value] = self.reserve()
            self.words[word] = self._values[word] = max(_LOWEST, min(value, _HIGHEST))
            self.fixed.add(word)
        return self._numbers[value]

    def symbol(self, name: str) -> int:
        """Its word, for something to give it a new value."""
        self._recent.clear()
        if name not in self.symbols:
            self.symbols[name] = self.reserve()
        return self.symbols[name]

    def define(self, symbol: str, value: int) -> None:
        self.move(self.symbol(symbol), value)

    def emit(self, op: Op, a: int, b: int = 0, c: int = 0) -> None:
        self.code.extend((op, a, b, c))

    def move(self, destination: int, source: int) -> None:
        self.emit(Op.OFFSET, destination, source, self.zero)

    def fill(self, slot: int, value: int, offset: int | None = None) -> None:
        """Sets a word that nothing else sets, to a value plus any offset."""
        offset = self.zero if offset is None else offset
        if value in self._values and offset == self.zero:
            self.words[slot] = self._values[value]
        else:
            is_fixed = value in self.fixed and offset in self.fixed
            (self.setup if is_fixed else self.code).extend((Op.OFFSET, slot, value, offset))

    def offset(self, address: int, nbytes: int) -> int:
        word = self.reserve()
        self.fill(word, address, nbytes)
        return word

    def address_of(self, word: int, nbytes: int = 0) -> int:
        return self.offset(layout.SELF, self.number(8 * word + nbytes))

    def load(self, word: int) -> int:
        """What a word holds now, whatever changes it later."""
        self.move(value := self.reserve(), word)
        return value

    def apply(self, op: Op, a: int, b: int) -> int:
        """The operands must be symbols, or words that never get a second value."""
        if a in self._values and b in self._values:
            return self.number(int(OPERATORS[op.name.lower()](self._values[a], self._values[b])))
        is_fixed = a in self.fixed and b in self.fixed
        known = self._settled.get((op, a, b)) or self._recent.get((op, a, b))
        if known is None:
            known = self.reserve()
            if is_fixed:
                self.fixed.add(known)
                self._settled[op, a, b] = known
            else:
                self._recent[op, a, b] = known
            (self.setup if is_fixed else self.code).extend((op, known, a, b))
        return known

    def select(self, condition: int, then: int, otherwise: int) -> int:
        if condition in self._values:
            return then if self._values[condition] else otherwise
        if then == otherwise:
            return then
        self.emit(Op.MOVE_IF, word := self.load(otherwise), then, condition)
        return word

    def size(self, size: Size, symbols: Mapping[str, int] | None = None) -> int:
        """With the Plan's symbols, or with others."""
        if isinstance(size, int):
            return self.number(size)
        if symbols is None and size in self._recent:
            return self._recent[size]
        words = self.symbols if symbols is None else symbols

        def leaf(name: int | str) -> int:
            if isinstance(name, str) and name not in words:
                raise Error(f"the compiled model is damaged: nothing defines its size {name!r}")
            return self.number(name) if isinstance(name, int) else words[name]

        def combine(op: str, operands: list[int]) -> int:
            return self.select(*operands) if op == "select" else self.apply(Op[op.upper()], *operands)

        word = fold_size(size, leaf, combine)
        if symbols is None:
            self._recent[size] = word
        return word

    def extent(self, size: Size, symbols: Mapping[str, int] | None = None) -> int:
        return self.apply(Op.MAX, self.size(size, symbols), self.zero)

    def product(self, values: Sequence[int]) -> int:
        total = self.one
        for value in values:
            total = self.apply(Op.MUL, total, value)
        return total

    def differ(self, first: Sequence[int], second: Sequence[int]) -> int:
        differ = self.zero
        for a, b in zip(first, second, strict=True):
            differ = self.apply(Op.OR, differ, self.apply(Op.NE, a, b))
        return differ

    def aligned(self, nbytes: int, alignment: int) -> int:
        return self.apply(Op.AND, self.apply(Op.ADD, nbytes, self.number(alignment - 1)), self.number(-alignment))

    def label(self) -> int:
        """The position of the next instruction, at which a run may arrive from elsewhere."""
        self._recent.clear()
        return len(self.code)

    @contextlib.contextmanager
    def only_if(self, condition: int) -> Iterator[None]:
        jump = len(self.code)
        self.emit(Op.JUMP_UNLESS, condition)
        yield
        self.code[jump + 2] = self.label()

    def jump(self, position: int) -> None:
        self.emit(Op.JUMP_UNLESS, self.zero, position)
