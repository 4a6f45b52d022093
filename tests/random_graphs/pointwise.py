"""Rules for elementwise operators. A rule adds nodes after `x`, and says beside each what NumPy makes of it."""

import functools
import math
import operator

import numpy as np

from random_graphs.bounded import FUNCTION_UNITS, UNITS, Bounded, correctly_rounded, each, exact, like, require, smooth
from random_graphs.graph import element_type

erf = np.vectorize(math.erf, otypes=["float64"])


def sigmoid(a):
    return 1 / (1 + np.exp(-a))


def relu(a):
    return each(np.maximum, a, 0)


def hard_sigmoid(a, alpha, beta):
    return each(lambda v: np.clip(v, 0, 1), a * alpha + beta)


def leaky(a, slope):
    return where(exact(a.value < 0), a * slope, a) + Bounded(0, (a * slope).error + a.error, a.dtype)


def where(condition, a, b):
    return Bounded(np.where(condition.value, a.value, b.value), np.where(condition.value, a.error, b.error), a.dtype)


def periodic(function, a):
    require(np.all(a.error < 0.01))
    y = Bounded(function(a.value), a.error, a.widened().dtype)
    return y.rounded(FUNCTION_UNITS, 2).narrowed(a.dtype)


def gelu(a):
    return a * (smooth(erf, a / math.sqrt(2), near=1) + 1) * 0.5


