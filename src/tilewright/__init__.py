"""Tilewright compiles trained models to fast native code."""

from tilewright.errors import Error

__version__ = "0.1.0"
__all__ = ["Error"]
