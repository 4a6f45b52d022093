"""Dense layers that are bound by reading their weights: those with few rows, and all with packed weights.

One row, up to sixteen, and more each have a kernel. All read the same weights, and the others' grids are empty. The
group may begin with a norm, and end with an operator that combines two columns.
"""

from __future__ import annotations

from collections.abc import Callable

from tilewright import ops
from tilewright.dtype import DType
from tilewright.graph.fusion import Group
from tilewright.graph.nodes import Node, Value, typical
from tilewright.ir import Attributes, Builder, as_index
from tilewright.ir.shapes import product, round_up, same_shape, same_size
from tilewright.kernels.fused import Fused
from tilewright.kernels.gpu import grid
from tilewright.kernels.nvidia import norm, overlap
from tilewright.kernels.nvidia.operands import Strided, with_runs
from tilewright.kernels.nvidia.streamed.block import Block, Job, grid_of
from tilewright.kernels.nvidia.streamed.layer import layer_of
from tilewright.kernels.nvidia.streamed.tiles import ROWS, budgets, choose_tile
from tilewright.kernels.operand import Operand
from tilewright.kernels.recorder import Recorder
from tilewright.ops.packed import PANEL
from tilewright.ops.rules import normal_axis
from tilewright.ops.transformer import gate_halves, rotate_heads
from tilewright.target import GpuTarget

_WIDEST_NORM = 8192
_NORM_THREADS = 256
_DEEPEST_STEP = 2048


def serves(node: Node, target: GpuTarget, dtype: DType | None = None) -> bool:
    """Whether the node is a layer for these kernels, or would be with activations of this type."""
    return layer_of(node, target, dtype) is not None


def applies(fused: Fused, target: GpuTarget) -> bool:
    return fused.lead is not None or serves(fused.anchor, target)


def chains(lead: Group, follower: Group, target: GpuTarget) -> bool:
    """Whether a norm can lead a layer, or a layer lead what combines its columns."""
    if not all(node.op.kind is ops.Kind.ELEMENTWISE for node in lead.epilogue):
        return False
    if serves(follower.anchor, target):
        x = follower.anchor.operands[0]
        is_norm = norm.is_along_rows(lead.anchor) and same_shape(lead.anchor.output.shape, x.shape)
        return is_norm and typical(x.shape[-1]) <= _WIDEST_NORM
    distance = _distance(follower.anchor)
    return distance is not None and distance % PANEL == 0 and serves(lead.anchor, target)


def _distance(node: Node) -> int | None:
    """Between the columns that an operator combines, if they lie in runs that long. It is 0 for neighbours."""
    if node.op is gate_halves:
        return typical(node.output.shape[-1])
    if node.op is not rotate_heads:
        return None
    angles, size = node.operands[1].shape[-1], typical(node.output.shape[-1])
    if node.attrs["interleaved"]:
        return 0 if size % 2 == 0 else None
    return size // 2 if same_size(2 * angles, size) else None


def build(fused: Fused, recorder: Recorder, target: GpuTarget) -> None:
    job = _job(fused, recorder, target)
    layer, lead, budget, fewer = job.layer, job.anchor.lead, recorder.choose(budgets(job.layer)), 0
    stored: Strided | None = None
    for rows in ROWS:
        is_wanted = as_index(layer.rows) > fewer
        if rows != ROWS[-1]:
            is_wanted = is_wanted & (layer.rows <= rows)
        fewer, launches = rows, grid.only_if(is_wanted)
        if same_size(launches, 0):
            continue
        source: Strided | Callable[[Operand], Fused]
        if lead is not None and rows == 1:
            source, reserved = lead, round_up(layer.depth, _DEEPEST_STEP) * layer.dtype.bytes
        else:
            source = stored = stored or _activations(job, recorder, target)
            reserved = 0
        tile = choose_tile(layer, rows, target, budget, is_paired=job.distance > 0, reserved=reserved)
        b, count = Builder(), product([*grid_of(layer, tile), launches])
        with b.threads(count, "blockIdx.x") as number, b.threads(tile.threads, "threadIdx.x") as thread:
            Block(b, job, tile, target, number, thread).run(source)
        attributes = Attributes(min_blocks=tile.blocks_by_registers, starts_early=overlap.is_available(target))
        recorder.launch(b, job.anchor.op.name, attributes)


def _job(fused: Fused, recorder: Recorder, target: GpuTarget) -> Job:
    distance = _distance(fused.anchor)
    follower = None if distance is None else fused
    own = fused.lead if follower and fused.lead else lambda _: fused
    anchor = own(fused.operands[0])
    layer, weights = layer_of(anchor.anchor, target), anchor.operands[1]
    assert layer is not None
    buffer = recorder.prepared(weights, _as_it_is if layer.form else _by_column)
    return Job(layer, buffer, own, anchor, follower, distance or 0)


def _as_it_is(words: Value) -> Value:
    return words


def _by_column(weights: Value) -> Value:
    """That is how checkpoints and embeddings have them, so a tied table is held once."""
    node = weights.node
    if node is not None and node.op is ops.transpose and normal_axis(node.attrs["axes"][0], 2) == 1:
        return node.operands[0]
    return ops.transpose(weights, axes=(1, 0))


def _activations(job: Job, recorder: Recorder, target: GpuTarget) -> Strided:
    """In memory. For more than one row, a norm is a launch of its own, since each block would repeat it."""
    x, lead = job.anchor.operands[0], job.anchor.lead
    if lead is None:
        return with_runs(recorder, target, x)
    b, normalised = Builder(), recorder.temporary("normalised", x.dtype, x.shape)
    rows = product([job.layer.rows, grid.only_if(job.layer.rows > 1)])
    with grid.blocks(b, target, rows, _NORM_THREADS) as (row, thread):
        overlap.wait_briefly(b, target)
        norm.standardise(b, lead(Operand.of(normalised)), grid.Team(target, thread, _NORM_THREADS), row, 64)
    recorder.launch(b, "norm", Attributes(starts_early=overlap.is_available(target)))
    return Strided(normalised, 0, normalised.strides)
