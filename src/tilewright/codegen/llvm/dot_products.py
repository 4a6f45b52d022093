"""The instructions that multiply packed integers."""

from __future__ import annotations

from tilewright.codegen.llvm.writer import Value, Writer
from tilewright.ir.dot_products import DotProduct
from tilewright.target import CpuTarget


def emit_dot_product(out: Writer, target: CpuTarget, dot: DotProduct, lanes: int, values: list[Value]) -> Value | None:
    """None if the target has no instruction for it."""
    words, bits = f"<{lanes} x i32>", 32 * lanes
    alike = (each for each in target.matrix_instructions if (each.left, each.right) == (dot.left, dot.right))
    instruction = next((each for each in alike if bits in each.vector_bits), None)
    if instruction is None:
        return None
    (total, *factors), name = values, instruction.spelling.format(bits=bits)
    parts = f"<{lanes * instruction.depth} x i{instruction.left.bits}>"
    operands = [(parts, out.pure(f"bitcast {words} {factor} to {parts}")) for factor in factors]
    if instruction.accumulates:
        return out.call(name, words, [(words, total), *operands], pure=True)
    return out.pure(f"add {words} {total}, {out.call(name, words, operands, pure=True)}")
