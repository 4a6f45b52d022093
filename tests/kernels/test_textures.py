"""Activations and weights in images, for -device=adreno."""

import pytest

import tilewright as tw
from nets import Net, assert_close, check
from tilewright.runtime.plan import Image
from tilewright.runtime.textures import best_scope, image_of

SAME = [1, 1, 1, 1]


@pytest.fixture
def adreno(require_gpu):
    return require_gpu("opencl") + " -device=adreno"


def tensors(model):
    return {port.name: port for step in model._plan.steps for port in step.reads + step.writes}.values()


def conv(net, x, *shape, **attributes):
    return net.Conv(x, net.random(*shape) / 4, **attributes)


@pytest.mark.parametrize(
    ("shape", "limit", "scope", "sides"),
    [
        ((2, 3, 5, 32, 4), 100, "global.texture", (30, 32)),
        ((2, 3, 2, 3, 4), 100, "global.texture-nhwc", (6, 6)),
        ((32, 3, 5, 2, 4), 100, "global.texture-weight", (32, 30)),
        ((7, 1, 1, 7, 4), 100, "global.texture-weight", (7, 7)),
        ((1, 7, 1, 7, 4), 100, "global.texture-nhwc", (7, 7)),
        ((2, 3, 5, 32, 4), 32, "global", None),
    ],
)
def test_the_squarest_scope_that_fits(shape, limit, scope, sides):
    assert best_scope(shape, limit) == scope
    assert not sides or image_of(scope, "float32", shape) == Image("float32", *sides)


def test_a_network_on_textures(adreno, tmp_path):
    net = Net()
    x = net.Relu(conv(net, net.input(1, 3, 10, 9), 8, 3, 3, 3, pads=SAME))
    x = net.MaxPool(conv(net, x, 8, 1, 3, 3, group=8, pads=SAME), kernel_shape=[2, 2], strides=[2, 2])
    joined = net.Concat(conv(net, x, 12, 8, 1, 1), conv(net, x, 4, 8, 1, 1), axis=1)
    y = net.Softmax(joined, axis=2)
    model = check(net, y, target=adreno)
    in_buffers = [port.name for port in tensors(model) if port.scope == "global"]
    assert in_buffers == ["x0", y]
    model.save(tmp_path / "net.tw")
    feeds = net.feeds()
    assert_close(tw.load(tmp_path / "net.tw").run(feeds), model.run(feeds))


def test_float16_textures(adreno):
    net = Net(dtype="float16")
    x = conv(net, net.input(1, 8, 3, 4), 8, 1, 1, 2, group=8)
    model = check(net, net.MaxPool(x, kernel_shape=[1, 2]), target=adreno)
    assert [storage.image.dtype for storage in model._plan.storages if storage.image] == ["float16"] * 2


def test_images_are_reused_by_tensors_of_other_sizes(adreno):
    net = Net()
    x = net.input(1, 8, 9, 9)
    for _ in range(5):
        x = net.AveragePool(net.Abs(x), kernel_shape=[2, 2])
    model = check(net, x, target=adreno)
    textures = [port for port in tensors(model) if port.scope != "global"]
    assert len({port.storage for port in textures}) < len(textures)


def test_what_does_not_fit_an_image_stays_in_a_buffer(adreno):
    net = Net()
    large = conv(net, net.input(1, 4, 20, 20), 4, 4, 1, 1)
    odd = conv(net, large, 6, 4, 1, 1, strides=[4, 4])
    model = check(net, conv(net, conv(net, odd, 8, 6, 1, 1), 3, 8, 1, 1), target=f"{adreno} -texture_spatial_limit=20")
    scopes = [step.writes[0].scope for step in model._plan.steps]
    assert scopes == ["global", "global", "global.texture-nhwc", "global"]
