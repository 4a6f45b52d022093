"""Computes tensors from their definitions with NumPy. This folds constants; no compiled model runs on it."""

from __future__ import annotations

import copy
import itertools
import math
import string
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.dtype import FLOAT32, FLOAT64
from tilewright.errors import Error
from tilewright.ir import Analyzer, Expr, Var, as_index, const, semantics
from tilewright.ir.buffer import Buffer
from tilewright.ir.evaluate import Evaluator, evaluate
from tilewright.ir.expr import Binary, Call
from tilewright.ir.intrinsics import CHECKED_INDEX
from tilewright.ir.shapes import same_size
from tilewright.ir.traverse import nodes
from tilewright.te.recurrence import ScanOp
from tilewright.te.reduction import Reduce
from tilewright.te.tensor import Axis, ComputeOp, Operation, Read, Tensor, operations

_MOST_EMPTY = 1 << 58
"""NumPy has no empty array whose other sizes multiply to more. Nothing reads one, so a smaller stands in."""
_FEW_RESULTS = 1024
_TERMS_AT_ONCE = 1 << 20
_TERMS_IN_CACHE = 1 << 16


@dataclass(frozen=True, eq=False)
class Deferred:
    """A tensor that `can_defer`, whose elements are computed only where they are read."""

    tensor: Tensor
    inputs: Mapping[Tensor, np.ndarray | Deferred]

    def at(self, indices: Sequence[Any], active: Any) -> Any:
        op = self.tensor.op
        assert isinstance(op, ComputeOp)
        grid = _Grid((), self.inputs, {})
        return Evaluator(dict(zip(op.axis, indices, strict=True)), grid.gather, active)(op.body[0])


def can_defer(tensor: Tensor, inputs: Container[Tensor | None]) -> bool:
    """Whether each element is a formula of a few of the inputs', with no index to check."""
    op = tensor.op
    if not isinstance(op, ComputeOp) or len(op.outputs) > 1 or not all(x in inputs for x in op.input_tensors):
        return False
    return not any(isinstance(node, Reduce) or _checks_index(node) for node in nodes(*op.body))


def _checks_index(node: Expr) -> bool:
    return isinstance(node, Call) and node.intrinsic is CHECKED_INDEX


def evaluate_tensors(
    outputs: Sequence[Tensor], inputs: Mapping[Tensor, np.ndarray | Deferred], sizes: Mapping[Var, int] | None = None
) -> list[np.ndarray]:
    """The outputs' values, which may be read-only views of the inputs. Only a reduction needs whole inputs."""
    arrays: dict[Tensor, Any] = dict(inputs)
    with np.errstate(all="ignore"):
        ordered = operations(outputs)
        cells = {op: _cell(op) for op in ordered if isinstance(op, ScanOp)}
        stepped = {part for cell in cells.values() for part in cell}
        for op in ordered:
            if op.outputs[0] in arrays or op in stepped:
                continue
            if isinstance(op, ScanOp):
                _run_scan(op, cells[op], arrays, sizes or {})
            elif isinstance(op, ComputeOp):
                arrays.update(zip(op.outputs, _Grid(op.axis, arrays, sizes or {}).compute(op.body), strict=True))
            else:
                raise Error(f"tensor '{op.name}' has no value")
    return [arrays[tensor] for tensor in outputs]


def _cell(scan: ScanOp) -> list[Operation]:
    """A scan's states, its updates, and what lies between them."""
    found = dict.fromkeys(state.op for state in scan.state)
    for op in operations(scan.update):
        if any(x.op in found for x in op.input_tensors) or any(op is update.op for update in scan.update):
            found[op] = None
    return list(found)


def _run_scan(
    scan: ScanOp, cell: Sequence[Operation], arrays: dict[Tensor, np.ndarray], sizes: Mapping[Var, int]
) -> None:
    """The first axis of each tensor in the cell must be the scan's."""
    for tensor in (tensor for op in cell for tensor in op.outputs):
        arrays[tensor] = np.zeros([int(evaluate(as_index(n), sizes)) for n in tensor.shape], tensor.dtype.numpy)
    for init, update, state, result in zip(scan.init, scan.update, scan.state, scan.outputs, strict=True):
        arrays[state] = arrays[result] = arrays[update]
        arrays[state][: len(arrays[init])] = arrays[init]
    for step in range(len(arrays[scan.init[0]]), len(arrays[scan.state[0]])):
        for op in (op for op in cell if isinstance(op, ComputeOp)):
            values = _Grid(op.axis[1:], arrays, {**sizes, op.axis[0]: step}).compute(op.body)
            for tensor, value in zip(op.outputs, values, strict=True):
                arrays[tensor][step] = value


def _has_many_temporaries(body: Sequence[Expr]) -> bool:
    """As dequantising has. Each is an array as large as the result."""
    steps = [node for node in nodes(*body) if node.is_data and not isinstance(node, Read)]
    return len(steps) > 3 and not any(isinstance(node, Reduce) for node in nodes(*body))


