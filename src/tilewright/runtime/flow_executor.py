"""Runs a Flow. Python only directs it: all arithmetic on tensors is done by its Plans."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilewright.dtype import as_dtype
from tilewright.errors import Error
from tilewright.runtime.array import Array
from tilewright.runtime.device import Device, as_bytes, host_memory, target_device, transfer
from tilewright.runtime.exchange import give_back
from tilewright.runtime.executor import Executor
from tilewright.runtime.flow import ANY_SIZES, Block, Flow, Instruction, Slot
from tilewright.runtime.inputs import as_input, bind_symbols, describe, in_order
from tilewright.runtime.keys import Keys, keys_of_run
from tilewright.runtime.plan import Plan
from tilewright.runtime.sequences import SharedSequence
from tilewright.runtime.sizes import evaluate_size

_Tensor: TypeAlias = np.ndarray | Array
_Call: TypeAlias = Callable[[int, Sequence[_Tensor], Mapping[str, int], Keys], list[Any]]
"""Runs the Plan of that number."""
_LARGEST_INTEGER = 2**56
"""Larger ones mean "to the end". They are cut down so that kernels' arithmetic on them can't overflow."""


def make_executor(compiled: Plan | Flow, threads: int) -> Executor | FlowExecutor:
    return Executor(compiled, threads) if isinstance(compiled, Plan) else FlowExecutor(compiled, threads)


class FlowExecutor:
    """Like `Executor`. A sequence is a list, and an optional that holds nothing is None, or for an input left out."""

    def __init__(self, flow: Flow, threads: int) -> None:
        self._flow, self._device = flow, target_device(flow.target, flow.device).require()
        self._executors = [Executor(plan, threads) for plan in flow.plans]
        self._runs, self.draws = itertools.count(), any(executor.draws for executor in self._executors)

    def run(self, inputs: Mapping[str, Any], on_device: bool | None = None, entropy: int | None = None) -> list[Any]:
        return self._run(inputs, on_device, self._call, entropy)

    def time_steps(self, inputs: Mapping[str, Any]) -> list[float]:
        """The seconds that each step of each Plan takes in one run, summed over all the times that it is reached."""
        seconds = [np.zeros(len(plan.steps)) for plan in self._flow.plans]

        def call(plan: int, arrays: Sequence[_Tensor], symbols: Mapping[str, int], keys: Keys) -> list[Any]:
            seconds[plan] += self._executors[plan].time_call(arrays, self._numbers(plan, symbols))
            return self._call(plan, arrays, symbols, keys)

        self._run(inputs, None, call)
        return [float(each) for steps in seconds for each in steps]

    def course(self, inputs: Mapping[str, Any]) -> list[list[dict[str, int]]]:
        """For each Plan, the symbols at each time that it is reached in one run."""
        visits: list[list[dict[str, int]]] = [[] for _ in self._flow.plans]

        def call(plan: int, arrays: Sequence[_Tensor], symbols: Mapping[str, int], keys: Keys) -> list[Any]:
            visits[plan].append(dict(symbols))
            return self._call(plan, arrays, symbols, keys)

        self._run(inputs, None, call)
        return visits

    def _numbers(self, plan: int, symbols: Mapping[str, int]) -> list[int]:
        return [symbols[port.symbol] for port in self._flow.plans[plan].inputs if port.symbol]

    def _call(self, plan: int, arrays: Sequence[_Tensor], symbols: Mapping[str, int], keys: Keys) -> list[Any]:
        return self._executors[plan].call(arrays, self._numbers(plan, symbols), self._device.kind != "cpu", keys)

    def _run(
        self, inputs: Mapping[str, Any], on_device: bool | None, call: _Call, entropy: int | None = None
    ) -> list[Any]:
        flow = self._flow
        if isinstance(inputs, Mapping):
            inputs = {**{slot.name: None for slot in flow.inputs if slot.optional}, **inputs}
        values = list(map(_checked, flow.inputs, in_order(flow.inputs, inputs)))
        given = [tensor for value in values for tensor in _tensors(value)]
        plain = {
            slot: x.shape for slot, x in zip(flow.inputs, values, strict=True) if not (slot.sequence or slot.optional)
        }
        symbols = bind_symbols(list(plain), flow.checks, list(plain.values()))
        frame = _Frame(call, self._device, symbols, keys_of_run(next(self._runs), entropy))
        whole = Block(tuple(x.storage for x in flow.inputs), flow.instructions, tuple(y.storage for y in flow.outputs))
        stays = Array in map(type, given) if on_device is None else on_device
        seen = set(map(id, given))

        def owned(value: Any) -> Any:
            if not isinstance(value, np.ndarray | Array):
                return value if value is None else list(map(owned, value))
            shared = id(value) in seen
            seen.add(id(value))
            if isinstance(value, Array):
                return value.numpy() if not stays else value.copy_to(value.device) if shared else value
            return Array.from_numpy(value, self._device) if stays else value.copy() if shared else value

        try:
            return list(map(owned, frame.enter(whole, values)))
        finally:
            for tensor in given:
                give_back(tensor)


def _tensors(value: Any) -> Sequence[_Tensor]:
    return () if value is None else tuple(value) if isinstance(value, SharedSequence) else (value,)


def _checked(slot: Slot, value: Any) -> Any:
    if value is None and slot.optional:
        return None
    if slot.sequence and not isinstance(value, list | tuple):
        raise Error(f"input {describe(slot)} is a sequence, so it takes a list of arrays, not a {type(value).__name__}")
    held = SharedSequence.of(as_input(slot, x) for x in value) if slot.sequence else as_input(slot, value)
    for tensor in _tensors(held) if slot.shape != (ANY_SIZES,) else ():
        differs = any(isinstance(a, int) and a != b for a, b in zip(slot.shape, tensor.shape, strict=False))
        if differs or len(tensor.shape) != len(slot.shape):
            raise Error(f"input {describe(slot)} was given an array of shape {tensor.shape}")
    return held


def _on_host(tensor: _Tensor) -> np.ndarray:
    return tensor.numpy() if isinstance(tensor, Array) else tensor


def _index(sequence: SharedSequence[_Tensor], position: Sequence[_Tensor], extra: int = 0) -> int:
    index = int(_on_host(position[0])) if position else len(sequence) + extra - 1
    if not -len(sequence) <= index < len(sequence) + extra:
        raise Error(f"there is no position {index} in a sequence of {len(sequence)} tensors")
    return index + len(sequence) * (index < 0)


class _Frame:
    """The registers and the symbols of one run."""

    def __init__(self, call: _Call, device: Device, symbols: dict[str, int], keys: Keys) -> None:
        self._call, self._device, self._symbols, self._keys = call, device, symbols, keys
        self._registers: dict[int, Any] = {}

    def enter(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        registers = self._registers
        registers.update(zip(block.parameters, arguments, strict=True))
        for instruction in block.instructions:
            try:
                results = self._execute(instruction, [registers[number] for number in instruction.inputs])
            except Error as error:
                raise Error(f"node {instruction.node!r}: {error}") if instruction.node else error from None
            registers.update(zip(instruction.outputs, results, strict=True))
        return [registers[number] for number in block.results]

    def _execute(self, instruction: Instruction, values: list[Any]) -> Sequence[Any]:
        symbols = self._symbols
        match instruction.kind, values:
            case "run", _:
                return self._call(evaluate_size(instruction.sizes[0], {}), values, symbols, self._keys)
            case "read", [tensor]:
                for symbol, number in zip(instruction.symbols, _on_host(tensor).reshape(-1).tolist(), strict=True):
                    symbols[symbol] = max(-_LARGEST_INTEGER, min(int(number), _LARGEST_INTEGER))
            case "define", _:
                size = symbols[instruction.symbols[0]] = evaluate_size(instruction.sizes[0], symbols)
                if size < 0:
                    raise Error(f"its inputs' values give the negative size {size}")
            case "extent", [tensor]:
                symbols[instruction.symbols[0]] = tensor.shape[instruction.sizes[0]]
            case "branch", [condition]:
                return self.enter(instruction.blocks[0 if _on_host(condition) else 1], [])
            case "loop", [count, goes_on, *state]:
                return self._loop(instruction.blocks[0], int(_on_host(count)), goes_on, state)
            case "sequence", _:
                return [SharedSequence.of(values)]
            case "length", [sequence]:
                return [np.array(len(sequence), "int64")]
            case "element", [sequence, *position]:
                return [sequence[_index(sequence, position)]]
            case "insert", [sequence, tensor, *position]:
                return [sequence.inserted(_index(sequence, position, extra=1), tensor)]
            case "erase", [sequence, *position]:
                return [sequence.erased(_index(sequence, position))]
            case "stack" | "concatenate", [sequence]:
                return [self._join(instruction, list(sequence))]
            case "optional", _:
                return values or [None]
            case "is_present", [value]:
                return [np.array(value is not None)]
            case "unwrap", [value]:
                if value is None:
                    raise Error("its optional input holds nothing")
                return values
            case _:
                raise Error(f"the instruction {instruction.kind!r} is unknown")
        return ()

    def _loop(self, body: Block, count: int, goes_on: _Tensor, state: list[Any]) -> list[Any]:
        gathered: list[list[_Tensor]] = [[] for _ in body.results[1 + len(state) :]]
        for turn in range(count):
            if not _on_host(goes_on):
                break
            goes_on, *results = self.enter(body, [np.array(turn, "int64"), *state])
            state = results[: len(state)]
            for sequence, tensor in zip(gathered, results[len(state) :], strict=True):
                sequence.append(tensor)
        return [*state, *map(SharedSequence.of, gathered)]

    def _join(self, instruction: Instruction, tensors: Sequence[_Tensor]) -> _Tensor:
        shapes = [(1, *x.shape) if instruction.kind == "stack" else x.shape for x in tensors]
        shapes = shapes or [tuple(max(0, evaluate_size(size, self._symbols)) for size in instruction.sizes)]
        for tensor, shape in zip(tensors, shapes, strict=False):
            if shape[1:] != shapes[0][1:]:
                raise Error(f"can't {instruction.kind} tensors of the shapes {tensors[0].shape} and {tensor.shape}")
        dtype = as_dtype(instruction.dtype)
        result, offset = Array.empty((sum(shape[0] for shape in shapes), *shapes[0][1:]), dtype, self._device), 0
        for tensor in tensors:
            nbytes = math.prod(tensor.shape) * dtype.bytes
            source = tensor.memory if isinstance(tensor, Array) else host_memory(tensor)
            transfer(result.memory.view(offset, nbytes), source.view(0, nbytes))
            offset += nbytes
        if result.device.kind != "cpu":
            return result
        return as_bytes(result.memory).view(dtype.numpy).reshape(result.shape)
