"""Brings a computation into stages, each of which is one reduction or has none."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tilewright.errors import Error
from tilewright.ir import Expr, if_then_else, logical_not
from tilewright.ir.expr import Select
from tilewright.ir.traverse import map_operands, rewriter, substituter
from tilewright.te.autodiff.scalars import ALWAYS, and_then
from tilewright.te.reduction import Reduce, reduce_axis
from tilewright.te.serial import has_reductions
from tilewright.te.tensor import Axis, ComputeOp, Requirement, Tensor, compute_many


@dataclass(frozen=True, eq=False)
class Stage:
    """`results` have the elements `body` at `axes`."""

    axes: tuple[Axis, ...]
    body: tuple[Expr, ...]
    results: tuple[Tensor, ...]


def with_own_axes(node: Expr) -> Expr:
    """A reduction over new axes, which have the ranges that it has now. Other nodes stay as they are."""
    if not isinstance(node, Reduce):
        return node
    axes = [reduce_axis(n, old.name, begin, old.dtype) for old, (begin, n) in zip(node.axes, node.ranges, strict=True)]
    operands = tuple(map(substituter(dict(zip(node.axes, axes, strict=True))), node.operands))
    return Reduce.intern(node.dtype, operands, (node.reducer, node.value_index, tuple(axes)), is_data=True)


def values_of(reduction: Reduce) -> tuple[Expr, ...]:
    return tuple(map(reduction.sibling, range(len(reduction.sources))))


def tabulate(name: str, axes: Sequence[Axis], value: Expr, requires: Iterable[Requirement] = ()) -> Tensor:
    """The tensor of `value` over the points of `axes`. For a reduction, its other values are computed with it."""

    def elements(*indices: Axis) -> Sequence[Expr]:
        put = substituter({axis: index + axis.begin for axis, index in zip(axes, indices, strict=True)})
        element = rewriter(with_own_axes)(put(value))
        return values_of(element) if isinstance(element, Reduce) else [element]

    tensors = compute_many([axis.extent for axis in axes], elements, name, requires, [axis.name for axis in axes])
    return tensors[value.value_index if isinstance(value, Reduce) else 0]


def stages(op: ComputeOp) -> list[Stage]:
    """Producers first. The last gives the operation's own results."""
    found: list[Stage] = []
    done: dict[tuple[Expr, Expr], Expr] = {}

    def flat(node: Expr, guard: Expr, axes: tuple[Axis, ...]) -> Expr:
        """With a read in the place of each reduction. `guard` says where the node may be evaluated."""
        if not has_reductions(node):
            return node
        if (node, guard) not in done:
            if isinstance(node, Reduce):
                store(flat_inside(node, guard, axes), node, guard, axes)
            elif isinstance(node, Select) and node.lazy:
                condition = flat(node.operands[0], guard, axes)
                if_true = flat(node.operands[1], and_then(guard, condition), axes)
                if_false = flat(node.operands[2], and_then(guard, logical_not(condition)), axes)
                done[node, guard] = if_then_else(condition, if_true, if_false)
            else:
                done[node, guard] = map_operands(node, lambda operand: flat(operand, guard, axes))
        return done[node, guard]

    def flat_inside(reduction: Reduce, guard: Expr, axes: tuple[Axis, ...]) -> Reduce:
        inner = (*axes, *reduction.axes)
        condition = and_then(guard, flat(reduction.condition, guard, inner))
        sources = [flat(source, condition, inner) for source in reduction.sources]
        bounds = [flat(bound, guard, axes) for bounds in reduction.ranges for bound in bounds]
        bounds = [if_then_else(guard, bound, 0) if bound.is_data else bound for bound in bounds]
        return reduction.rebuild([condition, *sources, *bounds])  # type: ignore[return-value]

    def store(reduction: Reduce, original: Reduce, guard: Expr, axes: tuple[Axis, ...]) -> None:
        used = [axis for axis in axes if axis in reduction.free_vars]
        bounds = [bound for axis in used for bound in (axis.begin, axis.extent) if isinstance(bound, Expr)]
        if any(bound.is_data or not bound.free_vars.isdisjoint(axes) for bound in bounds):
            raise Error(f"can't differentiate '{op.name}': it nests a reduction in one whose range varies")
        stored = tabulate(f"{op.name}.{reduction.reducer.name}", used, reduction).op
        assert isinstance(stored, ComputeOp)
        found.append(Stage(stored.axis, stored.body, stored.outputs))
        for value, tensor in zip(values_of(original), stored.outputs, strict=True):
            done[value, guard] = tensor[[axis - axis.begin for axis in used]]

    first = op.body[0]
    if isinstance(first, Reduce) and op.body == values_of(first):
        body = values_of(flat_inside(first, ALWAYS, op.axis))
    else:
        body = tuple(flat(value, ALWAYS, op.axis) for value in op.body)
    return [*found, Stage(op.axis, body, op.outputs)]
