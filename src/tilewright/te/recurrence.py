"""Scans: tensors whose first axis is time, and whose later steps are computed from earlier ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.errors import Error
from tilewright.ir import as_index, prove
from tilewright.ir.shapes import format_shape, same_shape, same_size
from tilewright.te.tensor import Axis, ComputeOp, Operation, PlaceholderOp, Requirement, Tensor


class ScanOp(Operation):
    """Its first steps are `init`. Each later one is that step of `update`, which sees the result as `state`."""

    def __init__(self, name: str, init: Sequence[Tensor], update: Sequence[Tensor], state: Sequence[Tensor]) -> None:
        self.name, self.init, self.update, self.state = name, tuple(init), tuple(update), tuple(state)
        first, steps = init[0].shape[0], state[0].shape[0]
        self.scan_axis = Axis(f"{name}.step", steps - first, first)
        if not prove(as_index(first) <= steps):
            self.requires = (Requirement(as_index(first) <= steps, f"scan '{name}' has fewer steps than its init"),)
        self.outputs = tuple(Tensor(self, each.shape, each.dtype, n) for n, each in enumerate(state))

    @property
    def input_tensors(self) -> list[Tensor]:
        return [*self.init, *self.update]


def scan(init: Any, update: Any, state: Any, inputs: Any = None, name: str = "scan") -> Any:
    """The first three are each a tensor, or a list with one for each state. The inputs are found without `inputs`."""
    inits, updates, states = ([each] if isinstance(each, Tensor) else list(each) for each in (init, update, state))
    if not len(inits) == len(updates) == len(states) > 0:
        raise Error(f"scan '{name}' needs one init and one update for each state")
    if len({*inits, *updates, *states}) != 3 * len(states):
        raise Error(f"scan '{name}' was given one tensor twice; each state needs an init and an update of its own")
    for first, step, seen in zip(inits, updates, states, strict=True):
        if not (isinstance(seen.op, PlaceholderOp) and all(isinstance(t.op, ComputeOp) for t in (first, step))):
            raise Error(f"scan '{name}' takes a placeholder as its state, and computed tensors as its init and update")
        fits = (
            first.ndim == seen.ndim > 0
            and same_shape(step.shape, seen.shape)
            and same_shape(first.shape[1:], seen.shape[1:])
            and same_size(first.shape[0], inits[0].shape[0])
            and same_size(seen.shape[0], states[0].shape[0])
            and not prove(first.shape[0] > seen.shape[0])
        )
        if not fits or not first.dtype == step.dtype == seen.dtype:
            described = ", ".join(f"'{t.name}' is {t.dtype}{format_shape(t.shape)}" for t in (first, step, seen))
            raise Error(f"in scan '{name}', the init and the update must fit the state, but {described}")
    outputs = ScanOp(name, inits, updates, states).outputs
    return outputs[0] if len(outputs) == 1 else outputs
