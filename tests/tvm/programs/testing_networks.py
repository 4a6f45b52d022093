"""The networks of relay.testing: their parameters' names and shapes, in order, and how many operators they have."""

import zlib

from tvm.relay import testing

networks = {
    "mlp": testing.mlp.get_net(2),
    "dqn": testing.dqn.get_net(1, image_shape=(84, 84, 4), layout="NHWC"),
    "dcgan": testing.dcgan.get_net(1, layout="NHWC"),
    "lstm": testing.lstm.get_net(2, 4),
    "inception_v3": testing.inception_v3.get_net(1, 10, (3, 299, 299), "float32"),
    "mobilenet": testing.mobilenet.mobile_net(10, (1, 64, 64, 3), alpha=0.5, is_shallow=True, layout="NHWC"),
    "resnet": testing.resnet.resnet([1, 2], 2, [8, 16, 32], 10, (1, 3, 40, 40)),
    "resnet_3d": testing.resnet_3d.get_net(1, 10, 8, (3, 4, 28, 28)),
    "squeezenet": testing.squeezenet.get_net(1, (3, 64, 64), 10, "1.1", "float32"),
    "synthetic": testing.synthetic.get_net(),
    "vgg": testing.vgg.get_net(1, (3, 32, 32), 10, "float32", 11, True),
}
for name, network in networks.items():
    typed = testing.run_infer_type(network)
    params = [(param.name_hint, param.checked_type.concrete_shape) for param in typed.params]
    print(name, len(params), params[-1], zlib.crc32(repr(params).encode()))
    if name != "lstm":  # TVM can't count in a program that calls a function
        counts = testing.count_ops(typed)
        print([counts[op] for op in ("nn.conv2d", "nn.dense", "nn.batch_norm", "nn.relu", "nn.max_pool2d")])
