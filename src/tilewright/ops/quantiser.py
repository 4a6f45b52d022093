"""Rounds a constant matrix of floats to blocks of small integers, with NumPy, in the layout of `packed.py`."""

from __future__ import annotations

import numpy as np

from tilewright.dtype import INT32
from tilewright.ops.definition import Kind, operator
from tilewright.ops.packed import PANEL, PackedFormat
from tilewright.ops.repacking import fold_codes
from tilewright.te import Tensor, placeholder

_ELEMENTS_AT_ONCE = 1 << 17
"""Few enough that the temporaries stay in a core's cache."""


@operator(Kind.HEAVY)
def quantise_matrix(matrix: Tensor, *, form: PackedFormat) -> Tensor:
    """Only for constants, which `fold_matrix` packs."""
    rows, columns = matrix.shape
    assert isinstance(rows, int) and isinstance(columns, int)
    return placeholder(form.shape(rows, columns), INT32)


def fold_matrix(matrix: np.ndarray, *, form: PackedFormat) -> np.ndarray:
    rows, columns = matrix.shape
    words = np.empty(form.shape(rows, columns), np.int32)
    step = max(_ELEMENTS_AT_ONCE // (columns * PANEL), 1)
    for first in range(0, len(words), step):
        codes, scales = quantise_rows(matrix[first * PANEL : (first + step) * PANEL], form)
        words[first : first + step] = fold_codes(codes, scales, form=form, columns=columns, per_byte=1)
    return words


def quantise_rows(rows: np.ndarray, form: PackedFormat) -> tuple[np.ndarray, np.ndarray]:
    """The codes, with zeros up to whole blocks, and the scales.

    It starts from the scales of GGUF's Q4_0 and Q8_0. The codes are then the nearest for those, and the scales the
    best for the codes, so no block has a larger squared error than there.
    """
    floats = rows.astype(np.float32)  # in the order of its memory, so a transposed matrix is turned in the cache
    padding = -rows.shape[1] % form.block
    steps = (np.pad(floats, [(0, 0), (0, padding)]) if padding else floats).reshape(-1, form.block)
    scratch = steps.T.copy()  # NumPy compares long runs far faster than short ones
    least, most = scratch.min(axis=0), scratch.max(axis=0)
    extreme = np.where(-least > most, least, most)
    # There is one more negative level than positive ones, which matters when they are few.
    scales = (extreme / -form.zero if form.bits < 8 else abs(extreme) / (form.zero - 1)).astype(form.scales.numpy)
    scales = scales.astype(np.float32)
    steps /= np.where(scales == 0, np.inf, scales)[:, None]
    levels = np.rint(steps, out=scratch.reshape(steps.shape))
    levels.clip(-form.zero, form.zero - 1, out=levels)
    fitted = scales * (np.einsum("ij,ij->i", steps, levels) / np.maximum(np.einsum("ij,ij->i", levels, levels), 1))
    codes = levels.astype(np.int8).view(np.uint8) + np.uint8(form.zero)
    return codes.reshape(len(rows), -1), fitted.astype(form.scales.numpy).reshape(len(rows), -1)
