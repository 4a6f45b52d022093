"""What the checks against real frameworks share."""

import os

import numpy as np

import tvm
from tvm import relay
from tvm.contrib import graph_executor

TARGETS = os.environ.get("RELAY_TEST_TARGETS", "llvm").split(",")


def random_weight(name, shape, rng):
    """Values that keep a signal alive through a deep network, with no batch norm the identity."""
    if len(shape) > 1:
        return rng.standard_normal(shape, "float32") * np.float32(np.sqrt(1.5 / np.prod(shape[1:])))
    positive = name.endswith(("gamma", "var", "weight"))
    return (rng.uniform(0.8, 1.2, shape) if positive else rng.uniform(-0.1, 0.1, shape)).astype("float32")


def images(size):
    """Two that differ in their means as well as their pixels."""
    rng = np.random.default_rng(1)
    return [
        (rng.standard_normal((1, 3, size, size)) + rng.standard_normal((1, 3, 1, 1))).astype("float32") for _ in "ab"
    ]


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_agrees(run, reference, inputs):
    """The error must be small, and tiny beside the difference that the inputs make."""
    expected = [reference(x) for x in inputs]
    errors = [distance(run(x), wanted) for x, wanted in zip(inputs, expected, strict=True)]
    print(f"error {max(errors):.1e}; the outputs differ by {distance(*expected):.1e}")
    assert max(errors) < min(1e-5, distance(*expected) / 1000)


def built(mod, params, target):
    with tvm.transform.PassContext(opt_level=3):
        module = graph_executor.GraphModule(relay.build(mod, target, params=params)["default"](tvm.device(target)))

    def run(x):
        module.set_input(mod["main"].params[0].name_hint, x)
        module.run()
        return module.get_output(0).numpy()

    return run
