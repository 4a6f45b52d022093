"""One compilation serves every size."""

import numpy as np
import pytest

import tilewright as tw
from kernel_cases import encoder
from nets import Net, assert_close, check, in_onnxruntime


def test_encoder_at_any_batch_and_length():
    net = Net()
    sizes = [dict(batch=batch, length=length) for batch, length in ((1, 1), (3, 37), (2, 8), (3, 37))]
    model = check(net, encoder(net), sizes=sizes)
    assert model.outputs[0].shape == ("batch", "length", 12)
    for batch, length in ((0, 5), (2, 0)):
        assert model.run(net.feeds(batch=batch, length=length))[0].shape == (batch, length, 12)
    with pytest.raises(tw.Error, match=r"out of range.*'gather"):
        model.run(net.feeds(batch=1, length=41))


def test_slices_are_clamped_at_each_size():
    net = Net()
    x = net.input("n")
    bounds = ((2, -1, 1), (-3, 2**63 - 1, 2), (4, -(2**63), -1), (-3, 0, -2))
    slices = [net.Slice(x, [start], [end], [0], [step]) for start, end, step in bounds]
    check(net, *slices, sizes=[{"n": n} for n in (0, 1, 2, 3, 9)], reference=in_onnxruntime)


@pytest.mark.parametrize(
    ("build", "fitting", "mentioned"),
    [
        (lambda n, x: n.Reshape(x, [-1, 4]), 8, "can't reshape"),
        (lambda n, x: n.Add(x, n.random(5)), 5, "don't broadcast"),
        (lambda n, x: n.Pad(x, [-2, -2]), 6, "negative"),
        (lambda n, x: n.Split(x, n.Concat(n.Sub(n.Shape(x), [4]), [4], axis=0), outputs=2)[1], 6, "lies outside"),
        (lambda n, x: n.MaxPool(n.Unsqueeze(x, [0, 1]), kernel_shape=[4]), 6, "window doesn't fit"),
    ],
)
def test_a_size_that_does_not_fit_is_refused(build, fitting, mentioned):
    net = Net(n=fitting)
    model = check(net, build(net, net.input("n")), reference=in_onnxruntime)
    with pytest.raises(tw.Error, match=f"n = 3.*{mentioned}"):
        model.run(net.feeds(n=3))


@pytest.fixture
def difference():
    net = Net()
    return net.model(net.Sub(net.input("n", 3, name="a"), net.input("n", None, name="b")))


def test_inputs_must_agree_on_a_size(difference):
    with pytest.raises(tw.Error, match="'n' is 2 in input 'a', but 4 in input 'b'"):
        tw.compile(difference)(np.ones((2, 3), "float32"), np.ones((4, 3), "float32"))


def test_a_fixed_size_is_fixed_everywhere(difference):
    model = tw.compile(difference, shapes={"b": (2, 1)})
    assert [spec.shape for spec in model.inputs] == [(2, 3), (2, 1)]
    assert_close([model([[1, 2, 3], [4, 5, 6]], [[1], [2]])], [[[0, 1, 2], [2, 3, 4]]])


@pytest.mark.parametrize(
    ("shapes", "mentioned"),
    [
        ({"c": (1, 3)}, "'c', but the model's inputs are 'a', 'b'"),
        ({"a": (1, 4)}, "doesn't fit"),
        ({"a": (3,)}, "doesn't fit"),
        ({"a": (1, 3), "b": (2, 3)}, "both 1 and 2"),
        ({"a": "1x3"}, "sequence of sizes"),
        ({"a": (1.5, 3)}, "sequence of sizes"),
        ({"a": (2**70, 3)}, "too large"),
        ([(1, 3)], "dictionary"),
    ],
)
def test_bad_shapes(difference, shapes, mentioned):
    with pytest.raises(tw.Error, match=mentioned):
        tw.compile(difference, shapes=shapes)
