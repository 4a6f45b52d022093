"""Reverse-mode differentiation of tensor expressions."""

from tilewright.te.autodiff.reverse import ScatterAdd, gradient, pull_back

__all__ = ["ScatterAdd", "gradient", "pull_back"]
