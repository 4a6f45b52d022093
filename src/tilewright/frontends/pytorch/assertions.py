"""The checks that a program makes: `assert`, `torch._check`, and their kin."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx

from tilewright import ir, ops
from tilewright.frontends.pytorch.call import converted, converts, reshaped
from tilewright.frontends.pytorch.sizes import ARITHMETIC
from tilewright.graph import Value, effects
from tilewright.ir.shapes import product

aten = torch.ops.aten
_CONDITIONS = (aten._assert_async.default, aten._assert_async.msg, aten._assert_scalar.default)
_RANGES = (aten.sym_constrain_range.default, aten.sym_constrain_range_for_size.default)
ASSERTIONS = (*_CONDITIONS, *_RANGES)
ON_NUMBERS = (aten._assert_scalar.default, *_RANGES)
FLOW = (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop)

# PyTorch takes the one without a message for dead code, and would drop it before we see the graph.
fx.node.has_side_effect(aten._assert_async.default)


@converts("aten._is_all_true")
def _is_all_true(x: Value) -> Value:
    return ops.reduce_min(x)


@contextlib.contextmanager
def keeping_flow() -> Iterator[None]:
    """PyTorch would drop a branch or a loop whose results aren't used, and the checks within it."""
    impure = fx.node._side_effectful_functions
    added = set(FLOW) - impure
    impure.update(added)
    try:
        yield
    finally:
        impure.difference_update(added)


def assertions_in(graph: fx.Graph) -> list[fx.Node]:
    """With its branches and loops, which may hold more."""
    return [node for target in (*ASSERTIONS, *FLOW) for node in graph.find_nodes(op="call_function", target=target)]


def is_inferred(check: Value) -> bool:
    """Whether it is one that PyTorch has worded. Those come first in its graph, and repeat the user's own."""
    assert check.node is not None
    message = check.node.attrs.get("message") or check.node.attrs["requires"][0].message
    return message.startswith("Runtime assertion failed")


def checks_of(node: fx.Node, values: Mapping[fx.Node, Any]) -> Iterator[Value]:
    subject = _actual(node.args[0], values)
    if node.target in _CONDITIONS:
        message = str(node.args[1]) if len(node.args) > 1 else "an assertion has failed"
        yield from effects.check(_truth(subject), message)
        return
    least = node.kwargs.get("min", 0 if node.target is aten.sym_constrain_range_for_size.default else None)
    for name, relation, bound in (("least", "ge", least), ("most", "le", node.kwargs.get("max"))):
        if bound is not None:
            holds = ARITHMETIC[relation](subject, bound)
            yield from effects.check(_truth(holds), f"a number must be at {name} {bound}, but is not")


def _truth(thing: Any) -> Value | ir.Expr | bool:
    if isinstance(thing, Value):
        return converted(thing, "bool")
    return ir.cast(thing, "bool") if isinstance(thing, ir.Expr) else bool(thing)


def _actual(node: Any, values: Mapping[fx.Node, Any]) -> Any:
    """A number by the operations that give it. PyTorch's formula for it won't do, as that assumes the assertions."""
    if not isinstance(node, fx.Node):
        return node
    if node.target is aten._local_scalar_dense.default:  # as a tensor, so that nothing has to wait to read it
        x = reshaped(_actual(node.args[0], values), ())
        return ops.cast(x, dtype="float64" if x.dtype.is_float else "bool" if x.dtype.is_bool else "int64")
    if node.target is aten.sym_size.int:
        return _actual(node.args[0], values).shape[node.args[1]]
    if node.target is aten.sym_numel.default:
        return product(_actual(node.args[0], values).shape)
    name = getattr(node.target, "__name__", "")
    if name in ARITHMETIC and not isinstance(node.meta.get("val"), torch.Tensor):
        return ARITHMETIC[name](*(_actual(x, values) for x in node.args))
    return values[node]
