"""What a stage's loops read, as far as that matters to speed."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence

from tilewright.ir import Analyzer, Expr, Var
from tilewright.ir.expr import Binary, Call, Select
from tilewright.ir.shapes import is_one, is_static, same_size
from tilewright.ir.traverse import nodes
from tilewright.te.inline import element, inliner
from tilewright.te.reduction import Reduce, principal_reduction
from tilewright.te.schedule import Schedule
from tilewright.te.serial import has_reductions
from tilewright.te.stage import Stage
from tilewright.te.tensor import Axis, Read, Tensor

_SYMBOLIC_EXTENT = 256


def length(axis: Axis) -> int:
    """A symbolic extent is taken to be large, and an empty one to be 1."""
    return max(axis.extent, 1) if isinstance(axis.extent, int) else _SYMBOLIC_EXTENT


def points(axes: Iterable[Axis]) -> int:
    return math.prod(map(length, axes))


def arithmetic(*values: Expr) -> int:
    """About how many instructions these take. Sums and products of indices are free."""

    def cost(node: Expr) -> int:
        if isinstance(node, Call):
            return 12
        if isinstance(node, Binary) and ("div" in node.op or "mod" in node.op):
            return 4
        if isinstance(node, Select) and node.lazy:
            return 4
        return int(node.is_data and bool(node.operands) and not isinstance(node, Read | Reduce))

    return sum(map(cost, nodes(*values)))


class Access:
    """A read, with each index as a sum of multiples of axes. An index of any other form has None for its steps."""

    def __init__(self, read: Read, analyzer: Analyzer) -> None:
        self.tensor, self.indices = read.tensor, [analyzer.simplify(index) for index in read.operands]
        self.steps = [_steps(index, analyzer) for index in self.indices]
        self.axes = frozenset[Var]().union(*(index.free_vars for index in self.indices))

    @property
    def is_affine(self) -> bool:
        return None not in self.steps

    def dimension(self, axis: Axis) -> int | None:
        """The index that moves with the axis, if there is just one and it moves by 1."""
        moving = [n for n, index in enumerate(self.indices) if axis in index.free_vars]
        return moving[0] if len(moving) == 1 and (self.steps[moving[0]] or {}).get(axis) == 1 else None

    def stride(self, axis: Axis) -> float:
        """How many elements apart two steps of the axis read, where that is known to be few."""
        last = max((n for n, size in enumerate(self.tensor.shape) if not is_one(size)), default=0)
        moving = [n for n, index in enumerate(self.indices) if axis in index.free_vars]
        if not moving:
            return 0
        steps = self.steps[last]
        return abs(steps[axis]) if moving == [last] and steps else math.inf

    def box(self, extents: Mapping[Axis, int]) -> list[int]:
        """The shape of what an affine access reads while these axes run."""
        return [
            1 + sum(abs(step) * (extents.get(axis, 1) - 1) for axis, step in (steps or {}).items())
            for steps in self.steps
        ]


def _steps(index: Expr, analyzer: Analyzer) -> dict[Axis, int] | None:
    steps = {}
    for atoms, coefficient in analyzer.polynomial(index).terms.items():
        if len(atoms) == 1 and isinstance(atoms[0], Axis):
            steps[atoms[0]] = coefficient
        elif atoms:
            return None
    return steps


class Loops:
    """A stage as it is defined now."""

    def __init__(self, stage: Stage, schedule: Schedule) -> None:
        self.stage, self.op, self._schedule = stage, stage.require_compute("schedule"), schedule
        self.spatial, self.reduced = self.axes = self.op.axis, self.op.reduce_axis
        self.reduction = principal_reduction(self.op.body)
        self.reduces = any(map(has_reductions, self.op.body))
        self.is_static = is_static(axis.extent for axis in (*self.spatial, *self.reduced))
        self.depth = points(self.reduced)
        self.work = points(self.spatial) * self.depth
        self._analyzer = Analyzer()
        for axis in (*self.spatial, *self.reduced):
            if isinstance(axis.extent, int) and isinstance(axis.begin, int) and axis.extent > 0:
                self._analyzer.bind(axis, axis.extent, axis.begin)

    @functools.cached_property
    def is_regular(self) -> bool:
        """Whether it is one reduction of one value, over the same box for each element."""
        if self.reduction is None or len(self.op.body) > 1 or len(self.reduction.sources) > 1:
            return False
        bounds = [bound for pair in self.reduction.ranges for bound in pair]
        varies = any(bound.is_data or any(isinstance(var, Axis) for var in bound.free_vars) for bound in bounds)
        is_empty = any(isinstance(axis.extent, int) and axis.extent < 1 for axis in (*self.spatial, *self.reduced))
        is_nested = any(map(has_reductions, self.reduction.operands))
        return bool(self.reduced) and not (varies or is_empty or is_nested)

    @property
    def can_regroup(self) -> bool:
        """A custom reducer is never regrouped, since it might then pick another of two equal values."""
        return self.is_regular and self.reduction is not None and self.reduction.reducer.op is not None

    @functools.cached_property
    def accesses(self) -> list[Access]:
        """What it reads from memory, through the stages that are inlined."""
        return self._accesses(map(self._expanded, self.op.body))

    @functools.cached_property
    def terms(self) -> list[Expr]:
        """What the reduction computes at each step, with the inlined stages in their places."""
        operands = () if self.reduction is None else (*self.reduction.sources, self.reduction.condition)
        return [self._analyzer.simplify(self._expanded(each)) for each in operands]

    @functools.cached_property
    def operands(self) -> list[Access]:
        """The reduction's reads that a cache could serve: affine ones that are alone in reading their tensor."""
        every = [node.tensor for node in nodes(*self.op.body) if isinstance(node, Read)]
        own = self._accesses(self.reduction.sources if self.reduction is not None else ())
        return [access for access in own if access.is_affine and every.count(access.tensor) == 1]

    def loads(self, cached: Sequence[Access] = ()) -> list[Access]:
        """What each step of the reduction reads from memory, other than from the caches of those operands."""
        if not cached:
            return self._accesses(self.terms)
        assert self.reduction is not None
        kept = [access.tensor for access in cached]
        found = self._accesses(self._expanded(each, kept) for each in self.reduction.sources)
        return [access for access in found if access.tensor not in kept]

    def sharing(self, access: Access) -> list[Axis]:
        """The spatial axes along which the same elements are read again."""
        return [axis for axis in self.spatial if length(axis) > 1 and axis not in access.axes]

    @functools.cached_property
    def is_contraction(self) -> bool:
        """Whether two reads are each shared by many results, as a matrix product's factors are."""
        if not self.is_regular:
            return False
        streams = [access for access in self.loads() if not access.axes.isdisjoint(self.reduced)]
        shared = [frozenset(self.sharing(access)) for access in streams]
        return any(min(points(one - other), points(other - one)) >= 4 for one in shared for other in shared)

    def follows(self, access: Access, count: int) -> bool:
        """Whether the first `count` indices of a read are the stage's own, in a tensor of the same sizes there."""
        if min(len(self.spatial), len(access.indices)) < count:
            return False
        return all(
            self._analyzer.prove(index.equal(axis)) and same_size(size, axis.extent)
            for axis, index, size in zip(self.spatial[:count], access.indices, access.tensor.shape, strict=False)
        )

    def _expanded(self, value: Expr, kept: Sequence[Tensor] = ()) -> Expr:
        def read(tensor: Tensor, indices: Sequence[Expr]) -> Expr:
            stage = self._schedule[tensor]
            if stage.inlined and tensor not in kept:
                return inline(element(stage.op.outputs[tensor.value_index], indices))
            return tensor[tuple(indices)]

        inline = inliner(read)
        return inline(value)

    def _accesses(self, values: Iterable[Expr]) -> list[Access]:
        return [Access(node, self._analyzer) for node in nodes(*values) if isinstance(node, Read)]