def _sum_products(left: np.ndarray, right: np.ndarray, kept: int, dtype: np.dtype[Any]) -> np.ndarray:
    """Over all but the first `kept` axes, in float64. The larger operand is widened in slabs that stay in the cache."""
    small, large = sorted((left, right), key=np.size)
    every = string.ascii_lowercase[: large.ndim]
    formula = f"{every},{every}->{every[:kept]}"
    if kept == 0:
        return np.einsum(formula, small, large, dtype=np.float64).astype(dtype)
    sums = np.empty(np.broadcast_shapes(small.shape, large.shape)[:kept], dtype)
    longest = int(np.argmax(large.shape[:kept]))
    length = sums.shape[longest]
    step = length if large.shape[longest] == 1 else max(length * _TERMS_IN_CACHE // large.size, 1)
    if small.shape[longest] == 1:
        small = small.astype(np.float64)
    for start in range(0, length, step):
        part = (*[slice(None)] * longest, slice(start, start + step))
        a, b = (np.asarray(x if x.shape[longest] == 1 else x[part], np.float64) for x in (small, large))
        sums[part] = np.einsum(formula, a, b, order="C")
    return sums


class _Grid:
    """All the points of an operation's axes at once."""

    def __init__(self, axes: Sequence[Axis], arrays: Mapping[Tensor, Any], sizes: Mapping[Var, int]) -> None:
        self.axes, self.arrays, self.sizes = axes, arrays, sizes
        self.shape = tuple(int(evaluate(as_index(axis.extent), sizes)) for axis in axes)
        self.points: dict[Var, Any] = dict(sizes)
        counts = [0] * len(axes) if 0 in self.shape else self.shape  # an empty tensor's other axes may be vast
        self.points.update(zip(axes, np.ix_(*map(np.arange, counts)), strict=True))
        self.analyzer = Analyzer()
        for axis, size in zip(axes, self.shape, strict=True):
            self.analyzer.bind(axis, size)

    def compute(self, body: Sequence[Expr]) -> list[np.ndarray]:
        if 0 in self.shape:
            is_vast = math.prod(filter(None, self.shape)) > _MOST_EMPTY
            shape = [min(size, 1) for size in self.shape] if is_vast else self.shape
            return [np.empty(shape, value.dtype.numpy) for value in body]
        if math.prod(self.shape) > _TERMS_AT_ONCE and _has_many_temporaries(body):
            return self._in_slabs(body)
        evaluator = Evaluator(self.points, self._read)
        return [np.broadcast_to(evaluator(value), self.shape) for value in body]

    def _in_slabs(self, body: Sequence[Expr]) -> list[np.ndarray]:
        results = [np.empty(self.shape, value.dtype.numpy) for value in body]
        longest = int(np.argmax(self.shape))
        axis, step = self.axes[longest], max(self.shape[longest] * _TERMS_AT_ONCE // math.prod(self.shape), 1)
        for start in range(0, self.shape[longest], step):
            slab, part = copy.copy(self), (*[slice(None)] * longest, slice(start, start + step))
            slab.shape, slab.points = results[0][part].shape, {**self.points, axis: self.points[axis][part]}
            for result, value in zip(results, map(Evaluator(slab.points, slab._read), body), strict=True):
                result[part] = value
        return results

    def _read(self, node: Expr, evaluator: Evaluator) -> Any:
        if isinstance(node, Reduce):
            contracted = self._contract(node, evaluator)
            return self._reduce(node, evaluator)[node.value_index] if contracted is None else contracted
        if not isinstance(node, Read):
            raise Error(f"{node} can't be evaluated without running a kernel")
        array = self.arrays[node.tensor]
        if evaluator.active is True and not isinstance(array, Deferred):
            view = self._view(array, node, evaluator)
            if view is None and not array.flags.c_contiguous and array.size <= math.prod(self.shape):
                view = self._view(np.ascontiguousarray(array), node, evaluator)  # a copy is cheaper than gathering
            if view is not None:
                return view
        return self.gather(node, evaluator)

    def gather(self, read: Any, evaluator: Evaluator) -> Any:
        array, indices = self.arrays[read.tensor], list(map(evaluator, read.operands))
        shape: Sequence[Any] = array.tensor.shape if isinstance(array, Deferred) else array.shape
        if evaluator.active is not True:
            if 0 in shape:
                return np.zeros((), read.dtype.numpy)
            indices = [np.clip(index, 0, size - 1) for index, size in zip(indices, shape, strict=True)]
        return array.at(indices, evaluator.active) if isinstance(array, Deferred) else array[tuple(indices)]

    def _view(self, array: np.ndarray, read: Read, evaluator: Evaluator) -> np.ndarray | None:
        """The read as a strided view, if it is one: weights are then reshaped and transposed with no copy."""
        if array.size < 1024:
            return None
        offset = self.analyzer.polynomial(Buffer("", "uint8", array.shape, array.strides).offset(read.operands))
        strided, start = offset.partition(lambda atoms, _: len(atoms) == 1 and atoms[0] in self.axes)
        if any(atom.is_data or not atom.free_vars.isdisjoint(self.axes) for atom in start.atoms()):
            return None
        origin = Evaluator({**evaluator.values, **{axis: self.points[axis].flat[0] for axis in self.axes}})
        first = array[(*(slice(int(origin(index)), None) for index in read.operands),)]
        strides = [strided.terms.get((axis,), 0) for axis in self.axes]
        shape = [size if stride else 1 for size, stride in zip(self.shape, strides, strict=True)]
        raw = first.view(f"V{array.itemsize}")  # as_strided doesn't know bfloat16
        return np.lib.stride_tricks.as_strided(raw, shape, strides, writeable=False).view(array.dtype)

    def _contract(self, node: Reduce, outer: Evaluator) -> np.ndarray | None:
        """A plain sum of products of two tensors, if that is what it is, with no temporary for each term."""
        source, everywhere = node.sources[0], outer.active is True and outer.values is self.points
        plain = node.reducer.op == "add" and node.condition is const(True) and node.dtype in (FLOAT32, FLOAT64)
        factors = [x for x in source.operands if isinstance(x, Read)] if isinstance(source, Binary) else []
        if not (everywhere and plain and len(factors) == 2 and source.detail == "mul"):
            return None
        axes = [*self.axes, *node.axes]
        whole = all(same_size(axis.begin, 0) and isinstance(axis.extent, int) and axis.extent for axis in node.axes)
        varying = all(not x.free_vars.isdisjoint(axes) for x in factors)
        if not (whole and varying and source.free_vars.issuperset(node.axes)) or len(axes) > 26:
            return None
        dense = {x.tensor: np.asarray(self.arrays[x.tensor], order="C") for x in factors}
        grid = _Grid(axes, {**self.arrays, **dense}, self.sizes)
        left, right = map(Evaluator(grid.points, grid._read), factors)
        return _sum_products(left, right, len(self.axes), node.dtype.numpy)

    def _reduce(self, node: Reduce, outer: Evaluator) -> list[Any]:
        reducer = node.reducer
        ranges = [(outer(begin), outer(begin) + outer(extent)) for begin, extent in node.ranges]
        uniform = bool(ranges) and not any(np.ndim(bound) for bounds in ranges for bound in bounds)
        if reducer.op and uniform and math.prod(self.shape) <= _FEW_RESULTS:
            return [self._reduce_in_bulk(node, outer, reducer.op, ranges)]
        running = [outer(identity) for identity in reducer.identity]
        if any(np.max(high) <= np.min(low) for low, high in ranges):
            return running
        is_float_sum = reducer.op == "add" and node.dtype is FLOAT32
        if is_float_sum:  # A running sum in float32 would stop growing.
            running = [np.asarray(running[0], np.float64)]
        for point in itertools.product(*(range(int(np.min(low)), int(np.max(high))) for low, high in ranges)):
            values = {**outer.values, **dict(zip(node.axes, point, strict=True))}
            active = outer.active
            for k, (low, high) in zip(point, ranges, strict=True):
                active = active & (low <= k) & (k < high)
            active = active & Evaluator(values, self._read, active)(node.condition)
            everywhere = bool(np.all(active))
            inner = Evaluator(values, self._read, everywhere or active)
            terms = list(map(inner, node.sources))
            pairs = dict(zip(reducer.left + reducer.right, running + terms, strict=True))
            combined = [running[0] + terms[0]] if is_float_sum else list(map(Evaluator(pairs), reducer.combined))
            running = (
                combined if everywhere else [np.where(active, *pair) for pair in zip(combined, running, strict=True)]
            )
        return [running[0].astype(np.float32)] if is_float_sum else running

    def _reduce_in_bulk(self, node: Reduce, outer: Evaluator, op: str, ranges: Sequence[tuple[Any, Any]]) -> Any:
        """Many terms at once, along a new first axis. One at a time, the norm of a weight would take minutes."""
        total = identity = outer(node.reducer.identity[0])
        counts = [max(int(high - low), 0) for low, high in ranges]
        around = np.broadcast_shapes(*map(np.shape, outer.values.values()))
        step = max(_TERMS_AT_ONCE // math.prod(around), 1)
        for start in range(0, math.prod(counts), step):
            positions = np.arange(start, min(start + step, math.prod(counts))).reshape(-1, *[1] * len(around))
            points = (low + positions // math.prod(counts[n + 1 :]) % counts[n] for n, (low, _) in enumerate(ranges))
            values = {**outer.values, **dict(zip(node.axes, points, strict=True))}
            active = outer.active & np.ones(positions.shape, bool)
            active = active & Evaluator(values, self._read, active)(node.condition)
            terms = np.where(active, Evaluator(values, self._read, active)(node.sources[0]), identity)
            while (half := len(terms) // 2) > 0:
                terms = np.concatenate([semantics.apply(op, terms[:half], terms[half : 2 * half]), terms[2 * half :]])
            total = semantics.apply(op, total, terms[0])
        return total
