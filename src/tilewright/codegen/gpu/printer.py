"""Writes a lowered function in any dialect."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence

from tilewright.codegen.gpu.dialect import Dialect, apply
from tilewright.codegen.gpu.shared import ALIGNMENT, shared_alignment
from tilewright.codegen.gpu.source import NAME, Code
from tilewright.dtype import DType, as_dtype
from tilewright.ir import Buffer, Scope, gpu, intrinsics
from tilewright.ir.expr import Address, Binary, Call, Cast, Const, Expr, Load, Pack, Ramp, Select, Var, constant_value
from tilewright.ir.stmt import Alias, Allocate, Block, Evaluate, For, Function, If, Let, Loop, Stmt, Store, While
from tilewright.ir.traverse import block_nodes, expressions, nodes, statements

_LONGEST_EXPRESSION = 160


def print_kernel(function: Function, name: str, dialect: Dialect) -> str:
    """The kernel's definition. What must precede it is left in `dialect.helpers`."""
    out = dialect.out
    with out.aside() as body:
        dialect.begin(function)
        _Printer(dialect, function).block(function.body)
    out.nest(dialect.signature(function, name), body)
    return "\n".join(out.lines) + "\n"


def _pays(loop: For) -> bool:
    """Whether to write each turn out. Around other loops, that is long, and only needed to keep arrays in registers."""
    inner = list(statements(loop.body))
    accesses = [x for x in (*inner, *block_nodes(loop.body)) if isinstance(x, Load | Store)]
    indexes_registers = any(x.buffer.scope is Scope.LOCAL and loop.var in x.index.free_vars for x in accesses)
    return indexes_registers or not any(isinstance(x, For) for x in inner)


def _is_barrier(stmt: Stmt) -> bool:
    return isinstance(stmt, Evaluate) and isinstance(stmt.value, Call) and stmt.value.intrinsic is intrinsics.BARRIER


