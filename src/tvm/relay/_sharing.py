"""Where a shared expression is computed. As in TVM, that is the innermost scope around all its uses."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from tvm.relay.expr import Expr, Function, If, post_order

_Path: TypeAlias = tuple[tuple[If, bool], ...]
"""The branches that lead to a scope, outermost first."""


def computed_before(body: Expr) -> Mapping[If, Sequence[Expr]]:
    """For each `If` in a function's body, what one of its branches uses but doesn't have to itself."""
    paths: dict[Expr, _Path] = {body: ()}
    uses: list[tuple[Expr, _Path]] = []
    for user in reversed(post_order(body)):
        if user not in paths:  # it belongs to an inner function
            continue
        for part, path in _parts(user, paths[user]):
            paths[part] = _common(paths.get(part, path), path)
            uses.append((part, path))
    shared = defaultdict(list)
    for part, path in uses:
        if len(paths[part]) < len(path):
            outermost, _ = path[len(paths[part])]
            shared[outermost].append(part)
    return shared


def _parts(expr: Expr, path: _Path) -> Iterator[tuple[Expr, _Path]]:
    if isinstance(expr, If):
        yield expr.cond, path
        yield expr.true_branch, (*path, (expr, True))
        yield expr.false_branch, (*path, (expr, False))
    elif not isinstance(expr, Function):
        yield from ((child, path) for child in expr.children)


def _common(a: _Path, b: _Path) -> _Path:
    return tuple(step for step, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False)))
