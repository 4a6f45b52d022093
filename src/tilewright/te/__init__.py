"""The kernel language: tensor expressions say what to compute, and schedules say how."""

from tilewright.ir.expr import all_of, any_of, cast, const, if_then_else, maximum, minimum
from tilewright.ir.intrinsics import absolute, ceil, cos, erf, exp, floor, log, power, sigmoid, sin, sqrt, tanh
from tilewright.te.auto import auto_schedule
from tilewright.te.autodiff import gradient
from tilewright.te.external import call_packed, decl_buffer, extern
from tilewright.te.intrinsic import decl_tensor_intrin
from tilewright.te.recurrence import scan
from tilewright.te.reduction import comm_reducer, max, min, reduce_axis, sum
from tilewright.te.schedule import Schedule, create_schedule
from tilewright.te.stage import ScheduleError, Stage, thread_axis
from tilewright.te.tensor import Tensor, compute, placeholder, size_var, var

__all__ = [
    "Schedule",
    "ScheduleError",
    "Stage",
    "Tensor",
    "absolute",
    "all_of",
    "any_of",
    "auto_schedule",
    "call_packed",
    "cast",
    "ceil",
    "comm_reducer",
    "compute",
    "const",
    "cos",
    "create_schedule",
    "decl_buffer",
    "decl_tensor_intrin",
    "erf",
    "exp",
    "extern",
    "floor",
    "gradient",
    "if_then_else",
    "log",
    "max",
    "maximum",
    "min",
    "minimum",
    "placeholder",
    "power",
    "reduce_axis",
    "scan",
    "sigmoid",
    "sin",
    "size_var",
    "sqrt",
    "sum",
    "tanh",
    "thread_axis",
    "var",
]
