"""The function that runs a standalone library's model."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.deploy.entry import Runner
from tilewright.deploy.header import (
    MEANINGS,
    Status,
)
from tilewright.deploy.instance import (
    BUSY,
    ERROR,
    HAS_RESULTS,
    POOL,
    RUNS,
    WORDS,
    Sized,
    allocate,
    free,
    is_null,
    pointer,
    reject,
)
from tilewright.deploy.unit import Unit
from tilewright.dtype import HANDLE, INT32, INT64, as_dtype
from tilewright.ir import (
    Buffer,
    Expr,
    Function,
    as_index,
    cast,
    maximum,
    minimum,
    not_equal,
    select,
)
from tilewright.ir.intrinsics import (
    atomic_store,
    atomic_swap_if,
    call_extern,
)
from tilewright.runtime.driver import layout as driver
from tilewright.runtime.driver.bytecode import Bytecode, Exit, Failure, Fault
from tilewright.runtime.inputs import describe
from tilewright.runtime.keys import FRESH, REPEATABLE, RUN_STRIDE
from tilewright.runtime.memory import ALIGNMENT, MOST_SPARE_BYTES
from tilewright.runtime.plan import Assertion, Port

_HUGE_PAGE, _MADV_HUGEPAGE = 2 << 20, 14
_MOST_BYTES = 2**60
"""No allocation of so many succeeds, and rounding them up can't overflow."""


class Run(Sized, Runner):
    def __init__(self, unit: Unit, bytecode: Bytecode) -> None:
        super().__init__(unit, bytecode.plan)
        self.bytecode, self.instance = bytecode, pointer("instance")

    def fail(self, message: str) -> None:
        self._leave(self.status, cast(self.unit.text(message), INT64))

    def _leave(self, status: Status, message: Expr) -> None:
        self.evaluate(atomic_store(self.instance.address(ERROR), message))
        self.evaluate(atomic_store(self.instance.address(BUSY), as_index(0)))
        self.finish(status.value)

    def build(self) -> Function:
        instance, inputs, outputs = self.instance, pointer("inputs"), pointer("outputs")
        reject(self, is_null(instance))
        reject(self, ~atomic_swap_if(instance.address(BUSY), as_index(0), as_index(1)), Status.BUSY)
        self.store(instance[HAS_RESULTS], 0)
        self.bind_sizes()
        plan, bytecode, words = self.plan, self.bytecode, self.at(instance[WORDS])
        given = self._take("input", plan.inputs, inputs) + self._take("output", plan.outputs, outputs)
        for port, address in given[: len(plan.inputs)] + [x for x in given if x[0].storage in bytecode.output_shapes]:
            self.place(words, bytecode, port.storage, address)
        if plan.draws:
            self._write_keys(self.at(cast(words.address(driver.KEYS), INT64), "uint64"))
        entries = bytecode.entries
        self.drive(words, instance.address(POOL), [entries.prepare, entries.run, entries.commit])
        for port, address in given[len(plan.inputs) :]:
            if port.storage not in bytecode.output_shapes:
                self._copy(address, words[bytecode.tensors[port.storage] + driver.ADDRESS], self.nbytes(port))
        self.store(instance[HAS_RESULTS], 1)
        self._leave(Status.OK, as_index(0))
        return self.function("run", [instance, self.sizes, inputs, outputs], result=INT32)

    def _take(self, role: str, ports: Sequence[Port], pointers: Buffer) -> list[tuple[Port, Expr]]:
        """The address of each that the caller allocates."""
        self.status, given = Status.BAD_ARGUMENT, []
        if any(map(self.is_known, ports)):
            self.require(~is_null(pointers), f"the list of {role}s is null")
        for position, port in enumerate(ports):
            if self.is_known(port):
                given.append((port, address := self.let(pointers[position])))
                is_given = not_equal(address, 0) | self.nbytes(port).equal(0)
                is_aligned = (address & (as_dtype(port.dtype).bytes - 1)).equal(0)
                self.require(is_given & is_aligned, f"{role} {describe(port)} is null, or not aligned for its type")
        return given

    def _copy(self, destination: Expr, source: Expr, nbytes: Expr) -> None:
        self.evaluate(call_extern("memcpy", HANDLE, cast(destination, HANDLE), cast(source, HANDLE), nbytes))

    def serve(self, words: Buffer, exit: Exit) -> None:
        if isinstance(exit, Fault):
            self.status = Status.BAD_VALUES if isinstance(exit.launch, Assertion) else Status.BAD_INDEX
            self.fail(self.plan.steps[exit.step].fault)
        else:
            assert isinstance(exit, Failure), "nothing else leaves the driver on a CPU"
            self.status = Status.BAD_SIZES
            self.fail(exit.message)

    def grow(self, words: Buffer) -> None:
        """Blocks only grow. A large one asks for huge pages, as `runtime.memory` does."""
        block, self.status = self.at(cast(words.address(words[driver.WANTED_BLOCK]), INT64)), Status.OUT_OF_MEMORY
        kept, wanted = self.let(words[driver.KEPT_BYTES]), self.let(minimum(words[driver.WANTED_BYTES], _MOST_BYTES))
        with self.if_(kept.equal(0)):
            free(self, block[driver.BASE])
            self.store(block[driver.BASE], 0)
        # Sizes that creep up would otherwise need a new block each time.
        spare = select(kept, wanted, minimum(wanted, MOST_SPARE_BYTES))
        nbytes = self.let(
            maximum(wanted, minimum(block[driver.CAPACITY] + (block[driver.CAPACITY] >> 1), wanted + spare))
        )
        alignment = self.let(select(nbytes >= _HUGE_PAGE // 4, as_index(_HUGE_PAGE), ALIGNMENT))
        padded = self.let((maximum(nbytes, 1) + alignment - 1) & -alignment)
        self.store(block[driver.CAPACITY], driver.NO_MEMORY)
        memory = allocate(self, alignment, padded)
        self.require(memory, "can't allocate the tensors for these sizes")
        with self.if_(alignment.equal(_HUGE_PAGE)):
            self.evaluate(call_extern("madvise", INT32, cast(memory, HANDLE), padded, _MADV_HUGEPAGE))
        self._copy(memory, block[driver.BASE], kept)
        free(self, block[driver.BASE])
        self.store_all(block, driver.BASE, [memory, padded])

    def _write_keys(self, keys: Buffer) -> None:
        """As `runtime.keys` makes them."""
        runs, self.status = self.let(self.instance[RUNS]), Status.NO_ENTROPY
        self.store(self.instance[RUNS], runs + 1)
        self.store(keys[REPEATABLE], cast(runs, "uint64") * RUN_STRIDE)
        failed = self.let(call_extern("getentropy", INT32, keys.address(FRESH), as_index(8)))
        self.require(failed.equal(0), MEANINGS[Status.NO_ENTROPY])
