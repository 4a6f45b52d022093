"""The one block of bytes that holds all of a Plan's constants."""

from __future__ import annotations

import numpy as np

from tilewright.compiler.stages import Progress
from tilewright.graph import Value
from tilewright.graph.constants import constant_array
from tilewright.graph.nodes import Definition, Node, producers, typical
from tilewright.ir.shapes import product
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
        """One at a time, from the model's file to their final order, so that the weights are never held twice.

        The largest go first, while there is still most room for their temporaries.
        """
        block, done = memory.allocate(self.nbytes), 0
        for value in sorted(self.offsets, key=lambda value: -typical(product(value.shape))):
            if progress:
                progress("packing weights", done, self.nbytes)
            offset, nbytes = self.offsets[value], typical(product(value.shape)) * value.dtype.bytes
            place = block[offset : offset + nbytes].view(value.dtype.numpy).reshape(tuple(map(typical, value.shape)))
            np.copyto(place, constant_array(value))
            memory.return_freed(nbytes)
            done += nbytes
        return block
