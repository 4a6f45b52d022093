"""What a recurrent layer's kernels share on all devices: its states, and all of a phase but the products."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.graph.nodes import typical
from tilewright.ir import Builder, Expr, as_index, cast, const, select
from tilewright.ir.shapes import is_empty
from tilewright.kernels.fused import Fused, Piece
from tilewright.kernels.recorder import Recorder
from tilewright.ops.recurrent import Cell, is_active
from tilewright.ops.rules import widen


class Recurrence:
    """Each phase of each step is a tick, which reads one side of the states and writes the other."""

    def __init__(self, fused: Fused, recorder: Recorder, launch: Callable[[Piece], None]) -> None:
        self._fused, self._launch = fused, launch
        self.cell: Cell = fused.attrs["cell"]
        self._given, self.weights = fused.operands[:2]
        *starts, self._lengths, self._extras = fused.inputs[2:]
        self._starts = starts[: len(fused.anchor.outputs) - 1]
        self.steps, self.batch = fused.shape[:2]
        self.directions, self.units = map(typical, fused.shape[2:])
        self.dtype, self._shape = self._given.dtype, (self.directions, self.batch, self.units)
        count = 3 if len(self.cell.phases) > 1 else len(self._starts)
        self._states = recorder.temporary("states", self.dtype, [2, count, *self._shape])

    def begin(self) -> None:
        def keep(b: Builder, at: Sequence[Expr], zero: Expr) -> None:
            for number, start in enumerate(self._starts):
                b.store(self._states[(0, number, *at)], zero if start is None else cast(start[at], self.dtype))

        self._each_unit(keep)

    def tick(self, step: Expr, gates: range) -> Expr:
        return step * len(self.cell.phases) + self.cell.phases.index(gates)

    def factor(self, step: Expr, gates: range, direction: Expr, row: Expr, k: Expr) -> Expr:
        """What the weights are multiplied by."""
        return self._states[self.tick(step, gates) % 2, 0, direction, row, k]

    def advance(self, b: Builder, step: Expr, gates: range, at: Sequence[Expr], sums: Sequence[Expr]) -> None:
        """Finishes a phase for the unit `at` a direction, a row and a place in the row."""
        (direction, row, unit), side = at, self.tick(step, gates) % 2
        time = self.cell.time(direction, step, self.steps)
        active = b.let(is_active(self._lengths, row, time, self.steps))
        states = [self._states[(side, number, *at)] for number in range(typical(self._states.shape[1]))]
        given = [self._given[time, row, direction, gate * self.units + unit] for gate in gates]
        extras = self._extras
        extra = None if extras is None else lambda number: widen(extras[direction, number * self.units + unit])
        after = [b.let(x) for x in self.cell.advance(gates, direction, states, given, sums, extra, active)]
        for number, state in enumerate(after):
            b.store(self._states[(1 - side, number, *at)], state)
        if gates == self.cell.phases[-1]:
            self._fused.store(b, [time, row, direction, unit], select(active, after[0], 0))

    def end(self) -> None:
        side = as_index(self.steps * len(self.cell.phases) % 2)

        def give(b: Builder, at: Sequence[Expr], _: Expr) -> None:
            for number in range(len(self._starts)):
                self._fused.store(b, at, self._states[(side, number, *at)], result=1 + number)

        if any(result.is_wanted for result in self._fused.results[1:]):
            self._each_unit(give)

    def _each_unit(self, store: Callable[..., None]) -> None:
        if not is_empty(self._shape):
            self._launch(Piece(self._shape, (0, 1, 2), lambda at: const(0, self.dtype), store))
