"""Weights take no more room in a compiled model than they need, and give the values of their expanded form."""

import platform

import numpy as np
import pytest

import tilewright as tw
from interpreted import Interpreted
from nets import Net, assert_close, check, in_float64

BASELINE = "llvm -mcpu=x86-64" if platform.machine() in ("x86_64", "AMD64") else "cpu"
ROWS, WIDTH = 1045, 64
TOKENS = [{"n": n} for n in (1, 2, 9, 50)]


def held(model):
    return model._plan.constants.nbytes


def every_finite(dtype):
    numbers = np.arange(1 << 16, dtype="uint16").view(dtype)
    return np.where(np.isfinite(numbers.astype("float32")), numbers, np.zeros((), dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("rows", [3, 64])
def test_every_16_bit_weight_is_widened_exactly(dtype, rows):
    net, weights = Net(), every_finite(dtype).reshape(64, 1024)
    y = net.MatMul(net.feed(np.eye(rows, 64, dtype="float32")), net.Cast(weights, to=1))
    model = tw.compile(net.model(y), threads=2)
    np.testing.assert_array_equal(model.run(net.feeds())[0], weights[:rows].astype("float32"))
    assert held(model) < 1.1 * weights.nbytes


def dense_layers(net, dtype):
    """Two that read the same input, one with a factor after it."""
    x, (a, b) = net.input("n", WIDTH), net.random(2, 520, WIDTH, dtype=dtype)
    first = net.Gemm(x, net.Cast(a, to=1), transB=1, alpha=0.3)
    return first, net.MatMul(x, net.Transpose(net.Cast(b, to=1)))


def test_dense_layers_stay_narrow():
    net = Net()
    assert held(check(net, *dense_layers(net, "float16"), sizes=TOKENS)) < 1.1 * 2 * 520 * WIDTH * 2


def ids(net, rows=ROWS):
    return net.feed(np.array([0, rows - 1, -1, rows - 6, rows - 17, 15, 16, 700], "int64"))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "dtype"), [("opencl", "float16"), ("cuda", "bfloat16"), ("vulkan", "float16")])
def test_weights_stay_narrow_on_a_gpu(kind, dtype, require_gpu):
    net = Net()
    rows = net.Gather(net.Cast(net.random(ROWS, WIDTH, dtype=dtype), to=1), ids(net))
    y = net.MatMul(rows, net.Cast(net.random(WIDTH, 256, dtype=dtype), to=1))
    target = require_gpu(kind, "sm_75")  # tensor cores would pad so shallow a matrix
    assert held(check(net, y, target=target)) < 1.1 * (ROWS + 256) * WIDTH * 2


def tied(net, dtype, *, written_twice=False):
    table = net.random(ROWS, WIDTH, dtype=dtype)
    wide = net.Cast(table, to=1)
    rows = net.Gather(wide, ids(net))
    head = net.Cast(table.T.copy(), to=1) if written_twice else net.Transpose(wide)
    return rows, net.Mul(net.MatMul(net.input(1, "n", WIDTH), head), 0.125), table


@pytest.mark.parametrize(("dtype", "written_twice"), [("float32", False), ("float32", True), ("bfloat16", False)])
def test_a_tied_embedding_is_held_once(dtype, written_twice):
    net = Net()
    *outputs, table = tied(net, dtype, written_twice=written_twice)
    assert held(check(net, *outputs, sizes=TOKENS)) < 1.05 * table.nbytes


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "dtype", "written_twice"), [("opencl", "float32", True), ("cuda", "bfloat16", False)])
def test_a_tied_embedding_is_held_once_on_a_gpu(kind, dtype, written_twice, require_gpu):
    net = Net()
    *outputs, table = tied(net, dtype, written_twice=written_twice)
    assert held(check(net, *outputs, sizes=TOKENS, target=require_gpu(kind))) < 1.05 * table.nbytes


@pytest.mark.slow
def test_a_tied_embedding_is_read_within_its_bounds():
    net = Net()
    model, feeds = net.model(*tied(net, "float16")[:2]), net.feeds(n=1)
    assert_close(Interpreted(model).run(feeds), in_float64(model, feeds))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 5, 47, "n"])
@pytest.mark.parametrize("target", ["cpu", BASELINE])
def test_narrow_weights_give_the_bits_of_wide_ones(rows, target):
    """With a sum that is long enough to be cut into blocks, a tied table, and a batch of matrices."""
    results = []
    for held_as in ("float16", "float32"):
        net = Net(n=47)
        deep, table, batch = (
            net.Cast(net.random(*shape, dtype="float16").astype(held_as), to=1)
            for shape in ((8300, 21), (ROWS, WIDTH), (2, WIDTH, 50))
        )
        x = net.input(rows, WIDTH)
        products = net.MatMul(net.input(rows, 8300), deep), net.MatMul(x, net.Transpose(table)), net.MatMul(x, batch)
        model, feeds = net.model(*products, net.Gather(table, ids(net))), net.feeds()
        results.append(tw.compile(model, target, threads=2).run(feeds))
    assert_close(results[0], in_float64(model, feeds))
    for narrow, wide in zip(*results, strict=True):
        np.testing.assert_array_equal(narrow, wide)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "precision"), [("float16", "float32"), ("float32", "float16")])
def test_a_table_is_held_once_in_a_16_bit_model(dtype, precision):
    net = Net(dtype=dtype)
    table = net.weight(net.random(ROWS, WIDTH))
    model, feeds = net.model(net.MatMul(net.Gather(table, ids(net)), net.Transpose(table))), net.feeds()
    compiled = tw.compile(model, precision=precision)
    assert_close([compiled.run(feeds)[0].astype("float16")], in_float64(model, feeds))
    assert held(compiled) < 1.05 * ROWS * WIDTH * 2


def test_matrices_that_differ_in_one_weight_are_not_tied():
    net = Net()
    table = net.random(ROWS, WIDTH)
    head = table.T.copy()
    head[-1, -1] += 1
    check(net, net.MatMul(net.Gather(table, ids(net)), head))


def test_a_square_table_is_not_its_own_transpose():
    net = Net()
    table = net.weight(net.random(256, 256))
    check(net, net.MatMul(net.Gather(table, net.feed(np.array([3, 255], "int64"))), table))


def test_an_index_outside_a_tied_table_is_an_error():
    net = Net()
    model = tw.compile(net.model(*tied(net, "float32")[:2]))
    with pytest.raises(tw.Error, match="index"):
        model.run(net.feeds(n=1) | {"x0": np.full(8, ROWS)})


def test_a_broadcast_constant_is_not_written_out():
    net = Net()
    bias = net.Expand(net.random(300, 1), np.array([300, 300]))
    assert held(check(net, net.Add(bias, net.input(300, 300)))) < 2000


def test_a_table_of_bytes_is_dequantised_where_it_is_read():
    net = Net()
    table = net.DequantizeLinear(net.random(ROWS, WIDTH, dtype="int8"), net.random(ROWS), axis=0)
    assert held(check(net, net.Gather(table, ids(net)))) < 1.1 * ROWS * WIDTH
