"""The 8-, 6-, 4- and 2-bit types, against ml_dtypes and the standard's tables."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import tilewright as tw
from nets import Net, assert_close, in_onnxruntime, run
from tilewright.frontends.onnx import import_onnx
from tilewright.graph.constants import evaluate_graph
from tilewright.ops.gguf import BLOCK_FORMATS
from tilewright.runtime.array import Array
from tilewright.runtime.device import get_device
from tilewright.te import evaluate

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.skipif(not hasattr(TensorProto, "FLOAT6E2M3"), reason="this onnx can't write the newest types"),
]

FLOAT8 = {"float8_e4m3fn": 17, "float8_e4m3fnuz": 18, "float8_e5m2": 19, "float8_e5m2fnuz": 20}
FLOATS = {**FLOAT8, "float4_e2m1fn": 23, "float6_e2m3fn": 27, "float6_e3m2fn": 28}
INTEGERS = {"uint4": 21, "int4": 22, "uint2": 25, "int2": 26}
POWER = "float8_e8m0fnu"
TYPES = {**FLOATS, **INTEGERS, POWER: 24}
MICROSOFT = {"domain": "com.microsoft"}


def width(name):
    return (ml_dtypes.iinfo if name in INTEGERS else ml_dtypes.finfo)(name).bits


def every(name):
    """256 values, with each of the type's among them."""
    return (np.arange(256) % (1 << width(name))).astype("uint8").view(name)


def probes(dtype):
    """Every float16, the neighbours of those (which include all the ties), and seeded values of any size."""
    halves = np.arange(1 << 16, dtype="uint16").view("float16").astype(dtype)
    seeded = np.random.default_rng(0).integers(0, 1 << 32, 1 << 14, "uint32").view("float32").astype(dtype)
    return np.concatenate([halves, np.nextafter(halves, np.inf), np.nextafter(halves, -np.inf), seeded]).astype(dtype)


def nearest(x, name, saturate):
    """By search among the type's values, since some releases of ml_dtypes round a float64 twice."""
    values = np.unique(np.abs(np.nan_to_num(every(name).astype("float64"), posinf=0, neginf=0)))
    steps, size = np.append(values, 2 * values[-1] - values[-2]), np.abs(x.astype("float64"))
    above = np.clip(np.searchsorted(steps, size), 1, len(values))
    middle = (steps[above - 1] + steps[above]) / 2
    rounded = steps[above - ((size < middle) | ((size == middle) & (above % 2 == 1)))]
    rounded = np.minimum(rounded, values[-1]) if saturate else rounded
    return np.where(np.isnan(x), x, np.copysign(rounded, x)).astype("float32").astype(name)


def rounded(x, name):
    limits, whole = ml_dtypes.iinfo(name), np.trunc(x.astype("float64"))
    whole += np.trunc(2 * (x - whole))
    return np.where((limits.min <= whole) & (whole <= limits.max), whole, 0).astype("int8").astype(name)


def assert_same(actual, expected):
    """Bit for bit, but for NaNs."""
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"output {number}"
        both_nan, bits = np.isnan(ours.astype("float32")) & np.isnan(theirs.astype("float32")), f"u{ours.itemsize}"
        np.testing.assert_array_equal(
            ours.view(bits)[~both_nan], theirs.view(bits)[~both_nan], f"output {number}, a {ours.dtype}"
        )


def check_cases(net, cases, target="cpu"):
    """`cases` has the right value of each output. The operators' definitions, which fold constants, must agree."""
    model, feeds = net.model(*cases), net.feeds()
    assert_same(tw.compile(model, target, threads=2).run(feeds), cases.values())
    if target == "cpu":
        assert_same(evaluate_graph(import_onnx(model), list(feeds.values())), cases.values())


def casts_from(net, x):
    source, cases = net.feed(x), {}
    for name, code in FLOATS.items():
        cases[net.Cast(source, to=code)] = nearest(x, name, saturate=True)
    for name, code in FLOAT8.items():
        cases[net.Cast(source, to=code, saturate=0)] = nearest(x, name, saturate=False)
    return cases | {net.Cast(source, to=code): rounded(x, name) for name, code in INTEGERS.items()}


def casts_to_float32(net):
    return {net.Cast(net.feed(every(name)), to=TensorProto.FLOAT): every(name).astype("float32") for name in TYPES}


