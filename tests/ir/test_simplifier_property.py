"""Random integer expressions keep their values when simplified. TILEWRIGHT_TEST_EXPRESSIONS sets how many."""

import operator
import os
import random

import numpy as np
import pytest

from tilewright.ir import Analyzer, Const, Function, Var, binary, cast, const, logical_not, select
from tilewright.ir.evaluate import evaluate
from tilewright.ir.expr import Binary, Cast
from tilewright.ir.passes.division import lower_divisions
from tilewright.ir.stmt import Evaluate, For
from tilewright.ir.traverse import nodes

COUNT = int(os.environ.get("TILEWRIGHT_TEST_EXPRESSIONS", 800))
BATCHES = 4
POINTS = 96
SMALL = [-7, -4, -3, -2, -1, 0, 1, 1, 2, 2, 3, 4, 4, 5, 6, 8, 12, 16, 24, 32]
LARGE = [2**31 - 1, -(2**31), 2**30, 1073741826, 357913942, 65536, 46341]
OPERATORS = [
    "add",
    "add",
    "add",
    "add",
    "sub",
    "sub",
    "mul",
    "mul",
    "floordiv",
    "floordiv",
    "floormod",
    "floormod",
    "div",
    "mod",
    "min",
    "max",
]
EXACT = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


class Case:
    """Variables with ranges, and points inside those."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.dtype = self.random.choice(["int32", "int64"])
        self.is_data = self.random.random() < 0.25
        self.constants = SMALL + LARGE * (self.random.random() < 0.3)
        self.analyzer, self.points, self.made, self.loops = Analyzer(), {}, [], []
        self.size = self.variable("n", self.numbers.integers(1, 12, POINTS), is_size=True)
        if self.is_data:
            edges = np.iinfo(self.dtype)
            self.variable("d", self.numbers.choice([edges.min, edges.max, edges.max - 2, *LARGE, *SMALL], POINTS))
        else:
            self.variable("free", self.numbers.integers(-20, 20, POINTS))
        for name in "xyz":
            self.loop(name)

    def variable(self, name, values, is_size=False):
        var = Var(name, self.dtype, is_size=is_size, is_data=self.is_data and name in "nd")
        self.points[var] = values
        return var

    def loop(self, name):
        begin = self.random.choice([0, 0, 0, 0, -5, 3])
        extent = self.random.choice([1, 2, 3, 4, 4, 7, 8, 16, 33])
        if not self.is_data and self.random.random() < 0.3:
            extent = self.random.choice([self.size, (self.size + 3) // 4, binary("min", self.size, 5)])
        var = self.variable(
            name, begin + self.numbers.integers(0, evaluate(cast(extent, "int64"), self.points), POINTS)
        )
        self.analyzer.bind(var, extent, begin)
        if begin == 0:
            self.loops.append((var, cast(extent, self.dtype)))

    def integer(self, depth):
        draw = self.random.random()
        if depth == 0 or draw < 0.08:
            return self.random.choice(list(self.points)) if self.random.random() < 0.8 else self.constant()
        if draw < 0.2 and self.made:
            return self.random.choice(self.made)
        if draw < 0.26:
            return select(self.condition(depth - 1), self.integer(depth - 1), self.integer(depth - 1))
        if draw < 0.3:
            other = "int64" if self.dtype == "int32" else "int32"
            inner = binary(
                self.random.choice(OPERATORS), cast(self.integer(depth - 1), other), self.random.randint(1, 5)
            )
            return cast(inner, self.dtype)
        if draw < 0.36:
            x, divisor, scale = self.integer(depth - 1), self.divisor(), self.constant()
            return x // divisor * divisor * scale + self.integer(0) + x % divisor * scale
        op, a = self.random.choice(OPERATORS), self.integer(depth - 1)
        if op.endswith(("div", "mod")):
            b = self.divisor()
        else:
            b = self.integer(depth - 1) if op != "mul" else self.random.choice([self.constant(), self.integer(0)])
        self.made.append(binary(op, a, b))
        return self.made[-1]

    def constant(self):
        return const(self.random.choice(self.constants), self.dtype)

    def divisor(self):
        if self.random.random() < 0.2:
            return self.size * self.random.choice([1, 1, 2, 4])
        return const(self.random.choice([number for number in self.constants if number]), self.dtype)

    def condition(self, depth):
        draw = self.random.random()
        if depth and draw < 0.2:
            return binary(self.random.choice(["and", "or"]), self.condition(depth - 1), self.condition(depth - 1))
        test = binary(self.random.choice(["lt", "lt", "le", "eq", "ne"]), self.integer(depth), self.integer(depth // 2))
        return logical_not(test) if draw > 0.9 else test

    def value(self, expr):
        return np.broadcast_to(evaluate(expr, self.points), POINTS)

    def meaningful(self, *exprs):
        """The points at which no index arithmetic wraps. Data may."""
        fits = np.ones(POINTS, bool)
        for node in nodes(*exprs):
            if node.is_data or not node.dtype.is_integer:
                continue
            operands = [self.value(operand).astype(object) for operand in node.operands]
            if isinstance(node, Cast):
                fits &= self.value(node) == operands[0]
            elif isinstance(node, Binary) and node.op in EXACT:
                fits &= self.value(node) == EXACT[node.op](*operands)
        return fits


def check(seed):
    case = Case(seed)
    depth = case.random.randint(1, 4)
    expr = case.condition(depth) if seed % 4 == 0 else case.integer(depth)
    assumed = case.condition(1) if seed % 3 == 0 else const(True)
    meaningful = case.meaningful(expr, assumed)
    holds, expected = case.value(assumed) & meaningful, case.value(expr)
    with case.analyzer.assuming(assumed):
        simple = case.analyzer.simplify(expr)
        low, high = case.analyzer.bounds(expr)
    story = f"seed {seed}: given {assumed}, {expr} became {simple}, in [{low}, {high}]"
    assert simple.dtype is expr.dtype, story
    assert (case.value(simple) == expected)[holds].all(), story
    assert all(low <= int(value) <= high for value in expected[holds]), story

    body = (Evaluate(expr),)
    for var, extent in case.loops:
        body = (For(var, extent, body),) if not (isinstance(extent, Const) and extent.value == 1) else body
    (lowered,) = lower_divisions(Function("f", (), body)).body
    while isinstance(lowered, For):
        (lowered,) = lowered.body
    assert (case.value(lowered.value) == expected)[meaningful].all(), f"seed {seed}: {expr} became {lowered.value}"


@pytest.mark.parametrize("batch", range(BATCHES))
def test_simplifying_and_lowering_keep_values(batch):
    for seed in range(batch, COUNT, BATCHES):
        check(seed)
