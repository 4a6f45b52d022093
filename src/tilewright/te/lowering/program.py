"""Lowers a whole schedule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.errors import Error
from tilewright.ir import Analyzer, Buffer, Dim, Expr, Function, Var, as_index, prove, select
from tilewright.ir.buffer import row_major_strides
from tilewright.ir.expr import Access
from tilewright.ir.passes.simplify import rewrite_in_context
from tilewright.ir.stmt import Alias, Allocate, Block, Store
from tilewright.ir.traverse import block_nodes, statements, substitute, substitute_block
from tilewright.target import GpuTarget, Target
from tilewright.te.external import DeclaredBuffer, ExternOp, buffer_for, redirect
from tilewright.te.layout import laid_out
from tilewright.te.lowering.bounds import Bounds
from tilewright.te.lowering.emit import Emitter
from tilewright.te.lowering.loops import lift_guards, shorten_vectors
from tilewright.te.lowering.nest import Nest
from tilewright.te.lowering.parts import HostLoop, KernelBody, Part, as_statements
from tilewright.te.lowering.tasks import host_loop, outline, serial
from tilewright.te.lowering.threads import Launch, hoist_thread_loops
from tilewright.te.recurrence import ScanOp
from tilewright.te.relations import Split
from tilewright.te.schedule import Schedule
from tilewright.te.tensor import PlaceholderOp, Requirement, Tensor


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    params: tuple[Buffer | Var, ...]
    parts: Sequence[Part]
    temporaries: Sequence[Buffer]
    missing: Sequence[Buffer]
    """The placeholders that are read, but are not among the parameters."""
    requires: Sequence[Requirement]
    imports: tuple[str, ...]
    """Modules of LLVM's text form that define functions for the kernels to call."""

    def __str__(self) -> str:
        return str(Function(self.name, self.params, (*map(Allocate, self.temporaries), *as_statements(self.parts))))


def lower_schedule(
    schedule: Schedule,
    args: Sequence[Tensor | Buffer | Var],
    name: str,
    binds: Mapping[Tensor, DeclaredBuffer],
    target: Target | None,
) -> Program:
    """Without a target, the schedule is taken to be for a GPU if it binds threads, and no others are chosen for it."""
    return _Lowering(schedule, args, binds, target).program(name)


def outside_buffers(block: Block) -> list[Buffer]:
    """The buffers that a block touches, but doesn't allocate."""
    touched = [node.buffer for node in block_nodes(block) if isinstance(node, Access)]
    touched += [stmt.buffer for stmt in statements(block) if isinstance(stmt, Store)]
    own = {stmt.buffer for stmt in statements(block) if isinstance(stmt, Allocate | Alias)}
    return [buffer for buffer in dict.fromkeys(touched) if buffer not in own]


