"""A matrix instruction of AMD's, as a call of HIP's built-in."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.codegen.gpu.dialect import Dialect
from tilewright.codegen.gpu.ptx import packed
from tilewright.codegen.gpu.source import Code
from tilewright.dtype import FLOAT16, FLOAT32, DType
from tilewright.ir import gpu
from tilewright.ir.expr import Call

_LANES = """\
#ifndef TW_EMULATED
template <class T, int N> using Lanes = T __attribute__((ext_vector_type(N)));
#endif"""


def write_multiply(dialect: Dialect, node: Call, operands: Sequence[Sequence[Code]]) -> list[Code]:
    """Writes the statements, and gives the new sums."""
    instruction, out, factor = node.intrinsic, dialect.out, node.operands[1].dtype
    assert isinstance(instruction, gpu.Instruction)
    dialect.need(_LANES)
    sums = [out.fresh("r") for _ in operands[0]]
    for name, value in zip(sums, operands[0], strict=True):
        dialect.variable(name, FLOAT32)
        out.line(f"{name} = {value};")
    lists = [[f"&{name}" for name in sums], *(_words(dialect, factor, lanes) for lanes in operands[1:])]
    out.line("#ifdef TW_EMULATED")
    out.line(f"tw_ptx::{instruction.name}({', '.join(map(_braces, lists))});")
    out.line("#else")
    arguments = [*(_fragment(factor, lanes) for lanes in operands[1:]), f"Lanes<float, {len(sums)}>{_braces(sums)}"]
    if instruction.name.startswith("mfma"):
        arguments += ["0", "0", "0"]  # no lane takes another's factors
    result = out.fresh("sums")
    out.line(f"const auto {result} = {instruction.builtin}({', '.join(arguments)});")
    for lane, name in enumerate(sums):
        out.line(f"{name} = {result}[{lane}];")
    out.line("#endif")
    return sums


def _braces(values: Sequence[str]) -> str:
    return "{" + ", ".join(values) + "}"


def _words(dialect: Dialect, dtype: DType, lanes: Sequence[Code]) -> Sequence[str]:
    return [f"tw_pun<unsigned>({lanes[0]})"] if dtype is FLOAT32 else packed(dialect, dtype, lanes)


def _fragment(dtype: DType, lanes: Sequence[Code]) -> str:
    """The built-ins take bfloat16 as the bits of signed integers."""
    if dtype is FLOAT32:
        return lanes[0]
    element, count = "_Float16" if dtype.scalar is FLOAT16 else "short", len(lanes)
    return f"__builtin_bit_cast(Lanes<{element}, {count}>, (Lanes<unsigned short, {count}>{_braces(lanes)}))"
