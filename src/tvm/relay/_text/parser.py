"""Reads Relay's text."""

from __future__ import annotations

import contextlib
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tilewright.dtype import as_dtype
from tvm.error import TVMError
from tvm.relay import _native, _operator, ty
from tvm.relay._text.attributes import call_of
from tvm.relay._text.literals import NUMBER, Literals
from tvm.relay._text.metadata import Unread
from tvm.relay._text.scanner import NAME, STRING
from tvm.relay.expr import (
    Attrs,
    Call,
    Constant,
    Expr,
    Function,
    GlobalVar,
    If,
    Let,
    RefCreate,
    RefRead,
    RefWrite,
    Tuple,
    TupleGetItem,
    Var,
)

_INFIX = {
    **{"==": (0, "equal"), "!=": (0, "not_equal")},
    **{"<=": (1, "less_equal"), ">=": (1, "greater_equal"), "<": (1, "less"), ">": (1, "greater")},
    **{"+": (2, "add"), "-": (2, "subtract"), "*": (3, "multiply"), "/": (3, "divide")},
}
"""How tightly each binds, and its operator."""
_ANY_INFIX = "|".join(map(re.escape, _INFIX))
_ATTRIBUTE = rf"(?:{NAME}|{STRING})\s*=(?!=)"
_REFERENCES: dict[str, type[Expr]] = {"ref": RefCreate, "ref_read": RefRead, "ref_write": RefWrite}
_LONGEST_NAME_TRIED = 1024


