"""PyTorch's symbolic numbers in our terms. They come as Python's text, which is parsed and never run."""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._sympy.printers import PythonPrinter

from tilewright import ir, ops
from tilewright.errors import Error
from tilewright.graph import Value, apply, constant
from tilewright.graph.measuring import integers
from tilewright.ir import Dim, Expr, as_dim
from tilewright.ir.shapes import ceil_div, larger, smaller
from tilewright.ops.rules import Requirements

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def text_of(number: Any) -> int | str:
    """A size or a SymPy expression."""
    if isinstance(number, int):
        return number
    text = _printed(number.node.expr if isinstance(number, SYMBOLIC) else number)
    return int(text) if text.isdecimal() else text


def hint_of(size: Any) -> Any:
    """The size in the example, or None if it comes from data. Unlike `int`, this doesn't fix it."""
    return size if isinstance(size, int) else size.node.hint


@functools.lru_cache(maxsize=4096)
def _printed(expression: Any) -> str:
    return PythonPrinter().doprint(expression)


def from_sympy_source(source: str) -> str:
    """An input's size, which a file spells as in Add(Symbol('s0', integer=True), Integer(1))."""

    def spelt(node: ast.expr) -> str:
        match node:
            case ast.Call(func=ast.Name(id="Symbol"), args=[ast.Constant(value=str(name))]) if name.isidentifier():
                return name
            case ast.Call(func=ast.Name(id="Integer"), args=[number]):
                return str(int(ast.unparse(number)))
            case ast.Call(func=ast.Name(id="Add" | "Mul" | "FloorDiv" as kind), args=operands):
                return "(" + {"Add": " + ", "Mul": " * ", "FloorDiv": " // "}[kind].join(map(spelt, operands)) + ")"
        raise Error(f"can't read the size {source!r}")

    return spelt(_parse(source))


@dataclass(frozen=True)
class _Ratio:
    """A quotient that is exact in floats too, so that rounding it is integer arithmetic. `below` is positive."""

    above: Any
    below: Any = 1


def as_tensor(number: Any) -> Value:
    """A scalar of the widest type of its kind."""
    if isinstance(number, _Ratio):
        return ops.divide(*(ops.cast(as_tensor(part), dtype="float64") for part in (number.above, number.below)))
    if isinstance(number, Expr):
        size = ops.reshape(apply(ops.sizes, values=(as_dim(ir.cast(number, "int64")),)), shape=())
        return ops.cast(size, dtype="bool") if number.dtype.is_bool else size
    return number if isinstance(number, Value) else constant(number)


