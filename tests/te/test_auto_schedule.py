"""Generated schedules compute what the definition says, whatever their knobs are set to, and stay inside their buffers.

TILEWRIGHT_TEST_SCHEDULES sets how many random ones are tried.
"""

import os
import random

import numpy as np
import pytest

import tilewright as tw
from computations import Computation
from schedules import Matmul, check, numbers
from tilewright import te
from tilewright.target import parse_target
from tilewright.te.auto import generate
from tilewright.te.evaluate import evaluate_tensors
from tilewright.te.tensor import PlaceholderOp, operations

COUNT = int(os.environ.get("TILEWRIGHT_TEST_SCHEDULES", 0))
EXTENTS = (1, 3, 7, 8, 13, 16, 30, 48, 67)


def matmul(draw):
    """Either operand may be transposed, and the sum may be long enough to go in parts."""
    batch, n, m, depth = draw.choice([1, 1, 3]), *draw.choices(EXTENTS, k=2), draw.choice([*EXTENTS, 331, 700])
    k, left, right = te.reduce_axis(depth, "k", draw.choice([0, 0, 2])), draw.choice([1, -1]), draw.choice([1, -1])
    A = te.placeholder((batch, *(n, depth + 2)[::left]), name="A")
    B = te.placeholder((depth + 2, m)[::right], name="B")
    reduce = draw.choice([te.sum, te.sum, te.sum, te.min])
    return te.compute((batch, n, m), lambda b, i, j: reduce(A[(b, *(i, k)[::left])] * B[(k, j)[::right]], k), "C")


