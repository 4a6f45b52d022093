"""Winograd's F(4, 3) needs a quarter of a direct convolution's products, but four times its weights."""

from tilewright.kernels.cpu.winograd.choice import Choice, applies, candidates
from tilewright.kernels.cpu.winograd.folding import folded
from tilewright.kernels.cpu.winograd.kernel import build

__all__ = ["Choice", "applies", "build", "candidates", "folded"]
