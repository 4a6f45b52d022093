"""The builder, the printer, the verifier and the interpreter."""

import numpy as np
import pytest

from tilewright import Error
from tilewright.ir import Buffer, Builder, Function, Loop, Var, as_index, const, if_then_else, select
from tilewright.ir.fingerprint import fingerprint
from tilewright.ir.interpreter import interpret
from tilewright.ir.stmt import Allocate, For, Let, Store
from tilewright.ir.verify import verify

X, Y = Buffer("x", "float32", [4]), Buffer("y", "float32", [4])
I = Var("i")  # noqa: E741


def positive_sums(name="rows", start=0.0):
    n = Var("n", is_size=True)
    x, y, b = Buffer("x", "float32", [n, 3]), Buffer("y", "float32", [n]), Builder()
    with b.parallel(n, name) as i:
        total = b.variable("total", const(start))
        with b.unroll(3, "j") as j:
            with b.if_(x[i, j] > 0):
                b.store(total, total + x[i, j])
            with b.else_():
                b.store(total, total - (x[i, j] - 1))
        b.store(y[i], total)
    return b.function("sums", [x, y, n])


def test_a_function_prints_like_python():
    assert str(positive_sums()).splitlines() == [
        "def sums(x: float32[n, 3], y: float32[n], n: int64):",
        "    for rows in parallel(n):",
        "        total: float32[] = allocate(local)",
        "        total[0] = 0.0",
        "        for j in unrolled(3):",
        "            if 0.0 < x[rows * 3 + j]:",
        "                total[0] = total[0] + x[rows * 3 + j]",
        "            else:",
        "                total[0] = total[0] - (x[rows * 3 + j] - 1.0)",
        "        y[rows] = total[0]",
    ]


def test_variables_that_share_a_name_print_apart():
    assert str((Var("i") + Var("i")) * 2) == "(i + i_1) * 2"


def test_the_interpreter_runs_loops_and_branches():
    x, y = np.array([[1, -2, 3], [0, 5, -1]], "float32"), np.zeros(2, "float32")
    verify(positive_sums())
    interpret(positive_sums(), [x, y, 2])
    assert y.tolist() == [7, 8]


def test_a_let_is_evaluated_once_and_a_while_each_time():
    b = Builder()
    before = b.let(Y[0])
    with b.while_(Y[0] < 10):
        b.store(Y[0], Y[0] + before)
    y = np.full(4, 3, "float32")
    interpret(b.function("f", [Y]), [y])
    assert y[0] == 12


def test_only_a_lazy_choice_guards_a_load():
    def shifted(choose):
        b, y = Builder(), np.zeros(4, "float32")
        with b.loop(4) as i:
            b.store(Y[i], choose(i > 0, X[i - 1], -1.0))
        interpret(b.function("f", [X, Y]), [np.arange(4, dtype="float32"), y])
        return y.tolist()

    assert shifted(if_then_else) == [-1, 0, 1, 2]
    with pytest.raises(Error, match="index -1 is outside 'x'"):
        shifted(select)


def test_memory_that_was_never_written_shows():
    b, y = Builder(), np.zeros(4, "float32")
    b.store(Y[0], b.allocate("fresh", "float32", [2])[1])
    interpret(b.function("f", [Y]), [y])
    assert np.isnan(y[0])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ([Store(Y, I, const(1.0))], "'i' is used where it is not defined"),
        ([Store(Y, as_index(0), X[0])], "'x' is used where it is not defined"),
        ([Store(Y, as_index(0), const(1))], "a int32 is stored in 'y'"),
        ([Let(I, const(1.0))], "is given a float32"),
        ([For(I, as_index(2), (For(I, as_index(2), ()),))], "defined inside its own scope"),
        ([For(I, as_index(2), (For(Var("j"), I, (), Loop.VECTORIZED),))], "no constant extent"),
        ([For(I, as_index(2), (Allocate(Buffer("t", "int8", [I])),))], "depends on 'i', not a parameter"),
        ([For(I, as_index(2), ()), Store(Y, I, const(1.0))], "'i' is used where it is not defined"),
    ],
)
def test_the_verifier_names_the_fault(body, message):
    with pytest.raises(Error, match=message):
        verify(Function("f", (Y,), tuple(body)))


def test_a_fingerprint_sees_structure_but_no_names():
    assert fingerprint(positive_sums("a")) == fingerprint(positive_sums("b"))
    assert fingerprint(positive_sums(start=0.0)) != fingerprint(positive_sums(start=-0.0))
