"""The one private name that programs for 0.6 use."""

from tvm.testing.utils import device_test

_context_test = device_test
