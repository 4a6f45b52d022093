"""Tensor expressions, and the calling of what is built from them."""

import threading

import numpy as np
import pytest

from schedules import Matmul, argmax, check, numbers, row_reduction
from tilewright import Error, te
from tilewright.compiler.build import build, lower
from tilewright.dtype import as_dtype
from tilewright.ir import Builder
from tilewright.runtime.array import Array
from tilewright.runtime.callbacks import FUNCTIONS
from tilewright.runtime.device import get_device
from tilewright.runtime.module import Module

TYPES = ["bool", "int8", "uint8", "int16", "uint32", "int64", "float16", "bfloat16", "float32", "float64"]


def plain(*outputs):
    return te.create_schedule(outputs)


@pytest.fixture(scope="module")
def add():
    n = te.var("n")
    A, B = te.placeholder((n,), name="A"), te.placeholder((n + 1,), name="B")
    C = te.compute((n,), lambda i: A[i] + B[i + 1], "C")
    return build(plain(C), [A, B, C], name="add")


def test_every_scalar_type():
    inputs, outputs = {}, {}
    for name in TYPES:
        A, a = te.placeholder((5,), name), numbers(5, low=0).astype(as_dtype(name).numpy)
        inputs[A], outputs[te.compute((5,), lambda i, A=A: A[i] * A[4 - i])] = a, a * a[::-1]
    check(plain(*outputs), inputs, outputs)


@pytest.mark.parametrize("dtype", ["float32x4", "int8x3"])
def test_vector_types(dtype):
    s, A, B, _ = row_reduction(te.sum, (5, 7), dtype)
    a = numbers(5, 7, A.dtype.lanes, dtype=A.dtype.scalar)
    b = np.zeros_like(a[:, 0])
    build(s, [A, B])(a, b)
    np.testing.assert_array_equal(b, a.sum(1))


def test_infinity_and_nan():
    values = {te.compute((2,), lambda i, x=x: te.const(x, "float64")): [x, x] for x in (np.inf, -np.inf, np.nan)}
    check(plain(*values), {}, values)


@pytest.mark.parametrize("size", [0, 1, 37])
def test_sizes_are_bound_at_each_call(add, size):
    a, b, c = numbers(size), numbers(size + 1), np.zeros(size, "float32")
    add(a, b, c)
    np.testing.assert_array_equal(c, a + b[1:])


