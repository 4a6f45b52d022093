"""The one rule: the gradient at an element is the sum, over all the points that read it, of the read's adjoint."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.errors import Error
from tilewright.ir import Expr, all_of, as_index, cast, const, equal, if_then_else, intrinsics, select
from tilewright.ir.expr import Binary, Call
from tilewright.ir.shapes import Shape, format_shape, same_shape, same_size
from tilewright.ir.traverse import map_operands, nodes, substituter
from tilewright.te.autodiff.preimage import Nest, likely_count, preimage
from tilewright.te.autodiff.reductions import term_adjoints
from tilewright.te.autodiff.scalars import Adjoint, and_then, leaf_adjoints, wide
from tilewright.te.autodiff.stages import Stage, stages, tabulate
from tilewright.te.reduction import Reduce
from tilewright.te.tensor import Axis, ComputeOp, Operation, Read, Requirement, Tensor, compute, operations

_SCATTER_COST = 8
"""How many terms of a plain sum take as long as one that is scattered."""


class ScatterAdd(Operation):
    """Zeros, with each slice of `terms` added at the place that the last axis of `positions` gives."""

    def __init__(self, name: str, shape: Shape, positions: Tensor, terms: Tensor) -> None:
        self.name, self.positions, self.terms = name, positions, terms
        self.outputs = (Tensor(self, shape, terms.dtype),)

    @property
    def input_tensors(self) -> list[Tensor]:
        return [self.positions, self.terms]


def gradient(output: Tensor, inputs: Sequence[Tensor], head: Tensor | None = None) -> list[Tensor]:
    """For each input, `head` times the Jacobian of `output`.

    `head` has the shape `prefix + output.shape`, and a result the shape `prefix + input.shape`. Without a head, the
    results are the whole Jacobians. Of equal maxima or minima, the first gets the gradient.
    """
    if not output.dtype.is_float:
        raise Error(f"can't differentiate '{output.name}', whose type is {output.dtype}; cast it to a float type")
    rank = output.ndim
    if head is None:
        head = compute(
            output.shape * 2, lambda *i: cast(all_of(*map(equal, i[:rank], i[rank:])), output.dtype), "identity"
        )
    prefix = head.shape[: max(head.ndim - rank, 0)]
    pairs = list(zip(head.shape[len(prefix) :], output.shape, strict=False))
    message = f"the head's shape {format_shape(head.shape)} must end in the output's, {format_shape(output.shape)}"
    if head.ndim < rank or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
        raise Error(message)
    requires = [Requirement(equal(a, b), message) for a, b in pairs if not same_size(a, b)]
    given = head
    if requires or head.dtype is not output.dtype:
        head = compute((*prefix, *output.shape), lambda *i: cast(given[i], output.dtype), "head", requires)

    def result(x: Tensor, found: Tensor | None) -> Tensor:
        """A stage of its own, which can be scheduled and be an argument."""
        if found is not None and found is not head and found not in results:
            return found
        element = (lambda *i: const(0, x.dtype)) if found is None else (lambda *i: found[i])
        return compute((*prefix, *x.shape), element, f"{output.name}.{x.name}.grad")

    results: list[Tensor] = []
    for x, found in zip(inputs, pull_back({output: head}, inputs), strict=True):
        results.append(result(x, found))
    return results


def pull_back(
    cotangents: Mapping[Tensor, Tensor], inputs: Sequence[Tensor], *, shares_ties: bool = False, scatters: bool = False
) -> list[Tensor | None]:
    """The cotangent of each input, given those of some results. None stands for zeros. Only floats have any.

    With `shares_ties`, equal maxima share the gradient evenly. With `scatters`, a read that has no cheap inverse, such
    as a gather, gives a `ScatterAdd`, which only a graph can compile.
    """
    y, g = next(iter(cotangents.items()))
    sweep = _Sweep(g.shape[: g.ndim - y.ndim], shares_ties, scatters, {x for x in inputs if x.dtype.is_float})
    steps: list[tuple[Operation, Stage | None]] = []
    for op in operations(cotangents):
        if sweep.active.isdisjoint(op.input_tensors):
            continue
        for stage in stages(op) if isinstance(op, ComputeOp) else [None]:
            steps.append((op, stage))
            sweep.active.update(y for y in (stage.results if stage else op.outputs) if y.dtype.is_float)
    for y, g in cotangents.items():
        sweep.terms[y].append(g)
    for op, stage in reversed(steps):
        if stage is not None:
            sweep.through(stage, op)
        elif any(sweep.terms[y] for y in op.outputs):
            raise Error(f"can't differentiate '{op.name}': a scan or an external function has no gradient")
    return [sweep.cotangent(x) if x in sweep.active else None for x in inputs]


@dataclass
class _Sweep:
    prefix: Shape
    shares_ties: bool
    scatters: bool
    active: set[Tensor]
    """The tensors that vary with the inputs."""

    def __post_init__(self) -> None:
        self.terms: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
        """Those of each tensor's cotangent, from the readers that have been visited."""
        self.batch = [Axis(f"p{n}", size) for n, size in enumerate(self.prefix)]

    def cotangent(self, tensor: Tensor) -> Tensor | None:
        terms = self.terms[tensor]
        if len(terms) > 1:
            parts = list(terms)

            def element(*i: Expr) -> Expr:
                return cast(_pairwise_sum([wide(part[i]) for part in parts]), tensor.dtype)

            terms[:] = [compute((*self.prefix, *tensor.shape), element, f"{tensor.name}.grad")]
        return terms[0] if terms else None

    def through(self, stage: Stage, op: Operation) -> None:
        """Passes the cotangents of a stage's results on to the tensors that it reads."""
        if not any(self.terms[y] for y in stage.results):
            return
        loops = [(axis, as_index(0), as_index(axis.extent)) for axis in stage.axes]
        if isinstance(first := stage.body[0], Reduce):
            loops += [(axis, *bounds) for axis, bounds in zip(first.axes, first.ranges, strict=True)]
        nest = Nest.of(loops)
        put = substituter(nest.values)
        for read, adjoint in self._read_adjoints(stage):
            name = f"{op.name}.{read.tensor.name}.grad"
            adjoint = replace(adjoint, value=put(adjoint.value), guard=put(adjoint.guard))
            indices = list(map(put, read.operands))
            self.terms[read.tensor].append(self._total(name, read.tensor, indices, adjoint, nest, op.requires))

    def _read_adjoints(self, stage: Stage) -> Iterator[tuple[Read, Adjoint]]:
        results = [y[stage.axes] for y in stage.results]
        seeds = [None if g is None else wide(g[(*self.batch, *stage.axes)]) for g in map(self.cotangent, stage.results)]

        def store(name: str, value: Expr) -> Expr:
            return tabulate(f"{stage.results[0].name}.{name}", stage.axes, value)[stage.axes]

        def reads(root: Expr, seed: Adjoint) -> Iterator[tuple[Read, Adjoint]]:
            found = leaf_adjoints(root, seed, lambda leaf: isinstance(leaf, Read) and leaf.tensor in self.active)
            return ((leaf, adjoint) for leaf, adjoint in found.items() if isinstance(leaf, Read))

        if isinstance(reduction := stage.body[0], Reduce):
            for term, seed in term_adjoints(reduction, results, seeds, store, shares_ties=self.shares_ties):
                yield from reads(term, seed)
            return
        for value, result, g in zip(stage.body, results, seeds, strict=True):
            if g is not None:
                for read, adjoint in reads(value, Adjoint(g)):
                    yield read, replace(adjoint, value=_zero_if_unused(_reusing(adjoint.value, value, result), g))

    def _total(
        self,
        name: str,
        x: Tensor,
        indices: Sequence[Expr],
        adjoint: Adjoint,
        nest: Nest,
        requires: Sequence[Requirement],
    ) -> Tensor:
        """The part of the cotangent of `x` that comes from one read of it."""
        point = [Axis(f"i{n}", size) for n, size in enumerate(x.shape)]
        readers = preimage(nest, indices, point)
        if self.scatters and not nest.loose and not self.prefix:
            size, terms = likely_count(x.shape), likely_count(axis.extent for axis in nest.box)
            if size * readers.count > _SCATTER_COST * (size + terms):
                return _scattered(name, x, indices, adjoint, nest, requires)
        axes, element = [*self.batch, *point], cast(readers.total(adjoint), x.dtype)
        if isinstance(element, Read) and not requires and _is_whole(element, axes):
            return element.tensor
        return tabulate(name, axes, element, requires)


