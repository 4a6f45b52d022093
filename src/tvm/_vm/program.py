"""A compiled Relay function."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tilewright.runtime.cpu.host import thread_count
from tilewright.runtime.executor import Executor
from tilewright.runtime.plan import Plan
from tvm._vm.values import Form, Tensor, each_leaf, flat
from tvm.runtime.container import ADT, tuple_object
from tvm.runtime.devices import Device
from tvm.runtime.ndarray import NDArray
from tvm.runtime.threads import requested_threads


@dataclass(frozen=True)
class Signature:
    """Its tensors are the Plan's inputs and outputs, in order."""

    names: tuple[str, ...]
    params: tuple[Form, ...]
    result: Form

    def json(self) -> str:
        return json.dumps([self.names, self.params, self.result])

    def require_fit(self, plan: Plan) -> None:
        ends = (self.params, plan.inputs), (self.result, plan.outputs)
        is_named = len(self.names) == len(self.params) and all(isinstance(name, str) for name in self.names)
        if not is_named or any(list(flat(form)) != [port.dtype for port in ports] for form, ports in ends):
            raise ValueError("the signature is another Plan's")

    def grouped(self, outputs: Iterable[NDArray]) -> NDArray | ADT:
        remaining = iter(outputs)
        result: NDArray | ADT = each_leaf(lambda _: next(remaining), self.result, tuple_object)
        return result


class LoadedProgram:
    def __init__(self, plan: Plan, devices: Sequence[Device]) -> None:
        self.executor = Executor(plan, thread_count(requested_threads()), [each.native for each in devices])
        self.names = [port.name for port in plan.inputs]

    def run(self, inputs: Iterable[Tensor]) -> list[NDArray]:
        """New arrays, on the devices that computed them."""
        return list(map(NDArray, self.executor.run(dict(zip(self.names, inputs, strict=True)), on_device=True)))
