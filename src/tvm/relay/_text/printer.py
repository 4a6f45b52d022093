"""Writes Relay's text as TVM does, down to the numbers of the temporaries."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from typing import TypeAlias

import numpy as np

from tilewright.graph.constants import constant_array
from tilewright.ir import Expr as Size
from tvm.ir import IRModule, Op
from tvm.ir.base import save_json
from tvm.relay import _native, ty
from tvm.relay._text.attributes import shown
from tvm.relay._text.scanner import HEADER, METADATA, NAME
from tvm.relay.expr import (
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
    post_order,
)
from tvm.runtime.devices import Device

Annotate: TypeAlias = Callable[[Expr], str]
_Text: TypeAlias = Generator["_Text", str, str]
"""Yields the generator of each text that it needs, is sent that text, and returns its own."""

_SUFFIXES = {
    "float32": "f",
    "float64": "f64",
    "float16": "f16",
    "int16": "i16",
    "int32": "",
    "int64": "i64",
    "bool": "",
}
_DATAFLOW = Call | Tuple | TupleGetItem
_REFERENCES = {RefCreate: "ref", RefRead: "ref_read", RefWrite: "ref_write"}


def astext(node: object, show_meta_data: bool = True, annotate: Annotate | None = None) -> str:
    """Text that can be read back. Where TVM's six digits would change a number, it has more."""
    printer = _Printer(annotate, exact=True)
    text = f"{HEADER}\n{printer.whole(node)}"
    if not printer.tables:
        return text
    if show_meta_data:
        return f"{text}\n{METADATA}\n{save_json({key: list(table.values()) for key, table in printer.tables.items()})}"
    return f"{text}\n/* The metadata is not shown; astext(show_meta_data=True) adds it. */"


def pretty(node: object) -> str:
    """What `print` shows."""
    printer = _Printer(None, exact=False)
    return printer.whole(node) + ("\n" if printer.tables else "")


def _completed(text: _Text) -> str:
    stack, result = [text], None
    while stack:
        try:
            stack.append(stack[-1].send(result))  # type: ignore[arg-type]
            result = None
        except StopIteration as finished:
            stack.pop()
            result = finished.value
    return result or ""


def _indented(text: str) -> str:
    return "\n  " + text.replace("\n", "\n  ") + "\n"


def _tuple(fields: list[str]) -> str:
    return f"({', '.join(fields)}{',' if len(fields) == 1 else ''})"


def _quoted(name: str) -> str:
    return name if re.fullmatch(NAME, name) else json.dumps(name)


