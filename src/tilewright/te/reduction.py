"""Reductions over axes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.dtype import BOOL, INT64, DType
from tilewright.errors import Error
from tilewright.ir import Expr, ExprLike, Var, as_expr, binary, cast, const
from tilewright.ir.evaluate import evaluate
from tilewright.ir.expr import Select
from tilewright.ir.printer import Printer
from tilewright.ir.traverse import map_operands, nodes, rewriter, substituter
from tilewright.te.tensor import Axis


@dataclass(frozen=True, eq=False)
class Reducer:
    """How to combine values: `combined` in terms of the running values `left` and the new ones `right`.

    `op` names the binary operator if the reducer is just that, in which case it may be regrouped freely.
    """

    name: str
    left: tuple[Var, ...]
    right: tuple[Var, ...]
    combined: tuple[Expr, ...]
    identity: tuple[Expr, ...]
    op: str | None = None

    def combine(self, running: Sequence[Expr], new: Sequence[Expr]) -> list[Expr]:
        values = dict(zip(self.left + self.right, [*running, *new], strict=True))
        return list(map(substituter(values), self.combined))


def make_reducer(
    name: str,
    combine: Callable[[Sequence[Expr], Sequence[Expr]], Sequence[ExprLike]],
    identity: Sequence[Expr],
    op: str | None = None,
) -> Reducer:
    left = tuple(Var("x", value.dtype, is_data=True) for value in identity)
    right = tuple(Var("y", value.dtype, is_data=True) for value in identity)
    combined = [cast(value, start.dtype) for value, start in zip(combine(left, right), identity, strict=True)]
    return Reducer(name, left, right, tuple(combined), tuple(identity), op)


@functools.cache
def operator_reducer(op: str, dtype: DType) -> Reducer:
    identity = {"add": 0, "mul": 1, "max": dtype.lowest, "min": dtype.highest, "or": 0, "and": -1}[op]
    name = {"add": "sum", "mul": "prod"}.get(op, op)
    return make_reducer(name, lambda x, y: [binary(op, x[0], y[0])], [const(identity, dtype)], op)


class Reduce(Expr):
    """Value `value_index` of `reducer` applied to `sources` at the points of `axes` where `condition` holds.

    The axes' ranges are operands too, since they may depend on variables that get substituted.
    """

    __slots__ = ()

    @property
    def reducer(self) -> Reducer:
        return self.detail[0]

    @property
    def value_index(self) -> int:
        return self.detail[1]

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.detail[2]

    @property
    def condition(self) -> Expr:
        return self.operands[0]

    @property
    def sources(self) -> tuple[Expr, ...]:
        return self.operands[1 : 1 + len(self.reducer.identity)]

    @property
    def ranges(self) -> list[tuple[Expr, Expr]]:
        """Each axis's begin and extent."""
        bounds = self.operands[1 + len(self.reducer.identity) :]
        return list(zip(bounds[::2], bounds[1::2], strict=True))

    def sibling(self, value_index: int) -> Reduce:
        """Another value of the same reduction."""
        dtype = self.reducer.identity[value_index].dtype
        return Reduce.intern(dtype, self.operands, (self.reducer, value_index, self.axes), is_data=True)

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return Reduce.intern(self.dtype, tuple(operands), self.detail, is_data=True)

    def _find_free_vars(self) -> frozenset[Var]:
        return super()._find_free_vars().difference(self.axes)

    def format(self, printer: Printer) -> str:
        sources = ", ".join(map(printer.expr, self.sources))
        where = "" if self.condition is const(True) else f", where={printer.expr(self.condition)}"
        return f"{self.reducer.name}({sources}, axis=[{', '.join(map(printer.name, self.axes))}]{where})"


