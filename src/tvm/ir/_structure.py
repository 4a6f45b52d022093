"""A node's structure as a stream of tokens. Equality compares two such streams, and hashing digests one."""

from __future__ import annotations

import hashlib
import itertools
import numbers
from collections.abc import Hashable, Iterator, Mapping
from typing import TypeAlias

import numpy as np

from tilewright import ir
from tilewright.dtype import DType
from tilewright.graph import Value
from tilewright.graph.constants import constant_array
from tilewright.ir import Expr
from tvm._views import View, plain
from tvm.ir._node import Identity, Node
from tvm.runtime.ndarray import NDArray

Path: TypeAlias = "tuple[Path, str] | None"


def tokens(root: object, map_free_vars: bool) -> Iterator[tuple[Path, Hashable]]:
    numbered: dict[int, int] = {}
    digests: dict[Value, Hashable] = {}
    stack: list[tuple[Path, object, bool]] = [(None, root, False)]
    while stack:
        path, item, is_bound_here = stack.pop()
        parts: list[tuple[str, object, bool]] = []
        token: Hashable
        if isinstance(item, Node) and id(item) in numbered:
            token = ("again", numbered[id(item)])
        elif isinstance(item, Node) and item._identity is Identity.VARIABLE and not (is_bound_here or map_free_vars):
            token = ("free", id(item))
        elif isinstance(item, Node):
            token = next(kind.__name__ for kind in type(item).__mro__ if "_fields" in vars(kind))
            parts = [(f".{name}", part, name in item._binds) for name, part in item._compared()]
            if item._identity is not Identity.NONE and any(part != [] for _, part, _ in parts):
                numbered[id(item)] = len(numbered)
        elif isinstance(item, Mapping):
            keys = sorted(item, key=str)
            token, parts = ("map", *map(str, keys)), [(f"[{key!r}]", item[key], False) for key in keys]
        elif isinstance(item, list | tuple):
            token, parts = ("list", len(item)), [(f"[{n}]", part, is_bound_here) for n, part in enumerate(item)]
        elif isinstance(item, Value):
            token = digests[item] = digests.get(item) or _digest(constant_array(item))
        else:
            token = _leaf(item, numbered if map_free_vars else None)
        yield path, token
        stack += [((path, step), part, binds) for step, part, binds in reversed(parts)]


def _digest(array: np.ndarray) -> Hashable:
    return str(array.dtype), array.shape, hashlib.blake2b(array.tobytes()).digest()


def _leaf(item: object, numbered: dict[int, int] | None) -> Hashable:
    if isinstance(item, NDArray | np.ndarray):
        return _digest(item.numpy() if isinstance(item, NDArray) else item)
    item = plain(item) if isinstance(item, View | Expr | np.generic) else item
    if isinstance(item, numbers.Integral) or (isinstance(item, float) and item.is_integer()):
        return int(item)
    if isinstance(item, Expr):
        return _formula(item, numbered)
    return str(item) if isinstance(item, str | DType) else repr(item)


def _formula(expr: Expr, numbered: dict[int, int] | None) -> Hashable:
    variables = sorted(expr.free_vars, key=lambda var: str(expr).find(var.name))
    if numbered is None:
        return str(expr), str(expr.dtype), *map(id, variables)
    renamed = {var: ir.Var(f"v{numbered.setdefault(id(var), len(numbered))}", var.dtype) for var in variables}
    return str(ir.substitute(expr, renamed)), str(expr.dtype)


def first_difference(lhs: object, rhs: object, map_free_vars: bool) -> str | None:
    """The path to it, such as `<root>.body.args[0]`."""
    pairs = itertools.zip_longest(tokens(lhs, map_free_vars), tokens(rhs, map_free_vars), fillvalue=(None, ()))
    for (path, first), (_, second) in pairs:
        if first != second:
            steps = []
            while path is not None:
                path, step = path
                steps.append(step)
            return "<root>" + "".join(reversed(steps))
    return None


def digest(node: object, map_free_vars: bool) -> int:
    state = hashlib.blake2b(digest_size=8)
    for _, token in tokens(node, map_free_vars):
        state.update(f"{token!r};".encode())
    return int.from_bytes(state.digest(), "little", signed=True)
