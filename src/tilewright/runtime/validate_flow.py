"""Checks a Flow's instructions: that each has the operands that it takes, and reads only what was written before."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.dtype import as_dtype
from tilewright.runtime.flow import ANY_SIZE, ANY_SIZES, Block, Flow, Instruction, Slot
from tilewright.runtime.plan import Plan
from tilewright.runtime.sizes import Size

_TENSOR, _SEQUENCE, _NOTHING = (frozenset([form]) for form in ("tensor", "sequence", "nothing"))


@dataclass(frozen=True)
class _Held:
    """What a register may hold. The shape is None if not even the rank is known."""

    dtype: str
    shape: tuple[Size, ...] | None = None
    forms: frozenset[str] = _TENSOR

    @staticmethod
    def of(slot: Slot) -> _Held:
        forms = _SEQUENCE if slot.sequence else _TENSOR
        shape = None if slot.shape == (ANY_SIZES,) else slot.shape
        return _Held(as_dtype(slot.dtype), shape, forms | _NOTHING if slot.optional else forms)

    def join(self, other: _Held) -> _Held:
        _require(self.dtype == other.dtype)
        shape = None
        if self.shape is not None and other.shape is not None and len(self.shape) == len(other.shape):
            shape = tuple(a if a == b else ANY_SIZE for a, b in zip(self.shape, other.shape, strict=True))
        return _Held(self.dtype, shape, self.forms | other.forms)


_INTEGER, _TRUTH = _Held("int64", ()), _Held("bool", ())


def validate_flow(flow: Flow) -> None:
    """Raises ValueError or LookupError. The fields' types must have been checked."""
    sizes = [size for x in flow.inputs if not (x.sequence or x.optional) for size in x.shape]
    scope = _Scope(flow.plans, {}, {size for size in sizes if isinstance(size, str)})
    scope.require_known([*sizes, *(check.condition for check in flow.checks)])
    whole = Block(tuple(x.storage for x in flow.inputs), flow.instructions, tuple(y.storage for y in flow.outputs))
    _expect(scope.results(whole, list(map(_Held.of, flow.inputs))), *map(_Held.of, flow.outputs))


def _require(condition: Any) -> None:
    if not condition:
        raise ValueError("malformed instruction")


def _expect(given: Sequence[_Held], *wanted: _Held) -> None:
    for a, b in zip(given, wanted, strict=True):
        _require(a.dtype == b.dtype and a.forms <= b.forms)
        _require(a.shape is None or b.shape is None or len(a.shape) == len(b.shape))


def _joined(first: Sequence[_Held], second: Sequence[_Held]) -> list[_Held]:
    return [a.join(b) for a, b in zip(first, second, strict=True)]


@dataclass(frozen=True)
class _Scope:
    """The registers and the symbols that have values, whichever way a run took to come here."""

    plans: Sequence[Plan]
    registers: dict[int, _Held]
    symbols: set[str]

    def results(self, block: Block, arguments: Sequence[_Held]) -> list[_Held]:
        inner = _Scope(self.plans, dict(self.registers), set(self.symbols))
        inner._write(block.parameters, arguments)
        for instruction in block.instructions:
            held = [inner.registers[number] for number in instruction.inputs]
            inner.require_known(instruction.sizes)
            inner._write(instruction.outputs, inner._outputs(instruction, held))
            inner.symbols.update(instruction.symbols)
        return [inner.registers[number] for number in block.results]

    def require_known(self, sizes: Iterable[Size]) -> None:
        for size in sizes:
            if isinstance(size, tuple):
                self.require_known(size[1:])
            _require(not isinstance(size, str) or size in self.symbols)

    def _write(self, numbers: Sequence[int], values: Sequence[_Held]) -> None:
        for number, value in zip(numbers, values, strict=True):
            _require(number >= 0 and number not in self.registers)
            self.registers[number] = value

    def _outputs(self, instruction: Instruction, held: list[_Held]) -> list[_Held]:
        kind, defined = instruction.kind, len(instruction.symbols)
        tensor, sequence = _Held(instruction.dtype), _Held(instruction.dtype, forms=_SEQUENCE)
        _require(kind == "read" or defined == (kind in ("define", "extent")))
        _require(len(instruction.blocks) == {"branch": 2, "loop": 1}.get(kind, 0))
        match kind, held, instruction.sizes:
            case "run", _, [int(number)] if 0 <= number < len(self.plans):
                plan = self.plans[number]
                self.require_known(port.symbol for port in plan.inputs if port.symbol)
                _expect(held, *(_Held(port.dtype, port.shape) for port in plan.inputs if not port.symbol))
                return [_Held(port.dtype, port.shape) for port in plan.outputs]
            case "read", [x], [] if x.forms <= _TENSOR and not as_dtype(x.dtype).is_float:
                fixed = [size for size in x.shape or () if isinstance(size, int)]
                _require(x.shape is None or len(fixed) < len(x.shape) or math.prod(fixed) == defined)
                return []
            case "define", [], [_]:
                return []
            case "extent", [x], [int(axis)] if x.forms <= _TENSOR and axis >= 0:
                _require(x.shape is None or axis < len(x.shape))
                return []
            case "branch", _, []:
                _expect(held, _TRUTH)
                return _joined(*(self.results(block, []) for block in instruction.blocks))
            case "loop", _, []:
                _expect(held[:2], _INTEGER, _TRUTH)
                return self._loop(instruction.blocks[0], held[2:])
            case "sequence", _, []:
                _expect(held, *[tensor] * len(held))
                return [sequence]
            case "length", [x], [] if x.forms <= _SEQUENCE:
                return [_INTEGER]
            case "element" | "erase", [_, *_], []:
                _expect(held, *[sequence, _INTEGER][: len(held)])
                return [sequence if kind == "erase" else tensor]
            case "insert", [_, _, *_], []:
                _expect(held, *[sequence, tensor, _INTEGER][: len(held)])
                return [sequence]
            case "stack" | "concatenate", _, [_, *_]:
                _expect(held, sequence)
                return [replace(tensor, shape=(ANY_SIZE,) * len(instruction.sizes))]
            case "optional", [] | [_], []:
                return held or [replace(tensor, forms=_NOTHING)]
            case "is_present", [_], []:
                return [_TRUTH]
            case "unwrap", [x], []:
                return [replace(x, forms=x.forms - _NOTHING)]
        raise ValueError("malformed instruction")

    def _loop(self, body: Block, state: list[_Held]) -> list[_Held]:
        while True:  # until the state also stands for what the body makes of it
            goes_on, *results = self.results(body, [_INTEGER, *state])
            before, state = state, _joined(state, results[: len(state)])
            if state == before:
                break
        gathered = results[len(state) :]
        _expect([goes_on, *gathered], _TRUTH, *(_Held(x.dtype) for x in gathered))
        return [*state, *(_Held(x.dtype, forms=_SEQUENCE) for x in gathered)]