def casts_to_powers(net, dtype):
    powers = 2.0 ** np.arange(-130, 128)
    x = np.concatenate([[0, np.inf, np.nan], powers, 1.5 * powers]).astype(dtype)
    x = np.concatenate([x, np.nextafter(x, x + np.inf), np.nextafter(x, 0 * x)])
    source, cases = net.feed(x), {}
    fraction, exponent = np.frexp(np.minimum(x.astype("float64"), 2.0**200).clip(2.0**-200))
    for mode, goes_up in {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": 0}.items():
        codes = np.clip(exponent + goes_up + 126, 0, 254)
        for saturate, fits in enumerate([(x >= 2.0**-127) & (x <= 2.0**127), ~np.isnan(x)]):
            result = net.Cast(source, to=TYPES[POWER], round_mode=mode, saturate=saturate)
            cases[result] = np.where(fits, codes, 255).astype("uint8").view(POWER)
    return cases


def test_the_reference_agrees_with_ml_dtypes():
    x = probes("float32")
    assert_same([nearest(x, name, saturate=False) for name in FLOATS], [x.astype(name) for name in FLOATS])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_casts_to_every_type(dtype):
    net = Net(25)
    check_cases(net, casts_from(net, probes(dtype)) | casts_to_powers(net, dtype))


def test_casts_that_the_standard_leaves_open_are_as_in_onnxruntime():
    net = Net(25)
    x = net.feed([-2.4, -1.5, -0.7, -0.5, -0.3, 0.49, 0.5, 1.0])
    casts = [net.Cast(net.Cast(x, to=TYPES[name]), to=TensorProto.FLOAT) for name in ("int4", "int2", POWER)]
    assert_same(run(net, *casts), in_onnxruntime(net.model(*casts), net.feeds()))


def test_casts_from_every_type():
    net = Net(25)
    check_cases(net, casts_to_float32(net))


def test_one_type_of_each_coding_on_gpus(gpu):
    net, data = Net(25), every("float8_e5m2")
    x = net.Transpose(net.feed(data.reshape(16, 16)))
    y = net.Cast(net.Cast(net.Cast(x, to=TYPES[POWER], round_mode="down"), to=17), to=22)
    powers = 2 ** np.floor(np.log2(np.maximum(data.astype("float64"), 0)))
    check_cases(net, {y: rounded(powers.reshape(16, 16).T, "int4")}, gpu)


@pytest.mark.slow
def test_every_cast_on_gpus(gpu):
    net = Net(25)
    cases = casts_from(net, probes("float32")) | casts_to_float32(net) | casts_to_powers(net, "float32")
    check_cases(net, cases | moves(net, "float8_e5m2"), gpu)


def test_dlpack():
    cpu = get_device("cpu")
    for name in [*FLOAT8, POWER]:
        assert_same([Array.from_dlpack(Array.from_numpy(every(name), cpu).__dlpack__()).numpy()], [every(name)])
    with pytest.raises(BufferError, match="int4 values can't be shared"):
        Array.from_numpy(every("int4"), cpu).__dlpack__()


def test_float64_rounds_once_to_16_bits():
    net = Net()
    x = net.feed([1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-40, 1 + 3 * 2**-8 - 2**-40, 1e300, -1e-300], "float64")
    halves, brain = run(net, net.Cast(x, to=TensorProto.FLOAT16), net.Cast(x, to=TensorProto.BFLOAT16))
    assert_same([halves], [net.given[x].astype("float16")])
    assert_same([brain], [np.float32([1, 1 + 2**-7, 1 + 2**-7, np.inf, -0.0]).astype("bfloat16")])


def test_other_sources_and_results():
    net, whole, e5m2 = Net(26), np.arange(-300, 300), every("float8_e5m2")
    halves, nibbles = np.arange(1 << 16, dtype="uint16").view("float16"), every("int4")
    cases = {
        net.Cast(net.feed(halves), to=17): nearest(halves, "float8_e4m3fn", saturate=True),
        net.Cast(net.feed(whole), to=22): ((whole + 8) % 16 - 8).astype("int4"),
        net.Cast(net.feed(whole), to=19): nearest(whole, "float8_e5m2", saturate=True),
        net.Cast(net.feed([True, False], "bool"), to=23): np.float32([1, 0]).astype("float4_e2m1fn"),
        net.Cast(net.feed(e5m2), to=TensorProto.BOOL): e5m2.astype("float32") != 0,
        net.Cast(net.feed(nibbles), to=TensorProto.INT64): nibbles.astype("int64"),
        net.CastLike(net.feed(e5m2), net.feed(every("float8_e4m3fnuz"))): nearest(e5m2, "float8_e4m3fnuz", True),
        net.IsNaN(net.feed(e5m2)): np.isnan(e5m2.astype("float32")),
        net.IsInf(net.feed(e5m2)): np.isinf(e5m2.astype("float32")),
        net.IsInf(net.feed(every("float8_e4m3fn"))): np.zeros(256, bool),
        net.BitCast(net.feed(e5m2), to=TensorProto.INT8): e5m2.view("int8"),
        net.BitCast(net.feed(nibbles), to=23): nibbles.view("float4_e2m1fn"),
    }
    check_cases(net, cases)


def test_infinity_in_older_opsets():
    net = Net(21)
    x = net.feed([np.inf, -np.inf, 1e9])
    fn, fnuz = run(net, net.Cast(x, to=17), net.Cast(x, to=18))
    np.testing.assert_array_equal(
        [fn.astype("float32"), fnuz.astype("float32")], [[448, -448, 448], [np.nan] * 2 + [240]]
    )


def moves(net, name):
    data = every(name)[:240].reshape(6, 40)
    x, fill = net.feed(data), data[0, 1]
    return {
        net.Transpose(x): data.T.copy(),
        net.Concat(x, data[:, 3:10], axis=1): np.concatenate([data, data[:, 3:10]], axis=1),
        net.Pad(x, [1, 2, 0, 1], fill): np.pad(data.view("uint8"), [(1, 0), (2, 1)], constant_values=1).view(name),
        net.Gather(x, net.feed([5, 0, -2], "int64")): data[[5, 0, -2]],
        net.ConstantOfShape([2, 3], value=data[0, 3:4]): np.full((2, 3), data[0, 3]),
    }


@pytest.mark.parametrize("name", ["int4", POWER])
def test_movement(name):
    net = Net(25)
    check_cases(net, moves(net, name))


def packed(array):
    bits = np.unpackbits(array.view("uint8").reshape(-1, 1), axis=1, count=width(array.dtype.name), bitorder="little")
    return np.packbits(bits, bitorder="little").tobytes()


def test_weights_in_every_form_and_a_saved_model(tmp_path):
    net, expected = Net(25), {}
    for name, code in TYPES.items():
        long, short = (net.rng.choice(every(name), shape) for shape in [(131, 131), (7,)])
        (tmp_path / name).write_bytes(b"pad" + packed(short))
        external = TensorProto(data_type=code, dims=[7], data_location=TensorProto.EXTERNAL)
        external.external_data.add(key="location", value=name)
        external.external_data.add(key="offset", value="3")
        numbers = short.tobytes() if width(name) == 6 else packed(short)
        forms = [
            (TensorProto(data_type=code, dims=long.shape, raw_data=packed(long)), long),
            (TensorProto(data_type=code, dims=[7], raw_data=packed(short)), short),
            (TensorProto(data_type=code, dims=[7], int32_data=list(numbers)), short),
            (external, short),
        ]
        for tensor, values in forms:
            tensor.name = f"w{len(expected)}"
            net.weights.append(tensor)
            expected[tensor.name] = values
    (tmp_path / "m.onnx").write_bytes(net.model(*expected).SerializeToString())
    tw.compile(tmp_path / "m.onnx").save(tmp_path / "m.tw")
    assert_same(tw.load(tmp_path / "m.tw").run({}), expected.values())


def test_quantising_blocks():
    net, cases = Net(25), {}
    x = (net.random(5, 37) * 4).round(1)
    scale = 2.0 ** net.rng.integers(-2, 2, (5, 5)).astype("float32")
    source, spread = net.feed(x), np.repeat(scale, 8, axis=1)[:, :37]
    for name in ["int4", "uint2", "float8_e4m3fn", "float4_e2m1fn"]:
        zero = net.rng.integers(0, 3, (5, 5)).astype(name)
        offset = np.repeat(zero.astype("float32"), 8, axis=1)[:, :37]
        if name in INTEGERS:
            limits = ml_dtypes.iinfo(name)
            codes = np.clip(np.rint(x / spread) + offset, limits.min, limits.max).astype(name)
        else:
            codes = nearest(np.where(offset == 0, x / spread, x / spread + offset), name, saturate=True)
        cases[net.QuantizeLinear(source, scale, zero, block_size=8)] = codes
        real = net.DequantizeLinear(net.feed(codes), scale.astype(POWER), zero, block_size=8, output_dtype=10)
        cases[real] = ((codes.astype("float32") - offset) * spread).astype("float16")
    check_cases(net, cases)


def test_the_precision_of_scaling():
    net, x, scale, codes = Net(25), np.arange(2000, 2100, dtype="float16"), np.float16(0.3), np.int16([2049, 4099])
    cases = {
        net.QuantizeLinear(net.feed(x), scale, np.int16(0)): np.rint(x / scale).astype("int16"),
        net.QuantizeLinear(net.feed(x), scale, np.int16(0), precision=1): np.rint(np.float32(x) / scale).astype(
            "int16"
        ),
        net.DequantizeLinear(net.feed(codes), scale, output_dtype=1): codes.astype("float32") * np.float32(scale),
    }
    check_cases(net, cases)


def test_product_of_float8():
    net = Net()
    a, b = net.random(3, 9).astype("float8_e4m3fn"), (net.random(9, 5) * 2).round().astype("float8_e5m2")
    zeros = [np.zeros((), x.dtype) for x in (a, b, a)]
    y = net.QLinearMatMul(net.feed(a), 0.5, zeros[0], b, 4.0, zeros[1], 0.25, zeros[2])
    check_cases(net, {y: nearest(a.astype("float64") @ b.astype("float64") * 8, "float8_e4m3fn", saturate=True)})


def test_weights_quantised_in_blocks():
    net, rows, depth, blocks = Net(), 7, 72, 5
    a, scale = net.input(2, 3, depth), net.random(rows, blocks)

    def octets(*shape):
        return net.rng.integers(0, 256, shape, "uint8")

    def product(bits, *rest):
        sizes = {"K": depth, "N": rows, "bits": bits, "block_size": 16}
        return net.MatMulNBits(a, octets(rows, blocks, 2 * bits), scale, *rest, **sizes, **MICROSOFT)

    weights, zero = net.rng.choice(every("int4"), (depth, rows)), net.rng.choice(every("int4"), (blocks, rows))
    indices = net.feed([[6, 0], [2, -1]], "int64")
    outputs = [
        net.MatMul(a, net.DequantizeLinear(weights, scale.T, zero, axis=0, block_size=16)),
        product(4),
        product(4, octets(rows, 3), None, net.random(rows)),
        product(4, net.random(rows, blocks)),
        product(8, octets(rows, blocks)),
        product(2, octets(rows, 2)),
        net.GatherBlockQuantized(weights.T, indices, scale, zero.T, block_size=16, **MICROSOFT),
        net.GatherBlockQuantized(weights.T, net.feed([1, 999, -1, -999], "int64"), scale, block_size=16, **MICROSOFT),
        net.GatherBlockQuantized(octets(rows, 40), indices, scale, octets(rows, 3), block_size=16, **MICROSOFT),
    ]
    model, feeds = net.model(*outputs), net.feeds()
    assert_close(tw.compile(model).run(feeds), in_onnxruntime(model, feeds))


def test_large_weights_fold_in_slabs(monkeypatch):
    monkeypatch.setattr(evaluate, "_TERMS_AT_ONCE", 1000)
    net = Net()
    weights, scale = net.rng.choice(every("int4"), (3, 70, 50)), net.random(70)
    y = net.DequantizeLinear(net.Transpose(weights, perm=[2, 1, 0]), scale)
    assert_same(run(net, y), [weights.T.astype("float32") * scale[:, None]])


def check_gguf_blocks(target):
    if not onnx.defs.has("DequantizePacked"):
        pytest.skip("this release of onnx has no DequantizePacked")
    net, outputs = Net(29), []
    for name, form in BLOCK_FORMATS.items():
        x = net.feed(net.rng.integers(0, 256, 200 * form.nbytes), "uint8")
        outputs.append(net.DequantizePacked(x, format=f"gguf:{name}", shape=[100, 2 * form.elements]))
    model, feeds = net.model(*outputs), net.feeds()
    for name, ours, theirs in zip(
        BLOCK_FORMATS, tw.compile(model, target).run(feeds), ReferenceEvaluator(model).run(None, feeds), strict=True
    ):
        np.testing.assert_array_equal(ours, theirs, name)


def test_gguf_blocks():
    check_gguf_blocks("cpu")


@pytest.mark.slow
def test_gguf_blocks_on_gpus(gpu):
    check_gguf_blocks(gpu)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda n: n.Relu(n.feed(every("float8_e5m2"))), "no arithmetic on float8_e5m2"),
        (lambda n: n.MatMul(n.feed(every("int4")), every("int4")), "no arithmetic on int4"),
        (lambda n: n.BitCast(n.feed(every("int4")), to=TensorProto.INT8), "int4 has 4 bits, but int8 has 8"),
        (lambda n: n.Cast(n.input(2), to=24, round_mode="sideways"), "unknown rounding mode 'sideways'"),
        (lambda n: n.QuantizeLinear(n.input(2), 1.0, np.int8(0), output_dtype=22), "zero point is int8"),
        (lambda n: n.DequantizePacked(n.input(50, dtype="uint8"), format="gguf:iq1_s", shape=[256]), "not supported"),
        (lambda n: n.DequantizePacked(n.input(19, dtype="uint8"), format="gguf:q4_0", shape=[32]), "19"),
        (lambda n: n.Constant(value=TensorProto(data_type=22, dims=[5], raw_data=b"ab")), "doesn't fill its shape"),
    ],
)
def test_refusals(build, message):
    net = Net(26)
    with pytest.raises(tw.Error, match=message):
        run(net, build(net))
