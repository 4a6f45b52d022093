"""Gradients of symbols. One node stands for them all, and becomes the gradient of the graph that the symbols make."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nnvm import symbol
from nnvm._nodes import VARIABLE, Node, Output, in_order
from nnvm.symbol import Group, Symbol
from tvm.error import InvalidValue

Symbols = Symbol | Sequence[Symbol]


def _outputs(symbols: Symbols) -> tuple[Output, ...]:
    return (symbols if isinstance(symbols, Symbol) else Group(symbols)).outputs


def gradients(ys: Symbols, xs: Symbols, grad_ys: Symbols | None = None) -> list[Symbol]:
    """For each of `xs`, the gradient of the sum of all `ys`, weighted by `grad_ys` or else by ones."""
    results, sources = _outputs(ys), _outputs(xs)
    heads = _outputs([symbol.ones_like(Symbol([y])) for y in results] if grad_ys is None else grad_ys)
    if len(heads) != len(results) or not (results and sources):
        raise InvalidValue(f"gradients need some ys and xs, and one of grad_ys for each of the {len(results)} ys")
    results, sources = _set_apart(results, sources)
    inputs = (Symbol([output]) for output in (*results, *heads, *sources))
    return list(symbol._gradient(*inputs, num_ys=len(results), num_xs=len(sources)))


def _set_apart(ys: Sequence[Output], xs: Sequence[Output]) -> tuple[tuple[Output, ...], tuple[Output, ...]]:
    """With a copy after each x that is no variable. Its operator may give back its own input, as a dropout does."""
    new: dict[Output, Output] = {}
    for node in in_order([*ys, *xs]):
        inputs = tuple(new.get(x, x) for x in node.inputs)
        made = node if inputs == node.inputs else replace(node, inputs=inputs)
        for number in range(node.output_count):
            old, output = Output(node, number), Output(made, number)
            is_copied = old in xs and node.op != VARIABLE
            new[old] = Output(Node("copy", f"{old.name}_copy", {}, (output,))) if is_copied else output
    return tuple(new[y] for y in ys), tuple(new[x] for x in xs)
