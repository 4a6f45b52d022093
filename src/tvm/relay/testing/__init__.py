"""Helpers for tests of Relay, and TVM's networks with random weights."""

from tvm.relay.testing import (
    config,
    dcgan,
    densenet,
    dqn,
    inception_v3,
    init,
    layers,
    lstm,
    mlp,
    mobilenet,
    py_converter,
    resnet,
    resnet_3d,
    squeezenet,
    synthetic,
    temp_op_attr,
    vgg,
)
from tvm.relay.testing.config import ctx_list
from tvm.relay.testing.helpers import check_grad, count_ops, rand, run_infer_type, run_opt_pass
from tvm.relay.testing.init import create_workload
from tvm.relay.testing.py_converter import run_as_python, to_python
from tvm.relay.transform import gradient
from tvm.testing import enabled_targets
