"""Builds symbols for the graph executor."""

from nnvm.compiler import build_module, graph_util
from nnvm.compiler.build_module import BuildConfig, build, build_config
from tvm._modules import alias, missing_attribute
from tvm.runtime import params as _params
from tvm.runtime.params import load_param_dict, save_param_dict

alias(_params, f"{__name__}.param_dict")
__getattr__ = missing_attribute(__name__)
