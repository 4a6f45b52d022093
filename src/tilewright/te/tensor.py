"""Tensors, and the operations that define them element by element."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from tilewright.dtype import FLOAT32, INT32, INT64, DType, as_dtype
from tilewright.errors import Error
from tilewright.ir import Dim, Expr, ExprLike, Var, as_dim, as_expr, as_index, cast
from tilewright.ir.printer import Printer
from tilewright.ir.shapes import Shape, format_shape


class Axis(Var):
    """A variable that runs over [begin, begin + extent)."""

    __slots__ = ("begin", "extent", "is_reduction")

    def __init__(
        self, name: str, extent: ExprLike, begin: ExprLike = 0, *, is_reduction: bool = False, dtype: Any = INT64
    ) -> None:
        self.begin, self.extent, self.is_reduction = as_dim(begin), as_dim(extent), is_reduction
        super().__init__(name, dtype, is_size=isinstance(self.begin, int) and self.begin >= 0)


@dataclass(frozen=True, eq=False)
class Requirement:
    """A condition on symbolic sizes that can only be checked when they are known."""

    condition: Expr
    message: str


class Operation:
    """Whatever produces tensors."""

    name: str
    outputs: tuple[Tensor, ...]
    requires: tuple[Requirement, ...] = ()
    tag: str = ""
    attrs: Mapping[str, Any] = MappingProxyType({})

    @property
    def input_tensors(self) -> list[Tensor]:
        return []

    def output(self, index: int) -> Tensor:
        return self.outputs[index]


class Tensor:
    def __init__(self, op: Operation, shape: Iterable[ExprLike], dtype: Any, value_index: int = 0) -> None:
        self.op, self.dtype, self.value_index = op, as_dtype(dtype), value_index
        self.shape: Shape = tuple(map(as_dim, shape))
        if any(isinstance(size, int) and size < 0 for size in self.shape):
            raise Error(f"the shape {format_shape(self.shape)} has a negative size")
        for size in self.shape:
            # A user's variable becomes a size by this use. A graph's symbols say for themselves whether they are.
            if isinstance(size, Var) and type(size) in (Var, Axis):
                size.is_size = True

    @property
    def name(self) -> str:
        return self.op.name if len(self.op.outputs) == 1 else f"{self.op.name}.v{self.value_index}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, indices: Any) -> Expr:
        indices = indices if isinstance(indices, tuple | list) else (indices,)
        if len(indices) != self.ndim:
            raise Error(f"tensor '{self.name}' has {self.ndim} axes, but got {len(indices)} indices")
        return Read.intern(self.dtype, tuple(map(as_index, indices)), self, is_data=True)

    __iter__ = None  # or Python would iterate by indexing, without end

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {format_shape(self.shape)}, {self.dtype})"


class Read(Expr):
    """An element of a tensor. The operands are its indices."""

    __slots__ = ()

    @property
    def tensor(self) -> Tensor:
        return self.detail

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return self.tensor[tuple(operands)]

    def format(self, printer: Printer) -> str:
        return f"{self.tensor.name}[{', '.join(map(printer.expr, self.operands))}]"


class PlaceholderOp(Operation):
    def __init__(self, name: str, shape: Iterable[ExprLike], dtype: Any) -> None:
        self.name = name
        self.outputs = (Tensor(self, shape, dtype),)


class ComputeOp(Operation):
    """Tensors whose elements at `axis` are `body`: one expression for each."""

    def __init__(
        self, name: str, axis: Sequence[Axis], body: Sequence[Expr], requires: Iterable[Requirement] = ()
    ) -> None:
        self.name, self.axis, self.body, self.requires = name, tuple(axis), tuple(body), tuple(requires)
        shape = [axis.extent for axis in self.axis]
        self.outputs = tuple(Tensor(self, shape, value.dtype, index) for index, value in enumerate(self.body))

    @property
    def input_tensors(self) -> list[Tensor]:
        return tensors_read(*self.body)

    @property
    def reduce_axis(self) -> tuple[Axis, ...]:
        """The reduction axes that a schedule can transform."""
        from tilewright.te.reduction import principal_reduction

        reduction = principal_reduction(self.body)
        return () if reduction is None else reduction.axes


def tensors_read(*values: Expr) -> list[Tensor]:
    """From left to right, but an index before the tensor that it picks from, and a reduction's condition last."""
    from tilewright.te.reduction import Reduce

    found: dict[Tensor, None] = {}
    seen: set[int] = set()
    stack: list[Expr | Tensor] = list(reversed(values))
    while stack:
        node = stack.pop()
        if isinstance(node, Tensor):
            found[node] = None
        elif node.is_data and id(node) not in seen:
            seen.add(id(node))
            if isinstance(node, Read):
                stack.append(node.tensor)
            operands = (*node.operands[1:], node.condition) if isinstance(node, Reduce) else node.written_operands
            stack.extend(reversed(operands))
    return list(found)


