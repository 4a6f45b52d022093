"""Recursion, closures and references, each against the same program in Python."""

import numpy as np
import pytest

import tvm
from tilewright.graph import recursion
from tilewright.runtime import plan as records
from tvm import relay
from tvm.relay import Function, If, Let, RefCreate, RefRead, RefWrite, Tuple, TupleGetItem, const
from tvm.relay.loops import while_loop
from tvm.relay.testing import run_infer_type

ZERO, ONE, TWO = const(0), const(1), const(2)


def integers(names):
    return [relay.var(name, "int32") for name in names]


def define(names, body, **others):
    """A module whose "main" is `body(main, *parameters)`."""
    params = integers(names)
    return tvm.IRModule({"main": Function(params, body(relay.GlobalVar("main"), *params)), **others})


def then(*steps):
    """Evaluates them in order, and gives the last."""
    return steps[0] if len(steps) == 1 else Let(relay.var("_"), steps[0], then(*steps[1:]))


def compiled(module):
    run = relay.create_executor("vm", module).evaluate()

    def plain(result):
        return tuple(map(plain, result)) if isinstance(result, tuple) else result.numpy().tolist()

    return lambda *args: plain(run(*args))


def test_a_tail_call_is_a_loop_with_no_stack(compilations):
    gcd = compiled(define("ab", lambda f, a, b: If(relay.equal(b, ZERO), a, f(b, relay.mod(a, b)))))
    assert [gcd(1071, 462), gcd(7, 0), gcd(0, 9)] == [21, 7, 9]
    (plan,) = compilations
    assert not any(isinstance(item, records.SequenceOp) for item in records.walk(plan.body))


def test_two_calls_and_a_call_among_the_arguments():
    fibonacci = compiled(define("n", lambda f, n: If(n < TWO, n, f(n - ONE) + f(n - TWO))))
    assert [fibonacci(n) for n in (0, 1, 2, 7, 10)] == [0, 1, 1, 13, 55]

    def body(f, m, n):
        return If(m < ONE, n + ONE, If(n < ONE, f(m - ONE, ONE), f(m - ONE, f(m, n - ONE))))

    ackermann = compiled(define("mn", body))
    assert [ackermann(0, 0), ackermann(2, 3), ackermann(3, 2)] == [1, 9, 29]


def test_calls_in_branches_that_work_follows():
    def body(f, n):
        first = If(relay.mod(n, TWO) > ZERO, f(n - ONE) * TWO, If(n > const(4), f(n - const(3)), n))
        return If(n < ONE, ONE, first - If(first > const(3), f(n - TWO), n))

    def expected(n):
        if n < 1:
            return 1
        first = expected(n - 1) * 2 if n % 2 else expected(n - 3) if n > 4 else n
        return first - (expected(n - 2) if first > 3 else n)

    run = compiled(define("n", body))
    assert list(map(run, range(13))) == list(map(expected, range(13)))


def test_functions_that_call_themselves_and_each_other():
    """Hofstadter's female and male sequences."""
    (k,), male, female = integers("k"), relay.GlobalVar("male"), relay.GlobalVar("main")
    other = Function([k], If(k < ONE, ZERO, k - female(male(k - ONE))))
    run = compiled(define("n", lambda f, n: If(n < ONE, ONE, n - male(f(n - ONE))), male=other))
    assert list(map(run, range(10))) == [1, 1, 2, 2, 3, 3, 4, 5, 5, 6]


def test_a_loop_that_calls_the_function_that_it_lies_in():
    def catalan(f, n):
        loop = while_loop(lambda i, _: i < n, integers("is"), lambda i, s: [i + ONE, s + f(i) * f(n - ONE - i)])
        return If(n < ONE, ONE, TupleGetItem(loop(ZERO, ZERO), 1))

    assert list(map(compiled(define("n", catalan)), range(6))) == [1, 1, 2, 5, 14, 42]


def test_nested_loops_whose_tensors_grow():
    (n,), rows = integers("n"), relay.var("rows", shape=(relay.Any(),), dtype="int32")

    def triangular(i):
        return TupleGetItem(
            while_loop(lambda j, _: j <= i, integers("js"), lambda j, s: [j + ONE, s + j])(ZERO, ZERO), 1
        )

    def step(i, rows):
        return [i + ONE, relay.concatenate([rows, relay.reshape(triangular(i), (1,))], 0)]

    function = Function([n], while_loop(lambda i, _: i < n, [*integers("i"), rows], step)(ZERO, const([-1])))
    assert run_infer_type(function).ret_type.fields[1] == rows.type_annotation
    run = compiled(function)
    assert [run(0), run(5)] == [(0, [-1]), (5, [-1, 0, 1, 3, 6, 10])]


