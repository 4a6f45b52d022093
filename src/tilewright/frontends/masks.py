"""The masks that a source's attention implies."""

from __future__ import annotations

from tilewright.graph import Value, apply
from tilewright.ir import Dim
from tilewright.ops.masks import visible_keys


def visible(mask: Value | None = None, lengths: Value | None = None, **attrs: Dim | None) -> Value:
    """`visible_keys`, never as a constant: to compare two positions is cheaper than to read a table of all pairs."""
    seen: Value = apply(visible_keys, mask, lengths, **attrs)
    seen.is_constant = seen.is_late = False
    return seen
