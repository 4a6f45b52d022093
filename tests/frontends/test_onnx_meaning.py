"""Corners of ONNX's meaning, against ONNX Runtime or the standard."""

import pickle

import numpy as np
import onnx
import pytest

import tilewright as tw
from nets import Net, assert_close, check, in_float64, in_onnxruntime, run
from tilewright import onnx_backend
from tilewright.frontends.onnx import import_onnx
from tilewright.graph.passes import optimise
from tilewright.ir.evaluate import evaluate


@pytest.mark.parametrize("imports", [[("", 11), ("", 13)], [("", 13), ("", 11)], [("", 11), ("ai.onnx", 13)]])
def test_the_highest_of_two_opsets_counts(imports):
    net = Net(13)
    model, feeds = net.model(net.Softmax(net.input(2, 3, 4), axis=1)), net.feeds()
    expected = in_onnxruntime(model, feeds)
    del model.opset_import[:]
    model.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in imports)
    assert_close(tw.compile(model).run(feeds), expected)


@pytest.mark.parametrize("size", [1957, "n"])
def test_a_resized_size_is_computed_in_float32(size):
    net = Net(n=1957)
    y = net.Resize(net.input(size), None, np.array([800 / 1957], "float32"))
    assert check(net, y, reference=in_onnxruntime).run(net.feeds())[0].shape == (800,)


def test_a_symbolic_resized_size_is_that_of_float32_at_every_size():
    sizes, rng = np.arange(5000), np.random.default_rng(0)
    for scale in np.array(
        [1 / 41, 0.7, 1 / 3, 1e-4, 1.5, *(rng.integers(1, 3000, 20) / rng.integers(1, 3000, 20))], "f"
    ):
        net = Net()
        graph = import_onnx(net.model(net.Resize(net.input("n"), None, scale[None])))
        ours = evaluate(graph.outputs[0].shape[0], {graph.inputs[0].shape[0]: sizes})
        np.testing.assert_array_equal(ours, (sizes.astype("float32") * scale).astype("int64"))


def test_the_nearest_neighbour_before_opset_11():
    net = Net(10)
    check(net, net.Resize(net.input(10, 7, 3), [0.4, 0.75, 2.5]), reference=in_onnxruntime)


