"""Expressions: immutable, interned trees, and the constructors that type and fold them.

Two expressions are the same if and only if they are one object. `a == b` builds a comparison, which as a Python
truth value tests that identity, so expressions work in tuples, sets and dictionaries.
"""

from __future__ import annotations

import functools
import itertools
import numbers
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from tilewright.dtype import BOOL, FLOAT32, HANDLE, INT32, INT64, DType, as_dtype
from tilewright.errors import Error
from tilewright.ir import semantics
from tilewright.ir.semantics import COMPARISONS

if TYPE_CHECKING:
    from tilewright.ir.buffer import Buffer

ExprLike: TypeAlias = "Arithmetic | int | float"
Dim: TypeAlias = "int | Expr"
"""A size: a Python integer if it is known, else an integer expression."""

_Node = TypeVar("_Node", bound="Expr")
_serials = itertools.count(1)
_interned: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_intern_lock = threading.RLock()


def _operator(op: str, *, swapped: bool = False) -> Callable[[Any, Any], Expr]:
    def method(self: Arithmetic, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        a, b = (other, self) if swapped else (self, other)
        return _true_divide(a, b) if op == "truediv" else binary(op, a, b)

    return method


class Arithmetic:
    """Python's operators, for anything that stands for an expression."""

    __slots__ = ()
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to us

    def as_expr(self) -> Expr:
        raise NotImplementedError

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", swapped=True)
    __mod__, __rmod__ = _operator("floormod"), _operator("floormod", swapped=True)
    __and__, __rand__ = _operator("and"), _operator("and", swapped=True)
    __or__, __ror__ = _operator("or"), _operator("or", swapped=True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", swapped=True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", swapped=True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> Expr:
        value = self.as_expr()
        return value * -1.0 if value.dtype.is_float else 0 - value

    def __invert__(self) -> Expr:
        value = self.as_expr()
        return logical_not(value) if value.dtype.is_bool else value ^ const(-1, value.dtype)

    def equal(self, other: ExprLike) -> Expr:
        return binary("eq", self, other)

    def same_as(self, other: object) -> bool:
        return isinstance(other, Arithmetic) and self.as_expr() is other.as_expr()

    def astype(self, dtype: Any) -> Expr:
        return cast(self, dtype)


_OPERANDS = (Arithmetic, int, numbers.Real, np.generic)


class Expr(Arithmetic):
    """A node. `detail` is whatever tells it from others of its class with the same type and operands."""

    __slots__ = ("__weakref__", "_free", "detail", "dtype", "is_data", "operands", "order")
    dtype: DType
    operands: tuple[Expr, ...]
    detail: Any
    is_data: bool
    """Whether the value comes from memory. Data may overflow and wrap; index arithmetic is taken not to."""
    order: tuple[int, int]
    """Sorts by the newest variable inside, which puts the terms that are invariant in a loop first."""
    _free: frozenset[Var] | None

    @classmethod
    def intern(
        cls: type[_Node], dtype: DType, operands: tuple[Expr, ...], detail: Hashable = None, *, is_data: bool = False
    ) -> _Node:
        key: tuple[Any, ...] = (cls, dtype, detail, *map(id, operands))
        node: _Node | None = _interned.get(key)
        if node is not None:
            return node
        node = object.__new__(cls)
        node.dtype, node.operands, node.detail, node._free = dtype, operands, detail, None
        newest = 0
        for operand in operands:
            is_data = is_data or operand.is_data
            if operand.order[0] > newest:
                newest = operand.order[0]
        node.is_data, node.order = is_data, (newest, next(_serials))
        with _intern_lock:
            return _interned.setdefault(key, node)

    def as_expr(self) -> Expr:
        return self

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        """The same operation on other operands."""
        return self

    @property
    def written_operands(self) -> tuple[Expr, ...]:
        """The operands in the order in which a program names them."""
        return self.operands

    @property
    def free_vars(self) -> frozenset[Var]:
        if self._free is None:
            self._free = self._find_free_vars()
        return self._free

    def _find_free_vars(self) -> frozenset[Var]:
        return frozenset().union(*(operand.free_vars for operand in self.operands))

    def __bool__(self) -> bool:
        raise Error(
            f"the expression {self} has no truth value while a program is being built; "
            "combine conditions with all(), any(), & and |, and choose with if_then_else()"
        )

    def __repr__(self) -> str:
        from tilewright.ir.printer import format_expr

        return format_expr(self)

    def __copy__(self) -> Expr:
        return self

    def __deepcopy__(self, memo: Any) -> Expr:
        return self


class Var(Expr):
    """A variable. Each is distinct, whatever its name. A size is known not to be negative."""

    __slots__ = ("is_size", "name")

    def __init__(self, name: str, dtype: Any = INT64, *, is_size: bool = False, is_data: bool = False) -> None:
        self.name, self.is_size, self.is_data = name, is_size, is_data
        self.dtype, self.operands, self.detail, self._free = as_dtype(dtype), (), None, None
        serial = next(_serials)
        self.order = (serial, serial)

    def _find_free_vars(self) -> frozenset[Var]:
        return frozenset((self,))


class Const(Expr):
    """A scalar constant."""

    __slots__ = ()

    @property
    def value(self) -> Any:
        return float.fromhex(self.detail) if self.dtype.is_float else self.detail

    def __bool__(self) -> bool:
        return bool(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __index__(self) -> int:
        if self.dtype.is_float:
            raise TypeError(f"{self} is not an integer")
        return int(self.value)


class Cast(Expr):
    __slots__ = ()

    @property
    def value(self) -> Expr:
        return self.operands[0]

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return cast(operands[0], self.dtype.scalar)


class Binary(Expr):
    """`op` is a key of the table in `semantics`. `div` and `mod` truncate on integers."""

    __slots__ = ()

    @property
    def op(self) -> str:
        return self.detail

    @property
    def a(self) -> Expr:
        return self.operands[0]

    @property
    def b(self) -> Expr:
        return self.operands[1]

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return binary(self.op, operands[0], operands[1])

    def __bool__(self) -> bool:
        if self.op in ("eq", "ne"):
            return (self.a is self.b) == (self.op == "eq")
        return super().__bool__()


class Mirrored(Binary):
    """A comparison that was written with its operands the other way round, as `b > a`."""

    __slots__ = ()

    @property
    def written_operands(self) -> tuple[Expr, ...]:
        return self.b, self.a

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return greater(operands[1], operands[0], or_equal=self.op == "le")


class Select(Expr):
    """Operands: condition, value if true, value if false. A lazy one evaluates only the chosen value, by lane."""

    __slots__ = ()

    @property
    def lazy(self) -> bool:
        return self.detail

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return select(operands[0], operands[1], operands[2], lazy=self.lazy)


class Access(Expr):
    """An element of a buffer, by its flat index. A vector index names an element for each lane."""

    __slots__ = ()

    @property
    def buffer(self) -> Buffer:
        return self.detail

    @property
    def index(self) -> Expr:
        return self.operands[0]


class Load(Access):
    __slots__ = ()

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return load(self.buffer, operands[0])


class Address(Access):
    """Where an element lies. It may be outside the buffer, so long as nothing goes there."""

    __slots__ = ()

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return address(self.buffer, operands[0])


class Ramp(Expr):
    """The vector base, base + stride, base + 2 * stride, ..."""

    __slots__ = ()

    @property
    def base(self) -> Expr:
        return self.operands[0]

    @property
    def stride(self) -> Expr:
        return self.operands[1]

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return ramp(operands[0], operands[1], self.dtype.lanes)


class Broadcast(Expr):
    __slots__ = ()

    @property
    def value(self) -> Expr:
        return self.operands[0]

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return broadcast(operands[0], self.dtype.lanes)


class Pack(Expr):
    """A vector made of one scalar operand for each lane."""

    __slots__ = ()

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return pack(operands)


@dataclass(frozen=True)
class Intrinsic:
    """A function that the IR can call. `meaning` computes it on NumPy values, where it can be.

    A `lanewise` one has no effects and treats each lane alone, so it may be vectorized, moved or dropped.
    """

    name: str
    meaning: Callable[..., Any] | None = None
    lanewise: bool = True
    has_effects: bool = False

    def __post_init__(self) -> None:
        if type(self) is Intrinsic:
            BUILT_IN_INTRINSICS.setdefault(self.name, self)


BUILT_IN_INTRINSICS: dict[str, Intrinsic] = {}
"""Those that passes know by identity. The subclasses' instances are compared by their fields."""


class Call(Expr):
    __slots__ = ()

    @property
    def intrinsic(self) -> Intrinsic:
        return self.detail

    def rebuild(self, operands: Sequence[Expr]) -> Expr:
        return call(self.intrinsic, self.dtype, *operands)


def const(value: Any, dtype: Any = None) -> Expr:
    """A constant. Without a type, Python numbers become int32 (int64 if they must) and float32."""
    if type(value) is int and (dtype is INT64 or dtype is INT32):
        return _index_constant(value, dtype)
    if isinstance(value, np.generic):
        value, dtype = value.item(), dtype or value.dtype
    dtype = _natural_dtype(value) if dtype is None else as_dtype(dtype)
    if dtype.coding:
        return _coded().coded_constant(value, dtype)
    value = semantics.represent(value, dtype)
    # The hexadecimal form keeps -0.0 apart from 0.0, and lets NaN equal itself.
    return broadcast(Const.intern(dtype.scalar, (), value.hex() if dtype.is_float else value), dtype.lanes)


@functools.lru_cache(maxsize=128)
def _index_constant(value: int, dtype: DType) -> Expr:
    """Index arithmetic asks for the same few all the time."""
    return Const.intern(dtype, (), semantics.represent(value, dtype))


def _coded() -> Any:
    """The conversions of coded types, which are built from what is here."""
    from tilewright.ir import coded

    return coded


def _natural_dtype(value: Any) -> DType:
    if isinstance(value, bool):
        return BOOL
    if isinstance(value, int):
        return INT32 if INT32.lowest <= value <= INT32.highest else INT64
    if isinstance(value, float):
        return FLOAT32
    raise Error(f"expected a number or an expression, but got {value!r}")


def as_expr(value: Any, like: DType | None = None) -> Expr:
    """`value` as an expression. A plain number takes the type `like` if that can hold it."""
    if isinstance(value, Expr):
        return value
    if hasattr(value, "as_expr"):
        return value.as_expr()
    if like is not None:
        number = value.item() if isinstance(value, np.generic) else value
        if (like.is_float or like.coding) and isinstance(number, int | float):
            return const(number, like.scalar)
        if like.is_integer and isinstance(number, int) and like.lowest <= number <= like.highest:
            return const(number, like.scalar)
    return const(value)


def as_index(value: Any) -> Expr:
    """An integer as a 64-bit index."""
    index = as_expr(value, INT64)
    if index.dtype.is_float:
        raise Error(f"an index or a size must be an integer, but {index} is a {index.dtype}")
    return cast(index, INT64)


def constant_value(value: Any) -> Any:
    """The number that every lane of `value` is known to hold, or None."""
    if type(value) is Binary:
        return None
    if isinstance(value, Broadcast):
        value = value.value
    if isinstance(value, Const):
        return value.value
    return None if isinstance(value, Arithmetic) else value


def unify(*values: Any) -> list[Expr]:
    """The values in their common type and lane count."""
    like = next((value.as_expr().dtype for value in values if isinstance(value, Arithmetic)), None)
    exprs = [as_expr(value, like) for value in values]
    if all(expr.dtype is exprs[0].dtype for expr in exprs):
        return exprs
    scalars = {expr.dtype.scalar for expr in exprs}
    if len(scalars) > 1 and not all(scalar.is_float or scalar.is_integer or scalar.is_bool for scalar in scalars):
        raise Error(f"can't combine values of types {' and '.join(sorted(scalars))}")
    widest = max(scalars, key=lambda scalar: (scalar.is_float, not scalar.is_bool, scalar.bits, scalar))
    if scalars >= {"float16", "bfloat16"} and widest.bits == 16:
        widest = FLOAT32
    lanes = max(expr.dtype.lanes for expr in exprs)
    return [broadcast(cast(expr, widest), lanes) for expr in exprs]


def cast(value: Any, dtype: Any) -> Expr:
    """A conversion of each lane. Floats truncate towards zero, and anything but zero is true."""
    dtype = as_dtype(dtype)
    value = as_expr(value, dtype)
    if dtype.lanes > 1:
        return broadcast(cast(value, dtype.scalar), dtype.lanes)
    if value.dtype.scalar is dtype:
        return value
    if dtype.coding:
        return _coded().encode(value, dtype)
    if value.dtype.coding:
        return cast(_coded().decode(value), dtype)
    if isinstance(value, Const):
        return const(value.value, dtype)
    if isinstance(value, Broadcast):
        return broadcast(cast(value.value, dtype), value.dtype.lanes)
    return Cast.intern(dtype.with_lanes(value.dtype.lanes), (value,))


_BITWISE = frozenset({"and", "or", "xor", "shl", "shr"})
_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and", "sub": "xor"}


def binary(op: str, left: Any, right: Any) -> Expr:
    if type(right) is int and isinstance(left, Expr) and left.dtype is INT64 and right.bit_length() < 64:
        right = _index_constant(right, INT64)  # the commonest case by far
    alike = isinstance(left, Expr) and isinstance(right, Expr) and left.dtype is right.dtype
    a, b = (left, right) if alike else unify(left, right)
    dtype = a.dtype
    if dtype.coding:
        if op not in COMPARISONS:
            raise Error(f"there is no arithmetic on {dtype}; cast its values to a wider type first")
        return binary(op, cast(a, FLOAT32), cast(b, FLOAT32))
    if dtype.is_float and op in _BITWISE:
        raise Error(f"the operator '{op}' needs integers or booleans, but {a} is a {dtype}")
    if dtype.is_bool:
        op = _ON_BOOLS.get(op, op)
    result = BOOL.with_lanes(dtype.lanes) if op in COMPARISONS else dtype
    x, y = constant_value(a), constant_value(b)
    if x is not None and y is not None:
        return const(semantics.fold(op, x, y, dtype.scalar), result)
    if x is not None or y is not None:
        shortcut = _apply_identity(op, a, b, x, y)
        if shortcut is not None:
            return shortcut
    return Binary.intern(result, (a, b), op)


def _apply_identity(op: str, a: Expr, b: Expr, x: Any, y: Any) -> Expr | None:
    """The operand that `a op b` comes to, given the constant `x` of `a` or `y` of `b`."""
    known, constant, other = (y, b, a) if x is None else (x, a, b)
    if (op == "mul" and known == 1) or (op == "div" and y == 1):
        return other
    if a.dtype.is_float:
        return None
    if known == 0 and (op in ("add", "or", "xor") or (y == 0 and op in ("sub", "shl", "shr"))):
        return other
    if known == 0 and op in ("mul", "and"):
        return constant
    if a.dtype.is_bool and op in ("and", "or"):
        return other if op == "and" else constant
    if y == 1 and op in ("floordiv", "floormod", "mod"):
        return a if op == "floordiv" else const(0, a.dtype)
    return None


def _true_divide(left: Any, right: Any) -> Expr:
    a, b = unify(left, right)
    if not a.dtype.is_float:
        raise Error(f"{a} / {b} is ambiguous on integers; use // or floordiv to floor, or truncdiv to truncate")
    return binary("div", a, b)


def minimum(a: ExprLike, b: ExprLike) -> Expr:
    return binary("min", a, b)


def maximum(a: ExprLike, b: ExprLike) -> Expr:
    return binary("max", a, b)


def clamp(value: ExprLike, low: ExprLike, high: ExprLike) -> Expr:
    return minimum(maximum(value, low), high)


def equal(a: ExprLike, b: ExprLike) -> Expr:
    return binary("eq", a, b)


def not_equal(a: ExprLike, b: ExprLike) -> Expr:
    return binary("ne", a, b)


def greater(a: Expr, b: Expr, *, or_equal: bool = False) -> Expr:
    """`b < a`, which remembers that `a` was written first if that decides the order of the tensors that it reads."""
    result = binary("le" if or_equal else "lt", b, a)
    if a.is_data and b.is_data:
        return Mirrored.intern(result.dtype, result.operands, result.detail)
    return result


def logical_not(value: ExprLike) -> Expr:
    condition = cast(value, BOOL)
    if isinstance(condition, Binary):
        op, a, b = condition.op, condition.a, condition.b
        if op in ("eq", "ne"):
            return binary("ne" if op == "eq" else "eq", a, b)
        if op in ("lt", "le") and not a.dtype.is_float:
            return binary("le" if op == "lt" else "lt", b, a)
        if op in ("and", "or"):
            return binary("or" if op == "and" else "and", logical_not(a), logical_not(b))
        if op == "xor" and constant_value(b):
            return a
    return binary("xor", condition, const(True))


def all_of(*conditions: ExprLike) -> Expr:
    result = const(True)
    for condition in conditions:
        result = result & cast(condition, BOOL)
    return result


def any_of(*conditions: ExprLike) -> Expr:
    result = const(False)
    for condition in conditions:
        result = result | cast(condition, BOOL)
    return result


def select(condition: ExprLike, if_true: ExprLike, if_false: ExprLike, *, lazy: bool = False) -> Expr:
    """A choice that may evaluate both values."""
    test = cast(condition, BOOL)
    a, b = unify(if_true, if_false)
    lanes = max(test.dtype.lanes, a.dtype.lanes)
    a, b = broadcast(a, lanes), broadcast(b, lanes)
    test = test.value if isinstance(test, Broadcast) else test
    if isinstance(test, Const) or a is b:
        return a if a is b or test else b
    return Select.intern(a.dtype, (test, a, b), lazy and (a.is_data or b.is_data))


def if_then_else(condition: ExprLike, if_true: ExprLike, if_false: ExprLike) -> Expr:
    """A choice that evaluates only the chosen value, so that it can guard a load."""
    return select(condition, if_true, if_false, lazy=True)


def load(buffer: Buffer, index: ExprLike) -> Expr:
    position = index.as_expr() if isinstance(index, Arithmetic) else as_index(index)
    dtype = buffer.dtype.with_lanes(buffer.dtype.lanes * position.dtype.lanes)
    return Load.intern(dtype, (position,), buffer, is_data=True)


def address(buffer: Buffer, index: ExprLike = 0) -> Expr:
    return Address.intern(HANDLE, (as_expr(index, INT64),), buffer)


def ramp(base: ExprLike, stride: ExprLike, lanes: int) -> Expr:
    start, step = unify(as_expr(base, INT64), stride)
    if lanes == 1 or constant_value(step) == 0:
        return broadcast(start, lanes)
    return Ramp.intern(start.dtype.with_lanes(lanes), (start, step))


def broadcast(value: Expr, lanes: int) -> Expr:
    if value.dtype.lanes == lanes:
        return value
    if value.dtype.lanes != 1:
        raise Error(f"can't combine vectors of {value.dtype.lanes} and {lanes} lanes")
    return Broadcast.intern(value.dtype.with_lanes(lanes), (value,))


def pack(values: Sequence[ExprLike]) -> Expr:
    lanes = unify(*values)
    if all(lane is lanes[0] for lane in lanes):
        return broadcast(lanes[0], len(lanes))
    return Pack.intern(lanes[0].dtype.with_lanes(len(lanes)), tuple(lanes))


def call(intrinsic: Intrinsic, dtype: Any, *arguments: Any) -> Expr:
    result, operands = as_dtype(dtype), [as_expr(argument) for argument in arguments]
    if intrinsic.lanewise and operands:
        lanes = max(operand.dtype.lanes for operand in operands)
        result, operands = result.with_lanes(lanes), [broadcast(operand, lanes) for operand in operands]
    return Call.intern(result, tuple(operands), intrinsic, is_data=intrinsic.has_effects)
