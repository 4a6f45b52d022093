"""Integer expressions as the sizes that the runtime evaluates."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.errors import Error
from tilewright.ir.expr import Binary, Cast, Const, Dim, Select, Var
from tilewright.ir.stmt import Function
from tilewright.runtime.sizes import OPERATORS, Size


def to_size(dim: Dim, symbols: Mapping[Var, str]) -> Size:
    if isinstance(dim, int | Const):
        return int(dim)
    if isinstance(dim, Var) and dim in symbols:
        return symbols[dim]
    if isinstance(dim, Cast) and not dim.value.dtype.is_float:
        value = to_size(dim.value, symbols)
        return ("ne", value, 0) if dim.dtype.is_bool else value
    op = "select" if isinstance(dim, Select) else dim.op if isinstance(dim, Binary) else None
    if op not in OPERATORS or dim.operands[-1].dtype.is_float:
        raise Error(f"the size {dim} can't be computed from the shapes of the inputs")
    return (op, *(to_size(operand, symbols) for operand in dim.operands))


def kernel_size(dim: Dim, function: Function) -> Size:
    """A size in terms of the kernel's arguments, as `Kernel` holds it."""
    return to_size(dim, {param: str(n) for n, param in enumerate(function.params) if isinstance(param, Var)})
