"""How a language spells things. The defaults are C's, and each dialect changes what it must."""

from __future__ import annotations

import abc
import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from tilewright.codegen.gpu.shared import ALIGNMENT
from tilewright.codegen.gpu.source import LOOSE, NAME, PREFIX, PRODUCT, SUM, Code, Source
from tilewright.dtype import BFLOAT16, FLOAT16, UINT8, DType, as_dtype
from tilewright.errors import Error
from tilewright.ir import Buffer, Function, Var, gpu
from tilewright.ir.expr import Call, Const
from tilewright.ir.traverse import written_buffers
from tilewright.runtime.plan import TensorMap
from tilewright.target import GpuTarget

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "mod": "%", "shl": "<<", "shr": ">>"}
_SYMBOLS |= {"and": "&", "or": "|", "xor": "^", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_ON_BOOLS = {"and": "&&", "or": "||", "xor": "!="}


class Dialect(abc.ABC):
    """One object writes one kernel. Values of float16, bfloat16 and the coded types are held as their bits."""

    TYPES: ClassVar[Mapping[str, str]]
    SUFFIXES: ClassVar[Mapping[str, str]]
    """Of the literals of each type that has them."""
    WIDEST_ACCESS = ALIGNMENT
    UNROLL = "#pragma unroll"
    """Without such a hint, the printer repeats the body."""
    LAZY_SELECT = True
    ENDS_BRANCHES_TOGETHER = False
    """Whether a branch that holds a barrier must also end with one."""
    KERNELS_IN_A_UNIT = 8
    """Starting a compiler costs as much as several small kernels, but units are what runs in parallel."""
    APPROXIMATED: ClassVar[Sequence[str]] = ()
    """The functions that must be written as polynomials."""

    def __init__(self, target: GpuTarget) -> None:
        self.target, self.out = target, Source()
        self.helpers: dict[str, None] = {}
        """Definitions that must precede the kernel, in order."""
        self.names: dict[Buffer | Var, Code] = {}
        self.checks_indices = False
        self.tensor_maps: dict[TensorMap, int] = {}
        """Those that the kernel uses, each with its number."""

    @property
    def unconvertible(self) -> Sequence[DType]:
        """The narrow floats that the language can't convert to and from float32."""
        return BFLOAT16, FLOAT16

    def need(self, helper: str) -> None:
        self.helpers[helper] = None

    def name(self, named: Buffer | Var) -> Code:
        if named not in self.names:
            self.names[named] = self.out.fresh(named.name)
        return self.names[named]

    def refuse(self, what: str) -> Error:
        return Error(f"{what} is not supported on {self.target.kind}")

    # Types and values

    def type(self, dtype: DType) -> str:
        if dtype.coding:
            return self.type(UINT8.with_lanes(dtype.lanes))
        if dtype not in self.TYPES:
            raise self.refuse(f"the type {dtype}")
        return self.TYPES[dtype]

    def element(self, buffer: Buffer) -> str:
        return self.type(UINT8 if buffer.dtype.is_bool else buffer.dtype)

    def literal(self, value: float, dtype: DType) -> Code:
        if dtype.is_bool:
            return Code("true" if value else "false", NAME)
        if dtype.is_float and dtype.bits == 16:
            return self.bits(value, dtype)
        if dtype.is_float and not math.isfinite(value):
            return self.reinterpret(self.bits(value, dtype), as_dtype(f"uint{dtype.bits}"), dtype)
        if dtype not in self.SUFFIXES:
            return self.cast(Code(str(value), PREFIX), as_dtype("int32"), dtype)
        if dtype.kind == "int" and value == dtype.lowest:
            return Code(f"{self.literal(value + 1, dtype)} - {self.literal(1, dtype)}", SUM)
        text = f"{dtype.numpy.type(value)!s}{self.SUFFIXES[dtype]}"
        return Code(text, PREFIX if text.startswith("-") else NAME)

    def bits(self, value: float, dtype: DType) -> Code:
        """A float's bits, as an unsigned literal."""
        unsigned = as_dtype(f"uint{dtype.bits}")
        return self.literal(np.array(value, dtype.numpy).view(unsigned.numpy).item(), unsigned)

    def binary(self, op: str, a: Code, b: Code, dtype: DType) -> Code:
        """`dtype` is that of the operands."""
        if op in ("min", "max"):
            return self.extreme(op, a, b, dtype)
        if op == "mod" and dtype.is_float:
            return self.maths("fmod", [a, b], dtype)
        symbol = _ON_BOOLS[op] if dtype.is_bool and op in _ON_BOOLS else _SYMBOLS[op]
        strength = SUM if op in ("add", "sub") else PRODUCT if op in ("mul", "div", "mod") else LOOSE
        if strength == LOOSE:
            inner = SUM if op in ("eq", "ne", "lt", "le") else PREFIX
            return Code(f"{a.within(inner)} {symbol} {b.within(inner)}", LOOSE)
        return Code(f"{a.within(strength)} {symbol} {b.within(strength + 1)}", strength)

    def select(self, condition: Code, a: Code, b: Code) -> Code:
        return Code(f"{condition.within(SUM)} ? {a.within(SUM)} : {b.within(SUM)}", LOOSE)

    def cast(self, value: Code, source: DType, dtype: DType) -> Code:
        return Code(f"({self.type(dtype)}){value.within(PREFIX)}", PREFIX)

    @abc.abstractmethod
    def extreme(self, op: str, a: Code, b: Code, dtype: DType) -> Code:
        """The minimum or maximum; NaN if either is."""

    @abc.abstractmethod
    def reinterpret(self, value: Code, source: DType, dtype: DType) -> Code: ...

    @abc.abstractmethod
    def maths(self, name: str, arguments: Sequence[Code], dtype: DType) -> Code:
        """A function of C's library by its name for doubles, or "popcount"."""

    @abc.abstractmethod
    def checked_index(self, index: Code, size: Code) -> Code: ...

    @abc.abstractmethod
    def report_fault(self, word: int) -> str:
        """A statement that sets the fault word."""

    @abc.abstractmethod
    def thread_index(self, axis: str) -> Code:
        """An unsigned 32-bit value."""

    @abc.abstractmethod
    def instruction(self, node: Call, operands: Sequence[Sequence[Code]]) -> Sequence[Code]:
        """A barrier, an atomic operation or the like, given each operand's lanes. Gives the result's lanes."""

    # Memory

    def load(self, buffer: Buffer, index: Code) -> Code:
        return self.from_memory(Code(f"{self.name(buffer)}[{index}]"), buffer.dtype)

    def from_memory(self, element: Code, dtype: DType) -> Code:
        return Code(f"{element} != 0", LOOSE) if dtype.is_bool else element

    def store(self, buffer: Buffer, index: Code, value: Code) -> None:
        self.out.line(f"{self.name(buffer)}[{index}] = {value};")

    def address(self, buffer: Buffer, index: Code) -> Code:
        return Code(f"{self.name(buffer)} + {index.within(PRODUCT)}", SUM)

    def load_wide(self, buffer: Buffer, index: Code, lanes: int) -> list[Code]:
        """The lanes as they are stored, for `from_memory`."""
        raise NotImplementedError

    def store_wide(self, buffer: Buffer, index: Code, values: Sequence[Code]) -> None:
        raise NotImplementedError

    @abc.abstractmethod
    def allocate(self, buffer: Buffer, size: int, alignment: int) -> None:
        """Declares a shared or private array. An `alignment` of zero is its element's own."""

    @abc.abstractmethod
    def alias(self, buffer: Buffer, parent: Buffer, index: Code) -> None: ...

    # Statements

    def constant(self, name: str, dtype: DType, value: str) -> None:
        self.out.line(f"const {self.type(dtype)} {name} = {value};")

    def variable(self, name: str, dtype: DType) -> None:
        self.out.line(f"{self.type(dtype)} {name};")

    def loop_header(self, name: str, dtype: DType, extent: Code) -> str:
        return f"for ({self.type(dtype)} {name} = 0; {name} < {extent.within(SUM)}; ++{name})"

    def begin(self, function: Function) -> None:
        """Writes what the body needs of the parameters."""
        self.written = written_buffers(function.body)

    @abc.abstractmethod
    def signature(self, function: Function, name: str) -> str:
        """Called last, when `checks_indices` and `tensor_maps` are known."""


def apply(function: str, *arguments: str) -> Code:
    return Code(f"{function}({', '.join(arguments)})")


def block_size(function: Function) -> tuple[int, ...] | None:
    """The threads along each axis, if that is known before the launch."""
    loops, _ = gpu.split_launch(function)
    extents = [loops[axis].extent if axis in loops else 1 for axis in gpu.THREAD_AXES]
    known = tuple(max(1, int(extent)) for extent in extents if isinstance(extent, int | Const))
    return known if len(known) == len(extents) else None
