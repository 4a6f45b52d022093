"""Sums of products of the narrow numbers that are packed into 32-bit words."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tilewright.dtype import INT32, DType, as_dtype
from tilewright.ir.expr import Expr, Intrinsic, call, cast
from tilewright.ir.intrinsics import reinterpret
from tilewright.matrix_instructions import MatrixInstruction

AS_WORD = Intrinsic("as_word", lambda vector: np.ascontiguousarray(vector).view(f"i{vector.nbytes}")[0], lanewise=False)


@dataclass(frozen=True)
class DotProduct(Intrinsic):
    """total + the sum of the products of the parts of two words. For integers it is exact."""

    left: str = ""
    right: str = ""

    def expand(self, total: Expr, left: Expr, right: Expr) -> Expr:
        """The same with ordinary operators."""
        kinds = as_dtype(self.left), as_dtype(self.right)
        for shift in range(0, 32, kinds[0].bits):
            a, b = (
                cast(_part(word >> shift, kind), total.dtype.scalar)
                for word, kind in zip((left, right), kinds, strict=True)
            )
            total = total + a * b
        return total


def _part(word: Expr, dtype: DType) -> Expr:
    """The lowest."""
    return reinterpret(cast(word, f"uint{dtype.bits}"), dtype)


@functools.cache
def _intrinsic(instruction: MatrixInstruction) -> DotProduct:
    def meaning(total: ArrayLike, *words: ArrayLike) -> np.ndarray:
        registers = np.array(total, instruction.sums.numpy), *(np.array(word, np.int32) for word in words)
        return instruction.apply(*(each[..., None, None] for each in registers))[..., 0, 0][()]

    left, right = instruction.left, instruction.right
    return DotProduct(f"dot_{left}_{right}", meaning, left=left, right=right)


def dot_product(instruction: MatrixInstruction, total: Expr, left: Expr, right: Expr) -> Expr:
    """One lane of the instruction. Once its loop is vectorized, the back end takes the form of that width."""
    return call(_intrinsic(instruction), instruction.sums, total, left, right)


def as_word(vector: Expr) -> Expr:
    """A vector of 32 or 64 bits as one integer."""
    return call(AS_WORD, f"int{vector.dtype.bits * vector.dtype.lanes}", vector)


@dataclass(frozen=True)
class BlockProduct(Intrinsic):
    """Adds to two by two sums the product of two rows and two columns, each an int64. It is named as in LLVM."""

    factors: str = ""


@functools.cache
def _block_intrinsic(instruction: MatrixInstruction) -> BlockProduct:
    def meaning(*vectors: np.ndarray) -> np.ndarray:
        return instruction.apply(*(vector[None] for vector in vectors))[0]

    return BlockProduct(instruction.spelling, meaning, lanewise=False, factors=instruction.left)


def block_product(instruction: MatrixInstruction, sums: Expr, rows: Expr, columns: Expr) -> Expr:
    return call(_block_intrinsic(instruction), sums.dtype, sums, rows, columns)


def _parts(word: ArrayLike, dtype: str) -> np.ndarray:
    return np.array(word, np.int32)[..., None].view(dtype)


def _add_pairs(total: ArrayLike, left: ArrayLike, right: ArrayLike) -> np.ndarray:
    products = _parts(left, "uint8").astype(np.int32) * _parts(right, "int8")
    pairs = np.clip(products[..., ::2] + products[..., 1::2], -0x8000, 0x7FFF)
    return (_parts(total, "int16") + pairs).astype(np.int16).view(np.int32)[..., 0][()]


ADD_PAIRS = Intrinsic("add_pairs", _add_pairs)


def add_pairs(total: Expr, left: Expr, right: Expr) -> Expr:
    """Adds to each half of `total` two products of unsigned and signed bytes, whose sum saturates. It needs SSSE3."""
    return call(ADD_PAIRS, INT32, total, left, right)


@dataclass(frozen=True)
class ByteTable(Intrinsic):
    """Replaces each byte of a word, which must be below 16, by that entry."""

    entries: tuple[int, ...] = ()


@functools.cache
def _table(entries: tuple[int, ...]) -> ByteTable:
    def meaning(word: ArrayLike) -> np.ndarray:
        return np.array(entries, np.uint8)[_parts(word, "uint8")].view(np.int32)[..., 0][()]

    return ByteTable(f"look_up_{bytes(entries).hex()}", meaning, entries=entries)


def look_up_bytes(entries: tuple[int, ...], word: Expr) -> Expr:
    return call(_table(entries), INT32, word)
