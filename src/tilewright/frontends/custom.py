"""Operators that a user defines with `tw.te`. Each stage of a definition becomes a node."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewright.environment import Definition
from tilewright.errors import Error
from tilewright.graph import Value
from tilewright.graph.formulas import Formula
from tilewright.ir import Analyzer, Dim, Expr
from tilewright.ir.intrinsics import checked_index
from tilewright.ir.shapes import size_vars
from tilewright.ir.traverse import nodes, rewriter
from tilewright.te.tensor import Axis, ComputeOp, Read, Tensor, operations, placeholder


def apply_definition(define: Definition, arguments: Sequence[object], attributes: Mapping[str, object]) -> list[Value]:
    """`define` is given a placeholder for each value, within lists too, and everything else as it is."""
    values: dict[Tensor, Value] = {}
    sizes: list[Dim] = []

    def given(argument: object) -> object:
        if isinstance(argument, list | tuple):
            return list(map(given, argument))
        if isinstance(argument, Expr):
            sizes.append(argument)
        if not isinstance(argument, Value):
            return argument
        tensor = placeholder(argument.shape, argument.dtype, f"x{len(values)}")
        values[tensor] = argument
        sizes.extend(argument.shape)
        return tensor

    try:
        result = define(*map(given, arguments), **{name: given(each) for name, each in attributes.items()})
    except Exception as error:
        raise Error(f"its definition raised {type(error).__name__}: {error}") from error
    returned = list(result) if isinstance(result, list | tuple) else [result]
    results = [each for each in returned if isinstance(each, Tensor)]
    if not results or len(results) < len(returned):
        raise Error(f"its definition must give a tensor of tw.te, or several, not {result!r}")

    for op in operations(results):
        if op.outputs[0] in values:
            continue
        if not isinstance(op, ComputeOp):
            raise Error(f"its definition may use only its arguments and te.compute, but '{op.name}' is neither")
        formula = Formula(_with_checked_reads(op))
        if strangers := set(formula.symbols) - set(size_vars(sizes)):
            raise Error(f"its definition uses the variable '{min(x.name for x in strangers)}', which has no value")
        values.update(zip(op.outputs, formula(*(values[x] for x in formula.operands)), strict=True))
    return [values[each] for each in results]


def _with_checked_reads(op: ComputeOp) -> ComputeOp:
    """An index that may be out of range is checked when the model runs."""
    ranges = Analyzer()
    for axis in dict.fromkeys([*op.axis, *(node for node in nodes(*op.body) if isinstance(node, Axis))]):
        ranges.bind(axis, axis.extent, axis.begin)

    def checked(index: Expr, size: Dim) -> Expr:
        return index if ranges.prove((index >= 0) & (index < size)) else checked_index(index, size)

    def rule(node: Expr) -> Expr:
        return node.tensor[tuple(map(checked, node.operands, node.tensor.shape))] if isinstance(node, Read) else node

    return ComputeOp(op.name, op.axis, list(map(rewriter(rule), op.body)), op.requires)
