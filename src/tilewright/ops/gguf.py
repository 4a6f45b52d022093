"""GGUF's quantised blocks. Each format says what element `i` of a block is, in terms of the block's bytes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tilewright import ir
from tilewright.dtype import FLOAT16, FLOAT32, INT32, UINT8
from tilewright.ir import Expr, ExprLike
from tilewright.ir.intrinsics import reinterpret
from tilewright.ops.definition import Kind, operator
from tilewright.ops.packed import look_up
from tilewright.te import Tensor, compute

NONLINEAR_STEPS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class _Block:
    blocks: Tensor
    number: Expr

    def byte(self, at: ExprLike) -> Expr:
        return ir.cast(self.blocks[self.number, at], INT32)

    def signed(self, at: ExprLike) -> Expr:
        return (self.byte(at) ^ 128) - 128

    def half(self, at: int) -> Expr:
        return ir.cast(reinterpret(ir.cast(self.byte(at) | self.byte(at + 1) << 8, "uint16"), FLOAT16), FLOAT32)

    def single(self, at: int) -> Expr:
        low, high = (ir.cast(self.byte(n) | self.byte(n + 1) << 8, "uint32") for n in (at, at + 2))
        return reinterpret(low | high << 16, FLOAT32)

    def field(self, at: int, i: Expr, bits: int, run: int = 1) -> Expr:
        """Field `i` of those from byte `at`. The lowest fields of `run` bytes come first, then the next, and so on."""
        share = 8 // bits
        octet = self.byte(at + i // (run * share) * run + i % run)
        return octet >> ir.cast(i // run % share * bits, INT32) & (1 << bits) - 1


def _look_up(table: tuple[int, ...], index: Expr) -> Expr:
    """One of sixteen signed bytes."""
    return look_up(tuple(entry + 128 for entry in table), index) - 128


def _five_bits(b: _Block, at: int, i: Expr) -> Expr:
    return b.field(at + 4, i, 4, 16) | b.field(at, i, 1) << 4


def _q2_k(b: _Block, i: Expr) -> Expr:
    both = b.byte(i // 16)
    return b.half(80) * (both & 15) * b.field(16, i, 2, 32) - b.half(82) * (both >> 4)


def _q3_k(b: _Block, i: Expr) -> Expr:
    scale = (b.field(96, i // 16, 4, 8) | b.field(104, i // 16, 2, 4) << 4) - 32
    return b.half(108) * scale * ((b.field(32, i, 2, 32) | b.field(0, i, 1, 32) << 2) - 4)


def _with_six_bit_scales(b: _Block, i: Expr, steps: Expr) -> Expr:
    """Each 32 elements have a scale and a minimum. The last four of each take their top bits from the first four."""
    part = i // 32

    def six_bits(at: int, shift: int) -> Expr:
        early = b.byte(at + part % 4)
        return ir.select(part < 4, early & 63, b.byte(12 + part % 4) >> shift & 15 | early >> 6 << 4)

    return b.half(0) * six_bits(4, 0) * steps - b.half(2) * six_bits(8, 4)


def _q6_k(b: _Block, i: Expr) -> Expr:
    return b.half(208) * b.signed(192 + i // 16) * ((b.field(0, i, 4, 64) | b.field(128, i, 2, 32) << 4) - 32)


def _iq4_xs(b: _Block, i: Expr) -> Expr:
    scale = (b.field(4, i // 32, 4) | b.field(2, i // 32, 2) << 4) - 32
    return b.half(0) * scale * _look_up(NONLINEAR_STEPS, b.field(8, i, 4, 16))


def _tq1_0(b: _Block, i: Expr) -> Expr:
    """A byte is a fraction, whose digits in base 3 are elements. The runs have 32, 16 and 4 bytes."""
    at = ir.select(i < 160, i % 32, ir.select(i < 240, 32 + i % 16, 48 + i % 4))
    digit = ir.cast(ir.select(i < 160, i // 32, ir.select(i < 240, i // 16 - 10, i // 4 - 60)), INT32)
    power = _look_up((1, 3, 9, 27, 81, *[0] * 11), digit)
    return b.half(52) * (((b.byte(at) * power & 255) * 3 >> 8) - 1)


def _mxfp4(b: _Block, i: Expr) -> Expr:
    exponent = b.byte(0)
    half_scale = reinterpret(ir.select(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23), FLOAT32)
    return half_scale * _look_up(_DOUBLED_FLOAT4, b.field(1, i, 4, 16))


def _nvfp4(b: _Block, i: Expr) -> Expr:
    """The scales are float8 without a sign. The code of NaN stands for zero, or with the top bit set for 480."""
    code = b.byte(i // 16)
    finite = ir.cast(reinterpret(ir.cast(code & 127, UINT8), "float8_e4m3fn"), FLOAT32)
    scale = ir.select(code.equal(127), 0.0, ir.select(code.equal(255), 480.0, finite))
    return scale * 0.5 * _look_up(_DOUBLED_FLOAT4, b.field(4, i, 4, 8))


@dataclass(frozen=True)
class BlockFormat:
    elements: int
    nbytes: int
    element: Callable[[_Block, Expr], Expr]


BLOCK_FORMATS = {
    "q1_0": BlockFormat(128, 18, lambda b, i: b.half(0) * (2 * b.field(2, i, 1) - 1)),
    "q2_0": BlockFormat(64, 18, lambda b, i: b.half(0) * (b.field(2, i, 2) - 1)),
    "q4_0": BlockFormat(32, 18, lambda b, i: b.half(0) * (b.field(2, i, 4, 16) - 8)),
    "q4_1": BlockFormat(32, 20, lambda b, i: b.half(0) * b.field(4, i, 4, 16) + b.half(2)),
    "q5_0": BlockFormat(32, 22, lambda b, i: b.half(0) * (_five_bits(b, 2, i) - 16)),
    "q5_1": BlockFormat(32, 24, lambda b, i: b.half(0) * _five_bits(b, 4, i) + b.half(2)),
    "q8_0": BlockFormat(32, 34, lambda b, i: b.half(0) * b.signed(2 + i)),
    "q8_1": BlockFormat(32, 36, lambda b, i: b.half(0) * b.signed(4 + i)),
    "q2_k": BlockFormat(256, 84, _q2_k),
    "q3_k": BlockFormat(256, 110, _q3_k),
    "q4_k": BlockFormat(256, 144, lambda b, i: _with_six_bit_scales(b, i, b.field(16, i, 4, 32))),
    "q5_k": BlockFormat(
        256, 176, lambda b, i: _with_six_bit_scales(b, i, b.field(48, i, 4, 32) | b.field(16, i, 1, 32) << 4)
    ),
    "q6_k": BlockFormat(256, 210, _q6_k),
    "q8_k": BlockFormat(256, 292, lambda b, i: b.single(0) * b.signed(4 + i)),
    "iq4_nl": BlockFormat(32, 18, lambda b, i: b.half(0) * _look_up(NONLINEAR_STEPS, b.field(2, i, 4, 16))),
    "iq4_xs": BlockFormat(256, 136, _iq4_xs),
    "tq1_0": BlockFormat(256, 54, _tq1_0),
    "tq2_0": BlockFormat(256, 66, lambda b, i: b.half(64) * (b.field(0, i, 2, 32) - 1)),
    "mxfp4": BlockFormat(32, 17, _mxfp4),
    "nvfp4": BlockFormat(64, 36, _nvfp4),
}


@operator(Kind.HEAVY)
def dequantize_blocks(blocks: Tensor, *, name: str) -> Tensor:
    """From a row of bytes for each block to a row of float32."""
    form = BLOCK_FORMATS[name]
    return compute(
        (blocks.shape[0], form.elements), lambda n, i: form.element(_Block(blocks, n), i), "dequantize_blocks"
    )
