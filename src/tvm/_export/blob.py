"""The data that a classic runtime reads from a library as it loads it: device code, and a model's factory."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass


def count(number: int) -> bytes:
    return struct.pack("<Q", number)


def string(text: str) -> bytes:
    return count(len(text.encode())) + text.encode()


def _counts(numbers: Sequence[int]) -> bytes:
    return b"".join(map(count, [len(numbers), *numbers]))


@dataclass(frozen=True)
class Factory:
    """What `library[name](device)` makes an executor of. `tensors` are the parameters, as their own format has them."""

    name: str
    graph_json: str
    parameters: Sequence[str]
    tensors: bytes

    def item(self) -> bytes:
        names = [count(len(self.parameters))] * 2 + list(map(string, self.parameters))
        head = [string("GraphExecutorFactory"), string(self.graph_json), *names]
        return b"".join([*head, self.tensors, string(self.name)])


def whole(factory: Factory | None, device_code: bytes | None) -> bytes:
    """A factory imports the library, and the library its device code."""
    items = [device_code] if device_code else []
    if factory:
        items = [factory.item(), string("_lib"), *items]
        chain = range(len(items))
        items.append(string("_import_tree") + _counts([*chain, chain[-1]]) + _counts(chain[1:]))
    return b"".join([count(8 + sum(map(len, items))), count(len(items)), *items])
