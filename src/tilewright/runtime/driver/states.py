"""The instructions that start a Plan's state, check it against the inputs, and commit the next one."""

from __future__ import annotations

from tilewright.runtime.driver.assembler import Assembler
from tilewright.runtime.driver.exits import ExitWriter, shown
from tilewright.runtime.driver.layout import Op
from tilewright.runtime.driver.tensors import Tensors
from tilewright.runtime.inputs import input_symbols
from tilewright.runtime.plan import Plan, Pointer, State


class StateWriter:
    def __init__(self, asm: Assembler, tensors: Tensors, exits: ExitWriter, plan: Plan) -> None:
        self._asm, self._tensors, self._exits, self._given = asm, tensors, exits, input_symbols(plan.inputs)
        self.has_value = {state: asm.reserve() for state in plan.states}
        names = dict.fromkeys(symbol for state in plan.states for symbol in _symbols(state))
        self.held_sizes = {name: asm.reserve() for name in names}

    def find_sizes(self) -> None:
        asm = self._asm
        for state, has_value in self.has_value.items():
            with asm.only_if(asm.apply(Op.EQ, has_value, asm.zero)):
                self._start_sizes(state)
        for state, has_value in self.has_value.items():
            with asm.only_if(has_value):
                self._resume_sizes(state)

    def find_values(self) -> None:
        asm = self._asm
        for state, has_value in self.has_value.items():
            with asm.only_if(asm.apply(Op.EQ, has_value, asm.zero)):
                self._start(state)
            held = self._tensors.shape(state.current.storage, len(state.layout))
            wanted, text = list(map(asm.extent, state.layout)), f"the state '{state.current.name}'"
            details = (f"{text} is held with the shape ", *shown(held), ", but these inputs need ", *shown(wanted))
            self._exits.fail_if(asm.differ(held, wanted), f"{text} has other sizes than these inputs need", details)

    def commit(self) -> None:
        asm, states = self._asm, list(self.has_value)
        for state, has_value in self.has_value.items():
            for symbol, axis in _symbols(state).items():
                asm.move(self.held_sizes[symbol], asm.extent(state.next.shape[axis]))
            asm.move(has_value, asm.one)
        self._tensors.assign([state.current.storage for state in states], [state.next.storage for state in states])

    def reset(self) -> None:
        self._tensors.drop(self._tensors.variables)
        for has_value in self.has_value.values():
            self._asm.move(has_value, self._asm.zero)

    def _start_sizes(self, state: State) -> None:
        if state.start is not None:
            for symbol, axis in _symbols(state).items():
                if symbol not in self._given:
                    self._asm.define(symbol, self._asm.extent(state.start[axis]))
        elif state.initial is None:
            self._exits.fail_if(self._asm.one, f"the state '{state.current.name}' needs a first value")

    def _resume_sizes(self, state: State) -> None:
        asm, name = self._asm, state.current.name
        for symbol in _symbols(state):
            held, text = self.held_sizes[symbol], f"the size '{symbol}' is"
            if symbol in self._given:
                given, message = asm.size(symbol), f"{text} not the one that the state '{name}' has"
                details = (f"{text} ", held, f" in the state '{name}', but ", given, " in the inputs")
                self._exits.fail_if(asm.apply(Op.NE, given, held), message, details)
            else:
                asm.define(symbol, held)

    def _start(self, state: State) -> None:
        """One that starts empty is not cleared, so that its pages stay untouched until it grows."""
        asm, tensors, port = self._asm, self._tensors, state.current
        tensors.allocate(port.storage, port.dtype, state.layout)
        nbytes = asm.select(tensors.nbytes(port.dtype, port.shape), tensors.nbytes(port.dtype, state.layout), asm.zero)
        source = None if state.initial is None else tensors.place(Pointer(state.initial))
        self._exits.copy(tensors.place(Pointer(port.storage)), source, nbytes)


def _symbols(state: State) -> dict[str, int]:
    """Those that are sizes of its axes, each with its axis."""
    return {size: axis for axis, size in enumerate(state.current.shape) if isinstance(size, str)}
