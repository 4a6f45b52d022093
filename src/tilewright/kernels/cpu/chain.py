"""A convolution and the depthwise convolution or pooling after it, line by line, so that what passes between them
never leaves the core's own cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright import ops
from tilewright.graph.fusion import Group
from tilewright.graph.nodes import typical
from tilewright.ir import Builder, Expr, maximum, minimum, select
from tilewright.ir.shapes import is_empty, is_static, product, smaller, unravel
from tilewright.kernels.cpu import window, winograd
from tilewright.kernels.cpu.blocking import Blocking
from tilewright.kernels.cpu.contraction import Loops
from tilewright.kernels.cpu.conv import Convolution
from tilewright.kernels.cpu.machine import TILED, Machine, share
from tilewright.kernels.cpu.tile import Tile
from tilewright.kernels.fused import Fused
from tilewright.kernels.gemm import Gemm
from tilewright.kernels.operand import Operand
from tilewright.kernels.recorder import Recorder
from tilewright.ops.windows import Slide

_LINES_PER_REPEAT = 12
"""Each task computes its first lines again, so it takes at least this many for each of those."""


@dataclass(frozen=True)
class Choice:
    blocking: Blocking
    patch: window.Patch


def pays(lead: Group, follower: Group, machine: Machine) -> bool:
    """Only where memory is the limit: the lead has few weights, and its result is more than the caches hold."""
    conv, link = lead.anchor, follower.anchor.operands[0]
    if conv.op is not ops.conv or link.ndim != 4 or not window.applies(follower.anchor) or window.applies(conv):
        return False
    weights, slide, target = conv.operands[1], follower.anchor.attrs["window"][0], machine.target
    sizes = [*link.shape[1:], *conv.operands[0].shape[1:]]
    if not (is_static(weights.shape) and all(isinstance(size, int) for size in sizes)) or is_empty(link.shape):
        return False
    channels, height, width = map(typical, link.shape[1:])
    lines = typical(link.shape[0]) * height // machine.threads
    line_bytes = width * channels * link.dtype.bytes
    return (
        conv.attrs.get("groups", 1) == 1
        and all(node.op.kind is ops.Kind.ELEMENTWISE for node in lead.epilogue)
        and typical(product(weights.shape)) * 4 <= target.l2_bytes / 16
        and not winograd.applies(conv, machine)
        and not any(each.left is conv.operands[0].dtype for each in target.tile_products)
        and lines * line_bytes > target.l2_bytes / 2 > slide.reach * line_bytes
        and lines >= _LINES_PER_REPEAT * (slide.reach - slide.stride)
    )


def build(fused: Fused, recorder: Recorder, machine: Machine) -> None:
    assert fused.lead is not None
    b, link = Builder(), fused.operands[0]
    slide: Slide = fused.attrs["window"][0]
    images, (_, channels, height, width) = fused.shape[0], link.shape
    parts = _parts(typical(images), typical(fused.shape[2]), slide, machine)
    with b.parallel(images * parts) as task:
        image, part = unravel(task, [images, parts])
        kept = b.allocate("lines", link.dtype, [slide.reach, width, channels])

        def element(at: Sequence[Expr]) -> Expr:
            return kept[at[2] % slide.reach, at[3], at[1]]

        ring = Operand(link.dtype, link.shape, element)
        conv = Convolution(Gemm(fused.lead(ring)), machine, by_line=True)
        chosen = recorder.choose(_candidates(fused, conv, machine))
        lines, loops = window.Lines(fused, recorder, machine, chosen.patch), Loops(conv, recorder, chosen.blocking)
        first, count = share(fused.shape[2], parts, part)
        with b.loop(count, "line") as offset:
            top = slide.source(first + offset, 0)
            begin = maximum(select(offset.equal(0), top, top + max(0, slide.reach - slide.stride)), 0)
            with b.loop(minimum(top + slide.reach, height) - begin, "new") as new, b.loop(loops.row_splits) as split:
                loops.emit(b, [image, begin + new, begin * 0], split, 0)
            lines.emit(b, ring, image, [first + offset])
    recorder.launch(b, f"conv_{lines.name}", TILED)


def _candidates(fused: Fused, conv: Convolution, machine: Machine) -> list[Choice]:
    """Best first. A task takes whole lines, so it is the best blocking of each tile that keeps the columns together."""
    blockings: dict[Tile, Blocking] = {}
    for blocking in conv.candidates(Machine(machine.target, threads=1)):
        if blocking.column_splits == 1:
            blockings.setdefault(blocking.tile, blocking)
    return [Choice(blocking, patch) for patch in window.candidates(fused, machine) for blocking in blockings.values()]


def _parts(images: int, lines: int, slide: Slide, machine: Machine) -> int:
    """How many tasks an image is cut into: two for each thread if they are long enough, else one."""
    most = max(1, lines * slide.stride // (_LINES_PER_REPEAT * 2 * max(1, slide.reach - slide.stride)))
    one_each = -(-machine.threads // max(1, images))
    return typical(smaller(lines, 2 * one_each if machine.threads > 1 and 2 * one_each <= most else one_each))
