"""A block-quantised matrix of constants, as front ends make and use it. `ops/packed.py` has its layout."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tilewright import ops
from tilewright.dtype import BFLOAT16, FLOAT16, FLOAT32, UINT8
from tilewright.errors import Error
from tilewright.graph.constants import constant_array
from tilewright.graph.nodes import Value, typical
from tilewright.ir.shapes import format_shape
from tilewright.ops.gguf import BLOCK_FORMATS
from tilewright.ops.packed import UNIT, PackedFormat, packed_matmul, packed_take, unpack
from tilewright.ops.repacking import GGUF_FORMATS, pack_codes, pack_gguf

_SCALE_TYPES = (FLOAT16, BFLOAT16, FLOAT32)


@dataclass(frozen=True)
class PackedMatrix:
    """It has a row for each output of a layer, or for each entry of an embedding. All its uses share its `words`."""

    words: Value
    form: PackedFormat
    rows: int
    columns: int

    @staticmethod
    def from_gguf(data: Value, name: str) -> PackedMatrix:
        """`data` has the bytes of each row, and `name` is one of `GGUF_FORMATS`."""
        if name not in GGUF_FORMATS:
            raise Error(f"blocks of the type {name!r} can't stay packed; those of {', '.join(GGUF_FORMATS)} can")
        stored = BLOCK_FORMATS[name]
        rows, nbytes = _matrix_shape(data)
        if data.dtype is not UINT8 or nbytes % stored.nbytes:
            raise Error(f"{data} doesn't have rows of whole {name} blocks, which take {stored.nbytes} bytes each")
        columns = nbytes // stored.nbytes * stored.elements
        return PackedMatrix(pack_gguf(data, name=name, columns=columns), GGUF_FORMATS[name], rows, columns)

    @staticmethod
    def from_codes(
        codes: Value, scales: Value, zero: Value | int, *, bits: int, block: int, columns: int, per_byte: int = 1
    ) -> PackedMatrix:
        """The elements are (code - zero) * scale.

        `codes` is uint8, with `per_byte` codes in each byte, the first lowest. Its rows may have padding. `scales` has
        a column for each block, and so has `zero`, which is uint8 or floats, unless it is one number for all.
        """
        (rows, nbytes), zero_points = _matrix_shape(codes), zero if isinstance(zero, Value) else None
        if codes.dtype is not UINT8 or per_byte not in (1, 2, 4) or not 1 <= bits <= 8 // per_byte:
            raise Error(f"{codes} can't hold {per_byte} codes of {bits} bits in each byte")
        if not 0 < columns <= nbytes * per_byte:
            raise Error(f"{codes} doesn't hold rows of {columns} codes of {bits} bits")
        if not can_pack(block, columns):
            raise Error(f"blocks of {block} can't stay packed; they must be 16, a multiple of 32, or whole rows")
        blocks = -(-columns // block)
        for part, types in ((scales, _SCALE_TYPES), (zero_points, (UINT8, *_SCALE_TYPES))):
            if part is not None and (_matrix_shape(part) != (rows, blocks) or part.dtype not in types):
                raise Error(f"expected {' or '.join(types)} of the shape {format_shape((rows, blocks))}, not {part}")
        if isinstance(zero, int) and not 0 <= zero <= 255:
            raise Error(f"the zero point {zero} is not a byte")
        form = PackedFormat(
            bits=bits,
            block=-(-columns // UNIT) * UNIT if blocks == 1 else block,
            scales=scales.dtype,
            zero=zero if isinstance(zero, int) else 0,
            zero_points=zero_points.dtype if zero_points else None,
        )
        words = pack_codes(codes, scales, zero_points, form=form, columns=columns, per_byte=per_byte)
        return PackedMatrix(words, form, rows, columns)

    def linear(self, x: Value, *, may_quantise: bool) -> Value:
        """From (..., columns) to (..., rows). If it `may_quantise`, kernels may round `x` to int8 by block."""
        if x.ndim == 1:
            return ops.squeeze(self.linear(ops.expand_dims(x, [0]), may_quantise=may_quantise), [0])
        return packed_matmul(
            x, self.words, form=self.form, rows=self.rows, columns=self.columns, may_quantise=may_quantise
        )

    def take(self, indices: Value) -> Value:
        """Rows, in float32."""
        return packed_take(self.words, indices, form=self.form, rows=self.rows, columns=self.columns)

    def unpacked(self) -> Value:
        """A constant of float32, which is no longer packed."""
        return unpack(self.words, form=self.form, rows=self.rows, columns=self.columns)


def can_pack(block: int, columns: int) -> bool:
    return block > 0 and (block == UNIT // 2 or block % UNIT == 0 or block >= columns)


def pads_finitely(scales: Value, columns: int) -> bool:
    """Whether the codes that fill up a row's last unit stand for finite weights. Products multiply them by zeros."""
    if columns % UNIT == 0:
        return True
    largest = np.abs(constant_array(scales).astype("float32")).max()
    return bool(largest <= np.finfo("float32").max / 256)


def _matrix_shape(value: Value) -> tuple[int, int]:
    if not value.is_constant or value.is_late or value.ndim != 2 or 0 in value.shape:
        raise Error(f"only a constant matrix with some elements can be packed, not {value}")
    return typical(value.shape[0]), typical(value.shape[1])
