"""A computation, and the schedule that a state stands for."""

from __future__ import annotations

import functools
import hashlib
import json
import pickle
import warnings
from collections.abc import Sequence

from tilewright import te as core
from tilewright.ir.printer import Printer
from tilewright.ir.shapes import format_shape, is_static
from tilewright.target import parse_target
from tilewright.te.auto import generate
from tilewright.te.auto.script import Script
from tilewright.te.tensor import ComputeOp, Operation, PlaceholderOp, operations
from tilewright.tuning.worker import pack
from tvm import te
from tvm._views import Object, classic, native
from tvm.auto_scheduler.loop_state import State
from tvm.auto_scheduler.workload_registry import workload_key_to_tensors
from tvm.autotvm.task.task import compute_flop
from tvm.error import InvalidValue


class LayoutRewriteOption:
    """None of them changes anything: a schedule packs its operands itself, so its arguments keep their layouts."""

    NO_REWRITE, INSERT_TRANSFORM_STAGE, REWRITE_FOR_PRE_TRANSFORMED = range(3)

    @staticmethod
    def get_target_default(target: object, in_relay_integration: bool = False) -> int:
        return LayoutRewriteOption.NO_REWRITE


class ComputeDAG(Object):
    """Of a workload's key, of the tensors that a function would take, or of a schedule's results."""

    def __init__(self, compute_or_sche: str | Sequence[te.Tensor] | te.Schedule) -> None:
        given = workload_key_to_tensors(compute_or_sche) if isinstance(compute_or_sche, str) else compute_or_sche
        if isinstance(given, te.Schedule):
            results = [tensor for op in given.native.outputs for tensor in op.outputs]
            given = classic([op.outputs[0] for op in operations(results) if isinstance(op, PlaceholderOp)] + results)
        if not (isinstance(given, list | tuple) and all(isinstance(each, te.Tensor) for each in given)):
            raise InvalidValue(f"a workload must give a list of its input and output tensors, not {given!r}")
        self.tensors = list(given)
        self.native: list[core.Tensor] = native(self.tensors)
        self._ops = operations(self.native)
        if all(isinstance(op, PlaceholderOp) for op in self._ops):
            raise InvalidValue("the workload computes nothing: its list has placeholders only")
        if missing := [
            op.name for op in self._ops if isinstance(op, PlaceholderOp) and op.output(0) not in self.native
        ]:
            raise InvalidValue(f"the workload reads {', '.join(map(repr, missing))}, which must be in its list too")
        self.init_state = State(None, {})

    @property
    def ops(self) -> list[te.tensor.Operation]:
        return classic(self._ops)

    @functools.cached_property
    def flop_ct(self) -> float:
        """-1 if a size is symbolic."""
        if not all(is_static(tensor.shape) for op in self._ops for tensor in op.outputs):
            return -1
        try:
            return float(compute_flop(self._unscheduled()))
        except InvalidValue:
            return -1

    def get_init_state(self) -> State:
        return self.init_state

    def infer_bound_from_state(self, state: State) -> State:
        return state

    def apply_steps_from_state(self, state: State, layout_rewrite: int = 0) -> tuple[te.Schedule, list[te.Tensor]]:
        schedule = self._unscheduled() if state.target is None else te.Schedule(self._script(state).schedule)
        return schedule, list(self.tensors)

    def print_python_code_from_state(self, state: State) -> str:
        return "" if state.target is None else self._script(state).program

    def workload_key(self) -> str:
        shapes = [list(map(str, tensor.shape)) for tensor in self.native]
        types = [str(tensor.dtype) for tensor in self.native]
        return json.dumps([hashlib.sha256(f"{self}{shapes}{types}".encode()).hexdigest()[:32]])

    def __str__(self) -> str:
        return "".join(f"{_definition(op)}\n" for op in self._ops)

    __repr__ = __str__

    def __reduce__(self) -> tuple[object, ...]:
        """Expressions are compared by identity, which only the workers' pickler keeps."""
        return _unpacked, (pack(functools.partial(list, self.native)),)

    def _unscheduled(self) -> te.Schedule:
        return te.create_schedule([tensor.op for tensor in self.native if not isinstance(tensor.op, PlaceholderOp)])

    def _script(self, state: State) -> Script:
        script = generate(self.native, parse_target(state.target), state.settings)
        if stale := [name for name, value in state.settings.items() if value not in script.knobs.get(name, ())]:
            problem = f"the record's settings of {', '.join(stale)} don't fit this workload and target"
            warnings.warn(f"{problem}, so the defaults stand in for them; tune again", stacklevel=4)
        return script


def _unpacked(packed: bytes) -> ComputeDAG:
    return ComputeDAG(classic(pickle.loads(packed)()))


def _definition(op: Operation) -> str:
    if not isinstance(op, ComputeOp):
        kind = type(op).__name__.removesuffix("Op").upper()
        return f"{op.name} = {kind} {format_shape(op.outputs[0].shape)}"
    printer = Printer()
    return f"{op.name}({', '.join(map(printer.name, op.axis))}) = {', '.join(map(printer.expr, op.body))}"
