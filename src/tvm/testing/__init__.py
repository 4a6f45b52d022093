"""Helpers for tests. Those that make marks and fixtures import pytest when they are used."""

from tvm.testing.utils import *
