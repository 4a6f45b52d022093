"""The instructions that multiply packed numbers, and look them up."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.codegen.llvm.writer import Value, Writer, index_vector, register_type
from tilewright.dtype import BFLOAT16, DType, as_dtype
from tilewright.errors import Error
from tilewright.ir.dot_products import BlockProduct, ByteTable, DotProduct
from tilewright.target import CpuTarget

_BYTE_FEATURES = {4: "ssse3", 8: "avx2", 16: "avx512bw"}


def emit_dot_product(out: Writer, target: CpuTarget, dot: DotProduct, lanes: int, values: list[Value]) -> Value | None:
    """None if the target has no instruction for it."""
    words, bits = f"<{lanes} x i32>", 32 * lanes
    alike = (each for each in target.dot_products if (each.left, each.right) == (dot.left, dot.right))
    instruction = next((each for each in alike if bits in each.vector_bits), None)
    if instruction is None:
        return None
    (total, *factors), name = values, instruction.spelling.replace("{bits}", str(bits))
    part = _part_type(instruction.left)
    parts, sums = f"<{lanes * instruction.depth} x {part}>", register_type(instruction.sums.with_lanes(lanes))
    operands = [(parts, out.pure(f"bitcast {words} {factor} to {parts}")) for factor in factors]
    if "{half}" in name:  # the first terms of all words go to one half, and the second to the other
        order = index_vector([*range(0, 2 * lanes, 2), *range(1, 2 * lanes, 2)])
        operands = [(parts, out.pure(f"shufflevector {parts} {x}, {parts} poison, {order}")) for _, x in operands]
        for half in ("", "2"):
            total = out.call(name.format(half=half), sums, [(sums, total), *operands], pure=True)
        return total
    if instruction.accumulates:
        return out.call(name, sums, [(sums, total), *operands], pure=True)
    return out.pure(f"add {words} {total}, {out.call(name, words, operands, pure=True)}")


def emit_block_product(out: Writer, product: BlockProduct, sums: str, values: list[Value]) -> Value:
    (total, *factors), dtype = values, as_dtype(product.factors)
    parts = f"<{128 // dtype.bits} x {_part_type(dtype)}>"
    operands = [(parts, out.pure(f"bitcast <2 x i64> {factor} to {parts}")) for factor in factors]
    return out.call(product.name, sums, [(sums, total), *operands], pure=True)


def _part_type(dtype: DType) -> str:
    return "bfloat" if dtype is BFLOAT16 else register_type(dtype)


def emit_add_pairs(out: Writer, target: CpuTarget, lanes: int, values: list[Value]) -> Value:
    total, *factors = values
    words, halves, octets = f"<{lanes} x i32>", f"<{2 * lanes} x i16>", f"<{4 * lanes} x i8>"
    name = _x86_form(target, lanes, {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"})
    if name is None:
        raise Error(f"{target} can't add pairs of products in vectors of {lanes} words")
    operands = [(octets, out.pure(f"bitcast {words} {factor} to {octets}")) for factor in factors]
    pairs = out.call(name, halves, operands, pure=True)
    added = out.pure(f"add {halves} {out.pure(f'bitcast {words} {total} to {halves}')}, {pairs}")
    return out.pure(f"bitcast {halves} {added} to {words}")


def emit_look_up(out: Writer, target: CpuTarget, table: ByteTable, lanes: int, word: Value) -> Value:
    words, octets = f"<{lanes} x i32>" if lanes > 1 else "i32", f"<{4 * lanes} x i8>"
    indices = out.pure(f"bitcast {words} {word} to {octets}")
    name = _x86_form(target, lanes, {4: "ssse3.pshuf.b.128", 8: "avx2.pshuf.b", 16: "avx512.pshuf.b.512"})
    if target.architecture == "aarch64" and lanes == 4:
        name = "llvm.aarch64.neon.tbl1.v16i8"
    # These instructions have a table for each sixteen bytes.
    entries = f"<{', '.join(f'i8 {entry}' for entry in table.entries * (lanes // 4 if name else 1))}>"
    found: Value = "poison"
    if name:
        found = out.call(name, octets, [(octets, entries), (octets, indices)], pure=True)
    else:
        for n in range(4 * lanes):
            index = out.pure(f"extractelement {octets} {indices}, i32 {n}")
            entry = out.pure(f"extractelement <16 x i8> {entries}, i8 {index}")
            found = out.pure(f"insertelement {octets} {found}, i8 {entry}, i32 {n}")
    return out.pure(f"bitcast {octets} {found} to {words}")


def _x86_form(target: CpuTarget, lanes: int, names: Mapping[int, str]) -> str | None:
    """The intrinsic for so many words, if the target works on bytes at that width."""
    return f"llvm.x86.{names[lanes]}" if lanes in names and _BYTE_FEATURES[lanes] in target.features else None
