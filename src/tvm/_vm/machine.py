"""The module behind a `VirtualMachine`. It knows only flat lists of arrays, so it can be used through RPC."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.runtime.inputs import describe
from tilewright.runtime.plan import Plan
from tvm._graph.executor import wall_time
from tvm._vm.program import LoadedProgram, Signature
from tvm.error import InvalidValue, TVMError
from tvm.runtime.container import ADT
from tvm.runtime.devices import Device, cpu
from tvm.runtime.module import Module, Timed
from tvm.runtime.ndarray import NDArray
from tvm.runtime.profiling import Duration, Percent, Report

ENTRY = "main"
NAIVE_ALLOCATOR, POOLED_ALLOCATOR = 1, 2
_EXPORTED = ("init", "get_signature", "set_input", "set_one_input", "get_output", "get_num_outputs", "profile")


def require_entry(func_name: object) -> None:
    if func_name != ENTRY:
        raise InvalidValue(f'an executable has only "{ENTRY}", with all that it calls inside it, and no {func_name!r}')


class Machine(Module):
    """One thread at a time may use it."""

    type_key = "VirtualMachine"

    def __init__(self, plan: Plan, signature: Signature) -> None:
        super().__init__()
        self._plan, self._signature = plan, signature
        self._loaded: LoadedProgram | None = None
        self._devices: list[Device] = []
        self._keeps_memory = True
        self._inputs: dict[int, NDArray] = {}
        self._outputs: list[NDArray] | None = None

    def _find(self, name: str, query_imports: bool) -> Callable[..., Any] | None:
        if name in ("invoke", "invoke_stateful"):
            function = getattr(self, name)
            return Timed(function, lambda func_name: self._timer(lambda: function(func_name)))
        if name == "invoke_end_to_end":
            return Timed(self._invoke_end_to_end, self._end_to_end_timer)
        return getattr(self, name) if name in _EXPORTED else None

    def _timer(self, call: Callable[[], object]) -> Callable[[int], float]:
        def repeat(number: int) -> None:
            for _ in range(number):
                call()

        return lambda number: wall_time(lambda: repeat(number), [each.native for each in self._devices])

    def init(self, *numbers: int) -> None:
        """Takes the type, the index and the allocator of each device in turn."""
        self._devices = list(map(Device, numbers[::3], numbers[1::3]))
        given, needed = {each.native.kind for each in self._devices}, {each.device for each in self._plan.kernels}
        if needed and (needed - given - {"cpu"} or needed.isdisjoint(given)):
            raise InvalidValue(f"{self._devices} can't run code for the target {self._plan.target}")
        self._loaded = LoadedProgram(self._plan, self._devices)
        self._keeps_memory = NAIVE_ALLOCATOR not in numbers[2::3]

    def get_signature(self) -> str:
        return self._signature.json()

    def set_input(self, func_name: str, *arrays: NDArray) -> None:
        require_entry(func_name)
        if len(arrays) != len(self._plan.inputs):
            raise InvalidValue(f"{func_name} takes {len(self._plan.inputs)} tensors, not {len(arrays)}")
        self._inputs = dict(enumerate(arrays))

    def set_one_input(self, func_name: str, index: int, array: NDArray) -> None:
        require_entry(func_name)
        if index not in range(len(self._plan.inputs)):
            raise InvalidValue(f"{func_name} takes {len(self._plan.inputs)} tensors, so there is no input {index!r}")
        self._inputs[index] = array

    def _ready(self, func_name: str) -> tuple[LoadedProgram, list[Any]]:
        require_entry(func_name)
        if self._loaded is None:
            raise TVMError("the machine has no devices yet; make it with VirtualMachine(executable, device)")
        if len(self._inputs) < len(self._plan.inputs):
            unset = [describe(port) for n, port in enumerate(self._plan.inputs) if n not in self._inputs]
            raise TVMError(f"can't run: no value was given for {', '.join(unset[:8])}{' ...' * (len(unset) > 8)}")
        return self._loaded, [getattr(array, "native", array) for _, array in sorted(self._inputs.items())]

    def invoke_stateful(self, func_name: str) -> None:
        self._outputs = None
        loaded, inputs = self._ready(func_name)
        self._outputs = loaded.run(inputs)
        if not self._keeps_memory:
            loaded.executor.release_memory()

    def invoke(self, func_name: str) -> NDArray | ADT:
        self.invoke_stateful(func_name)
        return self._signature.grouped(self._results())

    def _end_to_end_timer(self, func_name: str, *arrays: NDArray) -> Callable[[int], float]:
        on_host = [each.copyto(cpu()) for each in arrays]
        return self._timer(lambda: self._invoke_end_to_end(func_name, *on_host))

    def _invoke_end_to_end(self, func_name: str, *arrays: NDArray) -> None:
        self.set_input(func_name, *arrays)
        self.invoke_stateful(func_name)
        for output in self._results():
            output.numpy()

    def _results(self) -> list[NDArray]:
        if self._outputs is None:
            raise TVMError("there are no outputs yet: set the inputs and call invoke_stateful")
        return self._outputs

    def get_num_outputs(self) -> int:
        return len(self._plan.outputs)

    def get_output(self, index: int) -> NDArray:
        if index not in range(len(self._plan.outputs)):
            raise InvalidValue(f"there is no output {index!r}: the function has {len(self._plan.outputs)}")
        return self._results()[index]

    def profile(self, func_name: str) -> str:
        """A `Report` of one run after another to warm up, as JSON."""
        self.invoke_stateful(func_name)
        loaded, inputs = self._ready(func_name)
        times = loaded.executor.time_steps(dict(zip(loaded.names, inputs, strict=True)))
        rows = [
            {
                "Name": step.name,
                "Duration (us)": Duration(seconds * 1e6),
                "Percent": Percent(100 * seconds / (sum(times) or 1)),
                "Operators": ", ".join(step.nodes),
            }
            for step, seconds in zip(self._plan.steps, times, strict=True)
        ]
        return Report(rows, {}, {}).json()  # type: ignore[arg-type]
