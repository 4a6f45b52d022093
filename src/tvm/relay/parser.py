"""Relay from its text."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from tvm.error import DiagnosticError, InvalidValue, TVMError
from tvm.ir import IRModule, Op
from tvm.relay._infer import infer_function
from tvm.relay._text.metadata import read_tables
from tvm.relay._text.parser import Parser
from tvm.relay._text.scanner import METADATA, MOST_CHARACTERS
from tvm.relay.expr import Expr, GlobalVar, post_order
from tvm.transform import Pass, module_pass


def _parser(source: str, source_name: str, more_tables: Mapping[str, Sequence[object]] | None = None) -> Parser:
    if not isinstance(source, str):
        raise InvalidValue(f"expected Relay's text as a string, not a {type(source).__name__}")
    has_marker = source.find(METADATA, 0, MOST_CHARACTERS + len(METADATA)) >= 0  # much the quicker search
    marker = re.search(rf"^[ \t]*{re.escape(METADATA)}", source, re.MULTILINE) if has_marker else None
    program = source[: marker.start()] if marker else source
    if len(program) > MOST_CHARACTERS:
        raise DiagnosticError(f"{source_name} is longer than the limit of {MOST_CHARACTERS >> 20} Mi characters")
    try:
        tables = read_tables(source[marker.end() :]) if marker else {}
    except TVMError as error:
        line = program.count("\n") + 1
        raise DiagnosticError(f"{source_name}, line {line}, column 1: the metadata can't be read: {error}") from None
    for key, entries in (more_tables or {}).items():
        tables[key] = [*tables.get(key, ()), *entries]
    return Parser(program, source_name, tables)


def parse(
    source: str,
    source_name: str = "from_string",
    init_module: IRModule | None = None,
    init_meta_table: Mapping[str, Sequence[object]] | None = None,
) -> IRModule:
    """A module with its types. The text may call the functions of `init_module`; a lone expression becomes "main"."""
    parser = _parser(source, source_name, init_meta_table)
    module = IRModule() if init_module is None else init_module.clone()
    definitions = parser.definitions()
    is_expression = not definitions and parser.position < len(parser.text)
    module.update({"main": parser.body()} if is_expression else definitions)
    parser.end()
    module.source_map.add(source_name, parser.text)
    try:
        return module.with_functions({name: infer_function(f, module.by_name) for name, f in module.by_name.items()})
    except RecursionError:
        raise DiagnosticError(f"{source_name}: its tuples are nested too deeply") from None
    except TVMError as error:
        raise DiagnosticError(f"{source_name}: {error}") from None


def fromtext(source: str, source_name: str = "from_string") -> IRModule:
    return parse(source, source_name)


def parse_expr(source: str) -> Expr:
    """An expression, without types."""
    parser = _parser(source, "string")
    expr = parser.body()
    parser.end()
    return expr


def SpanCheck() -> Pass:
    """Fails unless every expression has a span."""

    def check(mod: IRModule, context: object) -> IRModule:
        for name, function in mod.by_name.items():
            for part in post_order(function):
                if part.span is None and not isinstance(part, Op | GlobalVar):
                    raise DiagnosticError(f"a {type(part).__name__} in @{name} has no span")
        return mod

    checker: Pass = module_pass(check, 0, "SpanCheck")
    return checker
