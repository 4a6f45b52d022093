"""Printing, and the names that Relay shares with `tvm.ir`."""

from __future__ import annotations

from tvm.ir import SequentialSpan, SourceName, Span
from tvm.relay._text import printer
from tvm.relay.expr import Id, RelayNode

__all__ = ["Id", "RelayNode", "SequentialSpan", "SourceName", "Span", "astext", "pretty_print"]


def astext(obj: object, show_meta_data: bool = True, annotate: printer.Annotate | None = None) -> str:
    """`annotate` gives what to write after each expression, in place of its type."""
    return printer.astext(obj, show_meta_data, annotate)


def pretty_print(obj: object) -> str:
    return printer.pretty(obj)
