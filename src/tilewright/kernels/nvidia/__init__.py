"""The kernel families for NVIDIA's tensor cores, from sm_80 on. What they don't take goes to the portable ones."""

from __future__ import annotations

from tilewright import ops
from tilewright.dtype import BFLOAT16, FLOAT16, FLOAT32
from tilewright.ir.shapes import is_static
from tilewright.kernels import gpu
from tilewright.kernels.fused import Fused
from tilewright.kernels.nvidia import attention, contraction, costs, norm, overlap, products
from tilewright.kernels.recorder import Recorder
from tilewright.target import GpuTarget

_FEWEST_GROUP_CHANNELS = 4
_THREADS = 384


def build(fused: Fused, recorder: Recorder, target: GpuTarget) -> None:
    if target.capability >= 80 and target.max_threads >= _THREADS and norm.applies(fused):
        norm.build(fused, recorder, target)
    elif not (_suits_tensor_cores(fused, target) and _build_on_tensor_cores(fused, recorder, target)):
        gpu.build(fused, recorder, target)
    recorder.rewrite_launches(lambda function: overlap.overlapping(function, target, recorder.is_fixed))


def _suits_tensor_cores(fused: Fused, target: GpuTarget) -> bool:
    if target.capability < 80 or fused.op not in (ops.matmul, ops.conv, ops.attention):
        return False
    if target.max_threads < _THREADS or fused.has_empty_tensor:
        return False
    dtype = fused.operands[0].dtype
    narrow = dtype in (FLOAT16, BFLOAT16) or (dtype is FLOAT32 and target.tf32 and fused.op is not ops.attention)
    return narrow and fused.operands[1].dtype is dtype and fused.dtype in (dtype, FLOAT32)


def _build_on_tensor_cores(fused: Fused, recorder: Recorder, target: GpuTarget) -> bool:
    if fused.op is ops.attention:
        blockings = attention.candidates(fused, target)
        if blockings:
            attention.build(fused, recorder, target, recorder.choose(blockings))
        return bool(blockings)
    weights = fused.operands[1]
    thin = fused.attrs.get("groups", 1) > 1 and is_static(weights.shape) and weights.shape[1] < _FEWEST_GROUP_CHANNELS
    if (fused.op is ops.conv and (thin or not is_static(weights.shape))) or target.max_shared_bytes < costs.LEAST_BYTES:
        return False
    problem = (products.describe_matmul if fused.op is ops.matmul else products.describe_conv)(fused, recorder, target)
    contraction.build(recorder, target, problem, recorder.choose(costs.candidates(problem, target)))
    return True
