"""Builds and runs tensor expressions through the classic API alone."""

import zlib

import numpy as np

import tvm
from tvm import te


def floats(*shape, low=-2.0, high=2.0, dtype="float32"):
    seed = zlib.crc32(repr((shape, low, high)).encode())
    return np.random.default_rng(seed).uniform(low, high, shape).astype(dtype)


def ints(*shape, low=-9, high=9, dtype="int32"):
    return np.floor(floats(*shape, low=low, high=high, dtype="float64")).astype(dtype)


def of_numpy(names):
    return {name: getattr(np, name) for name in names.split()}


def default_schedule(outputs):
    return te.create_schedule([output.op for output in outputs])


def run(define, *arrays, target="llvm", schedule=default_schedule):
    """The arrays that `define` makes of placeholders for `arrays`."""
    inputs = [te.placeholder(array.shape, str(array.dtype), f"x{n}") for n, array in enumerate(arrays)]
    with tvm.target.Target(target):
        result = define(*inputs)
        outputs = [result] if isinstance(result, te.Tensor) else list(result)
        function = tvm.build(schedule(outputs), [*inputs, *outputs])
    device = tvm.device(target)
    filled = [np.full([int(size) for size in y.shape], 99).astype(y.dtype) for y in outputs]
    arguments = [tvm.nd.array(array, device) for array in (*arrays, *filled)]
    function(*arguments)
    return [argument.numpy() for argument in arguments[len(arrays) :]]


def assert_same(actual, expected, name=""):
    expected = list(expected) if isinstance(expected, list | tuple) else [expected]
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, map(np.asarray, expected), strict=True):
        assert (got.shape, got.dtype.kind) == (wanted.shape, wanted.dtype.kind), name
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5, err_msg=name)