def test_scalar_arguments():
    shift, scale = te.var("shift"), te.var("scale", "float32")
    A = te.placeholder((4,))
    B = te.compute((4,), lambda i: A[i] * scale + shift)
    function, a, b = build(plain(B), [A, scale, shift, B]), numbers(4), np.zeros(4, "float32")
    for factor, offset in [(-0.5, -3), (2, 7)]:
        function(a, factor, offset, b)
        np.testing.assert_array_equal(b, a * factor + offset)
    for wrong in (1.5, 2**31, "1"):
        with pytest.raises(Error, match="'shift' must be a number of type int32"):
            function(a, 1.0, wrong, b)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, b, c: (a, c), "takes 3 arguments, but got 2"),
        (lambda a, b, c: (a.astype("float64"), b, c), "'A' .* was given float64"),
        (lambda a, b, c: (a[None], b, c), r"'A' .* shape \(1, 4\)"),
        (lambda a, b, c: (a[:3], b, c), "'n' is 3 in input 'A', but 4 in input 'C'"),
        (lambda a, b, c: (a, a, c), r"'B' .* shape \(4,\), but n = 4"),
        (lambda a, b, c: (a[::-1], b, c), "'A' .* contiguous"),
        (lambda a, b, c: (a.tolist(), b, c), "must be an array, not a list"),
        (lambda a, b, c: (a, b, np.broadcast_to(c, 4)), "read-only"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(add, change, message):
    a, b, c = numbers(4), numbers(5), np.zeros(4, "float32")
    add(*map(Array.wrap, (a, b, c.copy())))
    with pytest.raises(Error, match=message):
        add(*change(a, b, c))
    assert not c.any()


def test_an_array_on_another_device_is_refused(add, gpu):
    with pytest.raises(Error, match=f"'B' .* is on {gpu}"):
        add(numbers(4), Array.from_numpy(numbers(5), get_device(gpu)), numbers(4))


def test_what_a_function_needs_must_be_among_its_arguments():
    s, A, B, _ = row_reduction(te.sum, (4, te.var("m") * 2))
    assert "A[" in str(lower(s, [B]))
    with pytest.raises(Error, match="reads 'A', which must be among its arguments"):
        build(s, [B])
    with pytest.raises(Error, match="can't know the value of 'm'"):
        build(s, [A, B])
    with pytest.raises(Error, match="'A' stands twice"):
        build(s, [A, A, B])


def test_mistakes_in_a_definition_are_explained():
    A, k, n = te.placeholder((4, 4)), te.reduce_axis(4, "k"), te.var("n")
    with pytest.raises(Error, match="must be a sequence of sizes"):
        te.compute(4, lambda i: A[i, 0])
    with pytest.raises(Error, match="has 1 axes, but its function takes i, j"):
        te.compute((4,), lambda i, j: A[i, j])
    B = te.compute((4,), lambda i: A[i, k])
    with pytest.raises(Error, match="the axis 'k' is used outside"):
        build(plain(B), [A, B])
    with pytest.raises(Error, match="'n' stands twice"):
        build(plain(B), [n, n, A, B])


def test_a_module_is_saved_timed_and_shows_its_source(add):
    a, b, c, data = numbers(4), numbers(5), np.zeros(4, "float32"), add.to_bytes()
    assert Module.from_bytes(data).timer(a, b, c)(3) > 0
    np.testing.assert_array_equal(c, a + b[1:])
    assert "fadd" in add.source()
    assert "ret" in add.source("asm")
    for damaged in (data[:-1], data[:8], data[:40] + b"x" + data[41:]):
        with pytest.raises(Error, match=r"damaged|not a saved"):
            Module.from_bytes(damaged)


def test_threads_that_share_a_module_have_temporaries_of_their_own():
    A = te.placeholder((50_000,))
    B = te.compute(A.shape, lambda i: A[i] + 1)
    C = te.compute(A.shape, lambda i: B[49_999 - i])
    function, right = build(plain(C), [A, C]), []

    def call(value):
        a, c = np.full(A.shape, value, "float32"), np.zeros(A.shape, "float32")
        for _ in range(30):
            function(a, c)
            right.append((c == value + 1).all())

    threads = [threading.Thread(target=call, args=(value,)) for value in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert right == [True] * 90


def test_reducers_with_tuples_conditions_and_starting_values():
    A, k, a = te.placeholder((4, 9)), te.reduce_axis(9), numbers(4, 9)
    place, top = te.compute((4,), lambda i: argmax((k, A[i, k]), k))
    positive = te.compute((4,), lambda i: te.sum(A[i, k], k, where=A[i, k] > 0, init=A[i, 0]))
    horner = te.comm_reducer(lambda x, y: x * 2 + y, lambda dtype: 0)
    digits = te.compute((4,), lambda i: horner(A[i, k], k, init=1))
    expected = {place: a.argmax(1), top: a.max(1), positive: a.clip(0).sum(1) + a[:, 0]}
    expected[digits] = a @ 2.0 ** np.arange(8, -1, -1) + 512
    check(plain(*expected), {A: a}, expected)


def test_a_range_may_come_from_data():
    starts, values = te.placeholder((6,), "int32"), te.placeholder((9,))

    def segment(i):
        k = te.reduce_axis(starts[i + 1] - starts[i], "k", starts[i])
        return te.sum(values[k], k)

    sums = te.compute((5,), segment, "sums")
    s, cuts, v = plain(sums), np.array([0, 2, 2, 3, 8, 9], "int32"), numbers(9)
    _, inner = s[sums].split(sums.op.axis[0], 4)
    outer, _ = s[sums].split(sums.op.reduce_axis[0], 2)
    check(s, {starts: cuts, values: v}, {sums: [part.sum() for part in np.split(v, cuts[1:-1])]})
    s[sums].reorder(outer, inner)
    with pytest.raises(te.ScheduleError, match="has no known bound"):
        lower(s, [starts, values, sums])


def test_reductions_may_stand_inside_expressions_and_each_other():
    A, a = te.placeholder((6, 8)), numbers(6, 8)
    k = te.reduce_axis(8)
    spread = te.compute((6,), lambda i: te.sum(A[i, k] - te.min(A[i, k], k), k) / 8 + A[i, 0])
    s = plain(spread)
    s.rfactor(spread, s[spread].split(*spread.op.reduce_axis, 3)[1])
    check(s, {A: a}, {spread: a.mean(1) - a.min(1) + a[:, 0]})


def test_a_reduction_under_a_condition_runs_only_there():
    A, k, a = te.placeholder((3, 4)), te.reduce_axis(4), numbers(3, 4)
    B = te.compute((4,), lambda i: te.if_then_else(i > 0, te.sum(A[i * 2**40 % (2**40 - 1) - 1, k], k), -1.0))
    check(plain(B), {A: a}, {B: [-1, *a.sum(1)]})


def two_state_scan():
    steps, n = te.var("steps"), te.var("n")
    X, p, q = (te.placeholder((steps, n), name=name) for name in "Xpq")
    first = [te.compute((1, n), lambda _, i, scale=scale: X[0, i] * scale) for scale in (1, 0)]
    new_p = te.compute(X.shape, lambda t, i: p[t - 1, n - 1 - i] + X[t, i])
    new_q = te.compute(X.shape, lambda t, i: q[t - 1, i] + new_p[t, n - 1 - i])
    results = te.scan(first, [new_p, new_q], [p, q])
    x = numbers(6, 70)
    expected = [x.copy(), np.zeros_like(x)]
    for t in range(1, 6):
        expected[0][t] += expected[0][t - 1, ::-1]
        expected[1][t] = expected[1][t - 1] + expected[0][t, ::-1]
    return plain(*results), {X: x}, dict(zip(results, expected, strict=True)), new_p


@pytest.mark.parametrize("parallel", [False, True])
def test_scan(parallel):
    s, inputs, outputs, update = two_state_scan()
    if parallel:
        s[update].parallel(update.op.axis[1])
    assert any(kernel.grid != (1,) for kernel in check(s, inputs, outputs).plan.kernels) == parallel


def test_a_scan_needs_room_for_its_init():
    s, inputs, outputs, _ = two_state_scan()
    with pytest.raises(Error, match="fewer steps than its init"):
        build(s, [*inputs, *outputs])(*[np.zeros((0, 4), "float32")] * 3)


def test_scan_on_a_gpu(gpu):
    s, inputs, outputs, update = two_state_scan()
    bx, tx = te.thread_axis("blockIdx.x"), te.thread_axis("threadIdx.x")
    s.stages[-1].env_threads([bx, tx])
    for axis, thread in zip(s[update].split(update.op.axis[1], 32), (bx, tx), strict=True):
        s[update].bind(axis, thread)
    check(s, inputs, outputs, gpu)


def test_a_scan_reads_nothing_before_its_first_step(gpu):
    X, state = te.placeholder((3, 2)), te.placeholder((3, 2))
    order = te.placeholder((3,), "int32")
    previous = te.compute(X.shape, lambda t, i: state[t - 1, i])
    update = te.compute(X.shape, lambda t, i: previous[order[t], i] + X[t, i])
    sums = te.scan(te.compute((1, 2), lambda _, i: X[0, i]), update, state)
    check(plain(sums), {X: numbers(3, 2), order: np.arange(3, dtype="int32")}, {sums: numbers(3, 2).cumsum(0)}, gpu)


def test_a_scan_never_reads_the_step_that_its_kernel_writes(gpu):
    """Each thread computes all steps of `previous`. Asking for the next one shows which it read for that."""
    X, state, order = te.placeholder((2, 6)), te.placeholder((2, 6)), te.placeholder((2,), "int32")
    previous = te.compute((3, 6), lambda t, i: state[t - 1, 5 - i])
    update = te.compute(X.shape, lambda t, i: previous[order[t], i] + X[t, i])
    sums = te.scan(te.compute((1, 6), lambda _, i: X[0, i]), update, state)
    s, x = plain(sums), numbers(2, 6)
    s[update].bind(update.op.axis[1], te.thread_axis("threadIdx.x"))
    s[previous].compute_at(s[update], update.op.axis[1])
    check(s, {X: x, order: np.int32([0, 2])}, {sums: [x[0], x[1] + x[0, ::-1]]}, gpu)


def test_a_scan_checks_its_parts():
    state, X = te.placeholder((4, 3)), te.placeholder((4, 3))
    with pytest.raises(Error, match="must fit the state"):
        te.scan(te.compute((1, 2), lambda t, i: X[t, i]), te.compute((4, 3), lambda t, i: state[t - 1, i]), state)


def around_a_python_call(monkeypatch):
    def scaled(source, result, factor, count, word):
        result.copy_from(source.numpy() * np.float32(factor * count * len(word)))

    monkeypatch.setitem(FUNCTIONS, "test.scaled", scaled)
    A = te.placeholder((te.var("n"),))
    B = te.compute(A.shape, lambda i: A[i] + 1)
    (C,) = te.extern(
        [A.shape], [B], lambda ins, outs: te.call_packed("test.scaled", ins[0], outs[0], 0.5, A.shape[0], "ab")
    )
    D = te.compute(A.shape, lambda i: C[i] - 1)
    return plain(D), {A: numbers(6)}, {D: (numbers(6) + 1) * 6 - 1}


def test_extern_calls_python(monkeypatch):
    case = around_a_python_call(monkeypatch)
    check(*case)
    monkeypatch.delitem(FUNCTIONS, "test.scaled")
    with pytest.raises(Error, match=r"no function is registered under the name 'test\.scaled'"):
        check(*case)


def test_extern_calls_python_on_a_gpu(monkeypatch, gpu):
    check(*around_a_python_call(monkeypatch), gpu)


def test_extern_statements_keep_their_order_around_parallel_loops():
    def body(ins, outs):
        b = Builder()
        with b.parallel(100) as i:
            b.store(outs[0][0, i], ins[0][i])
        with b.loop(3) as t, b.parallel(100) as i:
            b.store(outs[0][t + 1, i], outs[0][t, 99 - i] + 1)
        return b

    A, a = te.placeholder((100,)), numbers(100)
    (B,) = te.extern([(4, 100)], [A], body)
    check(plain(B), {A: a}, {B: [a, a[::-1] + 1, a + 2, a[::-1] + 3]})


def test_binds_can_broadcast():
    n, m = te.var("n"), te.var("m")
    A, B = te.placeholder((n, m)), te.placeholder((n, m), name="B")
    C = te.compute((n, m), lambda i, j: A[i, j] + B[i, j])
    binds = {B: te.decl_buffer((te.var("p"), te.var("q")), name="rows", broadcast=True)}
    a, b = numbers(3, 4), numbers(3, 1)
    function = check(plain(C), {A: a, B: b}, {C: a + b}, binds=binds)
    with pytest.raises(Error, match="must have the shape of 'B'"):
        function(a, numbers(3, 2), a.copy())
    with pytest.raises(Error, match="must be row-major"):
        build(plain(C), [A, B, C], binds={B: te.decl_buffer((n, m), strides=(m, 2))})


def test_names_stay_text(gpu):
    case = Matmul(3, 3, 3)
    case.C.op.name = case.i.name = case.A.op.name = '"; */ #error\n'
    case.check()
    case.check(gpu)
