"""Work and memory grow no faster than they must. They are counted, so that no clock is involved."""

import tracemalloc

import numpy as np
import pytest

import tilewright as tw
from nets import Net, assert_close, check, in_onnxruntime
from tilewright import ops
from tilewright.codegen.sizes import to_size
from tilewright.frontends.onnx import import_onnx
from tilewright.graph import constant
from tilewright.graph.constants import constant_array, evaluate_node
from tilewright.ir import Var
from tilewright.runtime import records
from tilewright.runtime.relocate import storages_of
from tilewright.runtime.sequences import SharedSequence
from tilewright.runtime.sizes import evaluate_size, is_size


def trimmed(net, x):
    return net.Slice(x, [1], [-1])


def trimmed_by_a_ninth(net, x):
    ninth = net.Div(net.Shape(x), [9])
    return net.Slice(x, ninth, net.Sub(net.Shape(x), ninth))


def trimmed_backwards(net, x):
    return net.Slice(x, [-2], [0], [0], [-1])


def chain(link, count):
    net = Net()
    x = net.input("n")
    for _ in range(count):
        x = link(net, x)
    return net, x


@pytest.mark.parametrize("link", [trimmed, trimmed_by_a_ninth, trimmed_backwards])
def test_chained_slices_of_a_symbolic_axis(link, tmp_path):
    def described(model):
        return len(records.encode([model._plan.checks, model._plan.steps, model._plan.outputs]))

    sizes = [{"n": n} for n in (0, 1, 15, 29, 300)]
    (net, y), half = chain(link, 14), chain(link, 7)
    model = check(net, y, sizes=sizes, reference=in_onnxruntime)
    assert described(model) < 6 * described(check(*half, sizes=[]))
    model.save(tmp_path / "model.tw")
    feeds = net.feeds(n=300)
    assert_close(tw.load(tmp_path / "model.tw").run(feeds), model.run(feeds))


def test_a_size_in_parts():
    size = ("let", ("add", "n", 1), ("mul", ("part", 0), ("part", 0)))
    assert is_size(size) and evaluate_size(size, {"n": 2}) == 9
    assert not any(map(is_size, [("let",), ("part", 0), ("let", ("part", 0)), ("let", 1, ("part", -1))]))


def temporary_bytes(model, feeds):
    plan, visits = model._plan, model._executor.trace(feeds).visits
    reached = [(step, symbols) for step, each in zip(plan.steps, visits, strict=True) for symbols in each]
    sizes = [(plan.storages[number].nbytes, symbols) for step, symbols in reached for number in storages_of([step])]
    sizes += [(port.nbytes, symbols) for step, symbols in reached for port in step.writes]
    return max(evaluate_size(*each) for each in sizes)


@pytest.mark.parametrize(("width", "widths"), [(3, [3]), ("w", [1, 2, 5])])
def test_unique_along_an_axis(width, widths):
    net = Net(dtype="int32")
    model = net.model(*net.Unique(net.input("n", width), axis=0, outputs=4))
    compiled = tw.compile(model, threads=1)
    for count, columns in [(20_000, widths[-1]), *((9, each) for each in widths), (1, widths[0])]:
        x = net.random(count, columns) // 3
        assert_close(compiled(x), unique(x))
        assert temporary_bytes(compiled, {"x0": x}) < 64 * x.size + 4096


def unique(x):
    values, firsts, inverse, counts = np.unique(x, True, True, True, axis=0)
    return values, firsts, inverse.reshape(-1), counts


def spectrum(x, transform, length=None):
    y = transform(x[..., 0] + (1j * x[..., 1] if x.shape[-1] == 2 else 0), length, axis=1)
    return np.stack([y.real, y.imag], axis=-1) if np.iscomplexobj(y) else y[..., None]


def test_a_transform_of_symbolic_length():
    net = Net()
    model = tw.compile(net.model(net.DFT(net.input(2, "n", 1), onesided=1)), threads=1)
    for length in (1, 2, 5, 33, 257, 48_000):
        x = net.random(2, length, 1)
        assert_close([model(x)], [spectrum(x.astype("float64"), np.fft.rfft)])
    assert temporary_bytes(model, {"x0": x}) < 16 * x.nbytes


def test_transforms_of_prime_length():
    net = Net()
    x = net.random(1, 1031, 2)
    y = net.DFT(net.feed(x), inverse=1), net.DFT(net.feed(x), 2 * 1031 + 1, inverse=1, onesided=1)
    model, wide = tw.compile(net.model(*y), threads=1), x.astype("float64")
    assert_close(model.run(net.feeds()), [spectrum(wide, np.fft.ifft), spectrum(wide, np.fft.irfft, 2 * 1031 + 1)])
    assert model._plan.constants.nbytes < 64 * x.nbytes


