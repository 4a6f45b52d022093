"""Brings block-quantised weights from their files' layouts into that of `packed.py`, with NumPy and without loss.

Arrays here end in the axes (panels, groups, PANEL), so that each step works on long runs of whole words.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.dtype import INT32
from tilewright.ops.definition import Kind, operator
from tilewright.ops.gguf import BLOCK_FORMATS, NONLINEAR_STEPS
from tilewright.ops.packed import EACH_BYTE, PANEL, QUADS, Factors, PackedFormat, planes
from tilewright.te import Tensor, placeholder

_ELEMENTS_AT_ONCE = 1 << 20
"""Few enough that the temporaries stay in a core's cache."""


@dataclass(frozen=True)
class _Parts:
    """What some panels hold. The first axis of each runs along a group."""

    codes: Sequence[np.ndarray]
    """The words of each plane."""
    scales: np.ndarray
    offsets: np.ndarray | None = None
    zero_points: np.ndarray | None = None
    factors: np.ndarray | None = None
    """Those of the scales, and then those of the offsets."""


def _pack(form: PackedFormat, rows: int, columns: int, parts_of: Callable[[slice], _Parts]) -> np.ndarray:
    words = np.empty(form.shape(rows, columns), np.int32)
    step = max(_ELEMENTS_AT_ONCE // (columns * PANEL), 1)
    for first in range(0, len(words), step):
        parts, groups = parts_of(slice(first * PANEL, (first + step) * PANEL)), words[first : first + step]
        arrays = {"scales": parts.scales, "offsets": parts.offsets, "zero_points": parts.zero_points}
        arrays |= {f"codes{width}": plane for (_, width), plane in zip(planes(form.bits), parts.codes, strict=True)}
        if form.factors and parts.factors is not None:
            for low, width in planes(form.factors.bits):
                arrays[f"factors{width}"] = _factor_words(parts.factors >> low & (1 << width) - 1, width)
        for name, field in form.fields.items():
            run = f"V{PANEL * field.dtype.bytes}"  # NumPy copies one long element faster than sixteen short ones
            source = np.ascontiguousarray(arrays[name]).view(run)[..., 0]
            groups[..., field.start // 4 : field.stop // 4].view(run)[...] = source.transpose(1, 2, 0)
    return words


def _plane(quads: np.ndarray, width: int) -> np.ndarray:
    """From bytes that each hold so many bits."""
    units = quads.reshape(-1, QUADS // width, width, *quads.shape[1:])
    words = units[:, 0]
    for number in range(1, QUADS // width):
        words = words | units[:, number] << number * width
    return words.reshape(-1, *quads.shape[1:])


def _factor_words(factors: np.ndarray, width: int) -> np.ndarray:
    share = 32 // width
    words = np.zeros((-(-len(factors) // share), *factors.shape[1:]), np.uint32)
    for number, factor in enumerate(factors.astype(np.uint32)):
        words[number // share] |= factor << number % share * width
    return words


def _padded(array: np.ndarray, length: int) -> np.ndarray:
    """With zeros, to whole panels and to rows of that length."""
    widths = (0, -len(array) % PANEL), (0, length - array.shape[1])
    return np.ascontiguousarray(np.pad(array, widths) if np.any(widths) else array)


def _interleaved(array: np.ndarray) -> np.ndarray:
    """From (rows, groups, n) to (n, panels, groups, PANEL)."""
    return np.ascontiguousarray(array.reshape(-1, PANEL, *array.shape[1:]).transpose(3, 0, 2, 1))


# From codes, scales and zero points that lie apart, as ONNX has them


@operator(Kind.HEAVY)
def pack_codes(
    codes: Tensor, scales: Tensor, zero_points: Tensor | None, *, form: PackedFormat, columns: int, per_byte: int
) -> Tensor:
    """Only for constants, which `fold_codes` packs."""
    assert isinstance(codes.shape[0], int)
    return placeholder(form.shape(codes.shape[0], columns), INT32)


def fold_codes(
    codes: np.ndarray,
    scales: np.ndarray,
    zero_points: np.ndarray | None = None,
    *,
    form: PackedFormat,
    columns: int,
    per_byte: int,
) -> np.ndarray:
    groups = form.shape(len(codes), columns)[1]

    def grouped(array: np.ndarray, count: int) -> np.ndarray:
        return _padded(array[:, : groups * count], groups * count).reshape(-1, groups, count)

    def parts_of(rows: slice) -> _Parts:
        stored = _interleaved(grouped(codes[rows], form.group // per_byte).view(f"<u{4 // per_byte}"))
        quads = _spread(stored.astype(np.uint32), 8 // per_byte)
        return _Parts(
            [_plane(quads >> low & ((1 << width) - 1) * EACH_BYTE, width) for low, width in planes(form.bits)],
            _interleaved(grouped(scales[rows], form.blocks)),
            zero_points=None if zero_points is None else _interleaved(grouped(zero_points[rows], form.blocks)),
        )

    return _pack(form, len(codes), columns, parts_of)


def _spread(fours: np.ndarray, bits: int) -> np.ndarray:
    """Four neighbouring fields of so many bits, each into a byte."""
    if bits == 8:
        return fours
    pairs = (fours | fours << 16 - 2 * bits) & ((1 << 2 * bits) - 1) * 0x00010001
    return (pairs | pairs << 8 - bits) & ((1 << bits) - 1) * EACH_BYTE


# From GGUF's blocks, which `gguf.py` describes element by element


@dataclass(frozen=True)
class _Blocks:
    data: np.ndarray
    """Bytes, of the shape (rows, blocks, the bytes of a block)."""

    def array(self, at: int, count: int, dtype: str = "u1") -> np.ndarray:
        return _interleaved(self.data[..., at : at + count * np.dtype(dtype).itemsize].view(dtype))

    def half(self, at: int) -> np.ndarray:
        return self.array(at, 1, "<u2")

    def negated_half(self, at: int) -> np.ndarray:
        return self.half(at) ^ 0x8000

    def plane(self, at: int, nbytes: int, bits: int, run: int) -> np.ndarray:
        """In the file, the lowest fields of `run` bytes come first, then the next, and so on."""
        words = self.array(at, nbytes // 4, "<u4")
        if run == 4 * bits:
            return words
        return _plane(_fields(words, bits, run // 4, ((1 << bits) - 1) * EACH_BYTE), bits)

    def small(self, at: int, nbytes: int, bits: int, run: int) -> np.ndarray:
        """The same fields, one by one."""
        return _fields(self.array(at, nbytes), bits, run, (1 << bits) - 1)

    def five_bits(self, at: int) -> list[np.ndarray]:
        fifths, table = self.array(at, 1, "<u4"), _planes_of_sixteen_bits()
        return [self.plane(at + 4, 16, 4, 16), table.take(fifths & 0xFFFF) | table.take(fifths >> 16) << 4]

    def with_six_bit_factors(self, codes: list[np.ndarray]) -> _Parts:
        scales, minima, rest = np.split(self.array(4, 12), 3)
        factors = np.concatenate([scales & 63, rest & 15 | scales >> 6 << 4, minima & 63, rest >> 4 | minima >> 6 << 4])
        return _Parts(codes, self.half(0), self.negated_half(2), factors=factors)


@functools.cache
def _planes_of_sixteen_bits() -> np.ndarray:
    """The plane of a unit whose first half has these bits, in order."""
    bits = np.arange(1 << 16, dtype=np.uint32)
    return _plane(np.stack([_spread(bits >> 4 * quad & 15, 1) for quad in range(QUADS)]), 1)[0]


def _fields(array: np.ndarray, bits: int, run: int, mask: int) -> np.ndarray:
    runs = array.reshape(-1, run, *array.shape[1:])
    fields = np.empty((len(runs), 8 // bits, *runs.shape[1:]), array.dtype)
    for number in range(8 // bits):
        np.bitwise_and(runs >> number * bits if number else runs, mask, out=fields[:, number])
    return fields.reshape(-1, *array.shape[1:])


def _q2_k(b: _Blocks) -> _Parts:
    return _Parts([b.plane(16, 64, 2, 32)], b.half(80), b.negated_half(82), factors=b.small(0, 16, 4, 16))


def _q3_k(b: _Blocks) -> _Parts:
    factors = b.small(96, 8, 4, 8) | b.small(104, 4, 2, 4) << 4
    return _Parts([b.plane(32, 64, 2, 32), b.plane(0, 32, 1, 32)], b.half(108), factors=factors)


def _q6_k(b: _Blocks) -> _Parts:
    return _Parts([b.plane(0, 128, 4, 64), b.plane(128, 64, 2, 32)], b.half(208), factors=b.array(192, 16) ^ 128)


def _iq4_xs(b: _Blocks) -> _Parts:
    return _Parts([b.plane(8, 128, 4, 16)], b.half(0), factors=b.small(4, 4, 4, 1) | b.small(2, 2, 2, 1) << 4)


_IQ4 = PackedFormat(bits=4, block=32, zero=128, table=tuple(step + 128 for step in NONLINEAR_STEPS))
_Q4_K = PackedFormat(bits=4, block=32, has_offsets=True, factors=Factors(8, 6))
_GGUF: dict[str, tuple[PackedFormat, Callable[[_Blocks], _Parts]]] = {
    "q4_0": (PackedFormat(bits=4, block=32, zero=8), lambda b: _Parts([b.plane(2, 16, 4, 16)], b.half(0))),
    "q4_1": (
        PackedFormat(bits=4, block=32, has_offsets=True),
        lambda b: _Parts([b.plane(4, 16, 4, 16)], b.half(0), b.half(2)),
    ),
    "q5_0": (PackedFormat(bits=5, block=32, zero=16), lambda b: _Parts(b.five_bits(2), b.half(0))),
    "q5_1": (PackedFormat(bits=5, block=32, has_offsets=True), lambda b: _Parts(b.five_bits(4), b.half(0), b.half(2))),
    "q8_0": (
        PackedFormat(bits=8, block=32, zero=128),
        lambda b: _Parts([b.array(2, 8, "<u4") ^ 0x80808080], b.half(0)),
    ),
    "q2_k": (PackedFormat(bits=2, block=16, has_offsets=True, factors=Factors(16, 4)), _q2_k),
    "q3_k": (PackedFormat(bits=3, block=16, zero=4, factors=Factors(16, 6, zero=32)), _q3_k),
    "q4_k": (_Q4_K, lambda b: b.with_six_bit_factors([b.plane(16, 128, 4, 32)])),
    "q5_k": (
        replace(_Q4_K, bits=5),
        lambda b: b.with_six_bit_factors([b.plane(48, 128, 4, 32), b.plane(16, 32, 1, 32)]),
    ),
    "q6_k": (PackedFormat(bits=6, block=16, zero=32, factors=Factors(16, 8, zero=128)), _q6_k),
    "iq4_nl": (_IQ4, lambda b: _Parts([b.plane(2, 16, 4, 16)], b.half(0))),
    "iq4_xs": (replace(_IQ4, factors=Factors(8, 6, zero=32)), _iq4_xs),
}
GGUF_FORMATS = {name: form for name, (form, _) in _GGUF.items()}
"""The block types that stay packed."""


@operator(Kind.HEAVY)
def pack_gguf(data: Tensor, *, name: str, columns: int) -> Tensor:
    """Only for constants, which `fold_gguf` packs."""
    assert isinstance(data.shape[0], int)
    return placeholder(GGUF_FORMATS[name].shape(data.shape[0], columns), INT32)


def fold_gguf(data: np.ndarray, *, name: str, columns: int) -> np.ndarray:
    form, split = _GGUF[name]

    def parts_of(rows: slice) -> _Parts:
        blocks = _padded(data[rows], data.shape[1])
        return split(_Blocks(blocks.reshape(len(blocks), -1, BLOCK_FORMATS[name].nbytes)))

    return _pack(form, len(data), columns, parts_of)
