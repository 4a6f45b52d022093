"""Whatever the data says, no operator leaves its tensors. Checked mode must have nothing to report."""

import numpy as np
import pytest

import tilewright as tw
from nets import Net
from tilewright import ops, te
from tilewright.compiler.build import build

INTEGERS = (7, -8, 2**31 - 1, -(2**31), 2**32, 2**62, 2**63 - 1, -(2**63))
FLOATS = (7.0, -8.0, 3e9, -3e9, 1e19, -1e38, np.inf, -np.inf, np.nan)
IMAGE = (2, 2, 3, 4)

# Each is given the net, a function that makes a float input, and one that makes an input to be filled with wild values.
REFUSING = {
    "Gather": lambda n, x, wild: n.Gather(x(3, 20), wild(9)),
    "Gather of int32 into a product": lambda n, x, wild: n.MatMul(n.Gather(x(3, 8), wild(4, dtype="int32")), x(8, 5)),
    "Gather of a symbolic size": lambda n, x, wild: n.Gather(x(2, "s"), wild(17), axis=1),
    "GatherElements": lambda n, x, wild: n.GatherElements(x(3, 4), wild(2, 4)),
    "GatherND": lambda n, x, wild: n.GatherND(x(2, 3, 4), wild(2, 2), batch_dims=1),
    "ScatterElements": lambda n, x, wild: n.ScatterElements(x(3, 4), wild(2, 4), x(2, 4), reduction="add"),
    "ScatterND": lambda n, x, wild: n.ScatterND(x(3, 4), wild(2, 1), x(2, 4)),
    "RoiAlign's image": lambda n, x, wild: n.RoiAlign(x(*IMAGE), x(1, 4), wild(1), sampling_ratio=1),
    "RotaryEmbedding": lambda n, x, wild: n.RotaryEmbedding(x(1, 2, 3, 4), x(5, 2), x(5, 2), wild(1, 3)),
}
ANY = {
    "GatherBlockQuantized": lambda n, x, wild: n.GatherBlockQuantized(
        n.random(3, 32, dtype="uint8"), wild(2), n.random(3, 2), bits=8, block_size=16, domain="com.microsoft"
    ),
    "OneHot": lambda n, x, wild: n.OneHot(wild(5), 3, x(2)),
    "Trilu": lambda n, x, wild: n.Trilu(x(3, 4), wild()),
    "ReverseSequence": lambda n, x, wild: n.ReverseSequence(x(4, 3), wild(3)),
    "MaxUnpool": lambda n, x, wild: n.MaxUnpool(x(1, 1, 2), wild(1, 1, 2), kernel_shape=[2], strides=[2]),
    "NegativeLogLikelihoodLoss": lambda n, x, wild: n.NegativeLogLikelihoodLoss(x(2, 3), wild(2), x(3)),
    "TensorScatter": lambda n, x, wild: n.TensorScatter(x(2, 5, 3), x(2, 2, 3), wild(2)),
    "TensorScatter in a ring": lambda n, x, wild: n.TensorScatter(x(2, 5, 3), x(2, 2, 3), wild(2), mode="circular"),
    "GRU's lengths": lambda n, x, wild: n.GRU(
        x(3, 2, 2), x(1, 6, 2), x(1, 6, 2), None, wild(2, dtype="int32"), hidden_size=2, direction="reverse"
    ),
    "RoiAlign's regions": lambda n, x, wild: n.RoiAlign(x(*IMAGE), wild(1, 4, dtype="float32"), [0], sampling_ratio=1),
    "MaxRoiPool": lambda n, x, wild: n.MaxRoiPool(x(*IMAGE), wild(1, 5, dtype="float32"), pooled_shape=[2, 2]),
    "DeformConv": lambda n, x, wild: n.DeformConv(x(*IMAGE), x(1, 2, 1, 1), wild(*IMAGE, dtype="float32")),
    **{
        f"GridSample with {padding}": lambda n, x, wild, padding=padding: n.GridSample(
            x(*IMAGE), wild(2, 1, 2, 2, dtype="float32"), padding_mode=padding
        )
        for padding in ("zeros", "border", "reflection")
    },
}


@pytest.fixture(autouse=True)
def checked_mode(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CHECKED", "1")


def wild_arrays(tame):
    """Each value everywhere, and then in every other place."""
    for value in FLOATS if tame.dtype.kind == "f" else INTEGERS:
        if tame.dtype.kind == "f" or np.iinfo(tame.dtype).min <= value <= np.iinfo(tame.dtype).max:
            yield np.full_like(tame, value)
            yield np.where(np.arange(tame.size).reshape(tame.shape) % 2 == 0, np.full_like(tame, value), tame)


def is_refused(run):
    try:
        run()
    except tw.Error as error:
        assert "an index is out of range" in str(error)
        return True
    return False


def try_operators(cases, target):
    net, wild_inputs, outputs = Net(opset=24, s=5), {}, []
    for name, make in cases.items():

        def wild(*shape, dtype="int64", name=name):
            return wild_inputs.setdefault(name, net.feed(np.zeros(shape, dtype)))

        outputs.append(make(net, net.input, wild))
    model, feeds = tw.compile(net.model(*outputs), target, threads=2), net.feeds()
    for name, key in wild_inputs.items():
        for array in wild_arrays(feeds[key]):
            assert is_refused(lambda given={key: array}: model.run(feeds | given)) or name not in REFUSING, (
                name,
                array,
            )
    assert not is_refused(lambda: model.run(feeds))


def test_onnx_operators():
    try_operators(REFUSING | ANY, "cpu")


def test_gathers_and_scatters_on_a_gpu(gpu):
    try_operators({name: REFUSING[name] for name in ("Gather", "ScatterElements")}, gpu)


def test_an_empty_tensor_has_no_element_to_fall_back_on():
    for make in (
        lambda n: n.Gather(n.input("s", 2), [0]),
        lambda n: n.ScatterND(n.input("s", 2), n.feed([[0]], "int64"), n.input(1, 2)),
        lambda n: n.ScatterElements(n.input("s"), n.feed([0], "int64"), n.input(1)),
    ):
        net = Net(s=0)
        with pytest.raises(tw.Error, match=r"empty|out of range"):
            tw.compile(net.model(make(net))).run(net.feeds())


@pytest.mark.parametrize(
    ("define", "shapes", "dtype"),
    [
        (lambda x, v, *wild: ops.strided_set(x, v, *wild), [(5,), (2,), (1,), (1,), (1,)], "int64"),
        (lambda x, v, wild: ops.crop_and_resize(x, v, wild, size=(2, 2)), [IMAGE, (1, 4), (1,)], "int64"),
        (lambda x, v, wild: ops.crop_and_resize(x, wild, v, size=(2, 2)), [IMAGE, (1,), (1, 4)], "float32"),
    ],
)
def test_operators_that_onnx_lacks(define, shapes, dtype):
    types = ["float32", "float32" if dtype == "int64" else "int64", *[dtype] * (len(shapes) - 2)]
    tensors = list(map(te.placeholder, shapes, types))
    y = define(*tensors)
    function = build(te.create_schedule(y), [*tensors, y])
    tame = [*map(np.ones, shapes, types), np.empty(y.shape, "float32")]
    for position in range(2, len(shapes)):
        for array in wild_arrays(tame[position]):
            is_refused(lambda arrays=(*tame[:position], array, *tame[position + 1 :]): function(*arrays))