def _is_whole(read: Read, axes: Sequence[Axis]) -> bool:
    """Whether it merely copies a tensor."""
    if not same_shape(read.tensor.shape, [axis.extent for axis in axes]):
        return False
    return all(index is axis or same_size(axis.extent, 1) for index, axis in zip(read.operands, axes, strict=True))


def _pairwise_sum(values: Sequence[Expr]) -> Expr:
    half = len(values) // 2
    return _pairwise_sum(values[:half]) + _pairwise_sum(values[half:]) if half else values[0]


def _reusing(derivative: Expr, formula: Expr, result: Expr) -> Expr:
    """With the stored result in the place of its formula, as in the derivative of exp."""

    @functools.cache
    def visit(node: Expr) -> Expr:
        return result if node is formula else map_operands(node, visit)

    return derivative if isinstance(formula, Read) else visit(derivative)


def _zero_if_unused(derivative: Expr, cotangent: Expr) -> Expr:
    """An element that a later select left out has a zero cotangent. Times an infinite slope, that must not be NaN."""
    parts = [node for node in nodes(derivative) if node.dtype.is_float]
    has_slope = any(
        isinstance(node, Call) or (isinstance(node, Binary) and node.a.is_data and node.b.is_data) for node in parts
    )
    return select(equal(cotangent, 0) & intrinsics.isnan(derivative), 0, derivative) if has_slope else derivative


