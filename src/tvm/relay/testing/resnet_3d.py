"""ResNet for videos."""

import functools

from tvm.relay.testing import layers, resnet

get_net = functools.partial(resnet.get_net, image_shape=(3, 16, 112, 112), layout="NCDHW")
get_workload = layers.workload(get_net)
