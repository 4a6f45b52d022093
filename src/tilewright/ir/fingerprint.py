"""A digest of a function's structure, blind to names."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Expr, Intrinsic, Var
from tilewright.ir.stmt import Function, Stmt


def fingerprint(function: Function) -> str:
    numbers: dict[Expr | Buffer, str] = {}
    definitions: list[str] = []

    def join(things: Iterable[Any]) -> str:
        return f"({','.join(map(describe, things))})"

    def describe(thing: Any) -> str:
        if isinstance(thing, Expr | Buffer):
            if thing not in numbers:
                definitions.append(define(thing))
                numbers[thing] = f"#{len(numbers)}"
            return numbers[thing]
        if isinstance(thing, Stmt):
            return type(thing).__name__ + join(vars(thing).values())
        if isinstance(thing, Intrinsic):
            return type(thing).__name__ + join(value for value in vars(thing).values() if not callable(value))
        return join(thing) if isinstance(thing, tuple | list) else repr(thing)

    def define(thing: Expr | Buffer) -> str:
        if isinstance(thing, Buffer):
            return "Buffer" + join((thing.dtype, thing.shape, thing.strides, thing.scope))
        if isinstance(thing, Var):
            return "Var" + join((thing.dtype, thing.is_size, thing.is_data))
        return type(thing).__name__ + join((thing.dtype, thing.detail, *thing.operands))

    outline = join((function.params, function.body, function.attributes, function.result))
    return hashlib.sha256("\n".join([*definitions, outline]).encode()).hexdigest()
