"""Which dense layers stream their weights, and how the blocks divide their columns."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright import ops
from tilewright.dtype import DType
from tilewright.graph.nodes import Node, typical
from tilewright.ir import Dim, Expr
from tilewright.ir.shapes import is_empty, is_static, product
from tilewright.kernels.nvidia.instructions import CHUNK, WARP, find_multiply
from tilewright.ops.packed import PANEL, PackedFormat, packed_matmul
from tilewright.target import GpuTarget

_MOST_TYPICAL_ROWS = 32
_FEWEST_WEIGHTS = 1 << 22
"""For a fixed number of rows. A smaller matrix is bound by latency, which the GEMM's model knows better."""
_LARGEST_GROUP = 256
_DEEPEST = 1 << 16
"""Longer sums would have to be blocked."""
_LEAST_SHARED_BYTES = 96 << 10


@dataclass(frozen=True)
class Layer:
    """`rows` of activations of a 16-bit type, by constant weights of that type or in packed `form`."""

    rows: Dim
    columns: int
    depth: int
    dtype: DType
    form: PackedFormat | None

    def panel_bytes(self, depth: int) -> int:
        """Of sixteen columns' weights, to that depth."""
        if self.form is None:
            return PANEL * depth * self.dtype.bytes
        _, groups, words = self.form.shape(PANEL, depth)
        return groups * words * 4


def layer_of(node: Node, target: GpuTarget, dtype: DType | None = None) -> Layer | None:
    """If the node is such a layer, or would be with activations of this type."""
    if node.op not in (ops.matmul, packed_matmul) or target.libs or target.max_shared_bytes < _LEAST_SHARED_BYTES:
        return None
    (x, weights), shape, form = node.operands, node.output.shape, node.attrs.get("form")
    dtype = dtype or x.dtype
    if dtype.bits != 16 or find_multiply(target, dtype, WARP) is None or is_empty((*shape, *x.shape)):
        return None
    if not weights.is_constant or weights.is_late or node.output.dtype.bits > 32 or not node.output.dtype.is_float:
        return None
    depth = node.attrs["columns"] if form else typical(weights.shape[0])
    layer = Layer(product(shape[:-1]), typical(shape[-1]), depth, dtype, form)
    if depth > _DEEPEST or depth % (CHUNK // dtype.bytes):
        return None
    if form is not None:
        return layer if _can_decode(form, node.attrs.get("may_quantise", False)) else None
    if weights.ndim != 2 or weights.dtype is not dtype or typical(layer.rows) > _MOST_TYPICAL_ROWS:
        return None
    is_small = is_static([layer.rows]) and layer.columns * depth < _FEWEST_WEIGHTS
    return None if is_small else layer


def _can_decode(form: PackedFormat, may_quantise: bool) -> bool:
    """Levels must be whole numbers. Offsets are summed apart, which can turn an infinity into NaN."""
    has_whole_levels = form.zero_points is None or not form.zero_points.is_float
    return _LARGEST_GROUP % form.group == 0 and has_whole_levels and (may_quantise or not form.has_offsets)


@dataclass(frozen=True)
class Columns:
    """Each block has `width` of them. With a `distance`, its second half lies so far beyond its first."""

    width: int
    distance: int

    def of(self, block: Expr, place: Expr) -> Expr:
        """The column at a place in a block. Spare places lie beyond the last column."""
        if not self.distance:
            return block * self.width + place
        half = self.width // 2
        pair = block * half + place % half
        return pair // self.distance * 2 * self.distance + place // half * self.distance + pair % self.distance

    def place(self, column: Expr) -> Expr:
        """Of a column, in the block that has it."""
        if not self.distance:
            return column % self.width
        half = self.width // 2
        pair = column // (2 * self.distance) * self.distance + column % self.distance
        return column // self.distance % 2 * half + pair % half