def _scattered(
    name: str, x: Tensor, indices: Sequence[Expr], adjoint: Adjoint, nest: Nest, requires: Sequence[Requirement]
) -> Tensor:
    """Adds each point's term where it was read. Axes that are read whole, as an embedding's rows are, stay whole."""
    guard = and_then(nest.condition, adjoint.guard) if adjoint.lazy else nest.condition

    def is_whole(n: int) -> bool:
        others = (guard, *indices[:n], *indices[n + 1 :])
        axis = next((axis for axis in nest.box if axis is indices[n] and same_size(axis.extent, x.shape[n])), None)
        return axis is not None and not any(axis in other.free_vars for other in others)

    whole = [n for n in range(x.ndim) if is_whole(n)]
    order = [*(n for n in range(x.ndim) if n not in whole), *whole]
    inner = [axis for n in whole for axis in nest.box if axis is indices[n]]
    outer = [axis for axis in nest.box if axis not in inner]
    which, position = Axis("axis", x.ndim - len(whole)), as_index(0)
    for place, n in enumerate(order[: x.ndim - len(whole)]):
        position = select(equal(which, place), indices[n], position) if place else indices[n]
    positions = tabulate(f"{name}.positions", [*outer, which], if_then_else(guard, position, 0), requires)
    terms = tabulate(f"{name}.terms", [*outer, *inner], if_then_else(nest.condition, adjoint.as_expr(), 0))
    (total,) = ScatterAdd(name, tuple(x.shape[n] for n in order), positions, terms).outputs
    return compute(x.shape, lambda *i: cast(total[[i[n] for n in order]], x.dtype), name)