def test_a_sequence_grows_at_its_ends_without_copying_and_never_changes():
    first = grown = SharedSequence.of([0])
    for n in range(1, 100):
        grown = grown.inserted(len(grown) * (n % 2), n)
    assert grown.store is first.store and list(first) == [0]
    rng, versions = np.random.default_rng(0), [(grown, list(grown))]
    for n in range(300):
        sequence, items = versions[rng.integers(max(len(versions) - 3, 0), len(versions))]
        at = rng.choice([0, len(items) // 2, len(items) - n % 2])
        if n % 2:
            versions.append((sequence.erased(at), items[:at] + items[at + 1 :]))
        else:
            versions.append((sequence.inserted(at, -n), [*items[:at], -n, *items[at:]]))
    assert all(list(sequence) == items and sequence[-1] == items[-1] for sequence, items in versions)


def test_a_few_elements_of_a_huge_constant():
    net = Net()
    huge = net.Range(0, 300_000_000, 1)
    table = net.Transpose(net.Reshape(net.Mul(huge, huge), [-1, 1000]))
    picked = (
        net.Slice(huge, [7], [11]),
        net.Gather(huge, [-1, 5]),
        net.Slice(net.Pad(table, [1, 0, 0, 0]), [0, 1], [2, 3]),
    )
    tracemalloc.start()
    try:
        arrays = list(map(constant_array, import_onnx(net.model(*picked)).outputs))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert_close(arrays, [[7, 8, 9, 10], [299_999_999, 5], [[0, 0], [10**6, 4 * 10**6]]])
    assert peak < 10**7


def folded(net, *outputs):
    return list(map(constant_array, import_onnx(net.model(*outputs)).outputs))


def test_long_scans_scatters_and_sums_of_constants():
    net, count = Net(), 2**20
    tenths, positions = net.ConstantOfShape([count], value=np.array([0.1], "float32")), net.Range(count - 1, -1, -1)
    running = net.CumSum(tenths, 0)
    tall = net.Expand(np.float32(0.1), [4000, 1100])
    outputs = running, net.ScatterElements(tenths, positions, running), net.ReduceSum(tall, [0], keepdims=0)
    sums, flipped, columns, dot = folded(net, *outputs, net.MatMul(tenths, tenths))
    np.testing.assert_allclose(sums, np.arange(1, count + 1) / 10, rtol=1e-6)
    np.testing.assert_array_equal(flipped, sums[::-1])
    np.testing.assert_allclose(columns, 400, rtol=1e-6)
    np.testing.assert_allclose(dot, count / 100, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8"])
def test_shortcuts_agree_with_definitions(dtype):
    rng = np.random.default_rng(0)
    x, updates = (constant(rng.integers(-9, 9, shape), dtype) for shape in ((3, 4), (3, 4)))
    ways = [{"axis": a, "exclusive": e, "reverse": r} for a in (0, -1) for e in (False, True) for r in (False, True)]
    results = [op(x, **attrs) for op in (ops.cumsum, ops.cumprod) for attrs in ways]
    for combine in ("replace", "add", "mul", "min", "max"):
        indices = constant(rng.integers(-3, 3, (2, 4)))
        results += [ops.scatter_along_axis(x, indices, updates, axis=axis, combine=combine) for axis in (0, -1)]
        results.append(ops.scatter_nd(x, constant([[-1], [0], [2]]), updates, combine=combine))
        results.append(ops.scatter_nd(x, constant(rng.integers(-3, 3, (3, 4, 2))), updates, combine=combine))
    for y in results:
        (expected,) = evaluate_node(y.node, {each: constant_array(each) for each in y.node.operands})
        np.testing.assert_array_equal(constant_array(y), expected, strict=True)
    with pytest.raises(tw.Error, match="index 3 is out of range"):
        constant_array(ops.scatter_nd(x, constant([[0], [3], [1]]), updates))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "int8", "uint64", "bool"])
def test_sorts_of_constants_agree_with_definitions(dtype):
    hard = [np.nan, -448, -0.0, 0.0, 1, 448] if "float" in dtype else [0, 1, -1, -128, 127]
    x = ops.cast(constant(np.random.default_rng(0).choice(hard, (3, 20))), dtype=dtype)
    for axis, descending in ((0, False), (0, True), (-1, False), (-1, True)):
        top = ops.top_positions(x, k=2, axis=axis, largest=descending)
        for y in (ops.argsort(x, axis=axis, descending=descending), top):
            (expected,) = evaluate_node(y.node, {x: constant_array(x)})
            np.testing.assert_array_equal(constant_array(y), expected, strict=True)


def test_a_size_of_a_symbol_that_came_from_a_busier_process():
    n = Var("n")
    n.order = (2**60, 2**60)
    assert to_size(n + 1, {n: "n"}) == ("add", "n", 1)