def test_hard_values_of_elementwise_operators():
    net = Net()
    x = net.feed([-np.inf, -2.5, -1, -0.5, 0, 1, np.inf, np.nan])
    outputs = net.Clip(x), net.Clip(x, 0.0), net.Pow(x, net.feed(2**31 - 1, "int32")), net.Celu(x, alpha=-2.0)
    for ours, theirs in zip(run(net, *outputs), in_onnxruntime(net.model(*outputs), net.feeds()), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def test_mean_variance_normalization_with_a_large_mean():
    net = Net()
    x = np.array([10_001, 9_998, 10_004, 9_997], "float32")
    assert_close(run(net, net.MeanVarianceNormalization(net.feed(x), axes=[0])), [(x - 10_000) / np.sqrt(7.5)])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_range_is_as_long_from_inputs_as_from_constants(dtype):
    net = Net(dtype=dtype)
    model = net.model(net.Range(net.input(), net.input(), net.input()))
    compiled = tw.compile(model)
    cases = [(0, 0.3, 0.1), (0.1, 0.4, 0.1), (1, 0.1, -0.3), (0, 1, -1), (2, 2, 1), (0, 1e-30, 1e9), (0, 1e-40, 3e-41)]
    cases += [(start / 10, start / 10 + count * 0.7, 0.7) for start in (-3, 1, 7) for count in (3, 5, 9)]
    for case in cases:
        numbers = [np.array(number, dtype) for number in case]
        feeds = dict(zip(net.inputs, numbers, strict=True))
        expected, fixed = in_onnxruntime(model, feeds), Net(dtype=dtype)
        assert_close(compiled.run(feeds), expected)
        assert import_onnx(fixed.model(fixed.Range(*numbers))).outputs[0].shape == expected[0].shape
    with pytest.raises(tw.Error, match="range"):
        compiled(0.0, 1.0, 0.0)


def test_squeeze_with_empty_axes_drops_all_ones():
    net = Net()
    x = net.input(1, 3, 1)
    check(net, net.Squeeze(x, []), net.Squeeze(x, net.input(0, dtype="int64")), reference=in_onnxruntime)


PAIRS = [{"n": n, "m": m} for n, m in ((5, 1), (1, 5), (5, 5), (1, 1), (1, 0), (0, 1))]


def broadcasts(net):
    a, b = net.input("n", 3), net.input("m", 3)
    total = net.Add(a, b)
    return [
        total,
        net.Where(net.Less(total, b), a, b),
        net.Mul(net.Reshape(total, [-1, 1]), net.Reshape(net.Sub(b, a), [-1, 1])),
        net.Add(net.Transpose(a), net.Transpose(b)),
        net.Expand(a, net.Shape(b)),
        net.PRelu(total, b),
        net.Gemm(total, net.random(3, 3), b),
        net.MatMul(net.Unsqueeze(a, [1]), net.Unsqueeze(b, [2])),
        net.Einsum(a, b, equation="...k,...k->..."),
    ]


def test_sizes_with_different_names_broadcast_when_the_model_runs(tmp_path):
    net = Net()
    model = check(net, *broadcasts(net), sizes=PAIRS)
    model.save(tmp_path / "model.tw")
    feeds = net.feeds(n=1, m=4)
    assert_close(tw.load(tmp_path / "model.tw").run(feeds), model.run(feeds))
    with pytest.raises(tw.Error, match=r"n = 2, m = 3: .*don't broadcast"):
        model.run(net.feeds(n=2, m=3))


@pytest.mark.parametrize("kind", ["opencl", "cuda"])
def test_they_broadcast_on_gpus(kind, require_gpu):
    net = Net()
    check(net, net.Add(net.input("n", 3), net.input("m", 3)), sizes=PAIRS[:3], target=require_gpu(kind))


def test_a_symbolic_size_stretches_to_a_fixed_one_and_a_shape_to_a_tensor():
    net = Net()
    x, fixed = net.input("n"), net.random(4)
    model = check(net, net.Expand(fixed, net.Shape(x)), sizes=[{"n": 1}, {"n": 4}])
    with pytest.raises(tw.Error, match="don't broadcast"):
        model.run(net.feeds(n=3))
    check(net, net.Add(x, fixed), sizes=[{"n": 1}, {"n": 4}])


def test_a_broadcast_may_be_reshaped_by_one_of_its_sizes():
    net = Net()
    a, b = net.input("n", 3), net.input("m", 3)
    check(net, net.Reshape(net.Add(a, b), net.Concat(net.Shape(a, end=1), [-1], axis=0)), sizes=PAIRS[:4])


def test_sizes_that_are_one_together_need_no_stretching():
    net = Net()
    x = net.input("batch", "n", 4)
    positions = net.Slice(net.random(512, 4), [0], net.Shape(x, start=1, end=2))
    assert "stretch" not in str(import_onnx(net.model(net.Add(x, positions))))


@pytest.mark.parametrize("own_batch", [False, True])
def test_a_transformer_whose_sizes_all_have_names_of_their_own(own_batch):
    net = Net(a=2, b=5, c=2, d=5)
    x, mask = net.input("a", "b", 8), net.Unsqueeze(net.input("c", "d"), [1])
    for _ in range(6):
        q, k, v = (net.MatMul(x, net.random(8, 8) / 4) for _ in range(3))
        scores = net.Add(net.Mul(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1])), 0.5), mask)
        mixed = net.MatMul(net.Softmax(scores), v)
        shape = net.Concat(net.Shape(mixed if own_batch else x, end=1), [-1, 8], axis=0)
        x = net.Add(x, net.Reshape(mixed, shape))
    model = check(net, x, sizes=[{}, {"c": 1}, {"d": 1}, *[{"a": 1}] * own_batch])
    assert sum(node.op.name == "attention" for node in optimise(import_onnx(net.model(x))).nodes) == 6
    assert len(model._plan.kernels) < 14


def test_reshape_to_zero_and_the_rest():
    net = Net()
    x, other = net.input("n", 4, 5), net.input("k")
    y = net.Reshape(x, net.Concat(net.Shape(other), [-1], axis=0))
    check(net, y, sizes=[{"n": 3, "k": 0}, {"n": 3, "k": 6}, {"n": 0, "k": 2}], reference=in_onnxruntime)
    net = Net()
    empty = net.Slice(net.input(2, 4, 5), [0], [0])
    check(net, net.Reshape(empty, net.feed([0, -1], "int64"), allowzero=1), reference=in_onnxruntime)
    assert run(net, net.Reshape(empty, [0, -1]))[0].shape == (0, 20)


