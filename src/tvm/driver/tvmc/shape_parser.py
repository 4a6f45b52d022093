"""The text of --input-shapes."""

from __future__ import annotations

import re

from tvm import relay
from tvm.error import InvalidValue

_ENTRY = re.compile(r"\s*(\S+?)\s*:\s*\[\s*(-?\d+(?:\s*,\s*-?\d+)*)?\s*\],?")


def parse_shape_string(inputs_string: str) -> dict[str, list[int | relay.Any]]:
    """Such as "data:[1,3,224,224] mask:[-1, 8]", where -1 is a size that is left open."""
    shapes, position = dict[str, list[int | relay.Any]](), 0
    while inputs_string[position:].strip() or not shapes:
        if not (entry := _ENTRY.match(inputs_string, position)):
            raise InvalidValue(f'shapes are written as "name:[1,3,224,224] other:[1,8]", not as {inputs_string!r}')
        sizes = map(int, re.findall(r"-?\d+", entry[2] or ""))
        shapes[entry[1]], position = [relay.Any() if size < 0 else size for size in sizes], entry.end()
    return shapes
