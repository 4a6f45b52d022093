"""How a Plan's constants come from a model's weights, as bytes, so that they can be made again without compiling."""

from __future__ import annotations

import functools
import io
import pickle
import sys
from collections.abc import Callable, Hashable
from typing import Protocol

import cloudpickle
import numpy as np

from tilewright.compiler.constants import ConstantPool
from tilewright.graph import Node, Value, lazy_constant
from tilewright.graph.nodes import producers
from tilewright.ops.definition import Operator

_SMALL = 4096
"""A constant of up to so many elements is written out, if it has been computed."""


class References(Protocol):
    """Names for the parts of a model that hold its weights, which stand in for them."""

    def name(self, part: object) -> Hashable | None: ...

    def find(self, name: Hashable) -> object: ...


def describe_packing(pool: ConstantPool, references: References) -> bytes:
    """The nodes behind the pool's constants, in order, with each value as a number."""
    numbers: dict[Value, int] = {}
    leaves, steps = [], []
    nodes = producers(pool.offsets, _is_leaf)
    for value in dict.fromkeys([*pool.offsets, *(x for node in nodes for x in node.operands)]):
        if _is_leaf(value):
            numbers[value] = len(numbers)
            leaves.append((numbers[value], value.dtype, value.shape, _loader(value)))
    for node in nodes:
        results = [numbers.setdefault(y, len(numbers)) for y in node.outputs]
        steps.append((node.op, [None if x is None else numbers[x] for x in node.inputs], node.attrs, results))
    file = io.BytesIO()
    offsets = {numbers[value]: offset for value, offset in pool.offsets.items()}
    _Pickler(file, references).dump((leaves, steps, offsets, pool.nbytes))
    return file.getvalue()


def restore_packing(description: bytes, references: References) -> ConstantPool:
    pool = ConstantPool()
    leaves, steps, offsets, pool.nbytes = _Unpickler(io.BytesIO(description), references).load()
    values = {number: lazy_constant(dtype, shape, load) for number, dtype, shape, load in leaves}
    for op, operands, attrs, results in steps:
        node = Node(op, [None if number is None else values[number] for number in operands], attrs)
        for number, y in zip(results, node.outputs, strict=True):
            values.setdefault(number, y)
    pool.offsets = {values[number]: offset for number, offset in offsets.items()}
    return pool


def _is_leaf(value: Value) -> bool:
    return value.node is None or (value.known is not None and value.known.size <= _SMALL)


def _loader(value: Value) -> Callable[[], np.ndarray]:
    return value.load or functools.partial(np.asarray, value.known)


def _operators() -> dict[tuple[str, str], Operator]:
    """By module and name. Tables go by an operator's identity, so a copy of one would not do."""
    modules = [(name, module) for name, module in list(sys.modules.items()) if name.startswith("tilewright.")]
    named = (((home, name), thing) for home, module in modules for name, thing in vars(module).items())
    return {place: thing for place, thing in named if isinstance(thing, Operator)}


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, references: References) -> None:
        super().__init__(file)
        self._references = references
        self._places = {op: place for place, op in _operators().items()}

    def persistent_id(self, thing: object) -> tuple[str, Hashable] | None:
        if isinstance(thing, Operator) and thing in self._places:
            return "operator", self._places[thing]
        name = self._references.name(thing)
        return None if name is None else ("model", name)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, references: References) -> None:
        super().__init__(file)
        self._references = references

    def persistent_load(self, identity: tuple[str, tuple[str, str]]) -> object:
        kind, name = identity
        return self.find_class(*name) if kind == "operator" else self._references.find(name)
