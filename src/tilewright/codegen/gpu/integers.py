"""Chooses the type in which each integer operation runs.

64-bit arithmetic that can't leave 32 bits becomes 32-bit, which is what GPUs have. Narrower types are computed in 32
bits and cut back. Signed arithmetic that may wrap becomes unsigned, since C leaves its overflow undefined.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.dtype import INT32, INT64, DType, as_dtype
from tilewright.ir import gpu, intrinsics
from tilewright.ir.expr import (
    Access,
    Binary,
    Call,
    Cast,
    Const,
    Expr,
    Ramp,
    Select,
    Var,
    binary,
    call,
    cast,
    const,
    not_equal,
    ramp,
)
from tilewright.ir.stmt import Block, For, Function, Let, Stmt, Store
from tilewright.ir.traverse import map_operands, map_statement

_MOST_THREADS = 1 << 16
_MAY_OVERFLOW = ("add", "sub", "mul", "shl")


def choose_integer_types(function: Function) -> Function:
    known = zip(function.params, function.attributes.bounds, strict=False)
    chooser = _Chooser({param: (0, most) for param, most in known if isinstance(param, Var) and most is not None})
    return replace(function, body=chooser.block(function.body))


def _fits(bounds: tuple[int, int], dtype: DType) -> bool:
    return dtype.lowest <= bounds[0] and bounds[1] <= dtype.highest


class _Chooser:
    def __init__(self, bounds: dict[Expr, tuple[int, int]]) -> None:
        self._bounds = bounds
        self._narrowest: dict[Expr, Expr] = {}

    def block(self, block: Block) -> Block:
        return tuple(map(self._statement, block))

    def _statement(self, stmt: Stmt) -> Stmt:
        match stmt:
            case For(var, extent, body, _, thread):
                most = _MOST_THREADS if thread in gpu.THREAD_AXES else INT32.highest if thread else var.dtype.highest
                count = int(max(1, min(self.bounds(extent)[1], most)))
                new = self._define(var, (0, count - 1), INT32 if count <= INT32.highest else var.dtype)
                return replace(stmt, var=new, extent=cast(self.narrowest(extent), new.dtype), body=self.block(body))
            case Let(var, value) if var.dtype is INT64:
                narrow = self.narrowest(value)
                return Let(self._define(var, self.bounds(value), narrow.dtype), narrow)
            case Store(buffer, index, value):
                return Store(buffer, self.narrowest(index), self.exact(value))
        return map_statement(stmt, self.exact, self.block)

    def _define(self, var: Var, bounds: tuple[int, int], dtype: DType) -> Var:
        if var in self._bounds:  # defined again in another block, perhaps with other bounds
            for known in (self._bounds, self._narrowest):
                for node in [node for node in known if var in node.free_vars]:
                    del known[node]
        new = Var(var.name, dtype, is_data=var.is_data)
        self._bounds[var], self._narrowest[var] = bounds, new
        return new

    def exact(self, node: Expr) -> Expr:
        """The value in its own type."""
        return cast(self.narrowest(node), node.dtype.scalar) if node.dtype.is_integer else self.narrowest(node)

    def narrowest(self, node: Expr) -> Expr:
        """The value, as int32 if it is an int64 that was computed so."""
        if node not in self._narrowest:
            self._narrowest[node] = self._rewrite(node)
        return self._narrowest[node]

    def _is_small(self, *nodes: Expr) -> bool:
        return all(node.dtype is INT64 and _fits(self.bounds(node), INT32) for node in nodes)

    def _small(self, node: Expr) -> Expr:
        return cast(self.narrowest(node), INT32)

    def _rewrite(self, node: Expr) -> Expr:
        if isinstance(node, Const):
            return cast(node, INT32) if self._is_small(node) else node
        if isinstance(node, Access):
            return node.rebuild([self.narrowest(node.index)])
        if isinstance(node, Ramp):
            return ramp(self.narrowest(node.base), 1, node.dtype.lanes)
        if isinstance(node, Cast):
            return self._cast(node)
        if isinstance(node, Binary) and node.a.dtype.is_integer:
            return self._binary(node)
        if isinstance(node, Select) and self._is_small(node):
            return node.rebuild([self.exact(node.operands[0]), *map(self._small, node.operands[1:])])
        if isinstance(node, Call) and node.intrinsic is intrinsics.POPCOUNT:
            bits = cast(self.exact(node.operands[0]), f"uint{node.dtype.bits}")
            wide = cast(bits, f"uint{max(32, node.dtype.bits)}")
            return cast(call(intrinsics.POPCOUNT, wide.dtype, wide), node.dtype)
        rebuilt = map_operands(node, self.exact)
        return cast(rebuilt, INT32) if not isinstance(node, Var) and self._is_small(node) else rebuilt

    def _cast(self, node: Cast) -> Expr:
        value, dtype = self.narrowest(node.value), node.dtype
        if dtype.is_bool:
            return not_equal(value, 0)
        if value.dtype.is_float and dtype.is_integer:
            # Through a wide integer, so that values out of range wrap, as NumPy's do.
            value = cast(value, INT32 if dtype.bits < 32 else INT64 if dtype == "uint32" else dtype)
        return cast(value, INT32 if self._is_small(node) else dtype)

    def _binary(self, node: Binary) -> Expr:
        dtype, op = node.a.dtype, node.op
        (lowest, highest), (least, most) = self.bounds(node.a), self.bounds(node.b)
        if node.dtype.is_bool and (highest < least or most < lowest):
            return const(op == "ne" or (op != "eq" and highest < least))
        small = self._is_small(node.a, node.b) and (node.dtype.is_bool or self._is_small(node))
        if small and (op not in ("shl", "shr") or most < 32):
            a, b = self._small(node.a), self._small(node.b)
            return binary(op, a, b) if op != "shl" else cast(cast(a, "uint32") << cast(b, "uint32"), INT32)
        wide = as_dtype(f"{dtype.kind}{max(32, dtype.bits)}")
        may_wrap = op in _MAY_OVERFLOW and not _fits(self._unwrapped(node), wide)
        if op == "shl" or (may_wrap and (node.is_data or dtype is not INT64)):
            wide = as_dtype(f"uint{wide.bits}")
        result = binary(op, cast(self.exact(node.a), wide), cast(self.exact(node.b), wide))
        return cast(result, INT32 if self._is_small(node) else node.dtype)

    # Bounds

    def bounds(self, node: Expr) -> tuple[int, int]:
        if node not in self._bounds:
            bounds = self._unwrapped(node)
            inside = _fits(bounds, node.dtype)
            self._bounds[node] = bounds if inside else (int(node.dtype.lowest), int(node.dtype.highest))
        return self._bounds[node]

    def _unwrapped(self, node: Expr) -> tuple[int, int]:
        """Bounds of the value that the operation would give in a type of endless width."""
        if isinstance(node, Const):
            return node.value, node.value
        if isinstance(node, Cast) and (node.value.dtype.is_integer or node.value.dtype.is_bool):
            return self.bounds(node.value)
        if isinstance(node, Select):
            (a, b), (c, d) = map(self.bounds, node.operands[1:])
            return min(a, c), max(b, d)
        if isinstance(node, Call) and node.intrinsic is intrinsics.CHECKED_INDEX:
            return 0, max(0, self.bounds(node.operands[1])[1] - 1)
        if isinstance(node, Binary) and node.dtype.is_integer:
            bounds = _combine(node.op, self.bounds(node.a), self.bounds(node.b))
            if bounds is not None:
                return bounds
        return (0 if isinstance(node, Var) and node.is_size else int(node.dtype.lowest)), int(node.dtype.highest)


def _combine(op: str, a: tuple[int, int], b: tuple[int, int]) -> tuple[int, int] | None:
    if op == "add":
        return a[0] + b[0], a[1] + b[1]
    if op == "sub":
        return a[0] - b[1], a[1] - b[0]
    if op in ("min", "max"):
        choose = min if op == "min" else max
        return choose(a[0], b[0]), choose(a[1], b[1])
    if op == "mul":
        corners = [x * y for x in a for y in b]
    elif op in ("shl", "shr") and 0 <= b[0] <= b[1] < 64:
        corners = [x << y if op == "shl" else x >> y for x in a for y in b]
    elif op == "div" and b[0] > 0:
        corners = [abs(x) // y * (-1 if x < 0 else 1) for x in a for y in b]
    elif op == "mod" and b[0] > 0:
        corners = [max(min(a[0], 0), 1 - b[1]), min(max(a[1], 0), b[1] - 1)]
    elif op == "and" and max(a[0], b[0]) >= 0:
        corners = [0, min(high for low, high in (a, b) if low >= 0)]
    elif op in ("and", "or", "xor"):
        reach = 1 << max(x if x >= 0 else ~x for x in (*a, *b)).bit_length()
        corners = [0 if min(a[0], b[0]) >= 0 else -reach, reach - 1]
    else:
        return None
    return min(corners), max(corners)