def var(name: str = "n", dtype: Any = INT32) -> Var:
    """A size that is bound when a kernel is called, or a scalar argument."""
    return Var(name, dtype)


def size_var(name: str = "n", dtype: Any = INT32) -> Var:
    """A `var` that is never negative."""
    return Var(name, dtype, is_size=True)


def placeholder(shape: Iterable[ExprLike], dtype: Any = FLOAT32, name: str = "placeholder") -> Tensor:
    return PlaceholderOp(name, shape, dtype).outputs[0]


def compute(
    shape: Sequence[Dim], element: Callable[..., Any], name: str = "compute", requires: Iterable[Requirement] = ()
) -> Any:
    """The tensor whose element at (i, j, ...) is `element(i, j, ...)`; a tuple of them if that gives several values."""
    if not isinstance(shape, Sized):
        raise Error(f"the shape of '{name}' must be a sequence of sizes, not {shape!r}")
    if len(axis_names(element)) - len(getattr(element, "__defaults__", None) or ()) > len(shape):
        raise Error(f"'{name}' has {len(shape)} axes, but its function takes {', '.join(axis_names(element))}")

    def elements(*indices: Axis) -> Sequence[ExprLike]:
        values = element(*indices)
        return values if isinstance(values, tuple | list) else (values,)

    outputs = compute_many(shape, elements, name, requires, axis_names(element))
    return outputs[0] if len(outputs) == 1 else outputs


def compute_many(
    shape: Sequence[Dim],
    elements: Callable[..., Sequence[ExprLike]],
    name: str = "compute",
    requires: Iterable[Requirement] = (),
    names: Sequence[str] = (),
    index_dtype: DType = INT64,
) -> tuple[Tensor, ...]:
    """Several tensors of one shape that are computed together, such as a maximum and its position."""
    names = names if len(names) == len(shape) else [f"i{n}" for n in range(len(shape))]
    axes = [Axis(axis_name, size, dtype=index_dtype) for axis_name, size in zip(names, shape, strict=True)]
    return ComputeOp(name, axes, [as_expr(value) for value in elements(*axes)], requires).outputs


def axis_names(function: Callable[..., Any]) -> Sequence[str]:
    """The names of a function's positional parameters."""
    code = function.__code__ if inspect.isfunction(function) else None
    return code.co_varnames[: code.co_argcount] if code else ()


def operations(outputs: Iterable[Tensor]) -> list[Operation]:
    """Every operation that the outputs need, producers first."""
    order: dict[Operation, None] = {}
    stack = [(tensor.op, False) for tensor in reversed(list(outputs))]
    while stack:
        op, inputs_done = stack.pop()
        if inputs_done:
            order[op] = None
        elif op not in order:
            stack.append((op, True))
            stack.extend((tensor.op, False) for tensor in reversed(op.input_tensors))
    return list(order)


def scalar(value: ExprLike, dtype: Any) -> Tensor:
    """A tensor with no axes."""
    return compute((), lambda: cast(value, dtype), "scalar")