class _Printer:
    """Within a statement, a value that is used twice gets a name; the compiler that reads the text does the rest."""

    def __init__(self, dialect: Dialect, function: Function) -> None:
        self.dialect, self.out = dialect, dialect.out
        self._variables: dict[Expr, Sequence[Code]] = {
            param: [dialect.name(param)] for param in function.params if isinstance(param, Var)
        }
        self._known: dict[Expr, Sequence[Code]] = {}
        self._uses: Counter[Expr] = Counter()
        self._addressed = {node.buffer for node in block_nodes(function.body) if isinstance(node, Address)}
        # OpenCL allows shared arrays only at the kernel's top level.
        for buffer in dict.fromkeys(stmt.buffer for stmt in statements(function.body) if isinstance(stmt, Allocate)):
            if buffer.scope is Scope.SHARED:
                self._allocate(buffer, shared_alignment(function))

    # Statements

    def block(self, block: Block) -> None:
        for stmt in block:
            roots = expressions(stmt)
            self._known = {}
            self._uses = Counter([*roots, *(operand for node in nodes(*roots) for operand in node.operands)])
            self._statement(stmt)

    def _nested(self, block: Block) -> list[str]:
        with self.out.aside() as lines:
            self.block(block)
        return lines

    def _statement(self, stmt: Stmt) -> None:
        dialect = self.dialect
        match stmt:
            case Store(buffer, Ramp() as index, value):
                dialect.store_wide(buffer, self.value(index.base), self.lanes(value))
            case Store(buffer, index, value):
                dialect.store(buffer, self.value(index), self.value(value))
            case Let(var, value):
                self._variables[var] = [self._named(lane, var.dtype.scalar, var.name) for lane in self.lanes(value)]
            case Allocate(buffer) if buffer.scope is Scope.LOCAL:
                dialect.names.pop(buffer, None)
                self._allocate(buffer, ALIGNMENT if buffer in self._addressed else 0)
            case Alias(buffer, Address() as place):
                dialect.names.pop(buffer, None)
                dialect.alias(buffer, place.buffer, self.value(place.index))
            case Evaluate(value):
                self.lanes(value)
            case For(var, _, body, Loop.THREAD, axis):
                position = dialect.cast(dialect.thread_index(axis), as_dtype("uint32"), var.dtype)
                self._variables[var] = [self._named(position, var.dtype, var.name)]
                self.block(body)
            case For():
                self._for(stmt)
            case While(condition, body):
                with self.out.aside() as lines:
                    self.out.nest(f"if (!({self.value(condition)}))", ["break;"])
                self.out.nest("while (true)", lines + self._nested(body))
            case If(condition, body, otherwise):
                self.out.branch(self.value(condition), self._branch(body), self._branch(otherwise))

    def _branch(self, block: Block) -> list[str]:
        if self.dialect.ENDS_BRANCHES_TOGETHER and any(map(_is_barrier, statements(block))):
            block = (*block, Evaluate(intrinsics.barrier()))
        return self._nested(block)

    def _allocate(self, buffer: Buffer, alignment: int) -> None:
        (size,) = buffer.shape
        assert isinstance(size, int)
        self.dialect.allocate(buffer, max(1, size), alignment)

    def _for(self, loop: For) -> None:
        if loop.kind is Loop.UNROLLED and not self.dialect.UNROLL and isinstance(loop.extent, Const) and _pays(loop):
            for iteration in range(loop.extent.value):
                self._variables[loop.var] = [name := self.out.fresh(loop.var.name)]
                self.dialect.constant(name, loop.var.dtype, self.dialect.literal(iteration, loop.var.dtype))
                self.block(loop.body)
            return
        extent, name = self.value(loop.extent), self.out.fresh(loop.var.name)
        if loop.extent.is_data:  # the body may change the memory that it came from
            extent = self._named(extent, loop.var.dtype, "extent")
        self._variables[loop.var] = [name]
        if loop.kind in (Loop.UNROLLED, Loop.ROLLED) and self.dialect.UNROLL:
            self.out.line(self.dialect.UNROLL + " 1" * (loop.kind is Loop.ROLLED))
        self.out.nest(self.dialect.loop_header(name, loop.var.dtype, extent), self._nested(loop.body))

    # Expressions

    def value(self, node: Expr) -> Code:
        (code,) = self.lanes(node)
        return code

    def lanes(self, node: Expr) -> Sequence[Code]:
        if node not in self._known:
            codes = self._emit(node)
            reused = self._uses[node] > 1 or any(len(code) > _LONGEST_EXPRESSION for code in codes)
            if (reused and not isinstance(node, Const | Address)) or (
                isinstance(node, Call) and node.intrinsic.has_effects
            ):
                codes = [self._named(code, node.dtype.scalar) for code in codes]
            self._known[node] = codes
        return self._known[node]

    def _named(self, code: Code, dtype: DType, hint: str = "t") -> Code:
        if code.strength == NAME:
            return code
        name = self.out.fresh(hint)
        self.dialect.constant(name, dtype, code)
        return name

    def _emit(self, node: Expr) -> Sequence[Code]:
        dialect = self.dialect
        if isinstance(node, Var):
            return self._variables[node]
        if isinstance(node, Const):
            return [dialect.literal(node.value, node.dtype)]
        if isinstance(node, Binary):
            return [dialect.binary(node.op, self.value(node.a), self.value(node.b), node.a.dtype)]
        if isinstance(node, Cast):
            return [dialect.cast(self.value(node.value), node.value.dtype, node.dtype)]
        if isinstance(node, Load):
            return self._load(node)
        if isinstance(node, Address):
            return [dialect.address(node.buffer, self.value(node.index))]
        if isinstance(node, Select):
            return self._select(node)
        if isinstance(node, Call):
            return self._call(node)
        lanes = [self.value(lane) for lane in node.operands]
        return lanes if isinstance(node, Pack) else lanes * node.dtype.lanes

    def _load(self, node: Load) -> Sequence[Code]:
        if not isinstance(node.index, Ramp):
            return [self.dialect.load(node.buffer, self.value(node.index))]
        lanes = self.dialect.load_wide(node.buffer, self.value(node.index.base), node.dtype.lanes)
        return [self.dialect.from_memory(lane, node.dtype.scalar) for lane in lanes]

    def _select(self, node: Select) -> Sequence[Code]:
        dialect, condition = self.dialect, self.value(node.operands[0])
        if not node.lazy:
            return [dialect.select(condition, a, b) for a, b in zip(*map(self.lanes, node.operands[1:]), strict=True)]
        branches = []
        for branch in node.operands[1:]:
            with self._only_sometimes() as lines:
                branches.append((lines, self.lanes(branch)))
        (then, a), (otherwise, b) = branches
        if len(a) == 1 and dialect.LAZY_SELECT and not then and not otherwise:
            return [dialect.select(condition, a[0], b[0])]
        names = [self.out.fresh("chosen") for _ in a]
        for name, x, y in zip(names, a, b, strict=True):
            dialect.variable(name, node.dtype.scalar)
            then.append(f"{name} = {x};")
            otherwise.append(f"{name} = {y};")
        self.out.branch(condition, then, otherwise)
        return names

    @contextlib.contextmanager
    def _only_sometimes(self) -> Iterator[list[str]]:
        known = dict(self._known)
        with self.out.aside() as lines:
            yield lines
        self._known = known

    def _call(self, node: Call) -> Sequence[Code]:
        dialect, intrinsic = self.dialect, node.intrinsic
        if intrinsic is intrinsics.PREFETCH:
            return []
        if intrinsic is intrinsics.EXTRACT:
            vector, lane = node.operands
            assert isinstance(lane, Const)
            return [self.lanes(vector)[lane.value]]
        if isinstance(intrinsic, intrinsics.Extern):
            result = apply(intrinsic.name, *(code for operand in node.operands for code in self.lanes(operand)))
            if node.dtype.kind != "void":
                return [result]
            self.out.line(f"{result};")
            return []
        if isinstance(intrinsic, gpu.Instruction) or not intrinsic.lanewise:
            return dialect.instruction(node, [self.lanes(operand) for operand in node.operands])
        operands = list(map(self.value, node.operands))
        if intrinsic is intrinsics.CHECKED_INDEX:
            dialect.checks_indices = True
            return [dialect.checked_index(*operands)]
        if intrinsic is intrinsics.GUARD:
            dialect.checks_indices, allowed = True, self._named(operands[0], node.dtype, "allowed")
            self.out.nest(f"if (!{allowed})", [dialect.report_fault(constant_value(node.operands[1]))])
            return [allowed]
        if intrinsic is intrinsics.REINTERPRET:
            return [dialect.reinterpret(operands[0], node.operands[0].dtype, node.dtype)]
        return [dialect.maths(intrinsic.name, operands, node.dtype)]
