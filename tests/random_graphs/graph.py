"""A graph under construction, in which each tensor knows its right values."""

import functools
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper

from random_graphs.bounded import UNITS, exact, require
from random_graphs.hard import hard_numbers

OPSET = 22
TRIALS = 3
"""A graph runs so many times, with other inputs. A symbolic size is a tuple of what it is each time."""
SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 32, 33)
TYPES = ("float32",) * 12 + ("float16",) * 3 + ("bfloat16", "float64", "float64", "bool", "int64", "int32", "int32")
TYPES += ("int8", "uint8", "int16", "uint16", "uint32", "uint64")
# A step is left out if rounding alone could change its result by more than this part of its largest element.
WIDEST_BOUND = 0.1
# These say what sign a zero has. The maximum of 0.0 and -0.0, for one, may be either.
SIGNED = {"Add", "Sub", "Mul", "Div", "Neg", "Abs", "Identity", "Floor", "Ceil", "Round", "Cast", "Where", "Transpose"}
SIGNED |= {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Split", "Concat", "Pad", "Tile", "Expand", "Gather"}


@dataclass(eq=False)
class Node:
    operator: str
    operands: list
    attributes: dict
    captured: list
    """What its subgraphs read."""
    results: list = field(default_factory=list)


@dataclass(eq=False)
class Tensor:
    """An input, a weight, or a result of `node`. `trials` holds its values in each run."""

    name: str
    trials: list
    node: Node | None = None
    is_weight: bool = False

    @property
    def dtype(self):
        return self.trials[0].dtype

    @property
    def is_float(self):
        return self.dtype in UNITS

    @functools.cached_property
    def shape(self):
        sizes = zip(*(trial.shape for trial in self.trials), strict=True)
        return tuple(size[0] if len(set(size)) == 1 else size for size in sizes)

    @property
    def rank(self):
        return len(self.shape)

    @functools.cached_property
    def has_signed_zeros(self):
        if self.node is None or not self.is_float:
            return True
        return self.node.operator in SIGNED and all(x.has_signed_zeros for x in self.node.operands if x)


def is_static(*sizes):
    return all(isinstance(size, int) for size in sizes)


def least(size):
    return int(np.min(size))


def replaced(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@functools.cache
def _accepts(operator, position, dtype):
    schema = onnx.defs.get_schema(operator, OPSET)
    wanted = schema.inputs[min(position, len(schema.inputs) - 1)].type_str
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}.get(wanted, [wanted])
    return f"tensor({onnx.TensorProto.DataType.Name(element_type(dtype)).lower()})" in allowed


class Graph:
    """What rules draw on. Each operator is a method, which takes its operands, its `meaning` and its attributes.

    The meaning is given the values of the operands that are tensors. Any other is None, or becomes an int64 weight.
    """

    def __init__(self, seed, most_elements, without, is_hard=False):
        self.rng, self.most_elements, self.is_hard = np.random.default_rng(seed), most_elements, is_hard
        self.types = [dtype for dtype in TYPES if dtype not in without]
        self.allows_nan, self.allows_denormals = "nan" not in without, "denormal" not in without
        self.pool, self._prefix, self._count = [], f"g{seed}_", 0
        self.has_nan = self.chance(0.1) and self.allows_nan

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *options):
        require(options)
        return options[self.rng.integers(len(options))]

    def axis(self, x):
        return self.pick(*range(x.rank))

    def spelt(self, axis, x):
        return self.pick(axis, axis - x.rank)

    def name(self, stem):
        self._count += 1
        return f"{self._prefix}{stem}{self._count}"

    def numbers(self, shape, dtype):
        if dtype in UNITS:
            numbers = self.rng.standard_normal(shape)
            return np.round(numbers * 4) / 2 if self.chance(0.1) else numbers  # for ties and zeros
        if dtype == "bool":
            return self.rng.random(shape) < 0.5
        limits = np.iinfo(dtype)
        if self.chance(0.25):
            return self.rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        return self.rng.integers(max(limits.min, -9), 10, shape)

    def weight(self, values, dtype):
        with np.errstate(over="ignore"):
            array = np.asarray(values).astype(dtype)
        require(self.allows_nan or np.isfinite(array).all())
        return Tensor(self.name("w"), [exact(array)] * TRIALS, is_weight=True)

    def source(self, shape, dtype, make=None, *, weight=0.6, scale=1):
        """A new weight with that probability, if its shape allows, or an input. `make` gives values for a shape."""
        shapes = [tuple(size if is_static(size) else size[trial] for size in shape) for trial in range(TRIALS)]
        require(max(map(np.prod, shapes)) <= 8 * self.most_elements)

        is_hard = self.is_hard and dtype in UNITS and not make and self.chance(0.8 if scale == 1 else 0.3)

        def values(shape):
            if is_hard:
                return hard_numbers(self, shape, dtype).astype(dtype)
            array = np.array(make(shape) if make else self.numbers(shape, dtype))
            if dtype in UNITS and not make:
                array *= scale
                if self.has_nan and array.size and self.chance(0.4):
                    array.flat[self.rng.integers(array.size, size=2)] = self.pick(np.nan, np.nan, np.inf, -np.inf)
            return array.astype(dtype)

        if is_static(*shape) and self.chance(weight):
            return self.weight(values(shape), dtype)
        return Tensor(self.name("x"), [exact(values(each)) for each in shapes])

    def operand(self, shape, dtype, scale=1):
        """An earlier tensor, or a new one."""
        earlier = [x for x in self.pool if (x.shape, x.dtype) == (tuple(shape), dtype)]
        return self.pick(*earlier) if earlier and self.chance(0.6) else self.source(shape, dtype, scale=scale)

    def partner(self, x, dtype=None):
        """A tensor that broadcasts with `x`, and may be the larger."""
        shape = x.shape
        if self.chance(0.6):
            shape = [self.pick(size, 1) if size != 1 else self.pick(1, 1, 1, 3) for size in shape]
            shape = self.pick(shape, shape[1:], shape[-1:], [], [1], [2, *shape] if x.rank < 4 else shape)
        return self.operand(shape, dtype or x.dtype)

    def size(self, x, axis):
        """The size of an axis, as a tensor of one element."""
        if is_static(x.shape[axis]) and self.chance(0.8):
            return self.weight([x.shape[axis]], "int64")
        return self.Shape(x, meaning=lambda a: exact(np.int64([a.shape[axis]])), start=axis, end=axis + 1)

    def sizes(self, *parts):
        parts = [part if isinstance(part, Tensor) else self.weight([part], "int64") for part in parts]
        if all(part.is_weight for part in parts):
            return self.weight([part.trials[0].value[0] for part in parts], "int64")
        return self.Concat(*parts, meaning=lambda *a: exact(np.concatenate([each.value for each in a])), axis=0)

    def __getattr__(self, operator):
        if not operator[0].isupper():
            raise AttributeError(operator)
        return functools.partial(self.apply, operator)

    def apply(self, operator, *operands, meaning, captured=(), **attributes):
        given = [x for x in (*operands, *captured) if isinstance(x, Tensor)]
        operands = [x if x is None or isinstance(x, Tensor) else self.weight(x, "int64") for x in operands]
        require(all(x is None or _accepts(operator, position, x.dtype) for position, x in enumerate(operands)))
        with np.errstate(all="ignore"):
            trials = [meaning(*(x.trials[trial] for x in given)) for trial in range(TRIALS)]
        several = isinstance(trials[0], list)
        node = Node(operator, operands, attributes, list(captured))
        for values in zip(*trials, strict=True) if several else [trials]:
            for each in values:
                largest = (each.size - each.error).max(initial=1e-3)
                require(each.value.size <= self.most_elements and each.error.max(initial=0) <= WIDEST_BOUND * largest)
                require(each.is_finite or self.allows_nan)
            node.results.append(Tensor(self.name(operator.lower()), list(values), node))
        return node.results if several else node.results[0]
