"""The instructions that add a product of small matrices to sums, as data.

A target lists those that it has, and kernels pick from that list. The interpreter and the emulator take an
instruction's meaning from its entry. The emulator is part of the runtime, so this file is below the compiler.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tilewright.dtype import BFLOAT16, FLOAT16, FLOAT32, INT32, UINT8, DType, as_dtype

_INT8, _SHORTS = as_dtype("int8"), (as_dtype("int16"), as_dtype("int16"))
FLOAT8 = as_dtype("float8_e4m3fn")
_BRAIN_FLOATS = (BFLOAT16, BFLOAT16)


class Digit(NamedTuple):
    """A digit of a number, with so many values. Each step of it moves some `rows` or some `columns` in a matrix.

    If it moves neither, the lanes that differ in it hold copies.
    """

    values: int
    rows: int = 0
    columns: int = 0


@dataclass(frozen=True)
class Share:
    """Where in a matrix each element of each lane's registers lies, by the digits of their numbers, lowest first."""

    lane: tuple[Digit, ...] = ()
    element: tuple[Digit, ...] = ()

    @property
    def lanes(self) -> int:
        return math.prod(digit.values for digit in self.lane)

    @property
    def elements(self) -> int:
        """For each lane."""
        return math.prod(digit.values for digit in self.element)

    @functools.cached_property
    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows and the columns, each of the shape (lanes, elements)."""
        rows, columns = (_moves(self.lane)[:, None] + _moves(self.element)).transpose(2, 0, 1)
        return rows, columns


def weighted(digits: Sequence[Digit]) -> Iterator[tuple[Digit, int]]:
    """The digits that move, each with what a step of it adds to the number."""
    weight = 1
    for digit in digits:
        if digit.rows or digit.columns:
            yield digit, weight
        weight *= digit.values


def _moves(digits: Sequence[Digit]) -> np.ndarray:
    """The rows and the columns that each number stands for."""
    moves = np.zeros((1, 2), np.int64)
    for values, *step in digits:
        moves = np.concatenate([moves + np.multiply(step, value) for value in range(values)])
    return moves


@dataclass(frozen=True, eq=False, kw_only=True)
class MatrixInstruction:
    """sums[rows, columns] += left[rows, depth] @ right[depth, columns], by lanes that each hold a share.

    A CPU's instruction whose lanes don't meet is stated for one lane.
    """

    name: str
    needs: frozenset[str]
    """The features that a target must have."""
    left: DType
    right: DType
    sums: DType
    rows: int = 1
    columns: int = 1
    depth: int = 1
    sums_share: Share = Share()
    factor_shares: tuple[Share, Share] | None = (Share(), Share())
    """None if it reads them from shared memory."""
    rate: float = 2
    """How many a core or a multiprocessor starts in a cycle, for the cost models."""
    accumulates: bool = True
    """If not, its products pass through a register of their own, and another instruction adds them."""
    ignored_bits: int = 0
    """The last of each factor's, which it takes to be zero."""
    flushes_subnormals: bool = False
    """Whether it takes a factor or a sum below the least normal number to be zero."""
    has_tile_registers: bool = False
    """Whether each of the three matrices is one register of a CPU, which is loaded and stored row by row."""
    spelling: str = ""
    """LLVM's intrinsic, PTX's opcode or HIP's built-in, unless LLVM finds it by itself."""
    vector_bits: tuple[int, ...] = ()
    """The widths that a CPU's intrinsic has."""

    @property
    def lanes(self) -> int:
        """How many execute it together."""
        return self.sums_share.lanes

    @property
    def products_per_cycle(self) -> float:
        return self.rate * self.rows * self.columns * self.depth

    def apply(self, sums: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """The new sums. Each argument is (..., lanes, registers), and a register is 32 bits of packed elements."""
        assert self.factor_shares is not None
        left_matrix = self._matrix(left, self.left, self.factor_shares[0], (self.rows, self.depth))
        right_matrix = self._matrix(right, self.right, self.factor_shares[1], (self.depth, self.columns))
        products = (left_matrix @ right_matrix)[(..., *self.sums_share.places)]
        return self._flushed((self._flushed(sums) + products).astype(self.sums.numpy))

    def _flushed(self, x: np.ndarray) -> np.ndarray:
        return np.where(np.abs(x) < np.finfo(np.float32).tiny, x * 0, x) if self.flushes_subnormals else x

    def _matrix(self, registers: np.ndarray, dtype: DType, share: Share, shape: tuple[int, int]) -> np.ndarray:
        words = np.ascontiguousarray(registers).view(np.uint32) >> self.ignored_bits << self.ignored_bits
        matrix = np.zeros((*words.shape[:-2], *shape), np.int64 if dtype.is_integer else np.float64)
        matrix[(..., *share.places)] = words.view(dtype.numpy)
        return self._flushed(matrix)


def _needs(features: str) -> frozenset[str]:
    return frozenset(features.split())


def _multiply_add(name: str, needs: str, *, accumulates: bool = True) -> MatrixInstruction:
    return MatrixInstruction(
        name=name, needs=_needs(needs), left=FLOAT32, right=FLOAT32, sums=FLOAT32, accumulates=accumulates
    )


def _dot_product(
    name: str, needs: str, factors: tuple[DType, DType], spelling: str, *vector_bits: int, accumulates: bool = True
) -> MatrixInstruction:
    """Each lane sums the products of the parts of two words."""
    depth = 32 // factors[0].bits
    return MatrixInstruction(
        name=name,
        needs=_needs(needs),
        left=factors[0],
        right=factors[1],
        sums=FLOAT32 if factors[0].is_float else INT32,
        depth=depth,
        factor_shares=(Share(element=(Digit(depth, columns=1),)), Share(element=(Digit(depth, rows=1),))),
        accumulates=accumulates,
        flushes_subnormals=factors[0] is BFLOAT16,
        spelling=spelling,
        vector_bits=vector_bits,
    )


def _block_product(name: str, needs: str, dtype: DType, spelling: str) -> MatrixInstruction:
    """Arm's, on two rows and two columns of 64 bits each."""
    depth = 64 // dtype.bits
    return MatrixInstruction(
        name=name,
        needs=_needs(needs),
        left=dtype,
        right=dtype,
        sums=FLOAT32 if dtype.is_float else INT32,
        rows=2,
        columns=2,
        depth=depth,
        sums_share=Share(element=(Digit(2, columns=1), Digit(2, rows=1))),
        factor_shares=(
            Share(element=(Digit(depth, columns=1), Digit(2, rows=1))),
            Share(element=(Digit(depth, rows=1), Digit(2, columns=1))),
        ),
        flushes_subnormals=dtype.is_float,
        spelling=spelling,
    )


def _tile_product(name: str, needs: str, left: DType, right: DType) -> MatrixInstruction:
    """Intel's AMX. A register is 16 rows of 16 words, and a word of the right factor runs down a column."""
    word = 32 // left.bits
    return MatrixInstruction(
        name=name,
        needs=_needs(f"x86_64 avx512bw amx-tile {needs}"),
        left=left,
        right=right,
        sums=FLOAT32 if left.is_float else INT32,
        rows=16,
        columns=16,
        depth=16 * word,
        sums_share=Share(element=(Digit(16, columns=1), Digit(16, rows=1))),
        factor_shares=(
            Share(element=(Digit(16 * word, columns=1), Digit(16, rows=1))),
            Share(element=(Digit(word, rows=1), Digit(16, columns=1), Digit(16, rows=word))),
        ),
        rate=1 / 16,
        flushes_subnormals=left.is_float,
        has_tile_registers=True,
        spelling=f"llvm.x86.{name}",
    )


# On tensor cores, four lanes side by side hold a pair of sums each, in one row. They hold a word of a factor each.
_SUMS_OF_A_WARP = Share((Digit(4, columns=2), Digit(8, rows=1)), (Digit(2, columns=1), Digit(2, rows=8)))


def _tensor_core_types(kind: str, dtype: DType) -> tuple[DType, DType, str]:
    """The right factor's type, that of the sums, and how PTX spells the sums' and the factors'. Weights are signed."""
    return (_INT8, INT32, f"s32.{kind}.s8") if dtype.is_integer else (dtype, FLOAT32, f"f32.{kind}.{kind}")


def _mma(kind: str, dtype: DType, needs: str, ignored_bits: int = 0) -> MatrixInstruction:
    word, (right_type, sums, types) = 32 // dtype.bits, _tensor_core_types(kind, dtype)
    left = Share(
        lane=(Digit(4, columns=word), Digit(8, rows=1)),
        element=(Digit(word, columns=1), Digit(2, rows=8), Digit(2, columns=4 * word)),
    )
    right = Share(
        lane=(Digit(4, rows=word), Digit(8, columns=1)), element=(Digit(word, rows=1), Digit(2, rows=4 * word))
    )
    return MatrixInstruction(
        name=f"multiply_{kind}",
        needs=_needs(needs),
        left=dtype,
        right=right_type,
        sums=sums,
        rows=16,
        columns=8,
        depth=8 * word,
        sums_share=_SUMS_OF_A_WARP,
        factor_shares=(left, right),
        rate=1170 / (16 * 8 * 16),  # fitted with the other rates of kernels/nvidia/costs.py
        ignored_bits=ignored_bits,
        spelling=f"mma.sync.aligned.m16n8k{8 * word}.row.col.{types}.{types[:3]}",
    )


def _wgmma(kind: str, dtype: DType) -> MatrixInstruction:
    """Its widest form. With fewer columns, in steps of 8, each lane has only the first of its sums."""
    depth, (right_type, sums, types) = 256 // dtype.bits, _tensor_core_types(kind, dtype)
    return MatrixInstruction(
        name=f"group_multiply_{kind}",
        needs=_needs("sm_90a"),
        left=dtype,
        right=right_type,
        sums=sums,
        rows=64,
        columns=256,
        depth=depth,
        sums_share=Share((*_SUMS_OF_A_WARP.lane, Digit(4, rows=16)), (*_SUMS_OF_A_WARP.element, Digit(32, columns=8))),
        factor_shares=None,
        rate=2030 / (64 * 256 * 16),
        spelling=f"wgmma.mma_async.sync.aligned.m64n{{columns}}k{depth}.{types}",
    )


def _amd(name: str, needs: str, dtype: DType, lanes: int, rate: float, *, is_rdna3: bool = False) -> MatrixInstruction:
    """MFMA or WMMA. Sixteen lanes side by side take the left factor's rows, or the other matrices' columns."""
    depth, groups = 4 if dtype is FLOAT32 else 16, lanes // 16
    if is_rdna3:
        # Both halves of the warp hold all of each factor, and they take the rows of the sums in turn.
        run, group_step = depth, 0
        sums = Share((Digit(16, columns=1), Digit(groups, rows=1)), (Digit(16 // groups, rows=groups),))
    else:
        run = group_step = depth // groups
        sums = Share((Digit(16, columns=1), Digit(groups, rows=16 // groups)), (Digit(16 // groups, rows=1),))
    return MatrixInstruction(
        name=name,
        needs=_needs(needs),
        left=dtype,
        right=dtype,
        sums=FLOAT32,
        rows=16,
        columns=16,
        depth=depth,
        sums_share=sums,
        factor_shares=(
            Share((Digit(16, rows=1), Digit(groups, columns=group_step)), (Digit(run, columns=1),)),
            Share((Digit(16, columns=1), Digit(groups, rows=group_step)), (Digit(run, rows=1),)),
        ),
        rate=rate,
        spelling=f"__builtin_amdgcn_{name}",
    )


INSTRUCTIONS = (
    _tile_product("tdpbf16ps", "amx-bf16", *_BRAIN_FLOATS),
    _tile_product("tdpbusd", "amx-int8", UINT8, _INT8),
    _tile_product("tdpbssd", "amx-int8", _INT8, _INT8),
    _dot_product("vdpbf16ps", "x86_64 avx512bf16", _BRAIN_FLOATS, "llvm.x86.avx512bf16.dpbf16ps.{bits}", 512),
    _dot_product("vpdpbusd", "x86_64 avx512vnni", (UINT8, _INT8), "llvm.x86.avx512.vpdpbusd.{bits}", 128, 256, 512),
    _dot_product("vpdpbusd", "x86_64 avxvnni", (UINT8, _INT8), "llvm.x86.avx512.vpdpbusd.{bits}", 128, 256),
    _block_product("smmla", "aarch64 i8mm", _INT8, "llvm.aarch64.neon.smmla.v4i32.v16i8"),
    _block_product("bfmmla", "aarch64 bf16", BFLOAT16, "llvm.aarch64.neon.bfmmla"),
    # Two instructions, each of which multiplies half of a vector.
    replace(
        _dot_product("fmlal", "aarch64 fp16fml", (FLOAT16, FLOAT16), "llvm.aarch64.neon.fmlal{half}.v4f32.v8f16", 128),
        rate=1,
    ),
    _dot_product("sdot", "aarch64 dotprod", (_INT8, _INT8), "llvm.aarch64.neon.sdot.v4i32.v16i8", 128),
    # With VNNI, LLVM joins the addition to these by itself.
    _dot_product("pmaddwd", "x86_64 avx512bw", _SHORTS, "llvm.x86.avx512.pmaddw.d.512", 512, accumulates=False),
    _dot_product("pmaddwd", "x86_64 avx2", _SHORTS, "llvm.x86.avx2.pmadd.wd", 256, accumulates=False),
    _dot_product("pmaddwd", "x86_64", _SHORTS, "llvm.x86.sse2.pmadd.wd", 128, accumulates=False),
    _multiply_add("fma", "fma"),
    _multiply_add("fmla", "aarch64"),
    _multiply_add("multiply", "cpu", accumulates=False),
    _wgmma("f16", FLOAT16),
    _wgmma("bf16", BFLOAT16),
    _wgmma("u8", UINT8),
    _wgmma("s8", _INT8),
    _wgmma("e4m3", FLOAT8),
    _mma("e4m3", FLOAT8, "sm_89"),
    _mma("u8", UINT8, "sm_80"),
    _mma("s8", _INT8, "sm_80"),
    _mma("f16", FLOAT16, "sm_80"),
    _mma("bf16", BFLOAT16, "sm_80"),
    _mma("tf32", FLOAT32, "sm_80 tf32", ignored_bits=13),
    # CDNA 2 would take float16's subnormals, which reach 6e-5, to be zero. So there they are widened.
    _amd("mfma_f32_16x16x16f16", "cdna3", FLOAT16, 64, 1 / 4),
    _amd("mfma_f32_16x16x16bf16_1k", "cdna3", BFLOAT16, 64, 1 / 4),
    replace(_amd("mfma_f32_16x16x16bf16_1k", "cdna2", BFLOAT16, 64, 1 / 8), flushes_subnormals=True),
    _amd("mfma_f32_16x16x4f32", "cdna", FLOAT32, 64, 1 / 8),
    _amd("wmma_f32_16x16x16_f16_w32", "rdna3", FLOAT16, 32, 1 / 16, is_rdna3=True),
    _amd("wmma_f32_16x16x16_bf16_w32", "rdna3", BFLOAT16, 32, 1 / 16, is_rdna3=True),
    _amd("wmma_f32_16x16x16_f16_w32_gfx12", "rdna4", FLOAT16, 32, 1 / 8),
    _amd("wmma_f32_16x16x16_bf16_w32_gfx12", "rdna4", BFLOAT16, 32, 1 / 8),
)
"""Of those that can do a job, the fastest comes first."""


@functools.cache
def available(features: frozenset[str]) -> tuple[MatrixInstruction, ...]:
    return tuple(instruction for instruction in INSTRUCTIONS if instruction.needs <= features)


def byte_products(instructions: Sequence[MatrixInstruction]) -> tuple[str, str] | None:
    """The types of bytes that the fastest of these multiplies, without saturating."""
    of_integers = (each for each in instructions if each.left.is_integer and each.left.bits == 8)
    return next(((each.left, each.right) for each in of_integers), None)
