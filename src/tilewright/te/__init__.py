"""Tensor expressions: the language in which operators are defined."""

from tilewright.te.reduction import max, min, reduce_axis, sum
from tilewright.te.tensor import Tensor, compute, placeholder

__all__ = ["Tensor", "compute", "max", "min", "placeholder", "reduce_axis", "sum"]
