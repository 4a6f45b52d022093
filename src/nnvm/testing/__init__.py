"""Helpers for tests of NNVM programs."""

from nnvm.testing import check_computation, config, utils
from nnvm.testing.config import ctx_list
from nnvm.testing.utils import create_workload
from tvm._modules import alias, missing_attribute
from tvm.relay.testing import init

alias(init, f"{__name__}.init")
__getattr__ = missing_attribute(__name__)
