"""LLVM's text form: types, constants, and a function body written instruction by instruction."""

from __future__ import annotations

import contextlib
import functools
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from tilewright.dtype import DType

Value: TypeAlias = str | int
"""An operand as LLVM spells it. Known integers stay Python's, so that unrolled loops fold as they are written."""

_NAMED_TYPES = {
    "float16": "half",
    "float32": "float",
    "float64": "double",
    "bool": "i1",
    "handle": "ptr",
    "void": "void",
}


@functools.cache
def register_type(dtype: DType) -> str:
    scalar = _NAMED_TYPES.get(dtype.scalar, f"i{dtype.bits}")
    return scalar if dtype.lanes == 1 else f"<{dtype.lanes} x {scalar}>"


def memory_type(dtype: DType) -> str:
    return register_type(dtype).replace("i1", "i8") if dtype.is_bool else register_type(dtype)


def overload(dtype: DType) -> str:
    """The suffix that picks one of an LLVM intrinsic's overloads."""
    scalar = f"f{dtype.bits}" if dtype.is_float else "i1" if dtype.is_bool else f"i{dtype.bits}"
    scalar = "i16" if dtype.scalar == "bfloat16" else scalar
    return scalar if dtype.lanes == 1 else f"v{dtype.lanes}{scalar}"


def literal(value: float, dtype: DType) -> Value:
    if dtype.kind == "handle":
        return "null"
    if not dtype.is_float:
        return int(value)
    if dtype.bits > 16:
        return "0x" + struct.pack(">d", value).hex()
    bits = int(np.array(value, dtype.numpy).view(np.uint16))
    return f"0xH{bits:04X}" if dtype == "float16" else str(bits)


def index_vector(indices: Sequence[int | None], element: str = "i32") -> str:
    """A typed constant vector; None stands for a lane that doesn't matter."""
    lanes = ", ".join(f"{element} {'poison' if index is None else index}" for index in indices)
    return f"<{len(indices)} x {element}> <{lanes}>"


class Writer:
    """One function's body. An instruction without effects is written once, and reused wherever it dominates."""

    def __init__(self, declarations: dict[str, str]) -> None:
        self.label = "entry"
        self._declarations = declarations
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._numbered: dict[str, str] = {}
        self._serials = itertools.count()

    def text(self) -> str:
        return "\n".join(["entry:", *self._allocas, *self._lines])

    def fresh(self, hint: str = "v") -> str:
        return f"{hint}{next(self._serials)}"

    def line(self, instruction: str) -> None:
        self._lines.append("  " + instruction)

    def effect(self, instruction: str) -> str:
        name = "%" + self.fresh()
        self.line(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        name = self._numbered.get(instruction)
        if name is None:
            name = self._numbered[instruction] = self.effect(instruction)
        return name

    def alloca(self, element: str, count: int, alignment: int) -> str:
        name = "%" + self.fresh("local")
        self._allocas.append(f"  {name} = alloca [{count} x {element}], align {alignment}")
        return name

    def call(
        self, callee: Value, result: str, arguments: Sequence[tuple[str, Value]], *, pure: bool = False, flags: str = ""
    ) -> str:
        """Calls a pointer, or else the function of that name."""
        if not str(callee).startswith(("%", "@")):
            kinds = ", ".join(kind for kind, _ in arguments)
            self._declarations.setdefault(str(callee), f"declare {result} @{callee}({kinds})")
            callee = f"@{callee}"
        instruction = f"call {flags}{result} {callee}({', '.join(f'{kind} {value}' for kind, value in arguments)})"
        if result == "void":
            self.line(instruction)
            return ""
        return self.pure(instruction) if pure else self.effect(instruction)

    def call_maths(self, name: str, result: str, arguments: Sequence[tuple[str, Value]]) -> str:
        """Calls a function of libm. LLVM lifts it out of a loop only if told that errno doesn't matter."""
        kinds = ", ".join(kind for kind, _ in arguments)
        self._declarations.setdefault(name, f"declare {result} @{name}({kinds}) nounwind willreturn memory(none)")
        return self.call(name, result, arguments, pure=True)

    def splat(self, value: Value, dtype: DType) -> str:
        """A vector of `dtype` with `value` in every lane."""
        vector, scalar = register_type(dtype), register_type(dtype.scalar)
        if not str(value).startswith("%"):
            return f"splat ({scalar} {value})"
        first = self.pure(f"insertelement {vector} poison, {scalar} {value}, i32 0")
        return self.pure(f"shufflevector {vector} {first}, {vector} poison, <{dtype.lanes} x i32> zeroinitializer")

    def jump(self, label: str) -> None:
        self.line(f"br label %{label}")

    def branch(self, condition: Value, if_true: str, if_false: str) -> None:
        self.line(f"br i1 {condition}, label %{if_true}, label %{if_false}")

    def start(self, label: str) -> None:
        self._lines.append(label + ":")
        self.label = label

    @contextlib.contextmanager
    def region(self, label: str) -> Iterator[None]:
        """Blocks that may be skipped, so that their values can't be reused after them."""
        self.start(label)
        known = len(self._numbered)
        yield
        while len(self._numbered) > known:
            self._numbered.popitem()