class Sizes:
    """The values of one program's symbols, and the conditions on them."""

    def __init__(self) -> None:
        self.requires = Requirements()
        self._symbols: dict[str, Any] = {}
        self._evaluated: dict[str, Any] = {}

    def __call__(self, text: int | str) -> Any:
        """A Python number, an expression of sizes, or else a scalar tensor."""
        if isinstance(text, int):
            return text
        if text not in self._evaluated:
            number = _evaluate(text, self._symbols)
            number = as_tensor(number) if isinstance(number, _Ratio) else number
            self._evaluated[text] = as_dim(number) if isinstance(number, Expr) and number.dtype.is_integer else number
        return self._evaluated[text]

    def unbound(self, text: int | str) -> set[str]:
        return set() if isinstance(text, int) else _symbols_in(text) - self._symbols.keys()

    def bind(self, text: int | str, value: Any) -> None:
        """Gives the one unbound symbol of `text`, if there is one, the value for which `text` is `value`."""
        if len(missing := self.unbound(text)) != 1:
            return
        (name,) = missing
        if name == text:
            self._symbols[name] = value
            return
        at_0, at_1, at_9 = (_evaluate(str(text), {**self._symbols, name: n}) for n in (0, 1, 9))
        if all(isinstance(n, int) for n in (at_0, at_1, at_9)) and at_9 - at_0 == 9 * (at_1 - at_0) != 0:
            self._symbols[name] = as_dim((value - at_0) // (at_1 - at_0))

    def bind_inputs(self, pairs: Iterable[tuple[int | str, Dim, str]]) -> None:
        """Each is a size as the program has it, as we have it, and where it is."""
        pairs = sorted(pairs, key=lambda pair: not str(pair[0]).isidentifier())
        for text, size, _ in pairs:
            self.bind(text, size)
        for text, size, place in pairs:
            if not self.unbound(text):
                wanted = self(text)
                self.requires.equal(size, wanted, f"the model was exported for {place} to be {wanted}")

    def require(self, text: str) -> None:
        """One about strides, or about numbers that nothing needs, doesn't concern us."""
        if self.unbound(text):
            return
        condition = self(text)
        if isinstance(condition, Value):
            raise Error(f"can't check the condition {text}, which the model was exported for; fix the inputs' shapes")
        self.requires.that(condition, f"the model was exported for sizes with {self._spelt(text)}")

    def _spelt(self, text: str) -> str:
        tree = _parse(text)
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and node.id in self._symbols:
                node.id = str(self._symbols[node.id])
        return ast.unparse(tree)


def bound_to(shapes: Sequence[Sequence[int | str]], inputs: Sequence[Value]) -> Sizes:
    """Of a program whose inputs have these shapes."""
    sizes = Sizes()
    sizes.bind_inputs(
        (theirs, ours, f"axis {axis} of {x.name!r}")
        for shape, x in zip(shapes, inputs, strict=True)
        for axis, (theirs, ours) in enumerate(zip(shape, x.shape, strict=True))
    )
    return sizes


def sizes_of(examples: Sequence[torch.Tensor], inputs: Sequence[Value]) -> Sizes:
    """From PyTorch's stand-ins for the inputs, with all that it has assumed of them."""
    sizes = bound_to([list(map(text_of, x.shape)) for x in examples], inputs)
    symbolic: list[Any] = [size for x in examples for size in x.shape if isinstance(size, torch.SymInt)]
    for guard in symbolic[0].node.shape_env.guards if symbolic else ():
        sizes.require(str(text_of(guard.expr)))
    return sizes


def _parse(text: str) -> ast.expr:
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (MemoryError, RecursionError, SyntaxError, ValueError):
        raise Error(f"can't read the size {text!r}") from None


@functools.lru_cache(maxsize=4096)
def _symbols_in(text: str) -> set[str]:
    nodes = list(ast.walk(_parse(text)))
    functions = [node.func for node in nodes if isinstance(node, ast.Call)]
    return {node.id for node in nodes if isinstance(node, ast.Name) and node not in functions} - {"math", "torch"}


def _evaluate(text: str, symbols: dict[str, Any]) -> Any:
    def walk(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int() | float() as number):
                return number
            case ast.Name(id=name):
                if name not in symbols:
                    raise Error(f"the size {text} follows neither from the inputs' shapes nor from their values")
                return symbols[name]
            case ast.UnaryOp(op=ast.USub()):
                return ARITHMETIC["neg"](walk(node.operand))
            case ast.UnaryOp(op=ast.Not()):
                return ARITHMETIC["sym_not"](walk(node.operand))
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return _binary(type(node.op), walk(node.left), walk(node.right))
            case ast.Compare(ops=[relation], comparators=[right]) if type(relation) in _OPERATORS:
                return _binary(type(relation), walk(node.left), walk(right))
            case ast.BoolOp():
                both = ast.BitAnd if isinstance(node.op, ast.And) else ast.BitOr
                return functools.reduce(functools.partial(_binary, both), map(walk, node.values))
            case ast.IfExp():
                return _either(walk(node.test), walk(node.body), walk(node.orelse))
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), keywords=[]) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(walk, node.args))
        raise Error(f"can't compute the size {text}")

    try:
        return walk(_parse(text))
    except (ArithmeticError, RecursionError, TypeError, ValueError) as error:
        raise Error(f"can't compute the size {text} ({error})") from None


def _either(test: Any, yes: Any, no: Any) -> Any:
    if isinstance(test, Expr):
        return ir.select(test, ir.as_index(yes), ir.as_index(no))
    return ops.where(test, as_tensor(yes), as_tensor(no)) if isinstance(test, Value) else yes if test else no


def _power(base: Any, exponent: Any) -> Any:
    return math.prod([base] * exponent) if isinstance(exponent, int) and 0 <= exponent <= 8 else NotImplemented


