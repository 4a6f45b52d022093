"""Einstein summation, as transposes and matrix products, so that it gets their kernels."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence

from tilewright.errors import Error
from tilewright.ir import Dim
from tilewright.ir.shapes import format_shape, is_one, product
from tilewright.ops.definition import AnyTensor, Kind, operator
from tilewright.ops.linear import matmul
from tilewright.ops.movement import broadcast_to, reshape, transpose
from tilewright.ops.pointwise import multiply
from tilewright.ops.reductions import reduce_sum
from tilewright.ops.rules import Requirements, normal_axis
from tilewright.te import Tensor, compute

__all__ = ["einsum", "tensordot"]

_SYMBOLIC_SIZE = 128
"""What a symbolic size counts for, when products are put in order."""


@operator(Kind.MOVEMENT)
def diagonal(x: Tensor, *, sources: Sequence[int]) -> Tensor:
    """Axis n of `x` is indexed by axis `sources[n]` of the result."""
    requires = Requirements()
    shape = [x.shape[sources.index(axis)] for axis in range(max(sources) + 1)]
    for size, axis in zip(x.shape, sources, strict=True):
        requires.equal(size, shape[axis], f"the axes of a diagonal of {format_shape(x.shape)} differ in size")
    return compute(shape, lambda *i: x[[i[axis] for axis in sources]], "diagonal", requires)


def einsum(equation: str, *operands: AnyTensor) -> AnyTensor:
    """NumPy's einsum. Of several operands, the two that are cheapest to multiply go first."""
    terms, wanted = parse_equation(equation, [x.ndim for x in operands])
    factors = list(zip(operands, terms, strict=True))

    def needed_after(*taken: int) -> set[str]:
        return set(wanted).union(*(labels for n, (_, labels) in enumerate(factors) if n not in taken))

    def cost(pair: tuple[int, int]) -> int:
        """The terms of their product, and its elements."""
        sizes: dict[str, int] = {}
        for x, labels in (factors[n] for n in pair):
            for label, size in zip(labels, x.shape, strict=True):
                sizes[label] = max(sizes.get(label, 0), size if isinstance(size, int) else _SYMBOLIC_SIZE)
        return math.prod(sizes.values()) + math.prod(sizes[label] for label in needed_after(*pair) & set(sizes))

    factors = [_summed(*factor, needed_after(n)) for n, factor in enumerate(factors)]
    while len(factors) > 1:
        pair = min(itertools.combinations(range(len(factors)), 2), key=cost)
        # Kernels pack the right operand, and their lanes run along its own axes.
        left, right = sorted(
            (factors[n] for n in pair),
            key=lambda factor: (getattr(factor[0], "is_constant", False), not set(wanted[-1:]).isdisjoint(factor[1])),
        )
        result = _contracted(*left, *right, needed_after(*pair))
        factors = [result, *(factor for n, factor in enumerate(factors) if n not in pair)]
    return _arranged(*factors[0], wanted)


def tensordot(a: AnyTensor, b: AnyTensor, a_axes: Sequence[int], b_axes: Sequence[int]) -> AnyTensor:
    if len(a_axes) != len(b_axes):
        raise Error(f"can't pair the axes {list(a_axes)} with the axes {list(b_axes)}")
    left, right = [f"a{n}" for n in range(a.ndim)], [f"b{n}" for n in range(b.ndim)]
    for a_axis, b_axis in zip(a_axes, b_axes, strict=True):
        right[normal_axis(b_axis, b.ndim)] = left[normal_axis(a_axis, a.ndim)]
    return _contracted(a, left, b, right, set(left) ^ set(right))[0]


def parse_equation(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand's axes, and of the result's. Those under an ellipsis are numbered from its end."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    texts = inputs.split(",")
    misfit = Error(f"the equation {equation!r} doesn't fit operands with {', '.join(map(str, ranks))} axes")

    def labels(text: str, hidden: int) -> list[str]:
        if not re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text):
            raise Error(f"can't read {text!r} in the equation {equation!r}")
        before, dots, after = text.partition("...")
        return [*before, *(str(n) for n in range(hidden if dots else 0, 0, -1)), *after]

    if len(texts) != len(ranks):
        raise misfit
    terms = [labels(text, rank - len(text) + 3) for text, rank in zip(texts, ranks, strict=True)]
    uses = Counter(label for term in terms for label in term)
    output = output if arrow else "..." + "".join(sorted(x for x, count in uses.items() if count == 1 and x.isalpha()))
    wanted = labels(output, sum(label.isdigit() for label in uses))
    if list(map(len, terms)) != list(ranks) or len(set(wanted) & set(uses)) != len(wanted):
        raise misfit
    return terms, wanted


def _summed(x: AnyTensor, labels: Sequence[str], needed: set[str]) -> tuple[AnyTensor, list[str]]:
    """`x` with one axis for each label, and without those that nothing else needs."""
    distinct = list(dict.fromkeys(labels))
    if len(distinct) < len(labels):
        x = diagonal(x, sources=tuple(map(distinct.index, labels)))
    dropped = tuple(axis for axis, label in enumerate(distinct) if label not in needed)
    return reduce_sum(x, axes=dropped) if dropped else x, [label for label in distinct if label in needed]


def _arranged(x: AnyTensor, labels: Sequence[str], order: Sequence[str]) -> AnyTensor:
    return transpose(x, axes=tuple(map(labels.index, order)))


def _contracted(
    a: AnyTensor, left: list[str], b: AnyTensor, right: list[str], needed: set[str]
) -> tuple[AnyTensor, list[str]]:
    batch = [label for label in left if label in right and label in needed]
    depth = [label for label in left if label in right and label not in needed]
    rows, columns = [x for x in left if x not in right], [x for x in right if x not in left]
    a_sizes, b_sizes = dict(zip(left, a.shape, strict=True)), dict(zip(right, b.shape, strict=True))
    for label in depth:
        a_sizes[label] = b_sizes[label] = b_sizes[label] if is_one(a_sizes[label]) else a_sizes[label]

    def matrices(x: AnyTensor, labels: list[str], sizes: dict[str, Dim], *groups: list[str]) -> AnyTensor:
        x = broadcast_to(x, shape=tuple(sizes.values()))
        x = _arranged(x, labels, [*batch, *groups[0], *groups[1]])
        return reshape(x, shape=(*x.shape[: len(batch)], *(product(map(sizes.__getitem__, g)) for g in groups)))

    combine = matmul if depth else multiply
    result = combine(matrices(a, left, a_sizes, rows, depth), matrices(b, right, b_sizes, depth, columns))
    shape = (*result.shape[:-2], *(a_sizes[x] for x in rows), *(b_sizes[x] for x in columns))
    return reshape(result, shape=shape), [*batch, *rows, *columns]
