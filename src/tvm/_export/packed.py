"""The classic calling convention: arguments in an array of 8-byte values, and services that the loader fills in."""

from __future__ import annotations

import abc
from typing import Any, ClassVar

from tilewright.deploy.entry import Native, Runner, bytecode_of
from tilewright.deploy.unit import Unit
from tilewright.dtype import FLOAT64, HANDLE, INT32, INT64, VOID, as_dtype
from tilewright.ir import (
    Buffer,
    Expr,
    Function,
    Var,
    all_of,
    any_of,
    as_index,
    cast,
    const,
    minimum,
    not_equal,
    select,
)
from tilewright.ir.intrinsics import call_pointer, reinterpret
from tilewright.runtime.driver import layout
from tilewright.runtime.driver.bytecode import Exit, Failure
from tilewright.runtime.inputs import describe
from tilewright.runtime.memory import ALIGNMENT
from tilewright.runtime.plan import Plan, Port
from tvm.runtime.devices import Device
from tvm.runtime.params import TYPE_CODES

# The type codes of values.
INTEGER, UNSIGNED, DOUBLE, OPAQUE, TENSOR, ARRAY, BOOLEAN = 0, 1, 2, 3, 7, 13, 15
# A DLPack tensor, as 64-bit words and as 32-bit ones.
_DATA, _SHAPE, _STRIDES, _BYTE_OFFSET = 0, 3, 4, 5
_DEVICE_TYPE, _DEVICE_ID, _RANK, _DTYPE = 2, 3, 4, 5
_MOST_BYTES = 2**60


def service(b: Native, name: str, result: Any, *arguments: Any) -> Expr:
    return call_pointer(b.unit.variable(b, f"__TVM{name}")[()], result, *arguments)


def _set_error(b: Native, message: str) -> None:
    b.evaluate(service(b, "APISetLastError", VOID, b.unit.text(message)))


def refusal(unit: Unit, name: str, message: str) -> Function:
    b = Native(unit)
    _set_error(b, message)
    b.finish(-1)
    return b.function(name, [], result=INT32)