def convolution(draw):
    side, taps, stride = draw.choice([4, 7, 14, 19]), draw.choice([1, 3]), draw.choice([1, 1, 2])
    channels, filters, is_depthwise = draw.choice([1, 5, 40]), draw.choice([3, 16, 20]), draw.random() < 0.2
    order = draw.choice([lambda c, y, x: (0, c, y, x), lambda c, y, x: (0, y, x, c)])

    def image(channels, side, element, name):
        place = order(1, 2, 3)
        shape = (1, *order(channels, side, side)[1:])
        return te.compute(shape, lambda *at: element(*(at[place.index(n)] for n in (1, 2, 3))), name)

    X = te.placeholder((1, *order(channels, side, side)[1:]), name="X")
    W = te.placeholder((channels if is_depthwise else filters, channels, taps, taps), name="W")

    def padded(c, y, x):
        return te.if_then_else(te.all_of(y > 0, y <= side, x > 0, x <= side), X[order(c, y - 1, x - 1)], 0)

    def convolved(f, y, x):
        term = P[order(f if is_depthwise else c, y * stride + r, x * stride + s)] * W[f, c, r, s]
        return te.sum(term, [c, r, s])

    P = image(channels, side + 2, padded, "padded")
    c, r, s = (te.reduce_axis(extent) for extent in (1 if is_depthwise else channels, taps, taps))
    return image(W.shape[0], (side + 2 - taps) // stride + 1, convolved, "conv")


def normalised(draw, X=None):
    """Shaped like a softmax, along any axis."""
    X = X or te.placeholder([draw.choice([2, 9, 16]), draw.choice([1, 8, 35]), draw.choice([3, 64, 150])], name="X")
    axis = draw.choice([X.ndim - 1, draw.randrange(X.ndim)])

    def reduced(reduce, source):
        k, shape = te.reduce_axis(X.shape[axis]), X.shape[:axis] + X.shape[axis + 1 :]
        return te.compute(shape, lambda *at: reduce(source[(*at[:axis], k, *at[axis:])], k), reduce.__name__)

    top = reduced(te.max, X)
    shifted = te.compute(X.shape, lambda *at: te.floor((X[at] - top[at[:axis] + at[axis + 1 :]]) / 64), "shifted")
    total = reduced(te.sum, shifted)
    if draw.random() < 0.3:
        return total
    return te.compute(X.shape, lambda *at: shifted[at] + total[at[:axis] + at[axis + 1 :]], "normalised")


def long_sum(draw):
    X = te.placeholder((draw.choice([1, 3]), *draw.choice([(1, 70001), (300, 128), (11000, 3)])), name="X")
    r, c = map(te.reduce_axis, X.shape[1:])
    return te.compute(X.shape[:1], lambda i: te.sum(X[i, r, c], [r, c]), "total")


def layer(draw):
    """With its result, a tensor from inside may be asked for."""
    body = draw.choice([matmul, matmul, convolution, convolution, normalised, long_sum])(draw)
    bias = te.placeholder(body.shape[-1:], name="bias")
    epilogue = te.compute(body.shape, lambda *at: te.maximum(body[at] + bias[at[-1]], -50), "epilogue")
    return draw.choice([[body], [epilogue], [epilogue], [body, epilogue], [normalised(draw, epilogue)]])


def with_random_settings(tensors, target, draw):
    first = generate(tensors, parse_target(target))
    settings = {name: draw.choice(options) for name, options in first.knobs.items() if draw.random() < 0.7}
    script = generate(tensors, parse_target(target), settings)
    assert script.knobs == first.knobs
    return script


def check_layer(seed, target):
    draw = random.Random(seed)
    outputs = layer(draw)
    placeholders = [op.output(0) for op in operations(outputs) if isinstance(op, PlaceholderOp)]
    inputs = {tensor: numbers(*tensor.shape) for tensor in placeholders}
    script = with_random_settings(outputs, target, draw)
    check(script.schedule, inputs, dict(zip(outputs, evaluate_tensors(outputs, inputs), strict=True)), target)

    scope = {"te": te, "s": te.create_schedule(outputs[-1])}
    exec(script.program, scope)
    arguments = [*inputs, *outputs]
    assert str(tw.lower(scope["s"], arguments)) == str(tw.lower(script.schedule, arguments))


def check_chain(seed, target):
    chain = Computation(seed, EXTENTS)
    script = with_random_settings(chain.last, target, chain.random)
    check(script.schedule, {x: chain.values[x] for x in chain.inputs}, {chain.last: chain.values[chain.last]}, target)


@pytest.fixture
def checked_mode(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CHECKED", "1")


@pytest.mark.slow
def test_random_settings_on_a_cpu(checked_mode):
    for seed in range(COUNT or 5):
        check_layer(seed, "cpu")
        check_chain(seed, "cpu")


@pytest.mark.slow
def test_random_settings_on_a_gpu(checked_mode, require_gpu):
    for seed in range(COUNT or 2):
        check_layer(seed, require_gpu("cuda"))


def test_a_product_is_tiled_packed_and_fused_with_its_epilogue():
    product = Matmul(131, 173, 100)
    result = te.compute(product.C.shape, lambda i, j: te.maximum(product.C[i, j], 0), "relu")
    a, b = numbers(131, 100), numbers(100, 173)
    check(te.auto_schedule(result), {product.A: a, product.B: b}, {result: np.maximum(a @ b, 0)})

    on_cpu, on_gpu = (
        str(tw.lower(te.auto_schedule(result, target), [product.A, product.B, result]))
        for target in ("llvm -mcpu=haswell", "cuda -arch=sm_80")
    )
    assert all(word in on_cpu for word in ("parallel(", "vectorized(8)", "B.local"))
    assert all(word in on_gpu for word in ("A.shared", "B.shared", "threadIdx.x"))
    assert "allocate(global)" not in on_cpu + on_gpu
    assert " if " not in on_cpu.partition("* B.local")[0], "the last tiles are moved back to fit"


def test_a_result_may_take_the_place_of_the_array_that_is_added_to_it():
    product, bias = Matmul(31, 43, 9), te.placeholder((31, 43))
    result = te.compute(bias.shape, lambda i, j: product.C[i, j] + bias[i, j])
    a, b, c = numbers(31, 9), numbers(9, 43), numbers(31, 43)
    tw.build(te.auto_schedule(result), [product.A, product.B, bias, result])(a, b, c, c)
    np.testing.assert_array_equal(c, a @ b + numbers(31, 43))


def test_symbolic_sizes_may_be_smaller_than_a_tile():
    product = Matmul(te.var("n"), te.var("m"), te.var("depth"))
    function = tw.build(te.auto_schedule(product.C), [product.A, product.B, product.C])
    for n, m, depth in [(0, 3, 2), (1, 1, 1), (3, 5, 0), (50, 41, 9), (1700, 300, 3)]:
        a, b, c = numbers(n, depth), numbers(depth, m), np.full((n, m), 99, "float32")
        function(a, b, c)
        np.testing.assert_array_equal(c, a @ b)


def test_a_custom_reducer_keeps_its_order():
    X, k = te.placeholder((9, 200)), te.reduce_axis(200)
    alternating = te.comm_reducer(lambda total, value: value - total, lambda _: 0)
    result, x = te.compute((9,), lambda i: alternating(X[i, k], k)), numbers(9, 200)
    check(te.auto_schedule(result), {X: x}, {result: (x[:, 1::2] - x[:, ::2]).sum(1)})


def test_a_long_chain_of_stencils_does_not_grow_exponentially():
    tensors = [te.placeholder((100,))]
    for _ in range(40):
        last = tensors[-1]
        tensors.append(te.compute((last.shape[0] - 2,), lambda i, x=last: x[i] + x[i + 1] + x[i + 2]))
    assert len(str(tw.lower(te.auto_schedule(tensors[-1]), tensors[::40]))) < 40 * 1000


def test_names_stay_text_in_the_program():
    names = ["s", "for", "1st", "a b\n; raise SystemExit", "", "é"]
    inputs = [te.placeholder((64,), name=name) for name in names]
    result = te.compute((64,), lambda i: sum(each[i] for each in inputs), "te")
    script, scope = generate(result, parse_target("cpu")), {"te": te, "s": te.create_schedule(result)}
    exec(script.program, scope)
    assert str(tw.lower(scope["s"], [*inputs, result])) == str(tw.lower(script.schedule, [*inputs, result]))


def test_mistakes():
    product = Matmul(8, 8, 8)
    for given in (product.A, [], "C", None):
        with pytest.raises(te.ScheduleError, match="takes a computed tensor"):
            te.auto_schedule(given)
    with pytest.raises(te.ScheduleError, match="terms twice"):
        product.stage.split(product.i, 3, shift=True)
    with pytest.raises(te.ScheduleError, match="name each axis of its storage once"):
        product.stage.reorder_storage(product.j, product.j)
