"""The instructions that multiply packed integers."""

from __future__ import annotations

from tilewright.codegen.llvm.writer import Value, Writer
from tilewright.ir.dot_products import DotProduct
from tilewright.target import CpuTarget

_PAIRS = {
    128: ("llvm.x86.sse2.pmadd.wd", None),
    256: ("llvm.x86.avx2.pmadd.wd", "avx2"),
    512: ("llvm.x86.avx512.pmaddw.d.512", "avx512bw"),
}


def emit_dot_product(out: Writer, target: CpuTarget, dot: DotProduct, lanes: int, values: list[Value]) -> Value | None:
    """None if the target has no instruction for it."""
    words, bits, features = f"<{lanes} x i32>", 32 * lanes, target.features
    total, *factors = values

    def call(name: str, part_bits: int, *leading: tuple[str, Value]) -> Value:
        parts = f"<{bits // part_bits} x i{part_bits}>"
        operands = [(parts, out.pure(f"bitcast {words} {factor} to {parts}")) for factor in factors]
        return out.call(name, words, [*leading, *operands], pure=True)

    if target.architecture == "x86_64" and bits in _PAIRS:
        name, feature = _PAIRS[bits]
        # With VNNI, LLVM joins the addition to the multiplication by itself.
        if dot.left == dot.right == "int16" and (feature is None or feature in features):
            return out.pure(f"add {words} {total}, {call(name, 16)}")
        if (dot.left, dot.right) == target.byte_products and bits <= target.vector_bits:
            return call(f"llvm.x86.avx512.vpdpbusd.{bits}", 8, (words, total))
    if target.architecture == "aarch64" and bits == 128 and (dot.left, dot.right) == target.byte_products:
        return call("llvm.aarch64.neon.sdot.v4i32.v16i8", 8, (words, total))
    return None