class _Printer:
    def __init__(self, annotate: Annotate | None, *, exact: bool) -> None:
        self._annotate, self._exact = annotate, exact
        self.tables: dict[str, dict[int, object]] = {}
        """What the text refers to as `meta[key][index]`, by identity."""
        self._indices: dict[int, int] = {}
        self._texts: dict[Expr, str] = {}
        self._unnamed: dict[Expr, str] = {}
        """Calls and tuples whose operands have been printed. Each gets its number when a user of it is printed."""
        self._uses: Counter[Expr] = Counter()
        self._names: dict[str, int] = {}
        self._temporaries, self._is_typed = 0, False
        self._lines: list[str] = []

    def whole(self, node: object) -> str:
        if isinstance(node, ty.Type):
            return self._type(node)
        if isinstance(node, Expr):
            self._begin(node)
            return _completed(self._scope(node))
        if not isinstance(node, IRModule):
            return self._value(node)
        definitions = []
        for var, function in node.functions_items():
            self._begin(function)
            definitions.append(_completed(self._function(function, f"def @{_quoted(var.name_hint)}")) + "\n")
        return "\n".join(definitions)

    def _begin(self, root: Expr) -> None:
        self._texts = {}
        parts = post_order(root)
        self._uses = Counter(child for part in parts for child in set(part.children))
        # Inference marks variables and constants in place, so they have types in programs that it has not seen.
        self._is_typed = any(part._checked_type_ for part in parts if part.children)

    def _scope(self, expr: Expr) -> _Text:
        outer, self._lines = self._lines, []
        while isinstance(expr, Let) and (not self._lines or self._uses[expr] <= 1) and expr not in self._texts:
            declaration = self._declaration(expr.var)
            value = yield self._operand(expr.value, inline=True, always=isinstance(expr.value, Function))
            self._lines.append(f"let {declaration} = {value};")
            expr = expr.body
        last = yield self._operand(expr, inline=True)
        lines, self._lines = self._lines, outer
        return "\n".join([*lines, last])

    def _operand(self, expr: Expr, *, inline: bool = False, always: bool = False) -> _Text:
        """What stands for it in a line. Unless it may be `inline`, that is a name or a literal."""
        if expr in self._texts:
            return self._texts[expr]
        if isinstance(expr, Var):
            self._lines.append(f"free_var {self._declaration(expr)};")
            return self._texts[expr]
        yield self._prepare(expr)
        text = self._unnamed.pop(expr) + self._comment(expr)
        if isinstance(expr, Constant | GlobalVar | Op):
            self._texts[expr] = text
        elif always or (inline and self._uses[expr] <= 1):
            return text
        else:
            self._texts[expr] = f"%{self._temporaries}"
            self._temporaries += 1
            self._lines.append(f"{self._texts[expr]} = {text};")
        return self._texts[expr]

    def _prepare(self, expr: Expr) -> _Text:
        if expr in self._texts or expr in self._unnamed:
            return ""
        if isinstance(expr, Var):
            return (yield self._operand(expr))
        for child in expr.children if isinstance(expr, _DATAFLOW) else ():
            yield self._prepare(child)
        self._unnamed[expr] = yield from self._own(expr)
        return ""

    def _operands(self, exprs: Iterable[Expr]) -> Generator[_Text, str, list[str]]:
        texts = []
        for expr in exprs:
            texts.append((yield self._operand(expr)))
        return texts

    def _own(self, expr: Expr) -> _Text:
        match expr:
            case Call():
                return (yield from self._call(expr))
            case Tuple():
                return _tuple((yield from self._operands(expr.fields)))
            case TupleGetItem():
                whole = yield self._operand(expr.tuple_value)
                is_a_name = any(name.startswith(f"{whole[1:]}.") for name in self._names if whole[1:2].isalpha())
                return f"({whole}).{expr.index}" if is_a_name else f"{whole}.{expr.index}"
            case RefCreate() | RefRead() | RefWrite():
                return f"{_REFERENCES[type(expr)]}({', '.join((yield from self._operands(expr.children)))})"
            case Let():
                return f"({_indented((yield self._scope(expr)))})"
            case If():
                condition = yield self._operand(expr.cond)
                then, otherwise = (yield self._scope(expr.true_branch)), (yield self._scope(expr.false_branch))
                return f"if ({condition}) {{{_indented(then)}}} else {{{_indented(otherwise)}}}"
            case Function():
                return (yield self._function(expr, "fn "))
            case Constant():
                return self._constant(expr)
            case GlobalVar():
                return f"@{_quoted(expr.name_hint)}"
        assert isinstance(expr, Op)
        return expr.name if _native.has_readable_name(expr) or not self._exact else self._meta("relay.Op", expr)

    def _call(self, call: Call) -> _Text:
        args, attrs = shown(call)
        texts = yield from self._operands(args)
        for name, value in attrs.items():
            texts.append(f"{name}={(yield self._operand(value)) if isinstance(value, Expr) else self._value(value)}")
        return f"{(yield self._operand(call.op))}({', '.join(texts)})"

    def _function(self, function: Function, head: str) -> _Text:
        generic = f"[{', '.join(map(str, function.type_params))}]" if function.type_params else ""
        params = list(map(self._declaration, function.params))
        params += [f"{_quoted(name)}={self._value(value)}" for name, value in function.attrs.items()]
        result = f" -> {self._type(function.ret_type)}" if function.ret_type else ""
        return f"{head}{generic}({', '.join(params)}){result} {{{_indented((yield self._scope(function.body)))}}}"

    def _declaration(self, var: Var) -> str:
        name = stem = var.name_hint if var.name_hint[:1].isalpha() else f"v{var.name_hint}"
        while name in self._names:
            self._names[stem] += 1
            name = f"{stem}{self._names[stem]}"
        self._names[name], self._texts[var] = 0, f"%{_quoted(name)}"
        annotation = f": {self._type(var.type_annotation)}" if var.type_annotation else ""
        return self._texts[var] + annotation + self._comment(var)

    def _comment(self, expr: Expr) -> str:
        if self._annotate:
            return self._annotate(expr)
        if not isinstance(expr, _DATAFLOW | Var | Constant | Function):
            return ""
        notes = [f"ty={self._type(expr._checked_type_)}"] if expr._checked_type_ and self._is_typed else []
        spans = [span for span in getattr(expr.span, "spans", [expr.span]) if span and span.source_name]
        if spans:
            places = (f"{span.source_name.name}:{span.line}:{span.column}" for span in spans)
            notes.append("span=" + ";".join(places).replace("*", "_"))
        return f" /* {' '.join(notes)} */" if notes else ""

    def _meta(self, key: str, thing: object) -> str:
        table = self.tables.setdefault(key, {})
        index = self._indices.setdefault(id(thing), len(table))
        table[id(thing)] = thing
        return f"meta[{key}][{index}]"

    def _constant(self, constant: Constant) -> str:
        if constant.value.shape or constant.value.dtype not in _SUFFIXES:
            return self._meta("relay.Constant", constant)
        number = constant_array(constant.value)[()]
        return f"{self._digits(number) if isinstance(number, np.floating) else number}{_SUFFIXES[constant.value.dtype]}"

    def _digits(self, number: float | np.floating) -> str:
        short = f"{number:g}"
        return str(number).removesuffix(".0") if self._exact and type(number)(short) != number else short

    def _value(self, value: object) -> str:
        match value:
            case list() | tuple():
                return f"[{', '.join(map(self._value, value))}]"
            case str():
                return json.dumps(value)
            case float():
                return f"{self._digits(float(value))}f"
            case None | int():
                return str(value)
            case Device():
                return f"VirtualDevice(device_type={value.device_type}, virtual_device_id={value.device_id})"
            case Size():
                return self._meta("tir.SizeVar", value)
        return self._meta("Object", value) if self._exact else repr(value)

    def _type(self, kind: ty.Type) -> str:
        match kind:
            case ty.TensorType() if kind.dims:
                sizes = ("?" if isinstance(size, ty.Any) else self._value(size) for size in kind.dims)
                return f"Tensor[({', '.join(sizes)}), {kind.dtype}]"
            case ty.TupleType():
                return _tuple(list(map(self._type, kind.fields)))
            case ty.FuncType():
                generic = f"[{', '.join(map(str, kind.type_params))}]" if kind.type_params else ""
                return f"fn {generic}({', '.join(map(self._type, kind.arg_types))}) -> {self._type(kind.ret_type)}"
            case ty.RefType():
                return f"ref({self._type(kind.value)})"
        return repr(kind)
