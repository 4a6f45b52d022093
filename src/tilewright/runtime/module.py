"""A built schedule, as a function that works in place on its caller's arrays."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.dtype import as_dtype
from tilewright.errors import Error
from tilewright.runtime import records
from tilewright.runtime.array import Array
from tilewright.runtime.cpu.host import thread_count
from tilewright.runtime.device import Device, get_device, target_device
from tilewright.runtime.executor import Executor
from tilewright.runtime.inputs import describe
from tilewright.runtime.memory import aligned_copy
from tilewright.runtime.migration import plan_of
from tilewright.runtime.plan import Plan, Port
from tilewright.runtime.validate import validate

_ENVELOPE = records.Envelope(b"\x89TWK\r\n\x1a\n", 3, "kernel")
_SIGNATURES_REMEMBERED = 256


class Module:
    """Takes an array for each tensor and a number for each variable that it was built with.

    On a CPU the arrays may be NumPy's. `threads` is how many share its parallel loops; by default, one for each core.
    """

    def __init__(
        self, name: str, plan: Plan, device: str, written: Sequence[int], source: Callable[[str], str] | None = None
    ) -> None:
        self.name, self.plan, self.device, self._written, self._source = name, plan, device, tuple(written), source
        self.threads: int | None = None
        self._executors: dict[tuple[Device, int], Executor] = {}
        self._accepted: dict[Hashable, Executor] = {}

    def __repr__(self) -> str:
        return f"<Module {self.name}({', '.join(map(describe, self.plan.inputs))}) for {self.device}>"

    def __call__(self, *arguments: Any) -> None:
        try:
            # Arguments like those of an earlier call need no second look.
            signature = tuple([(array.shape, array.dtype, array.device) for array in arguments])
            executor = self._accepted[signature, self.threads]
        except (AttributeError, KeyError, TypeError):
            self._prepare(arguments)()
        else:
            executor.run_in_place(arguments, signature)

    def array(self, values: np.ndarray, index: int | None = None) -> Array:
        """A copy of `values` on the target's device, or on another of its kind. Its `numpy()` copies them back."""
        device = target_device(self.plan.target, self.device) if index is None else get_device(self.device, index)
        return Array.from_numpy(np.asarray(values), device)

    def timer(self, *arguments: Any) -> Callable[[int], float]:
        """A function that runs this one a number of times on these arguments, and gives the seconds that took."""
        call, device = self._prepare(arguments), self._checked(arguments)[1]

        def run(number: int) -> None:
            for _ in range(number):
                call()

        return lambda number: device.time(lambda: run(number))

    def _prepare(self, arguments: Sequence[Any]) -> Callable[[], None]:
        values, device = self._checked(arguments)
        threads = thread_count(self.threads) if self.threads is not None else self._cores
        if (device, threads) not in self._executors:
            self._executors[device, threads] = Executor(self.plan, threads, [device])
        executor = self._executors[device, threads]
        signature = tuple([(x.shape, x.dtype, x.device) if isinstance(x, Array) else x for x in values])
        if all(isinstance(argument, Array) for argument in arguments):
            if len(self._accepted) >= _SIGNATURES_REMEMBERED:
                self._accepted.clear()
            self._accepted[signature, self.threads] = executor
        return functools.partial(executor.run_in_place, values, signature)

    @functools.cached_property
    def _cores(self) -> int:
        serial = all(kernel.device != "cpu" or kernel.grid == (1,) for kernel in self.plan.kernels)
        return 1 if serial else thread_count(None)

    def source(self, fmt: str = "") -> str:
        """A GPU's source text. For a CPU, what was given to LLVM, or with "asm", what it made of that."""
        if self.device != "cpu":
            return "\n".join(text.decode() for text in dict.fromkeys(kernel.source for kernel in self.plan.kernels))
        if self._source is None:
            raise Error(f"'{self.name}' was loaded as machine code, and has no source; build it again")
        return self._source(fmt)

    def record(self) -> dict[str, Any]:
        """For `records.encode`, which stores only once the code that several modules share."""
        plan = {**records.fields_of(self.plan), "constants": self.plan.constants.tobytes()}
        return {"name": self.name, "plan": plan, "device": self.device, "written": self._written}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Module:
        plan = plan_of(record["plan"], aligned_copy(record["plan"]["constants"]))
        validate(plan)
        return cls(**{**record, "plan": plan})

    def to_bytes(self) -> bytes:
        return _ENVELOPE.seal(self.record())

    @classmethod
    def from_bytes(cls, data: bytes) -> Module:
        """The data holds machine code, so load only what you trust."""
        return _ENVELOPE.open(data, cls.from_record)

    def _checked(self, arguments: Sequence[Any]) -> tuple[list[Any], Device]:
        """An array or a word for each argument, and the device that holds all the arrays."""
        ports = self.plan.inputs
        if len(arguments) != len(ports):
            takes = ", ".join(map(describe, ports))
            raise Error(f"'{self.name}' takes {len(ports)} arguments, but got {len(arguments)}. They are {takes}")
        values: list[Any] = []
        device = None
        for port, value in zip(ports, arguments, strict=True):
            if port.symbol:
                values.append(_as_word(port, value))
                continue
            if port.scope != "global":
                raise Error(f"argument {describe(port)} is a texture, so only a graph executor can call '{self.name}'")
            array = value if isinstance(value, Array) else self._wrap(port, value)
            if array.dtype != port.dtype:
                raise Error(f"argument {describe(port)} was given {array.dtype} values")
            if array.device is not device:
                if device is not None or array.device.kind != self.device:
                    wanted = (
                        f"'{self.name}' was built for {self.device}" if device is None else f"others are on {device}"
                    )
                    raise Error(f"argument {describe(port)} is on {array.device}, but {wanted}")
                device = array.device
            values.append(array)
        return values, device or target_device(self.plan.target, self.device).require()

    def _wrap(self, port: Port, value: Any) -> Array:
        if not (isinstance(value, np.ndarray) or hasattr(value, "__dlpack__")):
            raise Error(f"argument {describe(port)} must be an array, not a {type(value).__name__}")
        if isinstance(value, np.ndarray) and port.storage in self._written and not value.flags.writeable:
            raise Error(f"argument {describe(port)} is written to, but its array is read-only")
        try:
            array, dtype = Array.from_dlpack(value), as_dtype(port.dtype)
        except Error as error:
            raise Error(f"argument {describe(port)} can't be used: {error}") from None
        has_lanes = dtype.lanes > 1 and array.dtype is dtype.scalar and array.shape[-1:] == (dtype.lanes,)
        return array.view(array.shape[:-1], dtype) if has_lanes else array


def _as_word(port: Port, value: Any) -> int:
    dtype = as_dtype(port.dtype)
    if dtype.is_float and isinstance(value, numbers.Real | np.floating):
        with np.errstate(over="ignore"):
            return int(np.array(value, dtype.numpy).view(f"i{dtype.bytes}"))
    if (
        not dtype.is_float
        and isinstance(value, numbers.Integral | np.bool_)
        and dtype.lowest <= int(value) <= dtype.highest
    ):
        return int(value)
    raise Error(f"argument '{port.name}' must be a number of type {port.dtype}, not {value!r}")
