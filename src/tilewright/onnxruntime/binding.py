"""I/O binding: inputs and outputs that are given once, and may lie in the caller's memory on any device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tilewright.onnxruntime.errors import InvalidArgument
from tilewright.onnxruntime.values import Content, ElementType, OrtValue, at_address, named_device, on_device, on_host
from tilewright.runtime.array import Array
from tilewright.runtime.device import Device

if TYPE_CHECKING:
    from tilewright.onnxruntime.session import InferenceSession


class IOBinding:
    """Outputs come in the order in which they were first bound."""

    def __init__(self, session: InferenceSession) -> None:
        self._inputs: dict[str, OrtValue] = {}
        self._places: dict[str, OrtValue | Device] = {}
        """For each output, the memory that it is written to, or else the device on which it gets new memory."""
        self._outputs: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self._inputs[name] = OrtValue.ortvalue_from_numpy(arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self._inputs[name] = at_address(named_device(device_type, device_id), element_type, shape, buffer_ptr)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._places[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: ElementType | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        device = named_device(device_type, device_id)
        if buffer_ptr is None:
            self._places[name] = device
        elif element_type is None or shape is None:
            raise ValueError(f"the output {name!r} is given memory, and so needs an element_type and a shape")
        else:
            self._places[name] = at_address(device, element_type, shape, buffer_ptr)

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._places, self._outputs = {}, []

    def synchronize_inputs(self) -> None:
        _wait_for(list(self._inputs.values()))

    def synchronize_outputs(self) -> None:
        _wait_for(self._outputs)

    def get_outputs(self) -> list[OrtValue]:
        return list(self._outputs)

    def copy_outputs_to_cpu(self) -> list[Content]:
        return [
            y.numpy().copy() if y.device_name() == "cpu" and y.is_tensor() else on_host(y._content)
            for y in self._outputs
        ]

    def _deliver(self, results: Sequence[Content]) -> None:
        """Nothing is written unless all of them fit."""
        bound = list(zip(self._places.items(), map(OrtValue, results), strict=True))
        for (name, place), result in bound:
            if isinstance(place, OrtValue) and _described(place) != _described(result):
                raise InvalidArgument(f"output {name!r} is {_described(result)}, but is bound to {_described(place)}")
        self._outputs = []
        for (_, place), result in bound:
            if isinstance(place, OrtValue):
                place.update_inplace(result)
            self._outputs.append(place if isinstance(place, OrtValue) else OrtValue(on_device(result._content, place)))
        self.synchronize_outputs()


def _described(value: OrtValue) -> str:
    return f"{value.data_type()} of shape {value.shape()}"


def _wait_for(values: Sequence[OrtValue]) -> None:
    for device in {value._content.device for value in values if isinstance(value._content, Array)}:
        device.synchronize()
