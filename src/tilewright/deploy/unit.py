"""An object file of functions and data, for a linker to join with a Plan's kernels."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import replace

from tilewright.codegen.llvm import machine
from tilewright.codegen.llvm.functions import Module
from tilewright.dtype import HANDLE
from tilewright.ir import Buffer, Builder, Expr, Function
from tilewright.ir.intrinsics import function_address
from tilewright.runtime.memory import ALIGNMENT
from tilewright.target import cpu_target

_SPELLED_BYTES = 256


def has_wide_pointers(triple: str) -> bool:
    """Entry points keep addresses in little-endian 64-bit words."""
    return cpu_target(triple).architecture in ("x86_64", "aarch64", "riscv64") and not triple.endswith("32")


def _escaped(content: bytes) -> str:
    return "".join(f"\\{byte:02X}" for byte in content)


def _quoted(name: str) -> str:
    return f'"{_escaped(name.encode())}"'


class Unit:
    """Its code needs no more of the processor than the triple does. Each method that defines data gives its address."""

    def __init__(self, triple: str | None) -> None:
        self._module = Module(cpu_target(triple))
        self._helpers: set[str] = set()
        self._anonymous: dict[bytes, Expr] = {}
        self._reserved: dict[bytes, memoryview] = {}

    def add(self, function: Function) -> None:
        self._module.add_function(replace(function, name=_quoted(function.name)))

    def helper(self, build: Callable[[Unit], Function]) -> Expr:
        """A function that is built at its first use, and that only this object sees."""
        name = f"helper.{build.__name__}"
        if name not in self._helpers:
            self._helpers.add(name)
            self._module.add_function(replace(build(self), name=name), "internal ")
        return function_address(name)

    def external(self, name: str) -> Expr:
        """A function of another object."""
        return self._define(name, "external global i8")

    def machine_code(self, name: str, code: bytes) -> Expr:
        """A function that is given as its instructions."""
        body = f'naked noinline prologue [{len(code)} x i8] c"{_escaped(code)}" {{ unreachable }}'
        # LLVM would infer from a private function's empty body that it writes nothing. A weak one may be replaced.
        self._module.add_definition(name, f"define weak hidden void @{name}() {body}")
        return function_address(name)

    def variable(self, b: Builder, name: str, dtype: str = HANDLE, *, exported: bool = True) -> Buffer:
        """A word that starts as zero. Objects that export one of the same name share it."""
        place = self._define(name, f"{'weak' if exported else 'internal'} global i64 0, align 8")
        return b.alias(name, dtype, [], place)

    def text(self, text: str) -> Expr:
        content = text.encode(errors="replace") + b"\0"
        if content not in self._anonymous:
            definition = f'private constant [{len(content)} x i8] c"{_escaped(content)}"'
            self._anonymous[content] = self._define(f"text.{len(self._anonymous)}", definition)
        return self._anonymous[content]

    def data(self, name: str, content: bytes | memoryview, *, exported: bool = False) -> Expr:
        """Constant bytes, which this object's own code must not read."""
        return self._bytes(name, content, "" if exported else "internal ")

    def table(self, content: bytes) -> Expr:
        """Constant bytes that this object's code reads. They are weak, so LLVM can't fold their placeholder."""
        return self._bytes(f"table.{hashlib.sha256(content).hexdigest()[:20]}", content, "weak hidden ")

    def _bytes(self, name: str, content: bytes | memoryview, linkage: str) -> Expr:
        view = memoryview(content)
        start = bytes(view) if len(view) <= _SPELLED_BYTES else hashlib.sha256(name.encode()).digest()
        if len(view) > _SPELLED_BYTES:
            # LLVM only reserves the room: spelling out a model's weights as text would take it seconds.
            self._reserved[start] = view
        head, rest = f"[{len(start)} x i8]", f"[{len(view) - len(start)} x i8]"
        value = f'<{{{head}, {rest}}}> <{{{head} c"{_escaped(start)}", {rest} zeroinitializer}}>'
        return self._define(name, f"{linkage}constant {value}, align {ALIGNMENT}")

    def _define(self, name: str, definition: str) -> Expr:
        self._module.add_definition(name, f"@{_quoted(name)} = {definition}")
        return function_address(_quoted(name))

    def emit(self) -> bytearray:
        content = bytearray(machine.emit(self._module.text(), self._module.target, transform_loops=False))
        places = [(content.find(marker), view) for marker, view in self._reserved.items()]
        for position, view in places:
            if position >= 0:  # else nothing used it
                content[position : position + len(view)] = view
        return content
