"""Tensors with no elements, and with more than 32 bits can count."""

import ctypes
import gc
import platform

import numpy as np
import pytest
from onnx import TensorProto

import tilewright as tw
from nets import Net, assert_close, check
from tilewright.deploy import weights

ROWS, COLUMNS = 2**15 + 3, 2**16  # the last three rows lie past 2**31
on_linux = pytest.mark.skipif(platform.system() != "Linux", reason="libraries are made for Linux")


def check_empty_tensors(target):
    net = Net(n=0)
    inputs = [net.input(0), net.input(4, 0), net.input("n", 3)]
    outputs = [net.Softmax(net.Add(x, net.Exp(x))) for x in inputs] + [net.MatMul(inputs[2], net.random(3, 5))]
    model = tw.compile(net.model(*outputs, net.ReduceSum(inputs[1], [1])), target)
    results = model.run(net.feeds())
    assert [y.shape for y in results] == [(0,), (4, 0), (0, 3), (0, 5), (4, 1)]
    assert not results[-1].any()


def test_empty_tensors():
    check_empty_tensors("cpu")


def test_an_empty_constant_with_vast_sizes_sums_to_zero():
    net = Net()
    x, empty = net.input(1), net.ConstantOfShape(np.int64([2**40, 2**40, 0]))
    sums = [net.ReduceSum(each, keepdims=0) for each in (empty, net.Transpose(empty), net.Add(empty, x))]
    assert tw.compile(net.model(*sums)).run(net.feeds()) == [0, 0, 0]


@pytest.mark.slow
def test_empty_tensors_on_gpus(gpu):
    check_empty_tensors(gpu)


def test_sizes_of_32_and_64_bits_mix():
    net = Net(n=5)
    x = net.input("n", 6)
    rows = net.Cast(net.Shape(x, end=1), to=TensorProto.INT32)
    kept = net.Slice(x, np.int32([1]), rows, np.int32([0]))
    total = net.Cast(net.Mul(net.Sub(rows, np.int32(1)), np.int32(6)), to=TensorProto.INT64)
    check(net, net.Reshape(kept, total), net.Gather(x, net.feed([4, 0], "int32")), sizes=[{}, {"n": 9}])


def check_far_reads(shape, target):
    """Pages that are never written take no memory."""
    net, data = Net(), np.zeros((ROWS, COLUMNS), "int8")
    data[-3:], factor = net.random(3, COLUMNS, dtype="int8"), net.random(COLUMNS, 2, dtype="int8")
    x = net.input(*shape, dtype="int8", name="x")
    last, flat = net.Slice(x, [-3], [2**62], [0]), net.Reshape(x, [-1])
    cases = {
        net.Transpose(last): data[-3:].T,
        net.ReduceMin(last, [1]): data[-3:].min(1, keepdims=True),
        net.MatMulInteger(last, factor): data[-3:].astype("int32") @ factor,
        net.Slice(x, [5], [6], [1]): data[:, 5:6],
        net.Gather(x, net.feed([ROWS - 1, -2], "int32", "rows")): data[[-1, -2]],
        net.Gather(flat, net.feed([2**31 + 1, 2**31 + 7], "int64", "places")): data.flat[[2**31 + 1, 2**31 + 7]],
        net.Gather(flat, net.feed([-1, -5], "int32", "ends")): data.flat[[-1, -5]],
        net.Size(x): np.int64(data.size),
    }
    assert_close(tw.compile(net.model(*cases), target).run(net.given | {"x": data}), list(cases.values()))


@pytest.mark.parametrize("shape", [(ROWS, COLUMNS), ("rows", COLUMNS)])
def test_reads_past_two_to_the_31(shape):
    check_far_reads(shape, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(ROWS, COLUMNS), ("rows", COLUMNS)])
def test_reads_past_two_to_the_31_on_cuda(require_gpu, shape):
    check_far_reads(shape, require_gpu("cuda"))


@pytest.mark.slow
@pytest.mark.parametrize("size", [2**31 + 99, "n"])
def test_one_axis_longer_than_two_to_the_31(size):
    net, data = Net(), np.zeros(2**31 + 99, "int8")
    data[-7] = 5
    x = net.input(size, dtype="int8", name="x")
    model = tw.compile(net.model(net.Add(x, np.int8(1)), net.ArgMax(x), net.ReduceMax(x)))
    more, place, peak = model.run({"x": data})
    assert (more.min(), more[-7], place.item(), peak.item()) == (1, 6, len(data) - 7, 5)


def write_table_model(folder, rows):
    """Rows of a sparse file of external data, in pieces, since each is held twice while it is read."""
    net, ends = Net(), np.random.default_rng(0).standard_normal((9, COLUMNS), "float32")
    picks, nbytes = net.input(1, dtype="int64", name="pick"), rows * COLUMNS * 4
    with open(folder / "data", "wb") as file:
        for number, row in enumerate(ends):
            file.seek((number + 1) * nbytes - row.nbytes)
            file.write(row.tobytes())
            table = TensorProto(name=f"t{number}", data_type=1, dims=[rows, COLUMNS], data_location=1)
            table.external_data.add(key="location", value="data")
            table.external_data.add(key="offset", value=str(number * nbytes))
            net.weights.append(table)
    model = net.model(net.Concat(*(net.Gather(table.name, picks) for table in net.weights), axis=0))
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return ends


def check_saving_and_exporting(folder, rows):
    expected, pick = write_table_model(folder, rows), np.int64([rows - 1])
    tw.compile(folder / "m.onnx").save(folder / "m.tw")
    gc.collect()
    model = tw.load(folder / "m.tw")
    np.testing.assert_array_equal(model(pick), expected)

    model.save(folder / "m.so")
    library, instance, result = ctypes.CDLL(str(folder / "m.so")), ctypes.c_void_p(), np.empty_like(expected)
    inputs, outputs = ((ctypes.c_void_p * 1)(array.ctypes.data) for array in (pick, result))
    assert library.m_create(1, ctypes.byref(instance)) == 0
    assert library.m_run(instance, None, inputs, outputs) == 0
    library.m_destroy(instance)
    np.testing.assert_array_equal(result, expected)
    sizes = [path.stat().st_size for path in (folder / "m.tw", folder / "m.so")]
    for path in folder.iterdir():
        path.unlink()
    return sizes


@on_linux
@pytest.mark.parametrize("linker", ["ld", "ld.lld"])
def test_weights_placed_as_huge_ones_are(tmp_path, monkeypatch, require_programs, linker):
    require_programs(linker)
    monkeypatch.setenv("TILEWRIGHT_LINKER", linker)
    monkeypatch.setattr(weights, "_MOST_BYTES_BESIDE_CODE", 0)
    check_saving_and_exporting(tmp_path, rows=2)


@on_linux
@pytest.mark.slow
def test_a_model_of_over_2_gib(tmp_path, require_programs):
    require_programs("ld")
    assert min(check_saving_and_exporting(tmp_path, rows=1030)) > 2**31
