"""Relay's text form."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from tilewright.graph.constants import constant_array
from tvm.relay._operator import Argument, Op
from tvm.relay.expr import (
    Call,
    Constant,
    Expr,
    Function,
    GlobalVar,
    If,
    Let,
    Tuple,
    TupleGetItem,
    Var,
    free_vars,
)

_SUFFIXES = {"float32": "f", "float64": "f64", "float16": "f16", "int32": "", "int64": "i64", "bool": ""}


def format_expr(expr: Expr) -> str:
    printer = _Printer()
    declarations = [f"free_var {printer.declaration(var)};" for var in free_vars(expr)]
    return "\n".join([*declarations, *printer.block(expr)])


def format_definition(name: str, function: Function) -> str:
    return "\n".join(_Printer().function(function, f"def @{name}"))


def format_attribute(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(format_attribute, value))}]"
    if isinstance(value, str):
        return json.dumps(value)
    return f"{str(value).removesuffix('.0')}f" if isinstance(value, float) else str(value)


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Expr, str] = {}
        self._uses: Counter[str] = Counter()

    def _numbered(self, stem: str) -> int:
        self._uses[stem] += 1
        return self._uses[stem] - 1

    def declaration(self, var: Var) -> str:
        return self._name(var) + (f": {var.type_annotation}" if var.type_annotation else "")

    def _name(self, expr: Expr) -> str:
        if expr not in self._names:
            self._names[expr] = self._new_name(expr)
        return self._names[expr]

    def _new_name(self, expr: Expr) -> str:
        match expr:
            case Op():
                return expr.name
            case GlobalVar():
                return f"@{expr.name_hint}"
            case Var():
                stem = expr.name_hint if expr.name_hint[:1].isalpha() else f"v{expr.name_hint}"
                return f"%{stem}{self._numbered(stem) or ''}"
            case Constant() if not expr.value.shape and expr.value.dtype in _SUFFIXES:
                number = constant_array(expr.value)[()]
                return f"{f'{number:g}' if isinstance(number, np.floating) else number}{_SUFFIXES[expr.value.dtype]}"
            case Constant():
                return f"meta[relay.Constant][{self._numbered('%constant')}]"
        return f"%{self._numbered('%')}"

    def block(self, expr: Expr) -> Iterator[str]:
        """A line for each part that has not been printed, and last the expression itself."""
        stack: list[tuple[Any, str]] = [(expr, "enter")]
        while stack:
            part, step = stack.pop()
            if step == "bind":
                yield f"let {self.declaration(part.var)} = {self._name(part.value)};"
            elif step == "leave" and isinstance(part, Let) and part is not expr:
                self._names[part] = self._name(part.body)
            elif step == "leave":
                lines = list(self._lines(part))
                if part is not expr:
                    lines[0] = f"{self._name(part)} = {lines[0]}"
                    lines[-1] += ";"
                yield from lines
            elif part is expr or (part.children and part not in self._names):
                stack.append((part, "leave"))
                if isinstance(part, Let):
                    stack += [(part.body, "enter"), (part, "bind"), (part.value, "enter")]
                elif not isinstance(part, Function):
                    operands = [part.cond] if isinstance(part, If) else part.children
                    stack += [(operand, "enter") for operand in reversed(operands)]

    def _indented(self, expr: Expr) -> Iterator[str]:
        outer = set(self._names)
        lines = [self._name(expr)] if expr in outer else list(self.block(expr))
        self._names = {part: name for part, name in self._names.items() if part in outer or not part.children}
        return (f"  {line}" for line in lines)

    def function(self, function: Function, head: str = "fn ") -> Iterator[str]:
        attrs = [f"{name}={format_attribute(value)}" for name, value in function.attrs.items()]
        result = f" -> {function.ret_type}" if function.ret_type else ""
        yield f"{head}({', '.join([*map(self.declaration, function.params), *attrs])}){result} {{"
        yield from self._indented(function.body)
        yield "}"

    def _lines(self, expr: Expr) -> Iterator[str]:
        kind = f" /* ty={expr._checked_type_} */" if expr._checked_type_ else ""
        match expr:
            case Function():
                yield from self.function(expr)
            case If():
                yield f"if ({self._name(expr.cond)}) {{"
                yield from self._indented(expr.true_branch)
                yield "} else {"
                yield from self._indented(expr.false_branch)
                yield "}"
            case Call():
                attrs = [
                    f"{name}={format_attribute(x)}"
                    for name, x in expr.attrs.given.items()
                    if not isinstance(x, Argument)
                ]
                yield f"{self._name(expr.op)}({', '.join([*map(self._name, expr.args), *attrs])}){kind}"
            case Tuple():
                yield f"({', '.join(map(self._name, expr.fields))}{',' * (len(expr.fields) == 1)}){kind}"
            case TupleGetItem():
                yield f"{self._name(expr.tuple_value)}.{expr.index}{kind}"
            case _:
                yield self._name(expr.body if isinstance(expr, Let) else expr) + kind