def rename_axes(node: Expr) -> Expr:
    """A reduction over axes of its own, so that it can't capture those of one that it is put into."""
    if not isinstance(node, Reduce):
        return node
    axes = tuple(Axis(axis.name, axis.extent, axis.begin, is_reduction=True, dtype=axis.dtype) for axis in node.axes)
    operands = tuple(map(substituter(dict(zip(node.axes, axes, strict=True))), node.operands))
    return Reduce.intern(node.dtype, operands, (node.reducer, node.value_index, axes), is_data=True)


def reduce_axis(extent: ExprLike, name: str = "k", begin: ExprLike = 0, dtype: Any = INT64) -> Axis:
    return Axis(name, extent, begin, is_reduction=True, dtype=dtype)


def reduce(
    reducer: Reducer, sources: Sequence[ExprLike], axis: Axis | Sequence[Axis], where: ExprLike | None = None
) -> list[Expr]:
    """One expression for each value that `reducer` combines."""
    axes = tuple(axis) if isinstance(axis, Sequence) else (axis,)
    for each in axes:
        if not (isinstance(each, Axis) and each.is_reduction):
            raise Error(f"can't reduce over {each}: make the axis with reduce_axis()")
    if len(set(axes)) != len(axes):
        raise Error(f"can't reduce over the axes {list(axes)}: one of them is named twice")
    values = [cast(source, start.dtype) for source, start in zip(sources, reducer.identity, strict=True)]
    bounds = [cast(bound, each.dtype) for each in axes for bound in (each.begin, each.extent)]
    operands = (cast(True if where is None else where, BOOL), *values, *bounds)
    if any(isinstance(node, Reduce) and not set(node.axes).isdisjoint(axes) for node in nodes(*operands)):
        operands = tuple(map(rewriter(rename_axes), operands))
    return [Reduce.intern(value.dtype, operands, (reducer, n, axes), is_data=True) for n, value in enumerate(values)]


def reduce_by(op: str, source: ExprLike, axis: Axis | Sequence[Axis], where: ExprLike | None = None) -> Expr:
    """A reduction by a binary operator: add, mul, min, max, and, or."""
    value = as_expr(source)
    return reduce(operator_reducer(op, value.dtype), [value], axis, where)[0]


def _starting_from(init: Sequence[ExprLike], results: Sequence[Expr]) -> list[Expr]:
    """The results of a reduction that starts from `init` rather than from its identity."""
    reduction = results[0]
    assert isinstance(reduction, Reduce)
    reducer = reduction.reducer
    starts = tuple(cast(value, result.dtype) for value, result in zip(init, results, strict=True))
    if can_regroup(reducer):
        return reducer.combine(starts, results)
    if any(start.is_data or start.free_vars for start in starts):
        raise Error(f"the reducer '{reducer.name}' depends on the order of its values, so its init must be a constant")
    detail = (replace(reducer, identity=starts), 0, reduction.axes)
    first = Reduce.intern(reduction.dtype, reduction.operands, detail, is_data=True)
    return [first.sibling(n) for n in range(len(results))]


def _operator(op: str, name: str) -> Callable[..., Expr]:
    def reduction(
        source: ExprLike, axis: Axis | Sequence[Axis], where: ExprLike | None = None, init: ExprLike | None = None
    ) -> Expr:
        result = reduce_by(op, source, axis, where)
        return result if init is None else _starting_from([init], [result])[0]

    reduction.__name__ = name
    reduction.__doc__ = f"The {name} of `source` over the points of `axis` where `where` holds, and of `init`."
    return reduction


sum = _operator("add", "sum")
max = _operator("max", "max")
min = _operator("min", "min")


