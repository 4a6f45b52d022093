"""Reads what formats 1 and 2 stored. They called a Plan's body its steps, and held no driver.

A model with control flow was several Plans and a "flow": instructions on numbered registers, in nested blocks. One of
the kind "run" ran the Plan `sizes[0]`, and a loop gathered its further results into sequences.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from tilewright.runtime.linker import Body, Linker
from tilewright.runtime.plan import Define, Host, Item, Measure, Plan, Pointer, Read, SequenceOp

_Record: TypeAlias = Mapping[str, Any]
"""As it was decoded, so not yet to be trusted."""


def plan_of(record: _Record, constants: np.ndarray) -> Plan:
    """From the fields of one Plan, in any format."""
    fields = {"body" if name == "steps" else name: value for name, value in record.items()}
    fields["constants"] = constants
    return Plan(**fields)


def migrated(record: _Record, constants: np.ndarray) -> Plan:
    """From the description in a `.tw` file."""
    spans = [slice(*each["constants"]) for each in record["plans"]]
    plans = [plan_of(each, constants[span]) for each, span in zip(record["plans"], spans, strict=True)]
    if record["flow"] is None:
        return plans[0]
    return _Flow(record["flow"], plans, [span.start for span in spans]).plan(constants)


def _instructions(block: _Record) -> Iterator[_Record]:
    for instruction in block["instructions"]:
        yield instruction
        for inner in instruction["blocks"]:
            yield from _instructions(inner)


class _Flow:
    def __init__(self, flow: _Record, plans: Sequence[Plan], offsets: Sequence[int]) -> None:
        self._flow, self._plans, self._offsets, self._linker = flow, plans, offsets, Linker(flow["device"])
        self._dtypes = {slot.storage: slot.dtype for slot in flow["inputs"]}
        self._sequences = {slot.storage for slot in flow["inputs"] if slot.sequence}
        self._optionals = {slot.storage for slot in flow["inputs"] if slot.optional}
        known = None
        while known != (known := (len(self._dtypes), len(self._sequences), len(self._optionals))):
            for instruction in _instructions(flow):
                self._infer(instruction)
        self._inputs = tuple(map(self._linker.input, flow["inputs"]))
        self._storages = {old.storage: new.storage for old, new in zip(flow["inputs"], self._inputs, strict=True)}

    def plan(self, constants: np.ndarray) -> Plan:
        flow, body = self._flow, tuple(self._block(self._flow))
        return Plan(
            target=flow["target"],
            host=self._plans[0].host if self._plans else Host("", (), b""),
            inputs=self._inputs,
            outputs=tuple(replace(slot, storage=self._storages[slot.storage]) for slot in flow["outputs"]),
            checks=flow["checks"],
            storages=tuple(self._linker.storages),
            kernels=tuple(self._linker.kernels),
            body=body,
            constants=constants,
        )

    def _infer(self, instruction: _Record) -> None:
        """What registers hold, which was not stored. A loop's may take several passes."""
        kind, inputs, outputs, blocks = (instruction[name] for name in ("kind", "inputs", "outputs", "blocks"))
        if kind == "run":
            ports = self._plans[instruction["sizes"][0]].outputs
            self._dtypes.update(zip(outputs, [port.dtype for port in ports], strict=True))
        elif kind == "branch":
            for block in blocks:
                self._pass_on(block["results"], outputs)
        elif kind == "loop":
            (iteration, *carried), (_, *results) = blocks[0]["parameters"], blocks[0]["results"]
            self._dtypes[iteration] = "int64"
            self._pass_on(inputs[2:], carried)
            self._pass_on(results, carried)
            self._pass_on([*carried, *results[len(carried) :]], outputs)
            self._sequences.update(outputs[len(carried) :])
        elif outputs:
            self._dtypes[outputs[0]] = instruction["dtype"]
            holds_sequence = kind in ("optional", "unwrap") and not self._sequences.isdisjoint(inputs)
            if holds_sequence or kind in ("sequence", "insert", "erase"):
                self._sequences.update(outputs)
            if kind == "optional":
                self._optionals.update(outputs)

    def _pass_on(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        for source, destination in zip(sources, destinations, strict=False):
            if source in self._dtypes:
                self._dtypes[destination] = self._dtypes[source]
            for registers in (self._sequences, self._optionals):
                if source in registers:
                    registers.add(destination)

    def _written(self, registers: Sequence[int]) -> tuple[int, ...]:
        for register in registers:
            self._storages[register] = self._linker.variable(register in self._sequences or register in self._optionals)
        return self._read(registers)

    def _read(self, registers: Sequence[int]) -> tuple[int, ...]:
        return tuple(self._storages[register] for register in registers)

    def _block(self, block: _Record) -> list[Item]:
        return [item for instruction in block["instructions"] for item in self._items(instruction)]

    def _items(self, instruction: _Record) -> list[Item]:
        inputs, outputs = self._read(instruction["inputs"]), self._written(instruction["outputs"])
        symbols, sizes, node = instruction["symbols"], instruction["sizes"], instruction["node"]
        match instruction["kind"]:
            case "run":
                return self._linker.subgraph(self._plans[sizes[0]], inputs, outputs, self._offsets[sizes[0]])
            case "read":
                return [Read(symbols, Pointer(inputs[0]), self._dtypes[instruction["inputs"][0]])]
            case "define":
                return [Define(symbols[0], sizes[0], node)]
            case "extent":
                return [Measure(symbols[0], inputs[0], sizes[0])]
            case "branch":
                arms = [(self._block(block), self._read(block["results"])) for block in instruction["blocks"]]
                return self._linker.branch(inputs[0], outputs, arms, node)
            case "loop":
                return self._loop(instruction, inputs, outputs)
        return [SequenceOp(instruction["kind"], inputs, outputs[0], instruction["dtype"], sizes, node)]

    def _loop(self, instruction: _Record, inputs: Sequence[int], outputs: Sequence[int]) -> list[Item]:
        (block,), (count, starts, *first) = instruction["blocks"], inputs
        (iteration, *carried), items = self._written(block["parameters"]), self._block(block)
        goes_on, *results = self._read(block["results"])
        before: list[Item] = []
        for position in range(len(carried), len(outputs)):
            sequence, dtype = outputs[position], self._dtypes[instruction["outputs"][position]]
            before.append(SequenceOp("sequence", (), sequence, dtype))
            items.append(SequenceOp("insert", (sequence, results[position]), sequence, dtype))
        body = Body(iteration, carried, items, goes_on, results[: len(carried)])
        return before + self._linker.loop(count, starts, first, body, outputs[: len(carried)], instruction["node"])
