"""Random tensor expressions over every type, with Python numbers among their operands.

Each term carries a rough model of its value. That only keeps out what TVM leaves undefined, and says how far rounding
may move a result. What is right is what TVM gives.
"""

import itertools
import math
import operator
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from classic_cases.runner import LENGTH, pack

INTEGERS = [f"{kind}{bits}" for bits in (8, 16, 32, 64) for kind in ("int", "uint")]
FLOATS = ["bfloat16", "float16", "float32", "float64"]
TYPES = ["bool", *INTEGERS, *FLOATS]
"""Of two types, the later wins."""

_VALUES = {
    "bool": [1, 0, 1, 1, 0, 0, 1, 0],
    "int8": [-128, 127, -1, 3, 100, -77, 16, 5],
    "uint8": [0, 100, 200, 255, 1, 128, 7, 31],
    "int16": [-32768, 32767, 300, -129, 2, 255, -5, 1000],
    "uint16": [65535, 1, 256, 40000, 3, 129, 9, 2049],
    "int32": [-70000, 65537, 7, -1, 12, 255, -300, 2],
    "uint32": [70000, 3_000_000_000, 1000, 255, 256, 4097, 1025, 65536],
    "int64": [-(2**33), 2**35 + 1, 5, -7, 300, 16_777_217, -1, 128],
    "uint64": [2**40, 1000, 2**32 + 5, 255, 300, 65537, 2049, 999],
    "float16": [300, -0.5, 2.5, 0.1, -7.25, 100, 1.5, 33],
    "float32": [0.1, -2.5, 200.75, 3, -0.375, 0.5, 1000.5, -100],
    "float64": [0.1, 1 / 3, -2.5, 120.5, 7, -0.001, 1.5, 99.75],
}
_SMALL = {"int8": [1, 2, 3, 4, 5, 6, 7, 2], "uint8": [3, 1, 7, 2, 5, 4, 1, 6], "float32": [0.5, 2, 3, 1.25, 4, 7, 1, 6]}
ARRAYS = {dtype: np.array(values, dtype) for dtype, values in _VALUES.items()}
ARRAYS = {f"{x.dtype.kind}{x.itemsize * 8}": x for x in ARRAYS.values()}
ARRAYS |= {f"small_{dtype}": np.array(values, dtype) for dtype, values in _SMALL.items()}
INPUTS = {name: pack(x) for name, x in ARRAYS.items()}
NUMBERS = [0, 1, 2, 3, 4, 7, -1, -3, 100, 127, 128, 255, 256, 1000, -129, 40000, 2**31, 2**33, True]
NUMBERS += [0.0, 1.0, 0.5, 2.0, -1.5, 0.1, 1.003, 255.0, 1000.0, 1e-3, 1e6]


class Undefined(Exception):
    """TVM refuses the term, or its value there depends on the target or on rounding."""


@dataclass
class Term:
    text: str
    dtype: str
    spans: list
    """For each element, the least and the greatest value that rounding could give."""
    number: object = None
    """The value of a constant."""
    is_python: bool = False
    has_wrapped: bool = False
    """Whether it is a cast that dropped an integer's high bits."""


def _require(condition):
    if not condition:
        raise Undefined


def _rounded(value, dtype):
    with np.errstate(over="ignore"):
        return float(np.dtype(dtype).type(float(value)))


def _span(values, dtype, ulps=1):
    """What holds the results of one operation for all its operands' extremes."""
    low, high = min(values), max(values)
    if dtype not in FLOATS:
        _require(low == high)
        if dtype == "bool":
            return bool(low), bool(low)
        limits = np.iinfo(dtype)
        _require(limits.bits < 32 or limits.min <= low <= limits.max)  # TVM takes these never to overflow
        return ((low - limits.min) % 2**limits.bits + limits.min,) * 2
    limits = ml_dtypes.finfo(dtype)
    _require(max(-low, high) < float(limits.max) / 1.01)
    if ulps == 1 and low == high == _rounded(low, min(dtype, "float32", key=TYPES.index)):
        return low, high
    slack = ulps * float(limits.eps) * max(-low, high, float(limits.tiny))
    return low - slack, high + slack


