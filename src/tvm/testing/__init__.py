"""Helpers for tests. Those that make marks and fixtures import pytest when they are used."""

from tvm._modules import missing_attribute
from tvm.testing.utils import *

__getattr__ = missing_attribute(__name__)
