"""Computes with float16 and bfloat16 in float32, rounding after each operation, for hardware that only stores them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tilewright.dtype import BFLOAT16, FLOAT16, FLOAT32, DType
from tilewright.ir.coded import round_to_odd
from tilewright.ir.dot_products import AS_WORD
from tilewright.ir.expr import Binary, Call, Cast, Expr, cast, constant_value, select
from tilewright.ir.gpu import Instruction
from tilewright.ir.intrinsics import EXTRACT, REINTERPRET, isnan, reinterpret
from tilewright.ir.stmt import Function
from tilewright.ir.traverse import map_expressions, rewriter


def widen_narrow_floats(function: Function, dtypes: Collection[DType], unconvertible: Collection[DType]) -> Function:
    """Leaves `dtypes` only in loads, stores, selects and casts to and from float32.

    The casts of the types in `unconvertible` become integer arithmetic.
    """

    def convert(value: Expr, dtype: DType) -> Expr:
        source = value.dtype.scalar
        if source is dtype:
            return value
        if source in dtypes and dtype is not FLOAT32:
            return convert(convert(value, FLOAT32), dtype)
        if dtype in dtypes and source is not FLOAT32:
            return convert(round_to_odd(value), dtype)
        if constant_value(value) is None and (source in unconvertible or dtype in unconvertible):
            return _CONVERSIONS[source, dtype](value)
        return cast(value, dtype)

    def rule(node: Expr) -> Expr:
        if isinstance(node, Cast):
            return convert(node.value, node.dtype.scalar)
        computes = isinstance(node, Binary) or (
            isinstance(node, Call) and node.intrinsic.meaning is not None and node.intrinsic is not REINTERPRET
        )
        if isinstance(node, Call) and (node.intrinsic in (EXTRACT, AS_WORD) or isinstance(node.intrinsic, Instruction)):
            return node
        if not computes or not any(operand.dtype.scalar in dtypes for operand in node.operands):
            return node
        wide = [convert(x, FLOAT32) if x.dtype.scalar in dtypes else x for x in node.operands]
        if isinstance(node, Call) and node.dtype.scalar in dtypes:
            return convert(
                Call.intern(FLOAT32.with_lanes(node.dtype.lanes), tuple(wide), node.detail), node.dtype.scalar
            )
        return convert(node.rebuild(wide), node.dtype.scalar)

    return replace(function, body=map_expressions(function.body, rewriter(rule)))


def _bits(value: Expr) -> Expr:
    return cast(reinterpret(value, f"uint{value.dtype.bits}"), "uint32")


def from_bfloat16(value: Expr) -> Expr:
    return reinterpret(_bits(value) << 16, FLOAT32)


def to_bfloat16(value: Expr) -> Expr:
    bits = _bits(value)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return reinterpret(cast(select(isnan(value), 0x7FC0, nearest_even), "uint16"), BFLOAT16)


def _from_float16(value: Expr) -> Expr:
    bits = _bits(value)
    magnitude = (bits & 0x7FFF) << 13
    # The multiplication moves the exponent's bias, and normalises denormals on the way.
    finite = _bits(reinterpret(magnitude, FLOAT32) * 2.0**112)
    unsigned = select((bits & 0x7C00).equal(0x7C00), magnitude | 0x7F800000, finite)
    return reinterpret(unsigned | ((bits & 0x8000) << 16), FLOAT32)


def _to_float16(value: Expr) -> Expr:
    bits = _bits(value)
    magnitude = bits & 0x7FFFFFFF
    normal = (magnitude - (112 << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    # Beside 0.5, a float32's last place is float16's smallest denormal, so the addition does the rounding.
    denormal = _bits(reinterpret(magnitude, FLOAT32) + 0.5) - (126 << 23)
    finite = select(magnitude < (113 << 23), denormal, select(magnitude < (143 << 23), normal, 0x7C00))
    unsigned = select(isnan(value), 0x7E00, finite)
    return reinterpret(cast(unsigned | ((bits >> 16) & 0x8000), "uint16"), FLOAT16)


_CONVERSIONS = {
    (BFLOAT16, FLOAT32): from_bfloat16,
    (FLOAT32, BFLOAT16): to_bfloat16,
    (FLOAT16, FLOAT32): _from_float16,
    (FLOAT32, FLOAT16): _to_float16,
}
