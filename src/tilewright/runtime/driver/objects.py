"""Sequences and optionals, which Python holds for the driver. No tensor in one is ever written to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.array import Array
from tilewright.runtime.device import transfer
from tilewright.runtime.driver.memories import Memories
from tilewright.runtime.plan import Assign, Plan, SequenceOp
from tilewright.runtime.sequences import SharedSequence
from tilewright.runtime.sizes import evaluate_size

Held: TypeAlias = Array | SharedSequence[Array] | None
_BYTES = "uint8"
"""What an assignment takes any tensor's type to be. Only its shape and its memory are used."""


class Objects:
    def __init__(self, plan: Plan, memories: Memories) -> None:
        self._storages, self._memories = plan.storages, memories
        self.held: dict[int, Held] = {}
        """By storage."""

    def assign(self, assign: Assign) -> None:
        self.held.update(zip(assign.destinations, list(map(self._value, assign.sources)), strict=True))

    def apply(self, op: SequenceOp, symbols: Mapping[str, int]) -> None:
        if op.kind in ("stack", "concatenate"):
            self._join(op, list(self._sequence(op.inputs[0])), symbols)
            return
        result = self._result(op)
        if self._storages[op.output].kind == "object":
            self.held[op.output] = result
        else:
            assert isinstance(result, Array)
            self._memories.give(op.output, result)

    def _result(self, op: SequenceOp) -> Held:
        match op.kind, op.inputs:
            case "sequence", tensors:
                return SharedSequence.of(self._memories.take(tensor, op.dtype) for tensor in tensors)
            case "length", [sequence]:
                return Array.wrap(np.array(len(self._sequence(sequence)), "int64"))
            case "element", [sequence, *position]:
                return self._sequence(sequence)[self._index(sequence, position)]
            case "insert", [sequence, tensor, *position]:
                index = self._index(sequence, position, extra=1)
                return self._sequence(sequence).inserted(index, self._memories.take(tensor, op.dtype))
            case "erase", [sequence, *position]:
                return self._sequence(sequence).erased(self._index(sequence, position))
            case "optional", contents:
                return self._value(contents[0]) if contents else None
            case "is_present", [optional]:
                return Array.wrap(np.array(self._value(optional) is not None))
            case "unwrap", [optional]:
                if (value := self._value(optional)) is None:
                    raise Error("its optional input holds nothing")
                return value
        raise Error(f"the operation {op.kind!r} on sequences is unknown")

    def _value(self, storage: int) -> Held:
        is_object = self._storages[storage].kind == "object"
        return self.held[storage] if is_object else self._memories.take(storage, _BYTES)

    def _sequence(self, storage: int) -> SharedSequence[Array]:
        sequence = self.held[storage]
        assert isinstance(sequence, SharedSequence)
        return sequence

    def _index(self, sequence: int, position: Sequence[int], extra: int = 0) -> int:
        length = len(self._sequence(sequence))
        index = int(self._memories.array(position[0], "int64").numpy()) if position else length + extra - 1
        if not -length <= index < length + extra:
            raise Error(f"there is no position {index} in a sequence of {length} tensors")
        return index + length * (index < 0)

    def _join(self, op: SequenceOp, tensors: Sequence[Array], symbols: Mapping[str, int]) -> None:
        shapes = [(1, *x.shape) if op.kind == "stack" else x.shape for x in tensors]
        shapes = shapes or [tuple(max(0, evaluate_size(size, symbols)) for size in op.sizes)]
        for tensor, shape in zip(tensors, shapes, strict=False):
            if shape[1:] != shapes[0][1:]:
                raise Error(f"can't {op.kind} tensors of the shapes {tensors[0].shape} and {tensor.shape}")
        shape, offset = (sum(shape[0] for shape in shapes), *shapes[0][1:]), 0
        result = self._memories.allocate(op.output, shape, sum(tensor.memory.nbytes for tensor in tensors))
        for tensor in tensors:
            transfer(result.view(offset, tensor.memory.nbytes), tensor.memory)
            offset += tensor.memory.nbytes
