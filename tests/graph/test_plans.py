"""Fusion, layout and memory: what a Plan is made of, and the places where they are easy to get wrong."""

import numpy as np

from nets import Net, assert_close, check, run


def pointwise(net, x, channels_in, channels_out):
    return net.Conv(x, net.random(channels_out, channels_in, 1, 1) / channels_in**0.5, net.random(channels_out))


def temporaries(plan):
    return [storage.nbytes for storage in plan.storages if storage.kind == "temporary"]


def test_an_epilogue_is_in_its_step_under_the_users_names():
    net = Net()
    x = net.input(5, 8)
    y = net.Relu(net.Add(net.Gemm(x, net.random(8, 8), net.random(8), name="dense"), x, name="skip"), name="relu")
    plan = check(net, y)._plan
    assert [step.nodes for step in plan.steps] == [("dense", "skip", "relu")]
    assert temporaries(plan) == []


def test_layers_share_kernels_and_memory():
    net = Net()
    x = net.input(4, 16)
    for _ in range(12):
        x = net.Tanh(net.Gemm(x, net.random(16, 16) / 4, net.random(16)))
    plan = check(net, x)._plan
    assert (len(plan.steps), len(plan.kernels)) == (12, 1)
    assert temporaries(plan) == [4 * 16 * 4] * 2


def test_layers_that_differ_in_a_number_do_not_share():
    net = Net()
    x = net.input(3, 5)
    check(net, net.Softmax(net.Mul(x, 2.0)), net.Softmax(net.Mul(x, 3.0)))


def test_concatenation_is_in_place():
    net = Net()
    parts = [net.Relu(net.MatMul(net.input(5, 4), net.random(4, columns))) for columns in (3, 12)]
    plan = check(net, net.Softmax(net.Concat(*parts, axis=1)))._plan
    assert (len(plan.steps), temporaries(plan)) == (3, [5 * 15 * 4])


def test_a_dense_block_grows_in_place():
    net = Net()
    features = [pointwise(net, net.input(1, 3, 4, 5), 3, 4)]
    for count in range(1, 4):
        features.append(pointwise(net, net.Concat(*features, axis=1), 4 * count, 4))
    plan = check(net, net.GlobalMaxPool(net.Concat(*features, axis=1)))._plan
    assert (len(plan.steps), temporaries(plan)) == (5, [16 * 4 * 5 * 4])


def test_a_value_in_several_concatenations_and_an_output():
    net = Net()
    a, b = net.Softmax(net.input(2, 3)), net.Neg(net.input(2, 3))
    joined = net.Concat(a, b, a, axis=1)
    check(net, a, joined, net.Concat(b, a, axis=0), net.Concat(joined, joined, axis=0))


def test_concatenation_of_one_tensor_and_of_two_hundred():
    net = Net(dtype="int64")
    check(net, net.Concat(net.input(3), axis=0), net.Concat(*(net.input(2, 1) for _ in range(200)), axis=1))


def test_a_concatenation_as_indices():
    net = Net()
    indices = net.Concat(net.feed([[0], [-1]], "int64"), net.feed([[2], [1]], "int64"), axis=1)
    x = net.input(2, 3)
    check(net, net.GatherND(x, indices), net.ScatterND(x, indices, net.input(2)))


def test_a_strided_slice_of_channels():
    net = Net()
    model = check(net, net.Slice(pointwise(net, net.input(4, 3, 1, 1), 3, 9), [3], [6], [1], [3]))
    assert model.outputs[0].shape == (4, 1, 1, 1)


def test_constants_broadcast_against_channels_last():
    net = Net()
    y = pointwise(net, net.input(2, 3, 4, 4), 3, 4)
    check(net, net.Add(net.Mul(net.Sub(y, net.random(1)), net.random(4)), net.random(4, 1)))


def test_channel_shuffle():
    net = Net()
    y = net.Reshape(pointwise(net, net.input(2, 3, 3, 5), 3, 12), [2, 2, 6, 3, 5])
    y = net.Reshape(net.Transpose(y, perm=[0, 2, 1, 3, 4]), [2, 12, 3, 5])
    kept, changed = net.Split(y, axis=1, num_outputs=2, outputs=2)
    check(net, net.Flatten(net.Concat(kept, pointwise(net, changed, 6, 6), axis=1)))


def test_a_chain_of_thousands():
    net = Net(dtype="int32")
    x = net.feed([1, 2, 3])
    for _ in range(1500):
        x = net.Add(x, np.int32(1))
    assert_close(run(net, x), [[1501, 1502, 1503]])


def test_values_that_are_read_at_several_places_are_not_computed_for_each():
    """Written out, the 30th difference would take 2 ** 30 loads."""
    net = Net(dtype="int64")
    x = net.input(40)
    for _ in range(30):
        x = net.Sub(net.Slice(x, [1], [99]), net.Slice(x, [0], [-1]))
    check(net, x)
