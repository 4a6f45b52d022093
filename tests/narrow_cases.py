"""Products of narrow types whose factors are small whole numbers, so that every sum is exact."""

import numpy as np

from nets import Net, in_float64


class Whole(Net):
    def __init__(self, dtype="bfloat16"):
        super().__init__(opset=22, dtype=dtype)

    def random(self, *shape, dtype=None):
        dtype = np.dtype(dtype or self.dtype)
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-3, 3)
        return self.rng.integers(low, high + 1, shape).astype(dtype)

    def image(self, images, channels, *sizes, dtype=None):
        """With its channels last in memory."""
        x = self.input(images, *sizes, channels, dtype=dtype)
        return self.Transpose(x, perm=[0, len(sizes) + 1, *range(1, len(sizes) + 1)])


def products(net):
    return [
        net.Relu(net.MatMul(net.input(37, 64), net.random(64, 40))),
        net.MatMul(net.input(17, 35), net.random(35, 5)),
        net.MatMul(net.input("n", 6), net.random(6, 17)),
        net.Gemm(net.input(20, 34), net.input(18, 34), transB=1),
        net.MatMul(net.input(2, 3, "n"), net.input(2, "n", "n")),
    ]


def convolutions(net):
    return [
        net.Conv(net.image(2, 6, 5, 6), net.random(17, 6, 3, 3), pads=[1, 1, 1, 1]),
        net.Conv(net.input(1, 3, 9, 21), net.random(4, 3, 5, 5), pads=[2, 1, 0, 2], strides=[2, 2]),
        net.Conv(net.image(1, 10, "n", "n"), net.random(4, 5, 2, 2), pads=[2, 2, 1, 1], dilations=[2, 3], group=2),
    ]


def integers(net):
    zero = np.uint8(7)
    return [
        net.MatMulInteger(net.input(19, 70, dtype="uint8"), net.random(70, 20, dtype="int8"), zero),
        net.ConvInteger(net.input(1, 3, 4, 19, dtype="int8"), net.random(5, 3, 3, 3, dtype="int8"), pads=[1, 1, 1, 1]),
    ]


def small(net):
    return [
        net.MatMul(net.input(3, 5), net.random(5, 16)),
        net.MatMul(net.input(3, 8), net.random(8, 5)),
        net.Gemm(net.input(2, 32), net.input(16, 32), transB=1),
        net.Conv(net.image(1, 2, 3, 3), net.random(16, 2, 2, 2), pads=[1, 1, 0, 0]),
    ]


def more(net):
    return [
        net.MatMul(net.input(1, 8300), net.random(8300, 3)),
        net.MatMul(net.input(200, 96), net.random(96, 300)),
        net.Gemm(net.input(70, 33), net.input(70, 50), transA=1),
        net.Conv(net.image(2, 32, 9, 9), net.random(48, 32, 1, 1), strides=[2, 2]),
        net.Conv(net.image(1, 7, 4, 4), net.random(3, 7, 1, 1), strides=[2, 3], pads=[1, 1, 1, 1]),
        net.Conv(net.image(1, 58, 30, 30), net.input(40, 58, 3, 3), strides=[2, 2], pads=[1, 1, 1, 1]),
        net.Conv(net.input(2, 9, "n"), net.random(20, 9, 4), strides=[3], pads=[3, 3]),
        net.Conv(net.input(1, 1, 5, 6, 7), net.random(2, 1, 2, 3, 2), strides=[2, 1, 3], pads=[1, 0, 1, 0, 1, 1]),
        net.ConvTranspose(net.image(1, 8, 5, 4), net.random(8, 6, 3, 3), strides=[2, 2]),
    ]


def assert_exact(runners, model, feeds):
    expected = in_float64(model, feeds)  # ONNX Runtime's sums of bytes saturate on a CPU without VNNI
    for runner in runners:
        for number, (ours, theirs) in enumerate(zip(runner.run(feeds), expected, strict=True)):
            rounded = theirs.astype(ours.dtype).astype("float64")
            np.testing.assert_array_equal(ours.astype("float64"), rounded, err_msg=f"output {number}")
