"""The classic operator library. Each operator is Tilewright's one definition of it, under its classic signature."""

from tvm._modules import alias, missing_attribute
from tvm.topi import image, math, nn, reduction, schedules, tag, testing, transform, utils
from tvm.topi.math import *
from tvm.topi.reduction import *
from tvm.topi.transform import *
from tvm.topi.utils import get_const_tuple as get_const_tuple

_COMPUTES = {name: value for module in (reduction, nn) for name, value in vars(module).items() if name[0] != "_"}
for _schedule, _devices in {
    schedules.generic: ["generic", "generic.nn"],
    schedules.for_cpu: ["x86", "arm_cpu"],
    schedules.for_gpu: ["cuda", "gpu", "rocm", "mali", "bifrost", "adreno", "intel_graphics"],
}.items():
    for _device in _devices:
        schedules.device_module(f"{__name__}.{_device}", _schedule, _COMPUTES)

alias(utils, f"{__name__}.util")
alias(math, f"{__name__}.broadcast")
__getattr__ = missing_attribute(__name__)
