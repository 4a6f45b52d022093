"""The memory behind a driver's words. The driver knows only addresses, but a device's own calls need handles."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.dtype import as_dtype
from tilewright.runtime.array import Array
from tilewright.runtime.device import Memory, get_device, host_address, transfer
from tilewright.runtime.driver.bytecode import Bytecode, Place
from tilewright.runtime.driver.layout import ADDRESS, BASE, BLOCK, CAPACITY, NBYTES, NO_MEMORY, RANK, SHAPE, USERS
from tilewright.runtime.inputs import is_plain
from tilewright.runtime.loaded import LoadedPlan
from tilewright.runtime.memory import MOST_SPARE_BYTES


class Memories:
    """The `ports` are the inputs that are tensors, and then the outputs that the caller allocates."""

    def __init__(
        self, loaded: LoadedPlan, bytecode: Bytecode, words: ctypes.Array[ctypes.c_int64], fixed: Mapping[int, Memory]
    ) -> None:
        plan, tensors = bytecode.plan, bytecode.tensors
        self._words, self._tensors, self._shares = words, tensors, not plan.states
        self._devices = {block.word: loaded.device(block.device) for block in bytecode.blocks}
        self._blocks: dict[int, Memory] = {}
        self._fixed = {words[tensors[n] + BLOCK]: memory for n, memory in fixed.items() if n in tensors}
        self._homes = bytecode.homes
        growing = (state for state in plan.states if state.capacity and state.capacity != state.current.shape)
        self._caches = {self._homes[state.current.storage] for state in growing}
        self._lent: set[int] = set()
        for storage in fixed.keys() & tensors.keys():
            words[tensors[storage] + ADDRESS] = fixed[storage].address
        storages = [*(port.storage for port in plan.inputs if is_plain(port)), *bytecode.output_shapes]
        self.positions = {storage: position for position, storage in enumerate(storages)}
        """Of each storage among the ports."""
        self._addresses = [tensors[storage] + ADDRESS for storage in storages]
        self._port_blocks = {words[tensors[n] + BLOCK]: position for n, position in self.positions.items()}
        self.ports: Sequence[Memory] = ()

    def begin(self, ports: Sequence[Memory]) -> None:
        self.ports, words = ports, self._words
        for word, memory in zip(self._addresses, ports, strict=True):
            words[word] = memory.address

    def end(self) -> None:
        """Lets go of all that is the caller's."""
        self.ports = ()
        while self._lent:
            self._blocks.pop(self._lent.pop(), None)

    def of(self, storage: int) -> Memory:
        return self._of_tensor(self._tensors[storage])

    def in_arena(self, storage: int, address: int, nbytes: int) -> Memory:
        """Where a temporary once lay."""
        arena = self._blocks[self._words[self._tensors[storage] + BLOCK]]
        return arena.view(address - arena.address, nbytes)

    def at(self, place: Place, nbytes: int) -> Memory:
        address = self._words[place.address]
        if place.device == "cpu":
            return Memory(get_device("cpu"), None, address, nbytes)
        whole = self._of_tensor(place.tensor)
        return whole.view(address - whole.address, nbytes)

    def _of_tensor(self, tensor: int) -> Memory:
        block = self._words[tensor + BLOCK]
        if block in self._port_blocks:
            return self.ports[self._port_blocks[block]]
        if block in self._fixed:
            return self._fixed[block]
        whole, nbytes = self._blocks[block], self._words[tensor + NBYTES]
        return whole if nbytes == whole.nbytes else whole.view(self._words[tensor + ADDRESS] - whole.address, nbytes)

    def grow(self, block: int, nbytes: int, kept: int = 0) -> None:
        words, device = self._words, self._devices[block]
        # Sizes that creep up, as a decoder's do, would otherwise need a new block each time.
        spare = nbytes if kept else MOST_SPARE_BYTES
        roomy = max(nbytes, min(words[block + CAPACITY] * 3 // 2, nbytes + spare, device.limits.max_allocation))
        old = self._blocks[block].view(0, kept) if kept else None
        self._blocks.pop(block, None)  # so that it is free first
        words[block + CAPACITY] = NO_MEMORY
        memory = self._blocks[block] = device.reserve(roomy) if block in self._caches else device.allocate(roomy)
        if old is not None:
            transfer(memory, old)
        words[block + BASE], words[block + CAPACITY] = memory.address, roomy
        self._lent.discard(block)

    def array(self, storage: int, dtype: str) -> Array:
        """The tensor that a variable or an input stands for, until the driver goes on."""
        tensor = self._tensors[storage]
        shape = self._words[tensor + SHAPE : tensor + SHAPE + self._words[tensor + RANK]]
        return Array(self._of_tensor(tensor).view(0, self._words[tensor + NBYTES]), tuple(shape), as_dtype(dtype))

    def small_copy(self, storage: int, dtype: np.dtype, limit: int) -> np.ndarray | None:
        """A copy of what a variable on the CPU stands for, if that has fewer bytes than `limit`."""
        words, tensor = self._words, self._tensors[storage]
        address, nbytes, rank = words[tensor + ADDRESS], words[tensor + NBYTES], words[tensor + RANK]
        if not 0 < nbytes < limit:
            return None
        copy = np.empty(words[tensor + SHAPE : tensor + SHAPE + rank], dtype)
        ctypes.memmove(host_address(copy), address, nbytes)
        return copy

    def is_worth_taking(self, storage: int) -> bool:
        """Whether a variable's block is ours to give away, and is not mostly empty."""
        tensor = self._tensors[storage]
        block = self._words[tensor + BLOCK]
        return (
            self._shares
            and block in self._devices
            and 0 < self._words[block + CAPACITY] <= 2 * self._words[tensor + NBYTES]
        )

    def take(self, storage: int, dtype: str) -> Array:
        """Like `array`, but nothing will write to it again. State is never shared, since it must outlast the run."""
        array, block = self.array(storage, dtype), self._words[self._tensors[storage] + BLOCK]
        if not self._shares:
            copy = array.device.allocate(array.memory.nbytes)
            transfer(copy, array.memory)
            return Array(copy, array.shape, array.dtype)
        if block in self._devices:
            self._lend(block)
        return array

    def give(self, variable: int, array: Array) -> None:
        """Binds a variable that has just claimed a block to an array which never changes."""
        block = self._words[self._tensors[variable] + BLOCK]
        if self._shares and array.device is self._devices[block]:
            self._blocks[block] = array.memory
            self._lend(block)
            self._describe(variable, array.memory, array.shape)
        else:
            transfer(self.allocate(variable, array.shape, array.memory.nbytes), array.memory)

    def claim_home(self, variable: int) -> None:
        """For when no variable is bound to another's block."""
        home = self._words[self._tensors[variable] + BLOCK] = self._homes[variable]
        self._words[home + USERS] = 1

    def allocate(self, variable: int, shape: Sequence[int], nbytes: int) -> Memory:
        """For a variable that has just claimed a block."""
        block = self._words[self._tensors[variable] + BLOCK]
        if self._words[block + CAPACITY] < nbytes:
            self.grow(block, nbytes)
        self._describe(variable, memory := self._blocks[block].view(0, nbytes), shape)
        return memory

    def _describe(self, variable: int, memory: Memory, shape: Sequence[int]) -> None:
        tensor = self._tensors[variable]
        self._words[tensor + ADDRESS : tensor + SHAPE + len(shape)] = [
            memory.address,
            memory.nbytes,
            len(shape),
            *shape,
        ]

    def _lend(self, block: int) -> None:
        self._words[block + CAPACITY] = NO_MEMORY
        self._lent.add(block)
