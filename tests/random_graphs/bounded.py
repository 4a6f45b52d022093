"""NumPy arithmetic that carries, for each element, how far a correct implementation may be from the exact value.

Each rounding may cost its type's unit roundoff, a function such as exp a few, and a sum one for each term, up to a
limit that doesn't depend on its length. So a tolerance follows from the graph and its data. Integers and booleans have
no error, and nor has an Add, Sub or Mul of exact operands.
"""

import functools
import itertools
from dataclasses import dataclass

import ml_dtypes
import numpy as np

# That of float64 has room for the reference's own roundings.
UNITS = {"float64": 2.0**-50, "float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}
FUNCTION_UNITS = 16
SUM_UNITS = 160
LONGEST_PLAIN_PRODUCT, LONG_PRODUCT_UNITS = 8192, 1024


class Unsuitable(Exception):
    """The operator doesn't fit its operands, or its result would depend on how they were rounded."""


def require(condition):
    if not condition:
        raise Unsuitable


def accumulator(dtype):
    return "float32" if dtype in ("float16", "bfloat16") else dtype


@dataclass
class Bounded:
    """Floats of any `dtype` are held in float64."""

    value: np.ndarray
    error: np.ndarray
    dtype: str

    def __post_init__(self):
        self.value = np.asarray(self.value).astype("float64" if self.is_float else self.dtype)
        self.error = np.where(np.isfinite(self.value), self.error, 0.0)

    @property
    def is_float(self):
        return self.dtype in UNITS

    @property
    def shape(self):
        return self.value.shape

    @property
    def size(self):
        """The largest magnitude that each finite element may have."""
        return np.where(np.isfinite(self.value), np.abs(self.value.astype("float64")), 0) + self.error

    @property
    def is_finite(self):
        return bool(np.isfinite(self.value).all())

    def rounded(self, units=1, of=None):
        """After so many roundings of numbers as large as `of`. Denormal results may have become zero."""
        if not self.is_float:
            return self
        limits = ml_dtypes.finfo(self.dtype)
        of = self.size if of is None else of
        require(np.all(of < float(limits.max) / 4))
        least = float(limits.smallest_subnormal if self.dtype == "float16" else limits.tiny)
        return Bounded(self.value, self.error + units * (UNITS[self.dtype] * of + least), self.dtype)

    def widened(self):
        return Bounded(self.value, self.error, accumulator(self.dtype))

    def narrowed(self, dtype):
        return Bounded(self.value, self.error, dtype).rounded()

    def __add__(self, other):
        return _summed(np.add, self, other)

    def __sub__(self, other):
        return _summed(np.subtract, self, other)

    def __mul__(self, other):
        return each(np.multiply, self, other).rounded(2)  # the factor may itself be a rounded product of constants

    def __truediv__(self, other):
        other = like(self, other)
        require(not np.any(np.abs(other.value) <= 2 * other.error))
        return each(np.divide, self, other).rounded(6)  # GPUs may be 2.5 units in the last place off


def exact(array):
    return Bounded(array, 0.0, np.asarray(array).dtype.name)


def like(x, number):
    if isinstance(number, Bounded):
        return number
    stored = np.asarray(number).astype(x.dtype)
    return Bounded(number, np.abs(stored.astype("float64") - number), x.dtype)


def moved(function, *operands):
    """For a function that only selects and rearranges."""
    values, errors = zip(*((x.value, x.error) for x in operands), strict=True)
    return Bounded(function(*values), function(*errors), operands[0].dtype)


def each(function, *operands, dtype=None):
    """For a function that rounds nothing, and whose extremes are where each operand is at one end of its range."""
    operands = [like(operands[0], x) for x in operands]
    value, error = np.asarray(function(*(x.value for x in operands))), 0.0
    ends = [(x.value - x.error, x.value + x.error) if x.error.any() else (x.value,) for x in operands]
    for corner in itertools.product(*ends):
        other = np.asarray(function(*corner))
        same = (other == value) | ((other != other) & (value != value))
        error = np.maximum(error, np.where(same, 0, np.abs(other.astype("float64") - value)))
    dtype = dtype or operands[0].dtype
    require(np.all(np.isfinite(error)) and (dtype in UNITS or not np.any(error)))
    return Bounded(value, error, dtype)


def correctly_rounded(operation, a, b):
    """One addition, subtraction or multiplication. Of exact operands, it has just one result, which may overflow."""
    if not a.is_float:
        return operation(a, b)
    is_exact, wide = (a.error == 0) & (b.error == 0), accumulator(a.dtype)
    result = operation(a.value.astype(wide), b.value.astype(wide)).astype(a.dtype).astype("float64")
    least = float(ml_dtypes.finfo(a.dtype).tiny)
    is_denormal = (np.abs(result) < least) & (result != 0)  # which may have become zero
    rest = operation(
        *(Bounded(np.where(is_exact, 0, x.value), np.where(is_exact, 0, x.error), x.dtype) for x in (a, b))
    )
    return Bounded(np.where(is_exact, result, rest.value), np.where(is_exact, is_denormal * least, rest.error), a.dtype)


def smooth(function, x, near=0):
    """A function such as exp. With `near`, it is only as accurate as numbers of that size, as sin is near its zeros."""
    wide = x.widened()
    y = each(function, wide.rounded(4, np.minimum(wide.size, float(np.finfo(wide.dtype).max) / 8)))
    overflows = np.abs(y.value) - y.error > 2 * float(ml_dtypes.finfo(x.dtype).max)
    y = Bounded(np.where(overflows, y.value * np.inf, y.value), y.error, y.dtype)
    return y.rounded(FUNCTION_UNITS, y.size + near).narrowed(x.dtype)


def _summed(function, a, b):
    b = like(a, b)
    return each(function, a, b).rounded(2, a.size + b.size)  # constants may have been added first


def total(function, x, terms):
    """For a function that adds up to `terms` of the elements."""
    if not x.is_float:
        return Bounded(function(x.value), 0.0, x.dtype)
    y = Bounded(function(x.value), function(x.error), accumulator(x.dtype))
    return y.rounded(min(terms, SUM_UNITS), function(x.size)).narrowed(x.dtype)


def summed(x, axes, keepdims=True):
    terms = int(np.prod([x.shape[axis] for axis in axes]))
    return total(functools.partial(np.sum, axis=tuple(axes), keepdims=keepdims), x, terms)


def mean(x, axes, keepdims=True):
    return summed(x, axes, keepdims) / int(np.prod([x.shape[axis] for axis in axes]))


def products(function, a, b, terms):
    """For a function that adds up to `terms` products. A scale may have been folded into either side."""
    if not a.is_float:
        return Bounded(function(a.value, b.value), 0.0, a.dtype)
    for factor, other in ((a, b), (b, a)):
        has_unsure_sign = np.any((other.error > 0) & (np.abs(other.value) <= other.error))
        require(not (has_unsure_sign and np.isinf(factor.value).any()))
    terms = terms if terms <= LONGEST_PLAIN_PRODUCT else LONG_PRODUCT_UNITS
    y = Bounded(function(a.value, b.value), function(a.size, b.error) + function(a.error, b.size), a.dtype)
    size = function(a.size, b.size)
    return y.widened().rounded(terms, size).narrowed(a.dtype).rounded(2, size)


def disagreement(actual, expected, has_signed_zeros=False):
    """What is wrong with an array, or None."""
    if (actual.dtype.name, actual.shape) != (expected.dtype, expected.shape):
        return f"is {actual.dtype.name} {actual.shape}, not {expected.dtype} {expected.shape}"
    actual, value = actual.astype(expected.value.dtype), expected.value
    right = (actual == value) | ((actual != actual) & (value != value))
    with np.errstate(invalid="ignore"):
        right = right | (expected.is_float and np.abs(actual - value) <= expected.error)
    if has_signed_zeros and expected.is_float:
        right = right & ((value != 0) | (expected.error > 0) | (np.signbit(actual) == np.signbit(value)))
    if np.all(right):
        return None
    at = tuple(map(int, np.unravel_index(np.argmin(right), value.shape)))
    count = f"{np.sum(~right)} of {value.size} elements are wrong"
    return f"{count}: {list(at)} is {actual[at]}, not {value[at]} ± {expected.error[at]:.1e}"
