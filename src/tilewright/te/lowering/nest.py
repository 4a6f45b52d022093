"""A nest: a stage with its place, its loops and the part of its tensors that it computes there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tilewright.ir import Buffer, Dim, Expr, Loop, Scope, Var, as_index
from tilewright.ir.stmt import Block, For, If
from tilewright.ir.traverse import nodes
from tilewright.te.layout import Layout, relocated
from tilewright.te.reduction import Reduce, Reducer
from tilewright.te.stage import Stage
from tilewright.te.tensor import Axis, ComputeOp, Read, Tensor

VIRTUAL = "vthread"
AUTOMATIC = "automatic"


@dataclass(eq=False)
class Level:
    """One loop of a nest. If `thread` is set, its iterations run side by side, and no loop is written in its place.

    Their variable is then known throughout the kernel. `thread` is a GPU index, VIRTUAL or AUTOMATIC.
    """

    axis: Axis
    var: Var
    extent: Dim
    kind: Loop = Loop.SERIAL
    thread: str = ""
    inside: list[Nest] = field(default_factory=list)
    """The stages that are computed at the start of each iteration, producers first."""

    @property
    def runs_once(self) -> bool:
        return isinstance(self.extent, int) and self.extent == 1

    @property
    def is_loop(self) -> bool:
        return not (self.thread or self.runs_once)


@dataclass(frozen=True)
class Place:
    """Where a tensor's elements from `origin` on are kept. `copy` picks one of several copies in the buffer."""

    buffer: Buffer
    origin: Sequence[Expr | int]
    copy: Sequence[Expr] = ()
    layouts: Sequence[Layout] = ()
    shape: Sequence[Dim] = ()
    """Of the part that is kept, before the layouts."""

    def __getitem__(self, indices: Sequence[Expr]) -> Expr:
        own = [i - first for i, first in zip(indices, self.origin, strict=True)]
        return self.buffer[[*self.copy, *relocated(self.layouts, own, self.shape)]]


@dataclass(eq=False)
class Nest:
    """The expressions are in terms of the loops' variables."""

    stage: Stage
    path: list[Level]
    """The loops around it."""
    kernel: Nest | None
    """The outermost nest of its kernel, unless it is that one itself."""
    scope: Scope = Scope.GLOBAL
    levels: list[Level] = field(default_factory=list)
    """The first runs once, and stands for the place outside all the stage's loops."""
    inherited: list[Level] = field(default_factory=list)
    """The threads of its readers on which its part depends."""
    places: list[Place] = field(default_factory=list)
    point: dict[Axis, Expr] = field(default_factory=dict)
    """The value of each axis, from the operation's own to the loops."""
    guards: list[Expr] = field(default_factory=list)
    """All hold where the loops are on an element."""
    values: list[Expr] = field(default_factory=list)
    """What is stored, in terms of `totals`."""
    reducer: Reducer | None = None
    totals: list[Var] = field(default_factory=list)
    sources: list[Expr] = field(default_factory=list)
    where: list[Expr] = field(default_factory=list)
    """All hold, tested in order, where the sources count."""

    @property
    def root(self) -> Nest:
        return self.kernel or self

    @property
    def op(self) -> ComputeOp:
        return self.stage.require_compute("lower")

    @property
    def indices(self) -> list[Expr]:
        return [self.point[axis] for axis in self.op.axis]

    @property
    def first_reducing(self) -> int:
        return next((n for n, level in enumerate(self.levels) if level.axis.is_reduction), len(self.levels))

    @property
    def virtual(self) -> list[Level]:
        return [level for level in self.inherited + self.levels if level.thread == VIRTUAL]

    def level_of(self, axis: Axis) -> Level:
        return self.levels[self.stage.depth_of(axis) or 0]

    def expressions(self) -> list[Expr]:
        extents = [level.extent for level in self.levels if isinstance(level.extent, Expr)]
        return [*self.values, *self.sources, *self.where, *extents]

    def reads(self, tensors: Sequence[Tensor]) -> list[Read]:
        return [node for node in nodes(*self.expressions()) if isinstance(node, Read) and node.tensor in tensors]

    def inner_ranges(self) -> dict[Var, tuple[Dim, Dim]]:
        """Of the reductions inside its expressions."""
        reductions = [node for node in nodes(*self.expressions()) if isinstance(node, Reduce)]
        return {axis: bounds for node in reductions for axis, bounds in zip(node.axes, node.ranges, strict=True)}

    def guarded(self, guards: Sequence[Expr], body: Block) -> Block:
        """The innermost statements under their guards, once for each virtual thread."""
        for guard in reversed(guards):
            body = (If(guard, body),)
        for level in reversed(self.virtual):
            body = (For(level.var, as_index(level.extent), body, Loop.UNROLLED),)
        return body

    def members(self) -> list[Nest]:
        """Itself, and all that is computed inside it."""
        return [self, *(member for level in self.levels for nest in level.inside for member in nest.members())]