def _applied(text, dtype, function, *terms, ulps=1):
    try:
        results = [
            [function(*corner) for corner in itertools.product(*spans)]
            for spans in zip(*(term.spans for term in terms), strict=True)
        ]
    except (ArithmeticError, ValueError):
        raise Undefined from None
    return Term(text, dtype, [_span(values, dtype, ulps) for values in results])


def _converted(term, dtype):
    """Only an integer that is not a constant may wrap."""
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        fits = all(limits.min <= int(x) <= limits.max for span in term.spans for x in span)
        _require(fits or (term.dtype in INTEGERS and term.number is None))
        return _applied(term.text, dtype, lambda x: (int(x) - limits.min) % 2**limits.bits + limits.min, term)
    if dtype == "bool":
        _require(all(low == high or low * high > 0 for low, high in term.spans))
        return _applied(term.text, dtype, bool, term)
    if dtype != "bfloat16" and all(low == high for low, high in term.spans):
        _require(all(math.isfinite(_rounded(x, dtype)) for x, _ in term.spans))
        return Term(term.text, dtype, [(_rounded(x, dtype),) * 2 for x, _ in term.spans])
    return _applied(term.text, dtype, float, term)


def _alike(a, b):
    _require(a.number is None or b.number is None)
    dtype = max(a.dtype, b.dtype, key=TYPES.index)
    return _converted(a, dtype), _converted(b, dtype)


def _truncated(a, b):
    return a / b if isinstance(a, float) else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


