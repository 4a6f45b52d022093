"""VGG and ResNet as MXNet symbols, under the names that classic front-end tests import."""

import mxnet as mx

_VGG = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
_RESNET = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3)}


def _conv(x, name, channels, size, stride=1, bias=False):
    window = {"kernel": (size, size), "stride": (stride, stride), "pad": (size // 2, size // 2)}
    return mx.sym.Convolution(x, name=name, num_filter=channels, no_bias=not bias, **window)


def _relu(x):
    return mx.sym.Activation(x, act_type="relu")


def _norm_relu(x, name):
    return _relu(mx.sym.BatchNorm(x, name=name, fix_gamma=False, eps=2e-5))


def _classifier(x, name, classes):
    return mx.sym.softmax(mx.sym.FullyConnected(x, name=name, num_hidden=classes), name="softmax")


def mx_vgg(num_layers, num_classes=1000):
    x = mx.sym.var("data")
    for stage, count in enumerate(_VGG[num_layers], start=1):
        for n in range(1, count + 1):
            x = _relu(_conv(x, f"conv{stage}_{n}", min(32 << stage, 512), 3, bias=True))
        x = mx.sym.Pooling(x, pool_type="max", kernel=(2, 2), stride=(2, 2))
    for name in ("fc6", "fc7"):
        x = mx.sym.Dropout(_relu(mx.sym.FullyConnected(mx.sym.flatten(x), name=name, num_hidden=4096)))
    return _classifier(x, "fc8", num_classes)


def mx_resnet(num_layers, num_classes=1000):
    x = mx.sym.BatchNorm(mx.sym.var("data"), name="bn_data", fix_gamma=True, eps=2e-5)
    x = _norm_relu(_conv(x, "conv0", 64, 7, 2), "bn0")
    x = mx.sym.Pooling(x, pool_type="max", kernel=(3, 3), stride=(2, 2), pad=(1, 1))
    for stage, count in enumerate(_RESNET[num_layers], start=1):
        for unit in range(1, count + 1):
            name, channels, stride = f"stage{stage}_unit{unit}", 32 << stage, 2 if unit == 1 and stage > 1 else 1
            active = _norm_relu(x, f"{name}_bn1")
            shortcut = _conv(active, f"{name}_sc", channels, 1, stride) if unit == 1 else x
            y = _norm_relu(_conv(active, f"{name}_conv1", channels, 3, stride), f"{name}_bn2")
            x = _conv(y, f"{name}_conv2", channels, 3) + shortcut
    x = mx.sym.Pooling(_norm_relu(x, "bn1"), pool_type="avg", global_pool=True, kernel=(7, 7))
    return _classifier(mx.sym.flatten(x), "fc1", num_classes)
