"""Matrix products and convolutions in tile registers: Intel's AMX."""

from __future__ import annotations

from tilewright.kernels.cpu import contraction, conv, matmul
from tilewright.kernels.cpu.amx.loops import TileLoops
from tilewright.kernels.cpu.amx.operands import TileMatmul, is_pointwise
from tilewright.kernels.cpu.amx.strip import TileConvolution
from tilewright.kernels.cpu.arithmetic import suits
from tilewright.kernels.cpu.machine import Machine
from tilewright.kernels.fused import Fused
from tilewright.kernels.gemm import Gemm
from tilewright.kernels.recorder import Recorder
from tilewright.matrix_instructions import MatrixInstruction


def applies(fused: Fused, machine: Machine) -> bool:
    if not (machine.target.tile_products and (matmul.applies(fused, machine) or conv.applies(fused, machine))):
        return False
    gemm = Gemm(fused)
    return _instruction(gemm, machine) is not None and (is_pointwise(gemm) or isinstance(gemm.inner, int))


def build(fused: Fused, recorder: Recorder, machine: Machine) -> None:
    gemm = Gemm(fused)
    instruction = _instruction(gemm, machine)
    assert instruction is not None
    problem = (TileMatmul if is_pointwise(gemm) else TileConvolution)(gemm, machine, instruction)
    contraction.launch(TileLoops(problem, recorder, recorder.choose(problem.candidates())), recorder)


def _instruction(gemm: Gemm, machine: Machine) -> MatrixInstruction | None:
    return next((each for each in machine.target.tile_products if suits(each, gemm)), None)
