"""Block-quantised matrices: one layout for every format and device, and the operators that read it.

A matrix has a row for each output, and its blocks lie along the rows. An element is

    scale * (level - zero) + offset

where the level is its code, or the entry of a table at its code. Sixteen rows make a *panel*, and are interleaved, so
that one load gives a vector with a lane for each. A panel is a run of *groups*, which each hold whole blocks: the
`Field`s of their scales, and then those of their codes. Rows and columns are padded to whole panels and groups.

Codes lie in *units* of 32. A unit is eight *quads*: words whose four bytes are neighbouring codes, as the instructions
for dot products take them. Each of the `planes` has some of the codes' bits, in as many words a unit.
"""

from __future__ import annotations

import functools
import operator as operators
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tilewright import ir, te
from tilewright.dtype import FLOAT16, FLOAT32, INT32, DType
from tilewright.errors import Error
from tilewright.ir import Dim, Expr
from tilewright.ir.intrinsics import reinterpret
from tilewright.ir.shapes import format_shape
from tilewright.ops.definition import Kind, operator
from tilewright.ops.indexing import position
from tilewright.ops.pointwise import cast
from tilewright.ops.products import Contraction, Index, IndexMap
from tilewright.ops.properties import Application, Arrangement, Magnitude, Properties, always
from tilewright.ops.rules import Requirements, accumulator
from tilewright.te import Tensor, compute

PANEL = 16
UNIT = 32
QUADS = UNIT // 4
EACH_BYTE = 0x01010101


def planes(bits: int) -> list[tuple[int, int]]:
    """Cuts a number of so many bits into parts that divide a byte. Gives the lowest bit and the width of each."""
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    return [(sum(widths[:n]), width) for n, width in enumerate(widths)]


@dataclass(frozen=True)
class Field:
    """An array of the shape (count, PANEL), which starts so many bytes into a group."""

    dtype: DType
    count: int
    start: int

    @property
    def stop(self) -> int:
        return self.start + self.count * PANEL * self.dtype.bytes


@dataclass(frozen=True)
class Factors:
    """A second level of scales: so many `blocks` share a scale and an offset, each times a small integer."""

    blocks: int
    bits: int
    zero: int = 0


