"""The one block of bytes that holds all of a Plan's constants."""

from __future__ import annotations

import itertools

import numpy as np

from tilewright.compiler.stages import Progress
from tilewright.graph import Value
from tilewright.graph.constants import fill_constants
from tilewright.graph.nodes import Definition, Node, producers, typical
from tilewright.ir.shapes import is_empty
from tilewright.runtime import memory


class ConstantPool:
    def __init__(self) -> None:
        self.offsets: dict[Value, int] = {}
        self.nbytes = 0
        self._firsts: dict[Value, Value] = {}
        self._made: dict[tuple[Definition, tuple[Value, ...]], Node] = {}

    def place(self, value: Value, nbytes: int) -> int:
        """Its offset."""
        value = self._first_like(value)
        if value not in self.offsets:
            self.offsets[value] = self.nbytes
            self.nbytes += memory.align(nbytes)
        return self.offsets[value]

    def _first_like(self, value: Value) -> Value:
        """The first constant that the same operators made of the same stored ones, as each branch packs a weight."""
        for node in producers([value], self._firsts.__contains__):
            operands = tuple(self._firsts.get(x, x) for x in node.operands)
            first = self._made.setdefault((node.definition, operands), node)
            self._firsts.update(zip(node.outputs, first.outputs, strict=True))
        return self._firsts.get(value, value)

    def pack(self, progress: Progress | None = None) -> np.ndarray:
        block = memory.allocate(self.nbytes)
        places = {
            value: np.ndarray(tuple(map(typical, value.shape)), value.dtype.numpy, block, offset)
            for value, offset in self.offsets.items()
            if not is_empty(value.shape)
        }
        for done in itertools.accumulate(fill_constants(places), initial=0):
            if progress:
                progress("packing weights", done, self.nbytes)
        return block
