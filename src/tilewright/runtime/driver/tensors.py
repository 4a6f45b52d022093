"""The instructions that give storages their memory: arenas for temporaries, and counted blocks for variables."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from tilewright.dtype import as_dtype
from tilewright.runtime.driver.assembler import Assembler
from tilewright.runtime.driver.bytecode import Block, Place
from tilewright.runtime.driver.layout import ADDRESS, BLOCK, BLOCK_WORDS, CAPACITY, NBYTES, NO_MEMORY, RANK, SHAPE, Op
from tilewright.runtime.memory import ALIGNMENT, GPU_ALIGNMENT
from tilewright.runtime.plan import Allocate, Plan, Pointer, Port, SequenceOp, walk
from tilewright.runtime.sizes import Size


class Tensors:
    """The caller places the storages that are `fixed` once, and inputs and outputs for each run.

    On a device that is `scattered`, each temporary has a block of its own, since one for all could be too large.
    """

    def __init__(self, asm: Assembler, plan: Plan, fixed: Container[int], scattered: Container[str]) -> None:
        self._asm, self._storages, self._fixed, self._scattered = asm, plan.storages, fixed, scattered
        self.words: dict[int, int] = {}
        self.blocks: list[Block] = []
        self.variables = [number for number, storage in enumerate(plan.storages) if storage.kind == "variable"]
        self._length = RANK if plan.is_straight else SHAPE + highest_rank(plan)
        self.homes: dict[int, int] = {}
        self._first_blocks: dict[str, int] = {}
        # No more blocks can be in use than there are variables.
        for device in dict.fromkeys(plan.storages[number].device for number in self.variables):
            self._first_blocks[device] = len(asm.words)
            self.homes |= {n: self._block(device) for n in self.variables if plan.storages[n].device == device}
        self._nowhere = asm.reserve(BLOCK_WORDS)
        """The first block that is not a variable's."""
        self._nothing = self._unbound()
        self._arenas: dict[str | int, int] = {}

    def __getitem__(self, storage: int) -> int:
        """Where its tensor is described."""
        self.include(storage)
        return self.words[storage]

    def include(self, storage: int) -> None:
        if storage not in self.words:
            tensor = self.words[storage] = self._unbound()
            if self.is_temporary(storage):
                self._asm.words[tensor + BLOCK] = self._asm.words[self._arena(storage) + BLOCK]
            elif self._storages[storage].kind != "variable":
                self._asm.words[tensor + BLOCK] = self._asm.reserve(BLOCK_WORDS)
            if storage in self._fixed:
                self._asm.fixed.add(tensor + ADDRESS)

    def is_temporary(self, storage: int) -> bool:
        return self._storages[storage].kind in ("temporary", "keys") and storage not in self._fixed

    def is_moving(self, storage: int) -> bool:
        return not self.is_temporary(storage) and storage not in self._fixed

    def place(self, pointer: Pointer) -> Place:
        tensor = self[pointer.storage]
        address = self._asm.offset(tensor + ADDRESS, self._asm.size(pointer.offset))
        return Place(address, self._storages[pointer.storage].device, tensor)

    def growing(self, device: str) -> int:
        """A new tensor that has a block to itself."""
        tensor = self._unbound()
        self._asm.words[tensor + BLOCK] = self._block(device)
        return tensor

    def renew(self, tensor: int, nbytes: int) -> None:
        """Gives a growing tensor so many bytes, and forgets what it held."""
        self._asm.move(tensor + NBYTES, self._asm.zero)
        self._asm.emit(Op.RESIZE, tensor, nbytes)

    def cut(self, temporaries: Iterable[int]) -> None:
        asm = self._asm
        parts: dict[int, list[int]] = {}
        for storage in sorted(temporaries):
            parts.setdefault(self._arena(storage), []).append(storage)
        for arena, storages in parts.items():
            alignment = ALIGNMENT if self._storages[storages[0]].device == "cpu" else GPU_ALIGNMENT
            sizes, offsets = [asm.extent(self._storages[storage].nbytes) for storage in storages], [asm.zero]
            for size in sizes:
                offsets.append(asm.apply(Op.ADD, offsets[-1], asm.aligned(size, alignment)))
            self.renew(arena, offsets[-1])
            for storage, size, offset in zip(storages, sizes, offsets, strict=False):
                asm.emit(Op.OFFSET, self[storage] + ADDRESS, arena + ADDRESS, offset)
                asm.move(self[storage] + NBYTES, size)

    def nbytes(self, dtype: str, shape: Sequence[Size]) -> int:
        return self._asm.product([self._asm.number(as_dtype(dtype).bytes), *map(self._asm.extent, shape)])

    def shape(self, storage: int, rank: int) -> list[int]:
        """What it is now."""
        return [self._asm.load(self[storage] + SHAPE + axis) for axis in range(rank)]

    def set_shape(self, storage: int, shape: Sequence[int]) -> None:
        for word, size in enumerate([self._asm.number(len(shape)), *shape], self[storage] + RANK):
            self._asm.move(word, size)

    def describe(self, port: Port) -> None:
        """An input, so that a variable can be bound to it."""
        self._asm.move(self[port.storage] + NBYTES, self.nbytes(port.dtype, port.shape))
        self.set_shape(port.storage, list(map(self._asm.extent, port.shape)))

    def claim(self, variable: int) -> None:
        first = self._first_blocks[self._storages[variable].device]
        self._asm.emit(Op.CLAIM, self[variable], self.homes[variable], first)

    def allocate(self, variable: int, dtype: str, shape: Sequence[Size]) -> None:
        self.claim(variable)
        self._asm.emit(Op.RESIZE, self[variable], self.nbytes(dtype, shape))
        self.set_shape(variable, list(map(self._asm.extent, shape)))

    def assign(self, destinations: Sequence[int], sources: Sequence[int]) -> None:
        pairs = [(self[a], self[b]) for a, b in zip(destinations, sources, strict=True) if a != b]
        changed = {destination for destination, _ in pairs}
        saved = {source: self._unbound() for _, source in pairs if source in changed}
        for source, spare in saved.items():
            self._assign(spare, source)
        for destination, source in pairs:
            self._assign(destination, saved.get(source, source))
        for spare in saved.values():
            self._assign(spare, self._nothing)

    def drop(self, variables: Iterable[int]) -> None:
        for variable in variables:
            self._assign(self[variable], self._nothing)

    def is_borrowed(self, variable: int) -> int:
        """Whether it is bound to one of the caller's inputs."""
        return self._asm.apply(Op.LE, self._asm.number(self._nowhere), self._asm.load(self[variable] + BLOCK))

    def detach(self, variable: int) -> Place:
        """Binds it to new memory of the same shape, and gives where its bytes still are."""
        self._assign(old := self._unbound(), self[variable])
        self.claim(variable)
        self._asm.emit(Op.RESIZE, self[variable], old + NBYTES)
        return Place(old + ADDRESS, self._storages[variable].device, old)

    def _assign(self, destination: int, source: int) -> None:
        self._asm.emit(Op.ASSIGN, destination, source, self._length)

    def _unbound(self) -> int:
        tensor = self._asm.reserve(self._length)
        self._asm.words[tensor + BLOCK] = self._nowhere
        return tensor

    def _block(self, device: str) -> int:
        self.blocks.append(Block(self._asm.reserve(BLOCK_WORDS), device))
        self._asm.words[self.blocks[-1].word + CAPACITY] = NO_MEMORY
        return self.blocks[-1].word

    def _arena(self, temporary: int) -> int:
        device = self._storages[temporary].device
        key = temporary if device in self._scattered else device
        if key not in self._arenas:
            self._arenas[key] = self.growing(device)
        return self._arenas[key]


def highest_rank(plan: Plan) -> int:
    """Of any tensor that a variable can be bound to. Stacking adds an axis, but says so in its sizes."""
    ranks = [len(port.shape) for port in (*plan.inputs, *plan.outputs)] + [len(x.layout) for x in plan.states]
    for item in walk(plan.body):
        if isinstance(item, Allocate | SequenceOp):
            ranks.append(len(item.tensor.shape if isinstance(item, Allocate) else item.sizes))
    return max(ranks, default=0)