EXACT = {"Abs": np.abs, "Neg": np.negative, "Identity": lambda a: a, "Not": np.invert, "BitwiseNot": np.invert}
EXACT |= {"Floor": np.floor, "Ceil": np.ceil, "Round": np.rint, "Sign": np.sign}
ACTIVATIONS = {
    "Relu": relu,
    "Tanh": lambda a: smooth(np.tanh, a, near=1),
    "Sigmoid": lambda a: smooth(sigmoid, a, near=1),
    "Softplus": lambda a: smooth(lambda v: np.logaddexp(v, 0), a, near=1),
    "Softsign": lambda a: a / (each(np.abs, a) + 1),
    "HardSwish": lambda a: a * hard_sigmoid(a, 1 / 6, 0.5),
    "HardSigmoid": lambda a: hard_sigmoid(a, 0.2, 0.5),
    "Elu": lambda a: smooth(lambda v: np.where(v < 0, np.expm1(v), v), a, near=1),
    "Gelu": gelu,
}
FUNCTIONS = {
    "Exp": lambda a: smooth(np.exp, a),
    "Erf": lambda a: smooth(erf, a, near=1),
    "Sin": lambda a: periodic(np.sin, a),
    "Cos": lambda a: periodic(np.cos, a),
    "Atan": lambda a: smooth(np.arctan, a, near=1),
    "Reciprocal": lambda a: like(a, 1) / a,
}
ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}
ARITHMETIC = {name: functools.partial(correctly_rounded, operation) for name, operation in ARITHMETIC.items()}
LOGIC = {"And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor, "Max": np.maximum, "Min": np.minimum}
LOGIC |= {"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor}
COMPARISONS = {"Less": np.less, "LessOrEqual": np.less_equal, "Greater": np.greater, "Equal": np.equal}


def unary(g, x):
    name = g.pick(*EXACT)
    return g.apply(name, x, meaning=functools.partial(each, EXACT[name]))


def activation(g, x):
    name = g.pick("Relu", "Relu", "Relu", *ACTIVATIONS)
    return g.apply(name, x, meaning=ACTIVATIONS[name])


def function(g, x):
    require(x.is_float)
    name = g.pick(*FUNCTIONS, "Log", "Sqrt")
    if name in FUNCTIONS:
        return g.apply(name, x, meaning=FUNCTIONS[name])
    if g.chance(0.8):
        x = g.Add(g.Abs(x, meaning=lambda a: each(np.abs, a)), g.weight(0.5, x.dtype), meaning=operator.add)
    return g.apply(name, x, meaning=lambda a: smooth(np.log, a, near=1) if name == "Log" else smooth(np.sqrt, a))


def slope(g, x):
    require(x.is_float)
    if g.chance(0.5):
        return g.LeakyRelu(x, meaning=lambda a: leaky(a, 0.25), alpha=0.25)
    slopes = g.source([g.pick(size, 1) for size in x.shape], x.dtype, g.rng.standard_normal)
    return g.PRelu(x, slopes, meaning=leaky)


def clip(g, x):
    low, high = (g.source((), x.dtype, lambda _, n=n: n, weight=0.8) for n in (g.pick(0, 0, 1), g.pick(0, 2, 6)))
    return g.Clip(x, low, high, meaning=lambda a, low, high: each(np.minimum, each(np.maximum, a, low), high))


def arithmetic(g, x):
    name = g.pick("Add", *ARITHMETIC)
    return g.apply(name, *[x, g.partner(x)][:: g.pick(1, -1)], meaning=ARITHMETIC[name])


def by_a_number(g, x):
    """Rewrites look for these."""
    name, number = g.pick(*ARITHMETIC), g.pick(0, 1, -1, 2, 0.5, -3)
    if g.is_hard and x.is_float:
        number = g.pick(number, number, 0.3, 0.3, -0.0, 1e4, 1e-4, 12582912, 1e30, 1e-30)
    return g.apply(name, *[x, g.weight(number, x.dtype)][:: g.pick(1, -1)], meaning=ARITHMETIC[name])


def affine(g, x):
    """A compiler may be tempted to round these once."""
    product = g.Mul(x, g.partner(x), meaning=ARITHMETIC["Mul"])
    name = g.pick("Add", "Sub")
    return g.apply(name, *[product, g.partner(product)][:: g.pick(1, -1)], meaning=ARITHMETIC[name])


def logic(g, x):
    name = g.pick(*LOGIC)
    return g.apply(name, x, g.partner(x), meaning=functools.partial(each, LOGIC[name]))


def divide(g, x):
    if x.is_float:
        return g.Div(x, g.partner(x), meaning=operator.truediv)

    def meaning(a, b):
        a, safe = a.value, np.where(b.value == 0, np.ones_like(b.value), b.value)
        remainder = np.fmod(a, safe)
        whole = np.where(b.value == 0, 0, (a - remainder) // safe)
        return Bounded({"Div": whole, "Mod": np.mod(a, safe), "fmod": remainder}[kind], 0.0, x.dtype)

    kind = g.pick("Div", "Mod", "fmod")
    return g.apply(
        kind.replace("fmod", "Mod"), x, g.partner(x), meaning=meaning, **{"fmod": 1} if kind == "fmod" else {}
    )


def c_power(base, exponent):
    """NumPy may take the root for an exponent of a half, which differs at minus infinity."""
    return np.where(np.isinf(base) & (exponent == 0.5), np.inf, base**exponent)


def power(g, x):
    require(x.is_float)
    exponent = g.weight(g.pick(1, 2, 2, 3, *[0, 0.5, 4, -1] * g.is_hard), x.dtype)
    return g.Pow(x, exponent, meaning=lambda a, n: smooth(lambda v: c_power(v, n.value), a).rounded(2))


def shift(g, x):
    left, bits = g.chance(0.5), 8 * np.dtype(x.dtype).itemsize
    amounts = g.source(x.shape[-1:], x.dtype, lambda shape: g.rng.integers(0, bits, shape))
    meaning = functools.partial(each, np.left_shift if left else np.right_shift)
    return g.BitShift(x, amounts, meaning=meaning, direction="LEFT" if left else "RIGHT")


def compare(g, x):
    name = g.pick(*COMPARISONS)

    def meaning(a, b):
        require(name != "Equal" or not (a.error.any() or b.error.any()))
        return each(COMPARISONS[name], a, b, dtype="bool")

    if g.chance(0.1):
        return g.IsNaN(x, meaning=lambda a: each(np.isnan, a, dtype="bool"))
    return g.apply(name, x, g.partner(x), meaning=meaning)


def choose(g, x):
    if x.dtype == "bool" and g.chance(0.7):
        dtype = g.pick(*g.types)
        return g.Where(x, g.operand(x.shape, dtype), g.partner(x, dtype), meaning=where)
    other = g.operand(x.shape[g.pick(0, 0, 1, 9) :], x.dtype)
    return g.Where(g.partner(x, "bool"), *[x, other][:: g.pick(1, -1)], meaning=where)


def cast(g, x):
    dtype = g.pick(*g.types)

    def meaning(a):
        if a.is_float and dtype == "bool":
            require(np.all((np.abs(a.value) > a.error) | (a.error == 0)))
        elif a.is_float and dtype not in UNITS:  # out of range, the standard leaves it open
            require(a.is_finite and np.all(a.size < 127) and (dtype[0] == "i" or np.all(a.value - a.error > -1)))
        y = each(lambda v: v.astype(dtype), a, dtype=dtype)
        is_rounded_twice = dtype in ("float16", "bfloat16") and a.dtype in (
            "float64",
            "int32",
            "int64",
            "uint32",
            "uint64",
        )
        return y.rounded(2) if is_rounded_twice else y

    return g.Cast(x, meaning=meaning, to=element_type(dtype))


def quantise(g, x):
    require(x.dtype == "float32")
    dtype = g.pick("int8", "uint8")
    scale, zero = g.weight(g.pick(0.25, 0.07), "float32"), g.weight(g.pick(0, 3, 100), dtype)

    def meaning(a, scale, zero):
        require(a.is_finite)
        limits = np.iinfo(dtype)
        return each(lambda v: np.clip(np.rint(v) + zero.value, limits.min, limits.max), a / scale, dtype=dtype)

    return dequantised(g, g.QuantizeLinear(x, scale, zero, meaning=meaning), scale, zero)


def dequantised(g, x, scale, zero):
    def meaning(a, scale, zero):
        return exact(a.value.astype("float32") - zero.value.astype("float32")) * scale

    return g.DequantizeLinear(x, scale, zero, meaning=meaning)


def written_out(g, x):
    """Composites as exporters write them."""
    require(x.is_float)
    if g.chance(0.5):
        return g.Mul(x, g.Sigmoid(x, meaning=ACTIVATIONS["Sigmoid"]), meaning=operator.mul)
    # A compiler that recognises GELU takes this constant for the exact root.
    scaled = g.Div(x, g.weight(math.sqrt(2), x.dtype), meaning=operator.truediv)
    gate = g.Add(g.Erf(scaled, meaning=FUNCTIONS["Erf"]), g.weight(1, x.dtype), meaning=operator.add)
    return g.Mul(g.Mul(x, gate, meaning=operator.mul), g.weight(0.5, x.dtype), meaning=operator.mul)


RULES = {unary: 3, activation: 5, function: 2, slope: 1, clip: 1, arithmetic: 7, by_a_number: 3, logic: 4, divide: 2}
RULES |= {power: 1, shift: 1, compare: 2, choose: 2, cast: 3, quantise: 1, written_out: 1, affine: 1}