ARITHMETIC = {
    "({} + {})": ("add", operator.add),
    "({} - {})": ("subtract", operator.sub),
    "({} * {})": ("multiply", operator.mul),
    "te.max({}, {})": ("maximum", max),
    "te.min({}, {})": ("minimum", min),
}
DIVISIONS = {
    "({} / {})": ("divide", _truncated),
    "te.div({}, {})": ("divide", _truncated),
    "({} // {})": ("floor_divide", operator.floordiv),
    "({} % {})": ("floor_mod", operator.mod),
    "te.truncmod({}, {})": ("mod", lambda a, b: a - _truncated(a, b) * b),
}
BITWISE = {
    "({} & {})": ("bitwise_and", operator.and_),
    "({} | {})": ("bitwise_or", operator.or_),
    "({} ^ {})": ("bitwise_xor", operator.xor),
    "({} << {})": ("left_shift", operator.lshift),
    "({} >> {})": ("right_shift", operator.rshift),
}
COMPARISONS = {
    "({} < {})": ("less", operator.lt),
    "({} <= {})": ("less_equal", operator.le),
    "({} > {})": ("greater", operator.gt),
    "({} >= {})": ("greater_equal", operator.ge),
    "({} == {})": ("equal", operator.eq),
    "({} != {})": ("not_equal", operator.ne),
}
MATHS = {name: getattr(math, name) for name in ("exp", "log", "sqrt", "tanh", "sin", "cos", "erf", "log2", "atan")}
MATHS |= {"sigmoid": lambda x: 1 / (1 + math.exp(-x)), "rsqrt": lambda x: 1 / math.sqrt(x)}
ROUNDINGS = {"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc, "nearbyint": round, "abs": abs}
ROUNDINGS["round"] = lambda x: math.copysign(math.floor(abs(x) + 0.5), x)


class Writer:
    """With `whole`, terms are tensors and topi combines them. Otherwise they are elements at `index`."""

    def __init__(self, random, whole=False, index="i"):
        self.random, self.whole, self.index = random, whole, index

    def term(self, depth):
        makers = [self.arithmetic] * 5 + [self.division] * 3 + [self.bitwise] * 2 + [self.cast] * 2
        makers += [self.comparison, self.maths, self.rounding, self.negation, self.power]
        makers += [] if self.whole else [self.choice] * 2
        while depth:
            try:
                return self.random.choice(makers)(depth - 1)
            except Undefined:
                continue
        return self.leaf()

    def leaf(self):
        name, i = self.random.choice(list(ARRAYS)), self.index
        if self.whole:
            return Term(name, str(ARRAYS[name].dtype), [(x, x) for x in ARRAYS[name].tolist()])
        at = self.random.choice([i, i, f"7 - {i}", f"({i} * 3 + 1) % 8", f"small_uint8[{i}]"])
        places = [int(eval(at, {i: n, **ARRAYS})) for n in range(LENGTH)]
        chance = self.random.random()
        if chance < 0.06:
            return Term(f"({at})", "uint8" if "small" in at else "int32", [(n, n) for n in places])
        read = Term(f"{name}[{at}]", str(ARRAYS[name].dtype), [(x, x) for x in ARRAYS[name][places].tolist()])
        return self.cast_to(read, "bfloat16") if chance < 0.12 and read.dtype == "float32" else read

    def constant(self):
        value = self.random.choice(NUMBERS)
        dtype = {bool: "bool", float: "float32"}.get(type(value), "int32" if abs(value) < 2**31 else "int64")
        term = Term(f"({value})" if value < 0 else str(value), dtype, [(value, value)] * LENGTH, value, True)
        chance = self.random.random()
        if chance < 0.1 and dtype != "bool" and not self.whole:
            term.text = f"np.{'float64' if dtype == 'float32' else 'int64'}({value})"
        elif chance < 0.25 and dtype != "bool":
            dtype = self.random.choice(FLOATS[1:] if dtype == "float32" else TYPES[1:])
            return Term(f"tir.const({value}, {dtype!r})", dtype, _converted(term, dtype).spans, value)
        return term

    def pair(self, depth):
        other = self.constant() if self.random.random() < 0.55 else self.term(self.random.randint(0, depth))
        terms = [self.term(depth), other]
        is_numpy = other.text.startswith("np.")  # on the left, TVM leaves the operator to NumPy
        return terms[::-1] if self.random.random() < 0.3 and not is_numpy else terms

    def spelled(self, form, name, a, b):
        has_operator = form[4] in "+-*" and form[5] == " " and not (a.number is not None and not a.is_python)
        by_topi = self.whole and not (has_operator and self.random.random() < 0.5)
        return f"topi.{name}({a.text}, {b.text})" if by_topi else form.format(a.text, b.text)

    def binary(self, table, a, b, dtype=None):
        form = table if isinstance(table, str) else self.random.choice(list(table))
        name, function = (ARITHMETIC | DIVISIONS | BITWISE | COMPARISONS)[form]
        x, y = _alike(a, b)
        return _applied(self.spelled(form, name, a, b), dtype or x.dtype, function, x, y)

    def arithmetic(self, depth):
        result = self.binary(ARITHMETIC, *self.pair(depth))
        _require(result.dtype != "bool")  # True + True is False on TVM's CPUs, and True on its GPUs
        return result

    def division(self, depth):
        (a, b), form = self.pair(depth), self.random.choice(list(DIVISIONS))
        x, y = _alike(a, b)
        _require(x.dtype != "bool" and all(low * high > 0 for low, high in y.spans))
        # TVM's simplifier takes a multiple of 7 to stay one through any cast.
        _require(not (a.has_wrapped and b.number is not None and "mod" in DIVISIONS[form][0]))
        if x.dtype in FLOATS:
            _require(DIVISIONS[form][0] == "divide")
            return _applied(self.spelled(form, "divide", a, b), x.dtype, operator.truediv, x, y, ulps=2)
        _require(form != "({} / {})" or not (a.dtype.startswith("int") and b.dtype.startswith("int")))
        _require((np.iinfo(x.dtype).min, -1) not in [(p, q) for (p, _), (q, _) in zip(x.spans, y.spans, strict=True)])
        return self.binary(form, a, b)

    def bitwise(self, depth):
        (a, b), form = self.pair(depth), self.random.choice(list(BITWISE))
        _require(a.dtype in INTEGERS and b.dtype in INTEGERS)
        for number, other in [(a, b), (b, a)]:
            if number.is_python and not self.whole:
                _require(not number.text.startswith("np."))
                number.spans, number.dtype = _converted(number, other.dtype).spans, other.dtype
        if "shift" in BITWISE[form][0]:
            _require(all(0 <= n < np.iinfo(_alike(a, b)[0].dtype).bits for n, _ in b.spans))
        return self.binary(form, a, b)

    def comparison(self, depth):
        a, b = self.pair(depth)
        x, y = _alike(a, b)
        for (low, high), (other_low, other_high) in zip(x.spans, y.spans, strict=True):
            _require((low == high and other_low == other_high) or high < other_low or other_high < low)
        result = self.binary(COMPARISONS, a, b, "bool")
        result.text = result.text if self.whole else f"tir.all({result.text}, True)"  # TVM's `a == b` is no expression
        return result

    def cast_to(self, term, dtype):
        _require((term.dtype, dtype) != ("float64", "float16"))  # for which our build of TVM gives garbage
        spans = _converted(term, dtype).spans
        has_wrapped = term.dtype in INTEGERS and dtype in INTEGERS and spans != term.spans
        return Term(f"{term.text}.astype({dtype!r})", dtype, spans, has_wrapped=has_wrapped)

    def cast(self, depth):
        return self.cast_to(self.term(depth), self.random.choice(TYPES))

    def choice(self, depth):
        condition, (a, b) = self.comparison(0), self.pair(depth)
        dtype = max(a.dtype, b.dtype, key=TYPES.index)
        x, y = _converted(a, dtype), _converted(b, dtype)
        spans = [p if holds else q for (holds, _), p, q in zip(condition.spans, x.spans, y.spans, strict=True)]
        return Term(f"te.if_then_else({condition.text}, {a.text}, {b.text})", dtype, spans)

    def call(self, name, *terms):
        return f"{'topi' if self.whole else 'tir'}.{name}({', '.join(term.text for term in terms)})"

    def maths(self, depth):
        x, name = self.term(depth), self.random.choice(list(MATHS))
        _require(x.dtype in FLOATS[1 + (name in ("erf", "atan")) :])
        _require(all(high - low < 0.01 for low, high in x.spans))
        result = _applied(self.call(name, x), x.dtype, MATHS[name], x, ulps=4)
        # TVM's tanh is a difference of numbers near 1.
        slack = 2 * float(np.finfo(x.dtype).eps) * (name == "tanh")
        return Term(result.text, x.dtype, [(low - slack, high + slack) for low, high in result.spans])

    def rounding(self, depth):
        x, name = self.term(depth), self.random.choice(list(ROUNDINGS))
        _require(x.dtype not in ("bool", "bfloat16") and not (self.whole and name == "nearbyint"))
        _require(name == "abs" or all(ROUNDINGS[name](low) == ROUNDINGS[name](high) for low, high in x.spans))
        if x.dtype in INTEGERS:
            return _applied(self.call(name, x), x.dtype, abs if name == "abs" else int, x)
        return _applied(self.call(name, x), x.dtype, lambda value: float(ROUNDINGS[name](value)), x)

    def negation(self, depth):
        x = self.term(depth)
        if self.whole or x.dtype in FLOATS or (x.dtype.startswith("int") and self.random.random() < 0.5):
            _require(x.dtype != "bool" and not x.dtype.startswith("uint"))
            return _applied(f"(-{x.text})", x.dtype, operator.neg, x)
        ones = 1 if x.dtype == "bool" else -1 if x.dtype.startswith("int") else np.iinfo(x.dtype).max
        return _applied(f"(~{x.text})", x.dtype, lambda value: value ^ ones, x)

    def power(self, depth):
        a, b = self.pair(depth)
        x, y = _alike(a, b)
        _require(x.dtype in FLOATS[1:] and all(low > 0 for low, _ in x.spans))
        return _applied(self.call("power", a, b), x.dtype, math.pow, x, y, ulps=8)


def _reduction(random):
    """Row i takes the elements up to i, or all. A maximum or a minimum may get none."""
    x, name = Writer(random, index="k").term(random.randint(0, 2)), random.choice(["sum", "max", "min"])
    _require(x.dtype not in ("bool", "bfloat16"))
    where = random.choice(["", ", where=k <= i", ", where=k < i"])
    init = random.choice(["", "", f", init=tir.const(3, {x.dtype!r})"])
    error, size = sum(high - low for low, high in x.spans), 3 + sum(max(-low, high) for low, high in x.spans)
    if name == "sum":
        low, high = _span([size], x.dtype, ulps=LENGTH)
        error += high - low
    return Term(f"te.{name}({x.text}, axis=k{where}{init})", x.dtype, [(0, error)] * LENGTH)


def expression_case(random):
    kind = random.choices(["element", "topi", "reduction"], [86, 9, 5])[0]
    while True:
        try:
            whole = kind == "topi"
            depth = random.randint(1, 2 if whole else 3)
            term = _reduction(random) if kind == "reduction" else Writer(random, whole).term(depth)
        except Undefined:
            continue
        slack = [float(high - low) for low, high in term.spans]
        return {"kind": kind, "name": kind, "program": term.text, "inputs": INPUTS, "slack": slack}
