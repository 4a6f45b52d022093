"""Statements and whole functions as LLVM text."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.codegen.llvm.expressions import Expressions
from tilewright.codegen.llvm.writer import Value, Writer, memory_type, register_type
from tilewright.errors import Error
from tilewright.ir import Buffer, Var, as_dim
from tilewright.ir.expr import constant_value
from tilewright.ir.stmt import Alias, Allocate, Block, Evaluate, For, Function, If, Let, Loop, Stmt, Store, While
from tilewright.target import CpuTarget


class Module:
    def __init__(self, target: CpuTarget) -> None:
        self.target = target
        self._declarations: dict[str, str] = {}
        self._definitions: dict[str, str] = {}

    def text(self) -> str:
        target = self.target
        attributes = f'nounwind "min-legal-vector-width"="{target.vector_bits}"'
        attributes += f' "tune-cpu"="{target.name}"'
        if target.architecture == "x86_64":
            attributes += f' "prefer-vector-width"="{target.vector_bits}"'
        declarations = [text for name, text in self._declarations.items() if name not in self._definitions]
        return "\n\n".join([*self._definitions.values(), *declarations, f"attributes #0 = {{ {attributes} }}\n"])

    def add_definition(self, name: str, text: str) -> None:
        self._definitions[name] = text

    def add_function(self, function: Function, linkage: str = "") -> None:
        """A C function. Other threads may share its buffers."""
        body = _Body(Writer(self._declarations), self.target, fault=None)
        params = body.bind(function.params, "ptr")
        body.block(function.body)
        self._define(function.name, params, body.out, linkage, register_type(function.result))

    def add_kernel(self, function: Function, name: str) -> None:
        """Defines a function with the signature that `Kernel` states. The last parameter is the scratch memory."""
        body = _Body(Writer(self._declarations), self.target, fault="%fault")
        params = body.bind(function.params, "ptr noalias")
        match function.body:
            case (For(var, _, inner, Loop.PARALLEL),):
                task = "%task" if var.dtype.bits == 64 else body.out.pure(f"trunc i64 %task to i{var.dtype.bits}")
                body.expressions.variables[var] = task
                body.block(inner)
            case block:
                body.block(block)
        # Only a function's parameters can be declared not to overlap, hence a second one that unpacks them.
        self._define(f"{name}.body", [*params, "ptr noalias %fault", "i64 %task"], body.out, "internal ")
        out = Writer(self._declarations)
        arguments: list[tuple[str, Value]] = []
        for position, param in enumerate(function.params[:-1], start=1):
            kind = "ptr" if isinstance(param, Buffer) else register_type(param.dtype)
            word = out.pure(f"getelementptr i64, ptr %arguments, i64 {position}")
            arguments.append((kind, out.effect(f"load {kind}, ptr {word}")))
        out.call(f"{name}.body", "void", [*arguments, ("ptr", "%scratch"), ("ptr", "%arguments"), ("i64", "%task")])
        self._define(name, ["ptr %arguments", "i64 %task", "ptr %scratch"], out)

    def _define(self, name: str, params: Sequence[str], out: Writer, linkage: str = "", result: str = "void") -> None:
        out.line("ret void" if result == "void" else "unreachable")
        self._definitions[name] = f"define {linkage}{result} @{name}({', '.join(params)}) #0 {{\n{out.text()}\n}}"


class _Body:
    def __init__(self, out: Writer, target: CpuTarget, fault: Value | None) -> None:
        self.out = out
        self.expressions = Expressions(out, target, fault)
        self._allocas: dict[Buffer, Value] = {}

    def bind(self, params: Sequence[Buffer | Var], pointer: str) -> list[str]:
        declarations = []
        for position, param in enumerate(params):
            name = f"%arg{position}"
            if isinstance(param, Buffer):
                self.expressions.memory.pointers[param] = name
            else:
                self.expressions.variables[param] = name
            declarations.append(f"{pointer if isinstance(param, Buffer) else register_type(param.dtype)} {name}")
        return declarations

    def block(self, block: Block) -> None:
        for stmt in block:
            self.expressions.begin_statement()
            self._statement(stmt)

    def _statement(self, stmt: Stmt) -> None:
        expressions = self.expressions
        match stmt:
            case Store(buffer, index, value):
                expressions.memory.store(buffer, index, expressions.value(value), value.dtype)
            case Let(var, value):
                expressions.variables[var] = expressions.value(value)
            case Allocate(buffer):
                expressions.memory.pointers[buffer] = self._allocate(buffer)
            case Alias(buffer, address):
                expressions.memory.pointers[buffer] = expressions.value(address)
            case Evaluate(value):
                expressions.value(value)
            case For():
                self._for(stmt)
            case While():
                self._while(stmt)
            case If():
                self._if(stmt)

    def _allocate(self, buffer: Buffer) -> Value:
        """Each copy of an unrolled body gets the same memory, since their lives don't overlap."""
        if buffer not in self._allocas:
            count, alignment = max(0, constant_value(as_dim(buffer.span))), self.expressions.target.vector_bits // 8
            element = memory_type(buffer.dtype.scalar)
            self._allocas[buffer] = self.out.alloca(element, count * buffer.dtype.lanes, alignment)
        return self._allocas[buffer]

    def _for(self, loop: For) -> None:
        if loop.kind is Loop.THREAD:
            raise Error(f"loop '{loop.var.name}' is bound to {loop.thread}, which a CPU doesn't have")
        out, variables, kind = self.out, self.expressions.variables, register_type(loop.var.dtype)
        extent = self.expressions.value(loop.extent)
        if isinstance(extent, int) and (loop.kind is Loop.UNROLLED or extent <= 1):
            for iteration in range(extent):
                variables[loop.var] = iteration
                self.block(loop.body)
            return
        before, body, latch, after = out.label, out.fresh("loop"), out.fresh("next"), out.fresh("done")
        out.branch(out.pure(f"icmp sgt {kind} {extent}, 0"), body, after)
        with out.region(body):
            current = variables[loop.var] = out.effect(f"phi {kind} [0, %{before}], [%{latch}.value, %{latch}]")
            self.block(loop.body)
            out.jump(latch)
            out.start(latch)
            out.line(f"%{latch}.value = add nuw nsw {kind} {current}, 1")
            out.branch(out.effect(f"icmp slt {kind} %{latch}.value, {extent}"), body, after)
        out.start(after)

    def _while(self, loop: While) -> None:
        out = self.out
        test, body, after = out.fresh("test"), out.fresh("loop"), out.fresh("done")
        out.jump(test)
        with out.region(test):
            out.branch(self.expressions.value(loop.condition), body, after)
            out.start(body)
            self.block(loop.body)
            out.jump(test)
        out.start(after)

    def _if(self, branch: If) -> None:
        out, condition = self.out, self.expressions.value(branch.condition)
        if isinstance(condition, int):
            self.block(branch.body if condition else branch.otherwise)
            return
        then, otherwise, after = out.fresh("then"), out.fresh("else"), out.fresh("endif")
        out.branch(condition, then, otherwise)
        for label, block in ((then, branch.body), (otherwise, branch.otherwise)):
            with out.region(label):
                self.block(block)
                out.jump(after)
        out.start(after)