class PackedFunction(Runner):
    """Checks its arguments as `tilewright.runtime.module.Module` does, and runs a Plan with a copy of its words."""

    DEVICE: ClassVar[str]

    def __init__(self, unit: Unit, name: str, plan: Plan) -> None:
        super().__init__(unit, plan)
        self.name, self.device_type, self.device_id = name, Device.STR2MASK[self.DEVICE], const(0)
        self._values, self._codes = Buffer("values", INT64, [1]), Buffer("codes", INT32, [1])
        self.bytecode, self._has_device = bytecode_of(plan), False
        self.arrays: dict[int, tuple[Expr, Expr]] = {}
        """For each storage that the caller or we place: a block of the device's memory, and the offset in it."""
        self._borrowed: list[Expr] = []
        """The blocks that are freed on leaving, unless they are null."""

    @abc.abstractmethod
    def run(self, words: Buffer) -> None:
        """Once the arguments are accepted, fills the words, places the constants, and calls `run_all`."""

    @abc.abstractmethod
    def base(self, block: Expr) -> Expr:
        """The address that the driver takes a block of the device's memory to have."""

    def build(self) -> Function:
        ports, count = self.plan.inputs, Var("count", INT32)
        takes = ", ".join(map(describe, ports))
        self.require(count.equal(len(ports)), f"'{self.name}' takes {len(ports)} arguments: {takes}")
        for position, port in enumerate(ports):
            if port.symbol:
                self.symbols[port.symbol] = self._number(port, self._codes[position], self._values[position])
        shapes = [(port, self._tensor(port, n)) for n, port in enumerate(ports) if not port.symbol]
        for port, shape in shapes:
            fits = all_of(*(shape[axis].equal(self.extent(size)) for axis, size in enumerate(port.shape)))
            self.require(fits, f"argument {describe(port)} of '{self.name}' was given an array of another shape")
        self.run(self.allocate("words", INT64, [len(self.bytecode.words)]))
        self.leave(0)
        return self.function(self.name, [self._values, self._codes, count], result=INT32)

    def _number(self, port: Port, code: Expr, value: Expr) -> Expr:
        dtype, whole = as_dtype(port.dtype), any_of(*map(code.equal, (INTEGER, UNSIGNED, BOOLEAN)))
        message = f"argument '{port.name}' of '{self.name}' must be a number of type {dtype}"
        if not dtype.is_float:
            self.require(whole & cast(cast(value, dtype), INT64).equal(value), message)
            return self.let(value)
        self.require(whole | code.equal(DOUBLE), message)
        number = cast(select(whole, cast(value, FLOAT64), reinterpret(value, FLOAT64)), dtype)
        return self.let(cast(reinterpret(number, f"int{dtype.bits}"), INT64))

    def _tensor(self, port: Port, position: int) -> Buffer:
        """Gives its shape, whose sizes bind the symbols that have no value yet."""
        dtype, tensor = as_dtype(port.dtype), self.let(self._values[position])
        code, bits = TYPE_CODES[dtype.scalar]
        wanted = (self.device_type, len(port.shape), code | bits << 8 | dtype.lanes << 16)
        accepted = call_pointer(self.unit.helper(_accepts), INT32, self._codes[position], tensor, *wanted)
        argument = f"argument {describe(port)} of '{self.name}'"
        self.require(accepted, f"{argument} must be a row-major array of that type and rank on {self.DEVICE}")
        words, device_id = self.at(tensor), self.let(self.at(tensor, INT32)[_DEVICE_ID])
        if self._has_device:
            self.require(device_id.equal(self.device_id), f"{argument} is on another device than those before it")
        elif self.DEVICE != "cpu":
            self.device_id, self._has_device = device_id, True
        self.arrays[port.storage] = self.let(words[_DATA]), self.let(words[_BYTE_OFFSET])
        shape = self.at(words[_SHAPE])
        for axis, size in enumerate(port.shape):
            if isinstance(size, str) and size not in self.symbols:
                self.symbols[size] = self.let(shape[axis])
        return shape

    def borrow(self, nbytes: Expr) -> Expr:
        self._borrowed.append(block := self._allocate(nbytes))
        return block

    def _allocate(self, nbytes: Expr) -> Expr:
        kind = (self.device_type, self.device_id)
        block = self.let(cast(service(self, "BackendAllocWorkspace", HANDLE, *kind, nbytes, UNSIGNED, 8), INT64))
        self.require(not_equal(block, 0), f"out of memory: '{self.name}' can't allocate its temporaries")
        return block

    def run_all(self, words: Buffer, pool: Expr) -> None:
        entries = self.bytecode.entries
        self._borrowed += [words[block.word + layout.HANDLE] for block in self.bytecode.blocks]
        self.drive(words, pool, [entries.setup, entries.prepare, entries.run])

    def grow(self, words: Buffer) -> None:
        """A built function has no variables, so no bytes are ever kept."""
        block, nbytes = self.let(words[layout.WANTED_BLOCK]), self.let(words[layout.WANTED_BYTES])
        self._free(words[block + layout.HANDLE])
        self.store(words[block + layout.HANDLE], 0)
        memory = self._allocate(minimum(nbytes, _MOST_BYTES) + ALIGNMENT)
        for word, value in ((layout.HANDLE, memory), (layout.BASE, self.base(memory)), (layout.CAPACITY, nbytes)):
            self.store(words[block + word], value)

    def serve(self, words: Buffer, exit: Exit) -> None:
        assert isinstance(exit, Failure), f"'{self.name}' should have been refused"
        self.fail(exit.message)

    def _free(self, block: Expr) -> None:
        with self.if_(block):
            kind = (self.device_type, self.device_id)
            self.evaluate(service(self, "BackendFreeWorkspace", INT32, *kind, cast(block, HANDLE)))

    def succeed(self, status: Expr) -> None:
        """For a service, which says itself why it fails."""
        with self.if_(status):
            self.leave(-1)

    def fail(self, message: str) -> None:
        _set_error(self, message)
        self.leave(-1)

    def leave(self, status: int) -> None:
        for block in reversed(self._borrowed):
            self._free(block)
        self.finish(status)


def _accepts(unit: Unit) -> Function:
    """Whether a value is a row-major tensor with that device type, rank and element type."""
    b, tensor = Native(unit), Var("tensor")
    code, device_type, rank, dtype = (Var(name, INT32) for name in ("code", "device_type", "rank", "dtype"))
    with b.if_((not_equal(code, TENSOR) & not_equal(code, ARRAY)) | tensor.equal(0)):
        b.finish(0)
    words, halves = b.at(tensor), b.at(tensor, INT32)
    with b.if_(any_of(*map(not_equal, (halves[n] for n in (_DEVICE_TYPE, _RANK, _DTYPE)), (device_type, rank, dtype)))):
        b.finish(0)
    with b.if_(words[_STRIDES].equal(0)):
        b.finish(1)
    shape, strides = b.at(words[_SHAPE]), b.at(words[_STRIDES])
    elements, dense = b.variable("elements", as_index(1)), b.variable("dense", const(True))
    with b.loop(rank) as step:
        axis = as_index(rank) - 1 - step
        b.store(dense, dense & (shape[axis].equal(1) | strides[axis].equal(elements)))
        b.store(elements, elements * shape[axis])
    b.finish(dense | elements.equal(0))
    return b.function("accepts", [code, tensor, device_type, rank, dtype], result=INT32)
