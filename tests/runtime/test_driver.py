"""The native driver, on Plans that are written by hand and on loops whose values change places."""

import signal

import ml_dtypes
import numpy as np
import pytest
from onnx import parser

import tilewright as tw
from tilewright.codegen.llvm import compile_host
from tilewright.runtime.driver.instance import Instance
from tilewright.runtime.executor import Executor
from tilewright.runtime.plan import Plan, Pointer, Port, Read, Storage, View, Write
from tilewright.runtime.sizes import OPERATORS, evaluate_size
from tilewright.target import host_cpu

HUGE = 2**56


def calculator(sizes, dtype="int64", device="cpu"):
    """Reads a and b from its input, and writes the sizes."""
    x, y = Port("x", dtype, (2,), 0), Port("y", "int64", (len(sizes),), 1)
    storages = (Storage("input", x.nbytes, device), Storage("output", y.nbytes, device), Storage("variable", 0, device))
    body = (Read(("a", "b"), Pointer(0), dtype), Write(View(Pointer(1), y.dtype, y.shape), tuple(sizes)))
    plan = Plan(device, compile_host(host_cpu()), (x,), (y,), (), storages, (), body, np.empty(0, np.uint8))
    executor = Executor(plan, 1)
    return lambda *values: executor.run({"x": np.array(values, getattr(ml_dtypes, dtype, dtype))})[0].tolist()


def test_sizes_mean_what_they_do_in_python():
    sizes = [(op, "a", "b") for op in OPERATORS if op not in ("select", "shr")]
    sizes += [("select", ("lt", "a", "b"), "a", 7), ("shr", "a", 2), ("floordiv", "a", 4), ("floormod", -5, "b")]
    sizes += [("let", ("add", "a", "b"), ("mul", ("part", 0), ("part", 0))), ("div", -7, 2)]
    run = calculator(sizes)
    for a in (-9, -4, 0, 3, 8, 2**30):
        for b in (-4, -1, 0, 1, 3, 2**30 + 1):
            assert run(a, b) == [evaluate_size(size, {"a": a, "b": b}) for size in sizes]


def test_a_size_that_overflows_stays_huge():
    product = ("mul", "a", "b")
    run = calculator([product, ("add", product, product), ("sub", ("sub", 0, product), 9), ("add", 2**63 - 1, "a")])
    assert run(2**32, 2**32) == [2**63 - 1, 2**63 - 1, -(2**63), 2**63 - 1]
    assert run(-(2**40), 2**40) == [-(2**63), -(2**63), 2**63 - 10, 2**63 - 1 - 2**40]


@pytest.mark.parametrize(
    "dtype", ["bool", "int4", "uint4", "int8", "uint8", "int16", "uint32", "int32", "int64", "uint64"]
)
def test_integers_of_every_type_are_read(dtype):
    kind = None if dtype == "bool" else ml_dtypes.iinfo(dtype)
    lowest, highest = (kind.min, kind.max) if kind else (0, 1)
    assert calculator(["a", "b"], dtype)(lowest, highest) == [max(lowest, -HUGE), min(highest, HUGE)]


def test_integers_are_read_and_written_on_a_gpu(gpu):
    assert calculator([("mul", "a", "b"), "b"], "int32", gpu)(-3, 5) == [-15, 5]


ROTATING = """<ir_version: 10, opset_import: ["" : 21]>
net (float[n] x, float[m] y, int64 count) => (float[?] a, float[?] b, float[?] c, float[?, 1] sums) {
    a, b, c, sums = Loop(count, , x, y, x) <body = body (int64 i, bool go, float[?] p, float[?] q, float[?] r)
            => (bool more, float[?] p2, float[?] q2, float[?] r2, float[1] sum) {
        more = Identity(go)
        p2 = Identity(q)
        q2 = Identity(r)
        sum = ReduceSum(p)
        r2 = Concat <axis = 0> (p, sum)
    }>
}"""


def rotated(x, y, count):
    held, sums = [x, y, x], []
    for _ in range(count):
        sums.append(held[0].sum(keepdims=True))
        held = [held[1], held[2], np.concatenate([held[0], sums[-1]])]
    return [*held, np.reshape(sums, (-1, 1))]


def check_rotation(target, lengths):
    model, kept = tw.compile(parser.parse_model(ROTATING), target, threads=1), []
    for count, length in lengths:
        x, y = np.arange(length, dtype="float32") % 3 - 1, np.float32([2, 5])
        results, expected = model(x, y, np.array(count)), rotated(x.copy(), y.copy(), count)
        assert not any(np.shares_memory(a, b) for n, a in enumerate(results) for b in (x, y, *results[:n]))
        kept.append((results, expected))
    for results, expected in kept:
        assert all(map(np.array_equal, results, expected))


def test_carried_values_may_change_places_and_results_are_the_callers_own():
    check_rotation("cpu", [(count, length) for length in (3, 100_000, 0) for count in (0, 1, 2, 40, 4)])


def test_carried_values_change_places_on_a_gpu(gpu):
    check_rotation(gpu, [(0, 3), (20, 3), (2, 300), (20, 3)])


def test_a_loop_stays_in_the_driver(monkeypatch):
    model, served, serve = tw.compile(parser.parse_model(ROTATING), threads=1), [], Instance._serve
    feeds = np.zeros(3, "float32"), np.zeros(2, "float32"), np.array(10)
    model(*feeds)
    monkeypatch.setattr(Instance, "_serve", lambda self, number: served.append(number) or serve(self, number))
    model(*feeds)
    assert len(served) <= 1


def test_an_endless_loop_can_be_interrupted():
    text = """<ir_version: 10, opset_import: ["" : 21]>
    net (float[2] x, int64 count) => (float[2] y) {
        y = Loop(count, , x) <body = body (int64 i, bool go, float[2] p) => (bool more, float[2] q) {
            more = Identity(go)
            q = Neg(p)
        }>
    }"""
    model, x = tw.compile(parser.parse_model(text), threads=1), np.float32([1, 2])
    assert model(x, np.array(2)).tolist() == [1, 2]
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
            model(x, np.array(2**62))
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert model(x, np.array(3)).tolist() == [-1, -2]


def parsed(text):
    return parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}')


def test_an_error_gives_the_values_of_sizes_from_data():
    model = tw.compile(parsed("net (float[n] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }"))
    with pytest.raises(tw.Error, match=r"^can't run with n = 5: can't reshape \(n,\) to \(2, 3\)"):
        model(np.zeros(5, "float32"), [2, 3])


def test_a_range_with_a_long_step_may_span_more_than_any_size():
    year = 365 * 86400 * 10**9
    text = f"net (int64 first, int64 last) => (int64[?] y) <int64 step = {{{year}}}> {{ y = Range(first, last, step) }}"
    assert tw.compile(parsed(text))(year, 9 * year).tolist() == list(range(year, 9 * year, year))


def test_rows_of_different_shapes_are_not_stacked():
    text = """net (int64 turns) => (int64[?, ?] y) <int64 zero = {0}, int64 one = {1}> {
        y = Loop(turns, ) <body = b (int64 i, bool c) => (bool more, int64[?] row) {
            more = Identity(c) row = Range(zero, i, one)
        }>
    }"""
    model = tw.compile(parsed(text))
    with pytest.raises(tw.Error, match=r"^node 'y': can't stack tensors of the shapes \(0,\) and \(1,\)"):
        model(2)
    assert model(1).shape == (1, 0)
