"""Transposed, 1-D and 3-D convolutions and Einsum: their values, and that they get the fast families."""

from nets import Net, check, in_onnxruntime


def families(model):
    return [step.name for step in model._plan.steps]


def transposed(net, x, weights, **attributes):
    bias = net.random(weights[1] * attributes.get("group", 1))
    return net.Relu(net.ConvTranspose(x, net.random(*weights), bias, **attributes))


def test_transposed_convolutions():
    net = Net()
    image, line = net.input(2, 6, 5, 4), net.input("n", 4, "length")
    outputs = [
        transposed(net, image, (6, 17, 3, 2), strides=[2, 2], pads=[1, 0, 1, 0], output_padding=[1, 0]),
        transposed(net, image, (6, 3, 4, 4), strides=[2, 2], pads=[1, 1, 1, 1], group=2),
        transposed(net, line, (4, 16, 3), strides=[4], dilations=[2], pads=[3, 1]),
        transposed(net, net.input(1, 3, 2, 3, 2), (3, 5, 2, 2, 2), strides=[2, 2, 2]),
        net.ConvTranspose(line, net.input(4, 2, 6), strides=[3], auto_pad="SAME_UPPER"),
        transposed(net, image, (6, 1, 4, 1), strides=[2, 1], group=6),
    ]
    model = check(net, *outputs, reference=in_onnxruntime, sizes=[{"n": 1, "length": 1}, {"n": 2, "length": 23}])
    assert families(model) == ["conv"] * 5 + ["depthwise"]


def test_transposed_convolutions_on_tensor_cores(require_gpu):
    net = Net(dtype="float16")
    y = transposed(net, net.input(1, 8, 3, 4), (8, 3, 4, 2), strides=[2, 2], pads=[1, 1, 1, 1])
    assert families(check(net, y, target=require_gpu("cuda"))) == ["conv"]


def test_long_and_deep_convolutions_between_planes():
    net = Net()
    line, volume = net.input(2, 19, "length"), net.input(1, 17, 3, 5, 6)
    outputs = [
        net.Conv(line, net.random(19, 1, 18), group=19, strides=[2], pads=[9, 8]),
        net.Relu(net.Conv(volume, net.random(5, 17, 2, 3, 3), pads=[1, 1, 1, 0, 1, 1])),
        net.Resize(volume, None, [1.0, 1.0, 1.0, 1.0, 2.0], mode="linear"),
    ]
    model = check(net, *outputs, reference=in_onnxruntime, sizes=[{"length": 3}, {"length": 141}])
    assert families(model) == ["depthwise", "conv", "map"]


def test_lines_and_volumes_by_winograds_method():
    net = Net()
    line = net.Transpose(net.input(2, "length", 128), perm=[0, 2, 1])
    volume = net.Transpose(net.input(2, 5, 12, 13, 32), perm=[0, 4, 1, 2, 3])
    outputs = [
        net.Transpose(net.Conv(line, net.random(96, 128, 11), dilations=[3], pads=[30, 1]), perm=[0, 2, 1]),
        net.Transpose(
            net.Conv(volume, net.random(32, 32, 2, 3, 3), strides=[2, 1, 1], pads=[1] * 6), perm=[0, 2, 3, 4, 1]
        ),
    ]
    model = check(net, *outputs, reference=in_onnxruntime, sizes=[{"length": 1}, {"length": 100}], threads=1)
    assert families(model) == ["winograd", "winograd"]


def test_einsum_multiplies_the_cheapest_pair_first():
    net = Net()
    tall, wide, weights = net.input(50, 4), net.input(60, 3), net.random(4, 3)
    model = check(net, net.Einsum(tall, wide, weights, equation="ik,jl,kl->ji"))
    assert families(model) == ["matmul", "matmul"]
    assert sum(step.flops for step in model._plan.steps) < 3 * 50 * 60 * 4


def test_products_with_a_vector_take_lanes_along_the_depth():
    net = Net()
    x = net.input(2, 5, 70)
    outputs = net.Einsum(x, net.input(2, 70), equation="bnd,bd->bn"), net.Einsum(x, x, equation="bnd,bnd->nb")
    assert families(check(net, *outputs)) == ["reduce", "reduce"]