def comm_reducer(
    fcombine: Callable[[Any, Any], Any], fidentity: Callable[..., Any], name: str = "reduce"
) -> Callable[..., Any]:
    """A function like `sum`. Given a tuple of values, `fcombine` gets two tuples, and `fidentity` a type for each."""

    @functools.cache
    def reducer(dtypes: tuple[DType, ...], several: bool) -> Reducer:
        def as_values(values: Any) -> Sequence[Any]:
            values = values if isinstance(values, tuple | list) else (values,)
            if len(values) != len(dtypes):
                raise Error(f"the reducer '{name}' gives {len(values)} values, but it was given {len(dtypes)}")
            return values

        identity = list(map(cast, as_values(fidentity(*dtypes)), dtypes))
        return make_reducer(name, lambda x, y: as_values(fcombine(x, y) if several else fcombine(x[0], y[0])), identity)

    def reduction(source: Any, axis: Axis | Sequence[Axis], where: ExprLike | None = None, init: Any = None) -> Any:
        several = isinstance(source, tuple | list)
        sources = [as_expr(value) for value in (source if several else (source,))]
        results = reduce(reducer(tuple(value.dtype for value in sources), several), sources, axis, where)
        if init is not None:
            starts = init if isinstance(init, tuple | list) else (init,)
            if len(starts) != len(sources):
                raise Error(f"the reducer '{name}' was given {len(sources)} values, but {len(starts)} to start from")
            results = _starting_from(starts, results)
        return tuple(results) if several else results[0]

    return reduction


def principal_reduction(body: Sequence[Expr]) -> Reduce | None:
    """The body's reduction, if it has just one that lies inside no other, and no condition guards it."""
    found: dict[Expr, None] = {}
    seen: set[Expr] = set()
    stack = list(body)
    while stack:
        node = stack.pop()
        if isinstance(node, Reduce):
            found[node.sibling(0)] = None
        elif node.is_data and node not in seen:
            seen.add(node)
            stack.extend(node.operands[:1] if isinstance(node, Select) and node.lazy else node.operands)
    reduction = next(iter(found)) if len(found) == 1 else None
    return reduction if isinstance(reduction, Reduce) else None


def replace_reduction(body: Sequence[Expr], reduction: Reduce, results: Sequence[Expr]) -> list[Expr]:
    """The body with `results` in the place of the reduction's values."""
    done: dict[Expr, Expr] = {reduction.sibling(n): result for n, result in enumerate(results)}

    def visit(node: Expr) -> Expr:
        if node not in done:
            done[node] = node if isinstance(node, Reduce) else map_operands(node, visit)
        return done[node]

    return list(map(visit, body))


def can_regroup(reducer: Reducer, *, only_reordered: bool = False) -> bool:
    """Whether reducing parts, and then their results, equals reducing the whole. A custom reducer is tried on samples.

    No two samples are equal, so which of two equal maxima an argmax picks is left open.
    """
    if reducer.op is not None:
        return True
    random = np.random.default_rng(0)
    samples = [random.permuted(np.tile(np.arange(8.0), (32, 1)), axis=1).T for _ in reducer.identity]
    params = {var: 3 for value in reducer.combined + reducer.identity for var in value.free_vars}

    def column(sample: np.ndarray, dtype: DType) -> np.ndarray:
        numbers = sample / 4 - 0.75 + (sample >= 3) / 4 if dtype.is_float else sample - 3 * (dtype.kind == "int")
        numbers = sample % 2 if dtype.is_bool else numbers
        return np.repeat(numbers[..., None], dtype.lanes, axis=-1).astype(dtype.numpy)

    def fold(values: Sequence[Sequence[Any]]) -> list[Any]:
        running = [evaluate(start, params) for start in reducer.identity]
        for new in values:
            pairs = {**params, **dict(zip(reducer.left + reducer.right, [*running, *new], strict=True))}
            running = [evaluate(value, pairs) for value in reducer.combined]
        return running

    values = list(zip(*map(column, samples, (start.dtype for start in reducer.identity)), strict=True))
    odd, even = values[1::2], values[::2]
    whole, regrouped = fold(values), fold(odd + even if only_reordered else [fold(odd), fold([]), fold(even)])
    for start, a, b in zip(reducer.identity, whole, regrouped, strict=True):
        tolerance = (0.05 if start.dtype.bits == 16 else 1e-4) if start.dtype.is_float else 0
        if not np.allclose(np.float64(a), np.float64(b), rtol=tolerance, atol=tolerance, equal_nan=True):
            return False
    return True