@pytest.mark.parametrize("declared", ["*", 0])
def test_sizes_that_are_declared_as_a_star_or_zero_are_open(declared):
    net = Net()
    model = tw.compile(net.model(net.Concat(net.input(declared, 2), net.input(declared, 2), axis=0)))
    for a, b in ((net.random(3, 2), net.random(1, 2)), (net.random(0, 2), net.random(0, 2))):
        assert_close([model(a, b)], [np.concatenate([a, b])])


def test_an_input_that_must_be_empty_stays_so():
    net = Net()
    assert_close(run(net, net.Resize(net.feed([1, 2]), None, net.input(0), [4])), [[1, 1, 2, 2]])


def test_a_sequence_of_no_steps_ends_in_zeros():
    net = Net()
    x, weights, first = net.input(2, 2, 3), (net.random(1, 8, 3), net.random(1, 8, 2)), net.random(1, 2, 2)
    with_lengths = net.LSTM(x, *weights, None, np.array([0, 2], "int32"), first, first, hidden_size=2, outputs=3)
    check(net, *with_lengths, reference=in_onnxruntime)


@pytest.fixture
def with_default():
    net = Net()
    model = net.model(net.MatMul(net.input(2, 3), net.Neg(net.random(3, 4))))
    model.graph.input.append(onnx.helper.make_tensor_value_info("w0", onnx.TensorProto.FLOAT, [3, "columns"]))
    feeds = net.feeds()
    return model, feeds, feeds | {"w0": net.random(3, 5)}


def test_an_initializer_that_is_an_input_may_be_fed(with_default):
    model, plain, fed = with_default
    compiled, prepared = tw.compile(model), onnx_backend.prepare(model)
    assert [spec.name for spec in compiled.inputs] == ["x0"] and len(compiled._plan.steps) == 1
    for feeds in (plain, fed, plain):
        for each in (compiled, pickle.loads(pickle.dumps(compiled)), prepared):
            assert_close(each.run(feeds), in_onnxruntime(model, feeds))


def test_one_that_is_named_in_shapes_is_an_input_of_the_saved_model(with_default, tmp_path):
    model, _, fed = with_default
    tw.compile(model, shapes={"w0": (3, None)}).save(tmp_path / "model.tw")
    assert_close(tw.load(tmp_path / "model.tw").run(fed), in_float64(model, fed))


def test_feeding_one_never_takes_other_weights_from_a_changed_file(with_default, tmp_path):
    model, _, fed = with_default
    onnx.save(model, tmp_path / "model.onnx")
    compiled = tw.compile(tmp_path / "model.onnx")
    model.doc_string = "changed"
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(tw.Error, match="has changed"):
        compiled.run(fed)


def test_before_ir_version_4_none_may_be_fed(with_default):
    model, _, fed = with_default
    model.ir_version = 3
    with pytest.raises(tw.Error, match="no input named 'w0'"):
        tw.compile(model).run(fed)


def test_a_shape_from_data_infers_one_size_at_most():
    net = Net()
    x = np.arange(6, dtype="float32")
    model = tw.compile(net.model(net.Reshape(net.feed(x), net.feed(np.array([1, 1, 6])))))
    np.testing.assert_array_equal(model(x, np.array([-1, 1, 6])), x.reshape(1, 1, 6), strict=True)
    with pytest.raises(tw.Error, match="more than one size is -1"):
        model(x, np.array([-1, -1, 6]))


def test_a_computed_zero_is_not_taken_for_itself_where_it_copies():
    net = Net()
    x = net.input("b", "s", 5)
    rows = net.ReduceProd(net.Shape(x, end=2))
    y = net.Reshape(x, net.Concat(rows, [-1], axis=0))
    model = check(net, y, reference=in_onnxruntime, sizes=[{"b": 2, "s": 3}])
    with pytest.raises(tw.Error, match="a size of 0 copies its axis 0"):
        model.run(net.feeds(b=2, s=0))
