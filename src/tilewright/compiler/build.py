"""Builds a schedule into a callable module."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.codegen import compile_kernels
from tilewright.codegen.llvm import host_for
from tilewright.codegen.llvm.kernel import kernel_source
from tilewright.codegen.sizes import to_size
from tilewright.errors import Error
from tilewright.ir import Attributes, Buffer, Const, Dim, Expr, Function, Var, as_dim, as_index
from tilewright.ir.expr import Address, Call
from tilewright.ir.passes.guard import guarded_sizes
from tilewright.ir.shapes import larger, product, size_vars
from tilewright.ir.stmt import Allocate, Block, For, Let
from tilewright.ir.traverse import block_nodes, statements, written_buffers
from tilewright.kernels.nvidia.fragments import expand_fragments
from tilewright.runtime.module import Module
from tilewright.runtime.plan import (
    THREADS,
    Check,
    Launch,
    Loop,
    Plan,
    Pointer,
    Port,
    PythonCall,
    Scalar,
    Step,
    Storage,
    View,
)
from tilewright.runtime.sizes import Size
from tilewright.target import GpuTarget, Target, parse_target
from tilewright.te import Schedule, Tensor
from tilewright.te.external import DeclaredBuffer, Packed
from tilewright.te.lowering.parts import HostLoop, KernelBody, Part, as_statements
from tilewright.te.lowering.program import Program, lower_schedule, outside_buffers
from tilewright.te.lowering.tasks import WORKERS, as_tasks
from tilewright.te.tensor import Axis

Arguments = Sequence[Tensor | Buffer | Var]
Binds = Mapping[Tensor, DeclaredBuffer]


@dataclass(frozen=True, eq=False)
class Lowered:
    """A schedule with its arguments. It prints as loops, and can be built for any target."""

    name: str
    schedule: Schedule
    args: Arguments
    binds: Binds
    text: str

    def __repr__(self) -> str:
        return self.text


def lower(schedule: Schedule, args: Arguments, name: str = "main", binds: Binds | None = None) -> Lowered:
    """The loops that a schedule comes to."""
    program = _lower(schedule, args, name, binds, None)
    return Lowered(name, schedule.snapshot(), tuple(args), dict(binds or {}), str(program))


def build(
    schedule: Schedule | Lowered,
    args: Arguments | None = None,
    target: Any = "cpu",
    name: str | None = None,
    binds: Binds | None = None,
) -> Module:
    """A function that takes an array for each tensor in `args`, and a number for each variable. It needs no device."""
    if isinstance(schedule, Lowered):
        return build(schedule.schedule, schedule.args, target, name or schedule.name, schedule.binds)
    hardware = parse_target(target)
    return _Assembler(_lower(schedule, args, name or "main", binds, hardware), hardware).module()


def _lower(
    schedule: Schedule, args: Arguments | None, name: str, binds: Binds | None, target: Target | None
) -> Program:
    if not isinstance(schedule, Schedule):
        raise Error(f"expected a schedule from create_schedule(), not a {type(schedule).__name__}")
    if not isinstance(args, Sequence):
        raise Error(f"the arguments of '{name}' must be a list of tensors and variables, not {args!r}")
    return lower_schedule(schedule, args, name, binds or {}, target)


class _Assembler:
    """Turns a program's parts into a Plan's records."""

    def __init__(self, program: Program, target: Target) -> None:
        if program.missing:
            names = ", ".join(f"'{buffer.name}'" for buffer in program.missing)
            raise Error(f"'{program.name}' reads {names}, which must be among its arguments")
        self.program, self.target = program, target
        self.device = target.kind
        self.buffers = [*(param for param in program.params if isinstance(param, Buffer)), *program.temporaries]
        self.functions: list[Function] = []
        self.symbols: dict[Var, str] = {WORKERS: THREADS}
        for param in program.params:
            for var in [param] if isinstance(param, Var) else param.shape:
                if isinstance(var, Var):
                    self._name(var)
        self.bound = [var for var in self.symbols if var is not WORKERS]

    def module(self) -> Module:
        program, target = self.program, self.target
        ports = tuple(map(self._port, program.params))
        steps = tuple(Step(_name_of(part), (_name_of(part),), (self._record(part),)) for part in program.parts)
        storages = tuple(
            Storage("temporary" if buffer in program.temporaries else "input", self._bytes(buffer), self.device)
            for buffer in self.buffers
        )
        checks = [Check(self._size(each.condition), each.message) for each in program.requires]
        for var in self.bound:
            if var.is_size:
                fits = ("and", ("le", 0, self.symbols[var]), ("le", self.symbols[var], var.dtype.highest))
                checks.append(Check(fits, f"the size '{var.name}' must be from 0 to the largest {var.dtype}"))
        kernels = tuple(compile_kernels(self.functions, target))
        host = host_for(target.host, []) if isinstance(target, GpuTarget) else host_for(target, self.functions)
        plan = Plan(str(target), host, ports, (), tuple(checks), storages, kernels, steps, np.empty(0, np.uint8))
        written = written_buffers(as_statements(program.parts))
        numbers = [number for number, buffer in enumerate(self.buffers) if buffer in written]
        return Module(program.name, plan, self.device, numbers, functools.partial(cpu_source, self.functions, target))

    def _name(self, var: Var) -> str:
        """Two variables may share a name, but not a symbol."""
        symbol = var.name or "_"
        while var not in self.symbols and symbol in self.symbols.values():
            symbol += "'"
        return self.symbols.setdefault(var, symbol)

    def _size(self, size: Dim) -> Size:
        for var in size_vars([size]):
            if isinstance(var, Axis):
                raise Error(f"the axis '{var.name}' is used outside the compute() or the reduction that runs over it")
            if var not in self.symbols:
                raise Error(
                    f"'{self.program.name}' can't know the value of '{var.name}': it is neither an argument, "
                    "nor the size of an argument's axis. Add it to the arguments"
                )
        return to_size(size, self.symbols)

    def _bytes(self, buffer: Buffer) -> Size:
        elements = product(larger(as_dim(as_index(size)), 0) for size in buffer.shape)
        if buffer in self.program.temporaries:
            elements = larger(as_dim(as_index(buffer.span)), 0)
        return self._size(as_dim(elements * buffer.dtype.bytes))

    def _port(self, param: Buffer | Var) -> Port:
        if isinstance(param, Buffer):
            return Port(param.name, param.dtype, tuple(map(self._size, param.shape)), self.buffers.index(param))
        if param.dtype.lanes > 1 or param.dtype.kind in ("handle", "void"):
            raise Error(f"argument '{param.name}' is a {param.dtype}, but a variable can only be given a plain number")
        return Port(param.name, param.dtype, (), -1, self.symbols[param])

    def _record(self, part: Part) -> Launch | PythonCall | Loop:
        if isinstance(part, HostLoop):
            return Loop(self._name(part.var), self._size(part.extent), tuple(map(self._record, part.parts)))
        if not isinstance(part, KernelBody):
            return self._python_call(part)
        body = expand_fragments(part.name, part.body, self.target)
        body = body if self.device != "cpu" else as_tasks(body)
        buffers, variables = outside_buffers(body), _outside_variables(body)
        attributes = Attributes(imports=self.program.imports)
        name = f"{self.program.name}_kernel{len(self.functions)}"
        self.functions.append(Function(name, (*buffers, *variables), body, attributes))
        for buffer in buffers:
            if buffer not in self.buffers:
                raise Error(f"'{part.name}' uses the buffer '{buffer.name}', which is none of its inputs or outputs")
        pointers = [Pointer(self.buffers.index(buffer)) for buffer in buffers]
        return Launch(len(self.functions) - 1, (*pointers, *map(self._size, variables)))

    def _python_call(self, call: Call) -> PythonCall:
        assert isinstance(call.intrinsic, Packed)
        operands = iter(call.operands)
        arguments = [self._python_argument(next(operands)) if x is None else x for x in call.intrinsic.constants]
        return PythonCall(call.intrinsic.name, tuple(arguments))

    def _python_argument(self, value: Expr) -> View | Scalar | float:
        if isinstance(value, Address) and value.index is as_index(0) and value.buffer in self.buffers:
            buffer = value.buffer
            return View(Pointer(self.buffers.index(buffer)), buffer.dtype, tuple(map(self._size, buffer.shape)))
        if isinstance(value, Const) and value.dtype.is_float:
            return value.value
        if value.is_data or isinstance(value, Address):
            raise Error(f"call_packed takes whole buffers, constants, variables and sizes, not {value}")
        return Scalar(value.dtype, self._size(value))


def _name_of(part: Part) -> str:
    return (
        part.name
        if isinstance(part, KernelBody)
        else part.var.name
        if isinstance(part, HostLoop)
        else part.intrinsic.name
    )


def _outside_variables(body: Block) -> list[Var]:
    sizes = [stmt.buffer.span for stmt in statements(body) if isinstance(stmt, Allocate)]
    sizes += guarded_sizes(outside_buffers(body))
    own = {stmt.var for stmt in statements(body) if isinstance(stmt, For | Let)}
    return [var for var in size_vars([*sizes, *(n for n in block_nodes(body) if isinstance(n, Var))]) if var not in own]


def cpu_source(functions: Sequence[Function], target: Any, fmt: str) -> str:
    if fmt not in ("", "ll", "asm", "s"):
        raise Error(f"there is no source in the format {fmt!r}; use 'll' for LLVM's text, or 'asm'")
    return "\n".join(f"; {f.name}\n{kernel_source(f, target, assembly=fmt in ('asm', 's'))}" for f in functions)