class Parser(Literals):
    def __init__(self, text: str, source_name: str, tables: Mapping[str, Sequence[object]]) -> None:
        super().__init__(text, source_name, tables)
        self._variables: ChainMap[str, Var] = ChainMap()
        self._temporaries: dict[str, Expr] = {}
        """They only say what is shared, so no scope ends them."""
        if (version := self.match(r'#\[\s*version\s*=\s*"([^"\n]{0,20})"\s*\]')) and version[1] != "0.0.5":
            raise self.error(f"the text has version {version[1]}, and this release reads 0.0.5", version.start(1))

    def definitions(self) -> dict[str, Function]:
        functions = {}
        while self.peek(r"def\b|type\b|extern\b"):
            start = self.position
            self._refuse_data_types()
            self.expect("def")
            self.expect("@")
            if (name := self.name()) in functions:
                raise self.error(f"@{name} is defined twice", start)
            functions[name] = self._function(start)
        return functions

    def _refuse_data_types(self) -> None:
        if self.peek(r"(type|extern|match)\b(?![.(])|match\??\s*\("):
            raise self.error("algebraic data types are left out; use tuples, and tensors with ? for a length")

    def end(self) -> None:
        if self.position < len(self.text):
            raise self.unexpected("the end of the text")

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        outer, self._variables = self._variables, self._variables.new_child()
        with self.nested():
            yield
        self._variables = outer

    def body(self) -> Expr:
        """Statements, and then the result."""
        bindings: list[tuple[Var, Expr, int]] = []
        with self._scope():
            while True:
                start = self.position
                if self.take("let"):
                    bindings.append((*self._binding(), start))
                elif self.take("free_var"):
                    name, var = self._declaration()
                    self._variables.maps[-1][name] = var
                elif temporary := self.match(r"%(\d+)\s*=(?!=)"):
                    self._temporaries[temporary[1]] = self._expression()
                else:
                    result = self._expression()
                    if not self.peek(";"):
                        break
                    bindings.append((Var(""), result, start))
                self.expect(";")
        for var, value, start in reversed(bindings):
            result = Let(var, value, result, self.span(start))
        return result

    def _binding(self) -> tuple[Var, Expr]:
        name, var = self._declaration()
        self.expect("=")
        if self.peek(r"fn\b"):  # only a function may refer to itself
            self._variables[name] = var
        value = self._expression()
        self._variables[name] = var
        return var, value

    def _declaration(self) -> tuple[str, Var]:
        start = self.position
        self.expect("%")
        name = self.name()
        kind = self.type() if self.take(":") else None
        return name, Var(name, None if isinstance(kind, ty.IncompleteType) else kind, self.span(start))

    def _expression(self, loosest: int = 0) -> Expr:
        start, left = self.position, self._postfix()
        while (symbol := self.peek(_ANY_INFIX)) and _INFIX[symbol[0]][0] >= loosest:
            level, name = _INFIX[symbol[0]]
            self.move_to(symbol.end())
            with self.nested():
                left = _operator.get(name).call(left, self._expression(level + 1))
            left.span = self.span(start)
        return left

    def _postfix(self) -> Expr:
        start, expr = self.position, self._atom()
        while True:
            if index := self.match(r"\.(\d{1,9})"):
                expr = TupleGetItem(expr, int(index[1]), self.span(start))
            elif self.take("("):
                expr = self._call(expr, start)
            else:
                return expr

    def _call(self, callee: Expr | str, start: int) -> Call:
        attrs: dict[str, object] = {}

        def argument() -> Expr | None:
            if self.peek(r"meta\[[\w.]+Attrs\]"):
                if not isinstance(found := self.meta(), Attrs):
                    raise self.error("this entry of the metadata holds no attributes", start)
                attrs.update(found)
                return None
            if not self.peek(_ATTRIBUTE):
                return self._expression()
            name = self.name()
            self.expect("=")
            attrs[name] = self._postfix() if self.peek("%") else self.value()
            return None

        with self.nested():
            args = [arg for arg in self.items(argument, ")") if arg is not None]
        try:
            op = _native.by_name(callee, len(args), tuple(attrs)) if isinstance(callee, str) else callee
            call = call_of(op, args, attrs) if isinstance(op, _operator.Op) else Call(op, args, attrs)
        except (TVMError, ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise self.error(str(error), start) from None
        call.span = self.span(start)
        return call

    def _atom(self) -> Expr:
        start = self.position
        if self.peek("%"):
            return self._variable()
        if self.take("@"):
            return GlobalVar(self.name())
        if self.take("("):
            return self._parenthesised(start)
        if self.peek(r"\{"):
            return self._block()
        if self.take("fn"):
            return self._function(start)
        if self.take("if"):
            return self._if(start)
        if self.peek(rf"{NUMBER}|(True|False)\b"):
            return self._constant()
        if self.peek(r"meta\["):
            if not isinstance(found := self.meta(), Expr):
                raise self.error("this entry of the metadata is not an expression", start)
            return found
        self._refuse_data_types()
        name = self.require(r"[A-Za-z_][\w.]*", "an expression")[0]
        if name in _REFERENCES or name.startswith(_native.PREFIX):
            self.expect("(")
            return self._reference(name, start) if name in _REFERENCES else self._call(name, start)
        try:
            return _operator.get(name)
        except TVMError:
            raise self.error(f"there is no operator {name[:80]!r}", start) from None

    def _variable(self) -> Expr:
        start = self.position
        if temporary := self.match(r"%(\d+)"):
            if temporary[1] not in self._temporaries:
                raise self.error(f"{temporary[0][:80]} is not defined", start)
            return self._temporaries[temporary[1]]
        self.expect("%")
        first, is_quoted = self.position, self.peek('"')
        name = self.name()
        # The name may have run on into a field's number, or a division.
        while name not in self._variables and not is_quoted and len(name) < _LONGEST_NAME_TRIED:
            if (cut := max(name.rfind("."), name.rfind("/"))) < 0:
                break
            name = name[:cut]
            self.move_to(first + cut)
        if name not in self._variables:
            raise self.error(f"%{name[:80]} is not defined", start)
        return self._variables[name]

    def _constant(self) -> Constant:
        start = self.position
        if word := self.match("True|False"):
            return Constant(np.array(word[0] == "True"), self.span(start))
        value, name = self.number()
        try:
            dtype = as_dtype(name)
        except TVMError:
            raise self.error(f"there is no type {name!r}", start) from None
        if dtype.is_integer and not dtype.lowest <= value <= dtype.highest:
            raise self.error(f"this number doesn't fit in {dtype}", start)
        with np.errstate(over="ignore"):
            return Constant(np.array(value, dtype.numpy), self.span(start))

    def _parenthesised(self, start: int) -> Expr:
        if self.take(")"):
            return Tuple([], self.span(start))
        first = self.body()
        if not self.take(","):
            self.expect(")")
            return first
        with self.nested():
            return Tuple([first, *self.items(self._expression, ")")], self.span(start))

    def _block(self) -> Expr:
        self.expect("{")
        body = self.body()
        self.expect("}")
        return body

    def _if(self, start: int) -> If:
        self.expect("(")
        condition = self.body()
        self.expect(")")
        then = self._block()
        self.expect("else")
        following = self.position
        if not self.take("if"):
            return If(condition, then, self._block(), self.span(start))
        with self.nested():
            return If(condition, then, self._if(following), self.span(start))

    def _reference(self, name: str, start: int) -> Expr:
        with self.nested():
            operands = self.items(self._expression, ")")
        if len(operands) != len(_REFERENCES[name]._fields):
            raise self.error(f"{name} takes {len(_REFERENCES[name]._fields)} arguments, not {len(operands)}", start)
        expr: Expr = _REFERENCES[name](*operands)
        expr.span = self.span(start)
        return expr

    def _function(self, start: int) -> Function:
        type_params = self.type_params()
        attrs: dict[str, object] = {}
        params: dict[str, Var] = {}

        def parameter() -> None:
            first = self.position
            if self.peek(_ATTRIBUTE):
                name = self.name()
                self.expect("=")
                attrs[name] = self.value()
                if isinstance(attrs[name], Unread):
                    raise self.error(str(attrs[name]), first)
                return
            name, var = self._declaration()
            if params.setdefault(name, var) is not var:
                raise self.error(f"two parameters are named %{name}", first)

        self.expect("(")
        self.items(parameter, ")")
        result_type = self.type() if self.take("->") else None
        outer, self._variables = self._variables, self._variables.new_child(params)
        body, self._variables = self._block(), outer
        return Function(params.values(), body, result_type, type_params, attrs, self.span(start))
