"""`weights="int8"` and `"int4"`."""

import numpy as np
import pytest

import tilewright as tw
from nets import Net, in_float64
from tilewright.options import Options, parse_weights
from tilewright.target import parse_target
from tilewright.target.placement import Placement

BITS = {"int8": 8, "int4": 4}


def rounded(matrix, weights, target="cpu"):
    """What a model holds of an embedding's table, and in how many bytes."""
    net = Net()
    model = tw.compile(net.model(net.Gather(matrix, net.feed(np.arange(len(matrix))))), target, weights=weights)
    return model.run(net.feeds())[0], model._plan.constants.nbytes


def relative_error(ours, exact):
    return np.linalg.norm(ours.astype("float64") - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("weights", BITS)
def test_no_block_is_less_exact_than_in_gguf(weights):
    gguf = pytest.importorskip("gguf")
    rng = np.random.default_rng(0)
    matrix = (rng.standard_t(3, (96, 256)) * 10.0 ** rng.uniform(-2, 1, (96, 1))).astype("float32")
    matrix[0], matrix[1], matrix[2], matrix[3] = 0, 1, -abs(matrix[2]), abs(matrix[3])
    kind = gguf.GGMLQuantizationType[f"Q{BITS[weights]}_0"]
    (ours, nbytes), blocks = rounded(matrix, weights), gguf.quantize(matrix, kind)
    errors = [
        ((x - matrix).astype("float64") ** 2).reshape(-1, 32).sum(1) for x in (ours, gguf.dequantize(blocks, kind))
    ]
    assert (errors[0] <= errors[1] * 1.0001).all()  # float32 rounds the sums that fit a scale
    assert errors[0].sum() < errors[1].sum()
    assert nbytes == blocks.nbytes


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_each_row_keeps_its_precision_whatever_its_size(dtype):
    rng = np.random.default_rng(0)
    sizes = 2.0 ** np.linspace(-12 if dtype == "float16" else -100, 13, 19)
    matrix = (rng.standard_normal((19, 45)) * sizes[:, None]).astype(dtype)
    ours, _ = rounded(matrix, "int8")
    assert ours.dtype == dtype
    assert 0 < max(map(relative_error, ours, matrix.astype("float64"))) < 0.01


@pytest.mark.parametrize(
    ("shape", "odd"),
    [((15, 64), 1), ((64, 31), 1), ((16, 2, 32), 1), *(((16, 32), x) for x in (np.nan, -np.inf, -1e9))],
)
def test_matrices_that_are_left_alone(shape, odd):
    matrix = np.random.default_rng(0).standard_normal(shape, "float32")
    matrix[-1, -1] = odd
    np.testing.assert_array_equal(rounded(matrix, "int4")[0], matrix)


def test_rotary_cosines_are_left_alone():
    net = Net()
    table, x = np.cos(net.random(32, 32)), net.random(2, 3, 32)
    y = net.Mul(net.feed(x), net.Unsqueeze(net.Gather(table, net.feed(np.arange(3))), np.array([0])))
    np.testing.assert_array_equal(tw.compile(net.model(y), weights="int4").run(net.feeds())[0], x * table[:3])


def check_language_model(weights, target="cpu", dtype="float32", **options):
    net = Net(dtype=dtype)
    table, dense = net.random(1024, 64), net.random(64, 64) / np.array(8, dtype)
    x = net.Gather(table, net.feed(np.array([[5, 1023, -2]])))
    x = net.Tanh(net.Add(net.MatMul(x, dense), net.random(64)))
    model, feeds = net.model(net.Mul(net.MatMul(x, table.T.copy()), 0.125)), net.feeds()
    compiled = tw.compile(model, target, weights=weights, **options)
    (ours,) = compiled.run(feeds)
    assert ours.dtype == dtype
    assert relative_error(ours, in_float64(model, feeds)[0]) < {"int8": 0.02, "int4": 0.2}[weights]
    assert compiled._plan.constants.nbytes <= (table.size + dense.size) * (BITS[weights] + 0.5) / 8 + 512


@pytest.mark.parametrize(
    ("weights", "dtype", "precision"),
    [("int4", "float32", "float32"), ("int8", "float16", "float32"), ("int8", "float32", "float16")],
)
def test_dense_layers_and_a_tied_embedding(weights, dtype, precision):
    check_language_model(weights, dtype=dtype, precision=precision)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["opencl", "cuda"])
def test_on_a_gpu(kind, require_gpu):
    check_language_model("int8", require_gpu(kind))


def test_the_cache_of_models_tells_them_apart():
    placement = Placement.on(parse_target("cpu"))
    assert len({Options(placement, 1, weights=parse_weights(each)).key() for each in (None, *BITS)}) == 3


@pytest.mark.parametrize("weights", ["int3", "", 4, ["int4"], {}])
def test_an_unknown_type_is_refused(weights):
    net = Net()
    with pytest.raises(tw.Error, match="weights must be 'int8' or 'int4', not"):
        tw.compile(net.model(net.Relu(net.input(2))), weights=weights)
