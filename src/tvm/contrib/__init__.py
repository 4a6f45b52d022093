"""Tools around the compiler, and vendors' libraries."""

from tvm._modules import alias, missing_attribute
from tvm.contrib import utils

alias(utils, f"{__name__}.util")
__getattr__ = missing_attribute(__name__)
