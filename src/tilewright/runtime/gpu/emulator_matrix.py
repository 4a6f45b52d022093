"""The table of matrix instructions as C++, for the templates of `emulator_ptx.h`."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from tilewright.dtype import FLOAT32, UINT8, DType
from tilewright.matrix_instructions import FLOAT8, INSTRUCTIONS, Digit, MatrixInstruction, Share, weighted


@functools.cache
def matrix_definitions() -> bytes:
    """Gives each instruction of a GPU its name in the namespace `tw_ptx`."""
    named = {each.name: each for each in INSTRUCTIONS if each.lanes > 1}
    return "".join(f"{line}\n" for each in named.values() for line in _definition(each)).encode()


def _definition(instruction: MatrixInstruction) -> Iterator[str]:
    entry = f"tw_{instruction.name}"
    yield f"struct {entry} {{"
    yield f"  static constexpr int LANES = {instruction.lanes}, DEPTH = {instruction.depth};"
    yield f"  static tw_ptx::Place sum(int lane, int element) {{ return {_place(instruction.sums_share)}; }}"
    for name, dtype in (("left", instruction.left), ("right", instruction.right)):
        value = _value(dtype, instruction.ignored_bits)
        yield f"  static auto {name}_value(const unsigned* words, int element) {{ return {value}; }}"
    for name, share in zip(("left", "right"), instruction.factor_shares or (), strict=False):
        holder = f"{{{_number(share.lane)}, {_number(share.element)}}}"
        yield f"  static tw_ptx::Holder {name}(int row, int column) {{ return {holder}; }}"
    yield "};"
    yield f"#define {instruction.name} {'multiply' if instruction.factor_shares else 'group_multiply'}<{entry}>"


def _value(dtype: DType, ignored_bits: int) -> str:
    if dtype is FLOAT32:
        return f"tw_pun<float>(words[element] >> {ignored_bits} << {ignored_bits})"
    if dtype.is_integer:  # unsigned, so that sums wrap
        return f"(unsigned)(({'un' if dtype is UINT8 else ''}signed char*)words)[element]"
    if dtype is FLOAT8:
        return "tw_ptx::from_e4m3(((unsigned char*)words)[element])"
    return f"tw_{dtype}_to_float32(words[element / 2] >> element % 2 * 16)"


def _place(share: Share) -> str:
    """The row and the column of a lane's element."""
    rows: list[str] = []
    columns: list[str] = []
    for number, digits in (("lane", share.lane), ("element", share.element)):
        for digit, weight in weighted(digits):
            (rows if digit.rows else columns).append(
                f"{number} / {weight} % {digit.values} * {digit.rows or digit.columns}"
            )
    return f"{{{' + '.join(rows)}, {' + '.join(columns)}}}"


def _number(digits: Sequence[Digit]) -> str:
    """Of the lane, or of its element, that holds a row and a column."""
    return " + ".join(
        f"{'row' if digit.rows else 'column'} / {digit.rows or digit.columns} % {digit.values} * {weight}"
        for digit, weight in weighted(digits)
    )