@dataclass(frozen=True, kw_only=True)
class PackedFormat:
    bits: int
    block: int
    scales: DType = FLOAT16
    """The type of the scales, and of the offsets."""
    zero: int = 0
    zero_points: DType | None = None
    """The type of each block's own zero, if it has one instead."""
    has_offsets: bool = False
    factors: Factors | None = None
    table: tuple[int, ...] = ()
    """Sixteen levels, from 0 to 255."""

    @property
    def group(self) -> int:
        """How many columns a group has."""
        return self.block * self.factors.blocks if self.factors else max(self.block, UNIT)

    @property
    def blocks(self) -> int:
        """In a group."""
        return self.group // self.block

    @functools.cached_property
    def fields(self) -> Mapping[str, Field]:
        scales = 1 if self.factors else self.blocks
        arrays = {"scales": (self.scales, scales)}
        if self.has_offsets:
            arrays["offsets"] = (self.scales, scales)
        if self.zero_points:
            arrays["zero_points"] = (self.zero_points, self.blocks)
        for _, width in planes(self.factors.bits if self.factors else 0):
            arrays[f"factors{width}"] = (INT32, -(-self.blocks * (1 + self.has_offsets) * width // 32))
        for _, width in planes(self.bits):
            arrays[f"codes{width}"] = (INT32, self.group // UNIT * width)
        fields, start = {}, 0
        for name, (dtype, count) in arrays.items():
            fields[name] = Field(dtype, count, start)
            start = fields[name].stop
        return fields

    def shape(self, rows: int, columns: int) -> tuple[int, int, int]:
        """That of a matrix's words: panels, groups, and the words of a group."""
        return -(-rows // PANEL), -(-columns // self.group), max(field.stop for field in self.fields.values()) // 4


@dataclass(frozen=True)
class Decoder:
    """One row's part of a group. `read` gives its element at an index of a field."""

    form: PackedFormat
    read: Callable[[Field, Dim], Expr]

    def scale(self, block: Dim) -> Expr:
        return self._multiplied("scales", block, block)

    def offset(self, block: Dim) -> Expr:
        return self._multiplied("offsets", block, self.form.blocks + block)

    def zero(self, block: Dim) -> Expr:
        if self.form.zero_points is None:
            return ir.const(self.form.zero, FLOAT32)
        return ir.cast(self.read(self.form.fields["zero_points"], block), FLOAT32)

    def _multiplied(self, name: str, block: Dim, factor: Dim) -> Expr:
        fields, factors = self.form.fields, self.form.factors
        if factors is None:
            return ir.cast(self.read(fields[name], block), FLOAT32)
        parts = []
        for low, width in planes(factors.bits):
            word = self.read(fields[f"factors{width}"], factor // (32 // width))
            parts.append((word >> ir.cast(factor % (32 // width) * width, INT32) & (1 << width) - 1) << low)
        whole = functools.reduce(operators.or_, parts) - factors.zero
        return ir.cast(self.read(fields[name], 0), FLOAT32) * ir.cast(whole, FLOAT32)

    def quad(self, unit: Dim, quad: Dim) -> Expr:
        parts = []
        for low, width in planes(self.form.bits):
            word = self.read(self.form.fields[f"codes{width}"], unit * width + quad % width)
            if width == 8:
                return word
            shift = quad // width * width
            if isinstance(shift, int):
                moved = word >> shift - low if shift >= low else word << low - shift
            else:
                moved = word >> ir.cast(shift, INT32) << low
            parts.append(moved & (((1 << width) - 1) << low) * EACH_BYTE)
        return functools.reduce(operators.or_, parts)

    def element(self, column: Expr) -> Expr:
        form, block = self.form, column // self.form.block
        code = self.quad(column // UNIT, column // 4 % QUADS) >> ir.cast(column % 4 * 8, INT32) & 255
        level = look_up(form.table, code) if form.table else code
        scaled = self.scale(block) * (ir.cast(level, FLOAT32) - self.zero(block))
        return scaled + self.offset(block) if form.has_offsets else scaled


def look_up(table: tuple[int, ...], index: Expr) -> Expr:
    """One of sixteen bytes, which are held four to a word."""
    a, b, c, d = (ir.const(int.from_bytes(bytes(table[k : k + 4]), "little"), "uint32") for k in range(0, 16, 4))
    word = ir.select(index < 8, ir.select(index < 4, a, b), ir.select(index < 12, c, d))
    return ir.cast(word >> ir.cast((index & 3) * 8, "uint32") & 255, INT32)


def _element(words: Tensor, form: PackedFormat, row: Expr, column: Expr) -> Expr:
    def read(field: Field, index: Dim) -> Expr:
        share, number = 4 // field.dtype.bytes, index * PANEL + row % PANEL
        word = words[row // PANEL, column // form.group, field.start // 4 + number // share]
        if share == 1:
            return reinterpret(word, field.dtype)
        bits = word >> ir.cast(number % share * field.dtype.bits, INT32) & (1 << field.dtype.bits) - 1
        return _as_float32(bits, field.dtype) if field.dtype.is_float else bits

    return Decoder(form, read).element(column % form.group)


def _as_float32(bits: Expr, dtype: DType) -> Expr:
    """From the bits of a 16-bit float, with no type that a device may lack."""
    if dtype is not FLOAT16:
        return reinterpret(bits << 16, FLOAT32)
    magnitude = bits & 0x7FFF
    normal = reinterpret((magnitude << 13) + ir.select(magnitude < 0x7C00, 112 << 23, 224 << 23), FLOAT32)
    value = ir.select(magnitude < 0x400, ir.cast(magnitude, FLOAT32) * 2.0**-24, normal)
    return ir.select(bits < 0x8000, value, -value)


@operator(Kind.MOVEMENT, Properties(widens=always))
def unpack(words: Tensor, *, form: PackedFormat, rows: int, columns: int) -> Tensor:
    """The whole matrix, in float32."""
    if words.dtype is not INT32 or words.shape != form.shape(rows, columns):
        raise Error(f"{words.dtype}{format_shape(words.shape)} is not a packed matrix of {rows} by {columns}")
    return compute((rows, columns), functools.partial(_element, words, form), "unpack")


@operator(Kind.HEAVY, Properties(gathers=True, arrangement=Arrangement.ROW_MAJOR, magnitude=Magnitude.EMBEDDING))
def packed_take(words: Tensor, indices: Tensor, *, form: PackedFormat, rows: int, columns: int) -> Tensor:
    """Rows of the matrix, in float32. As in `take`, a negative index counts from the end."""
    matrix = unpack(words, form=form, rows=rows, columns=columns)
    return compute((*indices.shape, columns), lambda *i: matrix[position(indices[i[:-1]], rows), i[-1]], "packed_take")


def _factors(x: Tensor, words: Tensor, *, form: PackedFormat, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    wide = accumulator(x.dtype)
    return cast(x, dtype=wide), cast(unpack(words, form=form, rows=rows, columns=columns), dtype=wide)


def _describe_packed_matmul(call: Application) -> Contraction:
    form, rows, columns = (call.attrs[name] for name in ("form", "rows", "columns"))
    (*outer, column), inner = map(Index, call.output.shape), Index(columns)
    return Contraction(
        rows=outer,
        column=column,
        inner=inner,
        left=IndexMap(*outer, inner),
        right=IndexMap(column, inner),
        result=IndexMap(*outer, column),
        decode=functools.partial(_factors, form=form, rows=rows, columns=columns),
    )


@operator(
    Kind.HEAVY,
    Properties(contraction=_describe_packed_matmul, arrangement=Arrangement.ROW_MAJOR, magnitude=Magnitude.GROWS),
)
def packed_matmul(
    x: Tensor,
    words: Tensor,
    *,
    form: PackedFormat,
    rows: int,
    columns: int,
    may_quantise: bool = False,
    out_dtype: DType | None = None,
) -> Tensor:
    """`x` times the transposed matrix, by default in the type of `x`.

    If it `may_quantise`, a kernel is free to round each 32 elements of `x` to int8 with a scale of their own.
    """
    if not x.dtype.is_float or x.ndim < 2:
        raise Error(f"a packed matrix multiplies rows of floats, not {x.dtype}{format_shape(x.shape)}")
    requires = Requirements()
    requires.equal(x.shape[-1], columns, f"can't multiply {format_shape(x.shape)} by weights for {columns} features")
    left, right = _factors(x, words, form=form, rows=rows, columns=columns)

    def element(*i: Expr) -> Expr:
        k = te.reduce_axis(columns)
        return ir.cast(te.sum(left[(*i[:-1], k)] * right[i[-1], k], k), out_dtype or x.dtype)

    return compute((*x.shape[:-1], rows), element, "packed_matmul", requires)