class _Lowering:
    def __init__(
        self,
        schedule: Schedule,
        args: Sequence[Tensor | Buffer | Var],
        binds: Mapping[Tensor, DeclaredBuffer],
        target: Target | None,
    ) -> None:
        self.schedule, self.target = schedule, target
        self.requires = [requirement for stage in schedule.stages for requirement in stage.op.requires]
        for stage in schedule.stages:
            for split in stage.relations:
                if isinstance(split, Split) and isinstance(split.count, Expr):
                    empty = as_index(split.parent.extent) <= 0
                    fits = (split.count > 0) | (empty if empty.free_vars <= split.count.free_vars else False)
                    self._require(
                        fits, f"the factor that splits '{split.parent.name}' of '{stage.name}' must be positive"
                    )
        self.arguments: dict[Tensor, Buffer] = {}
        self.params = tuple(self._parameter(position, arg, binds) for position, arg in enumerate(args))
        for param in self.params:
            if isinstance(param, Var) and sum(each is param for each in self.params) > 1:
                raise Error(f"'{param.name}' stands twice among the arguments")
        threaded = any(not thread.is_virtual for stage in schedule.stages for thread in stage.threads.values())
        self.gpu = threaded if target is None else isinstance(target, GpuTarget)
        self.bounds = Bounds(schedule, self.arguments, gpu=self.gpu, map_threads=isinstance(target, GpuTarget))

    def program(self, name: str) -> Program:
        parts = self._parts(self.bounds.nests)
        inputs = [stage.op.outputs[0] for stage in self.schedule.stages if isinstance(stage.op, PlaceholderOp)]
        unfilled = {self.bounds.places[tensor].buffer for tensor in inputs if tensor not in self.bounds.states}
        others = [buffer for buffer in outside_buffers(as_statements(parts)) if buffer not in self.params]
        temporaries, missing = ([b for b in others if (b in unfilled) == wanted] for wanted in (False, True))
        imports = [value for each in self.schedule.stages for _, kind, value in each.pragmas if kind == "import_llvm"]
        return Program(name, self.params, parts, temporaries, missing, self.requires, tuple(dict.fromkeys(imports)))

    def _parameter(self, position: int, arg: object, binds: Mapping[Tensor, DeclaredBuffer]) -> Buffer | Var:
        if isinstance(arg, Var):
            return arg
        if isinstance(arg, Buffer):
            arg = next((tensor for tensor, buffer in binds.items() if buffer is arg), arg)
        if not isinstance(arg, Tensor):
            raise Error(f"argument {position} must be a tensor, a variable or a buffer from binds, not {arg!r}")
        declared, tensor = buffer_for(arg, binds.get(arg)), self.schedule.original(arg)
        if tensor in self.arguments:
            raise Error(f"'{tensor.name}' stands twice among the arguments")
        if layouts := self.schedule.layouts(tensor):
            if arg in binds:
                raise Error(f"'{tensor.name}' has a transformed layout, so it can't be bound to a buffer")
            self.arguments[tensor] = Buffer(declared.name, tensor.dtype, laid_out(layouts, tensor.shape))
            return self.arguments[tensor]
        strides = row_major_strides(declared.shape)
        self._view(declared, declared.shape, strides)
        for size, wanted in zip(declared.shape, tensor.shape, strict=True):
            fits = as_index(size).equal(wanted) | (as_index(size).equal(1) & declared.broadcast)
            self._require(fits, f"buffer '{declared.name}' must have the shape of '{tensor.name}'")
        if declared.broadcast:
            strides = tuple(
                select(as_index(n).equal(1), 0, as_index(s)) for n, s in zip(declared.shape, strides, strict=True)
            )
        buffer = self.arguments[tensor] = Buffer(declared.name, tensor.dtype, declared.shape, strides)
        return buffer

    def _view(self, declared: DeclaredBuffer, shape: Sequence[Dim], strides: Sequence[Dim]) -> dict[Var, Dim]:
        """The values that a declared buffer's variables have when it stands for memory of this layout."""
        values: dict[Var, Dim] = {} if declared.elem_offset is None else {declared.elem_offset: 0}
        for wanted, actual in zip((*declared.shape, *declared.strides), (*shape, *strides), strict=True):
            if isinstance(wanted, Var) and wanted not in values:
                values[wanted] = actual
            else:
                same = substitute(as_index(wanted), values).equal(actual)
                self._require(same, f"buffer '{declared.name}' must be row-major, with no gaps, as all arrays are")
        return values

    def _require(self, condition: Expr, message: str) -> None:
        if prove(~condition):
            raise Error(message)
        if not prove(condition):
            self.requires.append(Requirement(condition, message))

    def _parts(self, nests: Sequence[Nest]) -> list[Part]:
        parts: list[Part] = []
        for nest in nests:
            name, op = nest.stage.name, nest.stage.op
            if isinstance(op, ScanOp):
                steps = nest.levels[1]
                inner = self._parts(steps.inside)
                parts.append(
                    HostLoop(steps.var, steps.extent, inner)
                    if self.gpu
                    else host_loop(name, steps.var, steps.extent, inner)
                )
            elif isinstance(op, ExternOp):
                parts += self._extern(nest, op)
            elif self.gpu:
                gpu = self.target if isinstance(self.target, GpuTarget) else None
                launch = Launch(nest, gpu.warp_size, gpu.max_threads) if gpu else Launch(nest)
                body = _simplified(nest, launch.wrap(Emitter(self.bounds, launch).kernel(nest)))
                parts.append(KernelBody(name, lift_guards(body, shorten=False)))
            else:
                body = _simplified(nest, Emitter(self.bounds, Launch(nest)).kernel(nest))
                parts += map(_tidy, outline(name, body, one_stage=True))
        return parts

    def _extern(self, nest: Nest, op: ExternOp) -> list[Part]:
        places = [*(self.bounds.places[tensor] for tensor in op.inputs), *nest.places]
        values: dict[Var, Dim] = {}
        views: dict[Buffer, tuple[Buffer, Expr]] = {}
        for declared, place in zip(op.in_buffers + op.out_buffers, places, strict=True):
            values.update(self._view(declared, place.buffer.shape, place.buffer.strides))
            views[declared] = place.buffer, as_index(0)
        body = redirect(substitute_block(op.body, values), views)
        if not self.gpu:
            return outline(op.name, body, one_stage=False)
        return [_on_gpu(part) for part in outline(op.name, serial(body), one_stage=False)]


def _simplified(nest: Nest, block: Block) -> Block:
    analyzer = Analyzer()
    for level in nest.path:
        analyzer.bind(level.var, level.extent)
    return shorten_vectors(rewrite_in_context(block, analyzer, analyzer.simplify))


def _tidy(part: Part) -> Part:
    if isinstance(part, HostLoop):
        return replace(part, parts=list(map(_tidy, part.parts)))
    return replace(part, body=lift_guards(part.body, shorten=True)) if isinstance(part, KernelBody) else part


def _on_gpu(part: Part) -> Part:
    if isinstance(part, HostLoop):
        return replace(part, parts=list(map(_on_gpu, part.parts)))
    return replace(part, body=hoist_thread_loops(part.body)) if isinstance(part, KernelBody) else part
