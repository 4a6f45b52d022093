"""Winograd's F(4, 3) needs a quarter of a direct convolution's products, but four times its weights."""

from tilewright.kernels.cpu.machine import Machine
from tilewright.kernels.cpu.winograd.choice import Choice, applies, candidates
from tilewright.kernels.cpu.winograd.floats import FloatWinograd
from tilewright.kernels.cpu.winograd.folding import folded
from tilewright.kernels.cpu.winograd.integers import IntegerWinograd
from tilewright.kernels.fused import Fused
from tilewright.kernels.recorder import Recorder

__all__ = ["Choice", "applies", "build", "candidates", "folded"]


def build(fused: Fused, recorder: Recorder, machine: Machine, choice: Choice) -> None:
    (FloatWinograd if fused.dtype.is_float else IntegerWinograd)(fused, recorder, machine, choice).build()