# For numbers and expressions, and for tensors.
_OPERATORS: dict[Any, tuple[Callable[[Any, Any], Any], ops.Operator]] = {
    ast.Add: (operator.add, ops.add),
    ast.Sub: (operator.sub, ops.subtract),
    ast.Mult: (operator.mul, ops.multiply),
    ast.Div: (lambda a, b: NotImplemented, ops.divide),
    ast.FloorDiv: (operator.floordiv, ops.floor_divide),
    ast.Mod: (operator.mod, ops.floor_mod),
    ast.Pow: (_power, ops.power),
    ast.BitAnd: (operator.and_, ops.bitwise_and),
    ast.BitOr: (operator.or_, ops.bitwise_or),
    ast.Eq: (lambda a, b: ir.equal(a, b), ops.equal),
    ast.NotEq: (lambda a, b: ir.logical_not(ir.equal(a, b)), ops.not_equal),
    ast.Lt: (operator.lt, ops.less),
    ast.LtE: (operator.le, ops.less_equal),
    ast.Gt: (operator.gt, ops.greater),
    ast.GtE: (operator.ge, ops.greater_equal),
    min: (smaller, ops.minimum),
    max: (larger, ops.maximum),
}
_RELATIONS = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)


def _ratio(number: Any) -> _Ratio | None:
    if isinstance(number, float):
        return _Ratio(*number.as_integer_ratio()) if (number * 1024).is_integer() and abs(number) < 2**31 else None
    return _Ratio(number) if isinstance(number, int | Expr) else number if isinstance(number, _Ratio) else None


def _binary(kind: Any, a: Any, b: Any) -> Any:
    plain, on_tensors = _OPERATORS[kind]
    whole = isinstance(a, int | Expr) and isinstance(b, int | Expr)
    if whole and (result := plain(a, b)) is not NotImplemented:
        return result
    if (x := _ratio(a)) and (y := _ratio(b)):
        if kind in _RELATIONS:
            return plain(x.above * y.below, y.above * x.below)
        if kind is ast.Mult:
            return _Ratio(x.above * y.above, x.below * y.below)
        if kind is ast.Div and ir.simplify(ir.as_expr(y.above >= 0)) is ir.const(True):
            return _Ratio(x.above * y.below, x.below * y.above)
    left, right = as_tensor(a), as_tensor(b)
    if left.dtype is not right.dtype or kind is ast.Div:
        left, right = _real(left), _real(right)
    return on_tensors(left, right)


def _real(number: Any) -> Value:
    return ops.cast(as_tensor(number), dtype="float64")


def _rounding(exact: Callable[[Any, Any], Any], op: ops.Operator) -> Callable[[Any], Dim]:
    def rounded(number: Any) -> Dim:
        if ratio := _ratio(number):
            return as_dim(exact(ratio.above, ratio.below))
        return integers(ops.cast(op(_real(number)), dtype="int64"))[0]

    return rounded


def _towards_zero(above: Any, below: Any) -> Any:
    return ir.select(ir.as_index(above) >= 0, ir.as_index(above // below), ir.as_index(ceil_div(above, below)))


_FUNCTIONS: dict[str, Callable[..., Dim | _Ratio | Value]] = {
    "min": lambda *numbers: functools.reduce(functools.partial(_binary, min), numbers),
    "max": lambda *numbers: functools.reduce(functools.partial(_binary, max), numbers),
    "abs": lambda number: _binary(max, number, _binary(ast.Mult, -1, number)),
    "float": lambda number: _ratio(number) or _real(number),
    "floor": _rounding(operator.floordiv, ops.floor),
    "ceil": _rounding(ceil_div, ops.ceil),
    "trunc": _rounding(_towards_zero, ops.trunc),
    "round": lambda number: integers(ops.cast(ops.round_even(_real(number)), dtype="int64"))[0],
    "sqrt": lambda number: ops.sqrt(_real(number)),
    "log2": lambda number: ops.log2(_real(number)),
}
_FUNCTIONS.update(sym_float=_FUNCTIONS["float"], _sym_sqrt=_FUNCTIONS["sqrt"])

_NAMES: dict[str, type] = {"add": ast.Add, "sub": ast.Sub, "mul": ast.Mult, "truediv": ast.Div, "mod": ast.Mod}
_NAMES |= {"floordiv": ast.FloorDiv, "pow": ast.Pow, "and_": ast.BitAnd, "or_": ast.BitOr}
_NAMES |= dict(zip(("eq", "ne", "lt", "le", "gt", "ge"), _RELATIONS, strict=True))
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_binary, kind) for name, kind in _NAMES.items()},
    **_FUNCTIONS,
    "neg": functools.partial(_binary, ast.Mult, -1),
    "sym_int": _FUNCTIONS["trunc"],
    "sym_ite": _either,
    "sym_max": _FUNCTIONS["max"],
    "sym_min": _FUNCTIONS["min"],
    "sym_not": lambda truth: _binary(ast.Eq, truth, False),
}
"""What a graph calls on numbers, by the function's name."""
