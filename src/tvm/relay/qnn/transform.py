"""Quantized operators are compiled as they are, so these passes only check types."""

from tvm.relay.transform import CanonicalizeOps, Legalize

__all__ = ["CanonicalizeOps", "Legalize"]
