"""Helpers for tests of Relay, and networks with random weights."""

from tvm._modules import missing_attribute as _missing_attribute
from tvm.relay.testing import (
    config,
    dcgan,
    densenet,
    init,
    layers,
    mlp,
    mobilenet,
    resnet,
    resnet_3d,
    squeezenet,
    synthetic,
    vgg,
)
from tvm.relay.testing.config import ctx_list
from tvm.relay.testing.helpers import check_grad, count_ops, rand, run_infer_type, run_opt_pass
from tvm.relay.testing.init import create_workload
from tvm.testing import enabled_targets

__getattr__ = _missing_attribute(__name__)
