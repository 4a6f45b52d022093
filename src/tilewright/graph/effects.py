"""What a graph does besides computing its outputs from its inputs: it checks conditions, and draws random numbers.

An importer ties a check to values with `checked` or `after`, and gives each random operator a `RandomKey`. Just before
a graph is compiled, `expose_effects` makes those into outputs and an input, so no pass needs to know of them.
"""

from __future__ import annotations

import hashlib
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright import ops
from tilewright.graph.constants import scalar_value
from tilewright.graph.dependence import everything, in_order
from tilewright.graph.nodes import Graph, Node, Value, apply, constant, graph_input
from tilewright.graph.passes.matching import New
from tilewright.graph.statements import Opaque
from tilewright.ir import Const, Expr, simplify
from tilewright.ops import assertions
from tilewright.runtime.keys import FRESH, KEYS_DTYPE, KEYS_SHAPE, REPEATABLE, keys_of_run
from tilewright.te.tensor import Requirement


def check(holds: Value | Expr | bool, message: str) -> list[Value]:
    """What `after` takes, for a tensor that must be true throughout or a condition on sizes; none if it surely holds.

    One that surely fails does so only when it is reached, since it may lie in a branch that is never taken.
    """
    holds = simplify(holds) if isinstance(holds, Expr) else holds
    if isinstance(holds, Expr) and not isinstance(holds, Const):
        return [apply(ops.provided, constant(True), requires=(Requirement(holds, message),))]
    if not isinstance(holds, Value):
        holds = constant(bool(holds.value if isinstance(holds, Const) else holds))
    everywhere = ops.reduce_min(holds) if holds.ndim else holds
    return [] if scalar_value(everywhere) else [assertions.assertion(everywhere, message=message)]


def after(x: Value, checks: Sequence[Value]) -> Value:
    return assertions.after(*checks, x) if checks else x


def checked(x: Value, holds: Value | Expr | bool, message: str) -> Value:
    """`x`, but a run that needs any of it raises an error with this message unless all of `holds` is true."""
    return after(x, check(holds, message))


def checks_behind(values: Iterable[Value], given: Container[Value]) -> list[Value]:
    """The checks that the values need, back to those that are given. Those within regions stay there."""
    items = in_order(values, given)
    return [x for item in items if isinstance(item, Node) and item.op is assertions.after for x in item.operands[:-1]]


def unreached_checks(results: Sequence[Value], needed: Sequence[Value]) -> list[Value]:
    """What `after` takes, so that the statements behind `results` run for the checks in their regions.

    Those that run anyway are left out, since to wait for one takes another piece.
    """
    if not results:
        return []
    reached = set(in_order(needed))
    return [y for y in results if isinstance(y, Opaque) and y.statement and y.statement not in reached]


class RandomKey(Value):
    """Other words at each run and each turn of a loop. Like an input, it is never folded, and no two are equal.

    With a seed, they depend only on that, on the key's place in the model, and on how often the model has run.
    """

    __slots__ = ("seed",)

    def __init__(self, seed: int | None = None) -> None:
        super().__init__(KEYS_DTYPE, KEYS_SHAPE[1:])
        self.seed = seed


def random_keys(graph: Graph) -> list[RandomKey]:
    return [value for value in graph.users if isinstance(value, RandomKey)]


def draws(graph: Graph) -> bool:
    """Whether it has random operators, within regions too."""
    nodes = (item for item in everything(graph.outputs) if isinstance(item, Node))
    return any(isinstance(x, RandomKey) for node in nodes for x in node.operands)


@dataclass(frozen=True)
class Effects:
    """What a graph has for the runtime's eyes only."""

    assertions: int
    """So many of its first outputs."""
    draws: bool
    """Whether its last input is the keys of `runtime/keys.py`."""


def expose_effects(graph: Graph) -> tuple[Graph, Effects]:
    """Assertions come before the outputs, so that they run before what relies on them, and are the first to fail."""
    words = graph_input("random keys", KEYS_DTYPE, KEYS_SHAPE)
    keys: dict[Value, Value] = {key: _own_key(words, key.seed, n) for n, key in enumerate(random_keys(graph))}
    asserted = [("assertion", node.output) for node in graph.nodes if node.op is assertions.assertion]

    def rule(node: Node, new: New) -> Value | Sequence[Value] | None:
        if node.op is assertions.after:
            return new(node.operands[-1])
        if keys.keys().isdisjoint(node.operands):
            return None
        return Node(node.op, [x and keys.get(x, new(x)) for x in node.inputs], node.attrs).outputs

    inputs = [*graph.inputs, words] if keys else graph.inputs
    outputs = [*asserted, *zip(graph.output_names, graph.outputs, strict=True)]
    return Graph(inputs, outputs, graph.requires).rewrite(rule), Effects(len(asserted), bool(keys))


def keys_of_first_run(graph: Graph) -> dict[Value, Value]:
    """As constants, for those keys that have a seed."""
    words = constant(np.array(keys_of_run(0, entropy=0), "<u8").view(KEYS_DTYPE).reshape(KEYS_SHAPE))
    return {key: _own_key(words, key.seed, n) for n, key in enumerate(random_keys(graph)) if key.seed is not None}


def _own_key(words: Value, seed: int | None, place: int) -> Value:
    """The run's key plus the node's own number, which is a tensor so that like nodes share a kernel."""
    own = hashlib.blake2b(f"{seed} {place}".encode(), digest_size=8).digest()
    row = ops.strided_view(words, axis=0, start=FRESH if seed is None else REPEATABLE, size=1)
    return ops.add(ops.reshape(row, shape=KEYS_SHAPE[1:]), constant(np.frombuffer(own, "<u4")))
