"""ONNX's weight-only quantisation stays packed, and gives ONNX Runtime's values."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tilewright as tw
from nets import Net, assert_close, check, in_onnxruntime
from packed_cases import gguf_bytes

MICROSOFT = {"domain": "com.microsoft"}
ROWS, COLUMNS = 45, 200


def octets(net, *shape):
    return net.rng.integers(0, 256, shape, "uint8")


def codes(net, dtype, *shape):
    """Of the whole range."""
    bits = int(dtype[-1])
    return (net.rng.integers(0, 1 << bits, shape) - (0 if dtype[0] == "u" else 1 << bits - 1)).astype(dtype)


def scales(net, *shape):
    """Of both signs and many sizes, and some zero."""
    sizes = 2.0 ** net.rng.integers(-12, -2, shape) * (net.rng.random(shape) > 0.05)
    return (net.random(*shape) * sizes).astype(net.dtype)


def n_bits(bits=4, block=32, zero=None, groups=None, bias=False, leading=(2, 3), columns=COLUMNS, **attributes):
    def build(net):
        blocks = -(-columns // block)
        zeros = {
            None: None,
            "packed": octets(net, ROWS, -(-blocks * bits // 8)),
            "floats": net.random(ROWS, blocks) + 7,
        }
        numbers = {
            None: None,
            "shuffled": net.rng.permutation(np.arange(columns, dtype="int32") // block),
            "uneven": net.rng.integers(0, blocks, columns, "int32"),
        }
        return net.MatMulNBits(
            net.input(*leading, columns),
            octets(net, ROWS, blocks, block * bits // 8),
            scales(net, ROWS, blocks),
            zeros[zero],
            numbers[groups],
            net.random(ROWS) if bias else None,
            **{"K": columns, "N": ROWS, "bits": bits, "block_size": block, **attributes, **MICROSOFT},
        )

    return build


def indices(net, *extra):
    return net.feed([[0, ROWS - 1, -1, 17, *extra]], "int64")


def gather_blocks(dtype, bits=4, has_zero=True):
    def build(net):
        if dtype == "uint8":
            table, zero = octets(net, ROWS, 192 * bits // 8), octets(net, ROWS, -(-6 * bits // 8))
        else:
            table, zero = codes(net, dtype, ROWS, 192), codes(net, dtype, ROWS, 6)
        operands = table, indices(net, ROWS, -ROWS - 1), scales(net, ROWS, 6), zero if has_zero else None
        return net.GatherBlockQuantized(*operands, bits=bits, block_size=32, **MICROSOFT)

    return build


def dequantised(use, dtype, block, has_zero=True):
    """A `block` of 0 is a row, and None the whole matrix."""

    def build(net):
        shape = () if block is None else (ROWS, -(-COLUMNS // block)) if block else (ROWS,)
        parts = [codes(net, dtype, ROWS, COLUMNS), scales(net, *shape), *[codes(net, dtype, *shape)] * has_zero]
        axis = 1 if block else 0
        if use == "MatMul":
            parts, axis = [part.T for part in parts], 1 - axis
        weights = net.DequantizeLinear(*map(np.asarray, parts), axis=axis, block_size=block or 0)
        if use == "Gather":
            return net.Gather(weights, indices(net))
        x = net.input(5, COLUMNS)
        return (
            net.MatMul(x, weights) if use == "MatMul" else net.Gemm(x, weights, net.random(ROWS), transB=1, alpha=0.5)
        )

    return build


CASES = {
    "4 bits": n_bits(),
    "4 bits, zero points and a bias": n_bits(block=16, zero="packed", bias=True, accuracy_level=1),
    "4 bits, float zero points, a vector": n_bits(block=128, zero="floats", leading=()),
    "8 bits in one block": n_bits(8, 256, "packed"),
    "2 bits": n_bits(2, 64, "packed"),
    "reordered": n_bits(zero="floats", groups="shuffled", columns=192),
    "table of int4": gather_blocks("int4"),
    "table of uint4": gather_blocks("uint4", has_zero=False),
    "table of 4 bits in bytes": gather_blocks("uint8"),
    "table of 8 bits": gather_blocks("uint8", 8, has_zero=False),
    "MatMul of int4": dequantised("MatMul", "int4", 32),
    "MatMul of int8 by channel": dequantised("MatMul", "int8", 0, has_zero=False),
    "MatMul of uint8 as a whole": dequantised("MatMul", "uint8", None),
    "Gemm of uint4": dequantised("Gemm", "uint4", 64),
    "Gemm of uint8 by channel": dequantised("Gemm", "uint8", 0),
    "Gather of int4": dequantised("Gather", "int4", 16, has_zero=False),
}


def compare(net, *outputs, target="cpu"):
    model, feeds = net.model(*outputs), net.feeds()
    compiled = tw.compile(model, target, threads=2)
    assert_close(compiled.run(feeds), in_onnxruntime(model, feeds))
    return compiled._plan.constants.nbytes / sum(len(tensor.raw_data) for tensor in net.weights)


def check_case(name, dtype="float32", target="cpu"):
    net = Net(dtype=dtype)
    assert compare(net, CASES[name](net), target=target) < 1.6  # rows and columns are padded


@pytest.mark.parametrize("name", CASES)
def test_weights_stay_packed(name):
    check_case(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["4 bits, zero points and a bias", "table of int4", "MatMul of int4"])
def test_float16(name):
    check_case(name, "float16")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["opencl", "vulkan", "cuda"])
@pytest.mark.parametrize("name", ["4 bits, zero points and a bias", "table of 4 bits in bytes", "Gemm of uint4"])
def test_weights_stay_packed_on_a_gpu(name, kind, require_gpu):
    check_case(name, target=require_gpu(kind))


@pytest.mark.slow
def test_what_cannot_stay_packed_is_still_right():
    net = Net()
    by_input = net.DequantizeLinear(codes(net, "int8", COLUMNS, ROWS), scales(net, COLUMNS), axis=0)
    across = net.DequantizeLinear(codes(net, "int4", COLUMNS, 64), scales(net, COLUMNS, 2), axis=1, block_size=32)
    live = net.feed(octets(net, ROWS, 2, 16)), scales(net, ROWS, 2)
    compare(
        net,
        n_bits(groups="uneven", columns=192)(net),
        net.MatMul(net.input(3, COLUMNS), by_input),
        net.MatMul(net.input(3, COLUMNS), across),
        net.MatMulNBits(net.input(3, 64), *live, K=64, N=ROWS, block_size=32, **MICROSOFT),
    )


def test_huge_scales_leave_no_nan_in_the_padding():
    net = Net()
    x, huge = net.feed(net.random(2, 40) * 1e-9, "float32"), np.full(ROWS, 1e38, "float32")
    ones = net.DequantizeLinear(np.ones((40, ROWS), "int8"), huge)
    nines = np.full((ROWS, 3, 8), 0x99, "uint8"), huge.repeat(3)
    compare(net, net.MatMul(x, ones), net.MatMulNBits(x, *nines, K=40, N=ROWS, block_size=16, **MICROSOFT))


def test_negative_codes_wrap_around_in_a_cast_to_unsigned():
    net = Net()
    wrapped = net.Cast(codes(net, "int4", 32, ROWS), to=onnx.TensorProto.UINT8)
    compare(net, net.MatMul(net.input(2, 32), net.DequantizeLinear(wrapped, scales(net, ROWS))))


def test_reordered_columns_keep_their_packed_zero_points():
    """ONNX Runtime 1.32 drops these, so it is given the same numbers as floats."""
    net = Net()
    model, feeds = net.model(n_bits(zero="packed", groups="shuffled", columns=192)(net)), net.feeds()
    ours, zeros = tw.compile(model).run(feeds), model.graph.initializer[2]
    pairs = numpy_helper.to_array(zeros)
    floats = np.stack([pairs & 15, pairs >> 4], -1).reshape(ROWS, -1).astype("float32")
    zeros.CopyFrom(numpy_helper.from_array(floats, zeros.name))
    assert_close(ours, in_onnxruntime(model, feeds))


def test_a_projection_that_is_left_out_gives_its_bias():
    net = Net()
    bias, empty = net.random(ROWS), (octets(net, 0, 2, 16), scales(net, 0))
    y = net.MatMulNBits(net.input("n", 64), *empty, None, None, bias, K=64, N=ROWS, block_size=32, **MICROSOFT)
    np.testing.assert_array_equal(tw.compile(net.model(y)).run(net.feeds(n=3))[0], [bias] * 3)


def test_only_accuracy_level_4_rounds_the_activations():
    def error(level):
        net = Net()
        model, feeds = net.model(n_bits(accuracy_level=level)(net)), net.feeds()
        (ours,) = tw.compile(model).run(feeds)
        model.graph.node[0].attribute.remove(next(x for x in model.graph.node[0].attribute if x.name[0] == "a"))
        exact = in_onnxruntime(model, feeds)[0]
        return np.linalg.norm(ours - exact) / np.linalg.norm(exact)

    assert error(3) < 1e-6
    assert error(4) < 0.01


@pytest.mark.parametrize("level", [0, 4])
def test_a_row_that_is_not_finite_spoils_only_its_own_results(level):
    net = Net()
    model, feeds = net.model(n_bits(leading=(4,), accuracy_level=level)(net)), net.feeds()
    compiled = tw.compile(model)
    (clean,) = compiled.run(feeds)
    feeds["x0"][1, 199], feeds["x0"][2, 0] = np.nan, np.inf
    (spoilt,) = compiled.run(feeds)
    np.testing.assert_array_equal(spoilt[[0, 3]], clean[[0, 3]])
    assert not np.isfinite(spoilt[1:3]).any()


def test_gguf_blocks_stay_packed():
    if not onnx.defs.has("DequantizePacked"):
        pytest.skip("this release of onnx has no DequantizePacked")
    net = Net(29)
    data = gguf_bytes("q4_k", 48, 256, net.rng).reshape(-1)
    table = net.DequantizePacked(data, format="gguf:q4_k", shape=[48, 256])
    y = net.Gemm(net.Gather(table, net.feed([47, 0], "int64")), table, transB=1)
    assert check(net, y)._plan.constants.nbytes < 1.1 * data.nbytes


def test_a_tied_table_is_held_once():
    net = Net()
    table, factors = net.weight(octets(net, 256, 4, 16)), net.weight(scales(net, 256, 4))
    flat = net.Reshape(table, np.array([256, 64]))
    rows = net.GatherBlockQuantized(flat, indices(net), factors, block_size=32, **MICROSOFT)
    assert compare(net, net.MatMulNBits(rows, table, factors, K=128, N=256, block_size=32, **MICROSOFT)) < 1.1


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"weight_prepacked": 1}, "weight_prepacked"),
        ({"N": 44}, "need 44 rows of"),
        ({"K": 199}, "199 features"),
        ({"block_size": 0}, "must be positive"),
        ({"groups": "shuffled", "columns": 192, "block_size": 64}, "need 45 rows of 3"),
    ],
)
def test_refusals(attributes, message):
    net = Net()
    with pytest.raises(tw.Error, match=message):
        tw.compile(net.model(n_bits(**attributes)(net)))