def test_frames_keep_tensors_of_any_size():
    x, f = relay.var("x", shape=(relay.Any(),), dtype="int32"), relay.GlobalVar("main")
    rest, head = relay.strided_slice(x, [1], [2**31 - 1]), relay.strided_slice(x, [0], [1])
    body = If(relay.ndarray_size(x) > ZERO, relay.concatenate([f(rest), head], 0), x)
    assert compiled(tvm.IRModule({f: Function([x], body)}))(np.int32([4, 7, 1, 9])) == [9, 1, 7, 4]


def test_references_through_branches_closures_and_recursion():
    (n, k), count, other, visit = integers("nk"), relay.var("count"), relay.var("other"), relay.var("visit")
    bump = RefWrite(count, RefRead(count) + ONE)
    tree = Function([k], then(bump, If(k < TWO, Tuple([]), then(visit(k - ONE), visit(k - TWO)))))
    chosen = If(n > const(3), count, other)
    steps = then(visit(n), RefWrite(chosen, RefRead(chosen) * const(10)), Tuple([RefRead(count), RefRead(other)]))
    run = compiled(Function([n], Let(count, RefCreate(ZERO), Let(other, RefCreate(n), Let(visit, tree, steps)))))
    assert [run(1), run(3), run(5)] == [(1, 10), (5, 30), (150, 5)]


def test_functions_as_arguments_results_and_contents_of_references():
    (n, x, y, z), f, cell = integers("nxyz"), relay.var("f"), relay.var("cell")
    twice = Function([f], Function([x], f(f(x))))
    change = If(n > ZERO, RefWrite(cell, twice(twice(Function([y], y * n)))), Tuple([]))
    function = Function([n], Let(cell, RefCreate(Function([z], -z)), then(change, RefRead(cell)(TWO))))
    run = compiled(function)
    assert [run(3), run(0)] == [162, -2]


def test_types_of_functions_that_are_never_called():
    (x, y), kind = integers("xy"), relay.scalar_type("int32")
    unary = relay.FuncType([kind], kind)
    f = relay.var("f", unary)
    assert run_infer_type(Function([f], Function([x], f(x) > x))).checked_type == relay.FuncType(
        [unary], relay.FuncType([kind], relay.scalar_type("bool"))
    )
    assert run_infer_type(RefCreate(Function([y], y))).checked_type == relay.RefType(unary)


def test_a_declared_size_is_checked_when_only_the_run_knows_it():
    x, pair = relay.var("x", shape=(4,)), relay.var("pair", shape=(2, 1), dtype="int32")
    run = compiled(Function([x], Function([pair], -pair)(relay.argwhere(x))))
    assert run(np.float32([0, 1, 0, 1])) == [[-1], [-3]]
    with pytest.raises(tvm.TVMError, match="'pair' doesn't have the sizes of its type"):
        run(np.float32([1, 1, 0, 1]))


def test_limits(monkeypatch):
    monkeypatch.setattr(recursion, "DEEPEST", 20)
    total = compiled(define("n", lambda f, n: If(n < ONE, ZERO, n + f(n - ONE))))
    with pytest.raises(tvm.TVMError, match="more than 20 calls deep"):
        total(21)
    assert total(20) == 210
    with pytest.raises(tvm.TVMError, match="never returns"):
        relay.transform.InferType()(define("n", lambda f, n: f(n)))
    with pytest.raises(tvm.TVMError, match="recursion needs create_executor"):
        relay.build(define("n", lambda f, n: If(n < ONE, n, f(n - ONE))), "llvm")
    (n, x, y), k, go = integers("nxy"), relay.var("k"), relay.GlobalVar("go")
    passing = Function([n, k], If(n < ONE, k(ONE), go(n - ONE, Function([x], k(x * n)))))
    assert compiled(define("", lambda _: go(const(5), Function([y], y)), go=passing))() == 120
    with pytest.raises(tvm.TVMError, match="constants must end it within 64 calls"):
        compiled(define("m", lambda _, m: go(m, Function([y], y)), go=passing))(5)
