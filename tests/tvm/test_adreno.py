"""Relay models on textures, as programs for Adreno build them."""

import json

import numpy as np
import pytest

import tvm
from tvm import relay
from tvm.contrib import graph_executor
from tvm.contrib.debugger import debug_executor

WEIGHTS = {"a": (16, 4, 1, 1), "b": (64, 16, 1, 1), "c": (4, 64, 1, 1), "d": (6, 4, 1, 1), "e": (4, 6, 1, 1)}
SCOPES = ["global.texture-nhwc", "global.texture", "global.texture-weight", "global", "global"]


@pytest.fixture
def device(require_gpu):
    return tvm.device(require_gpu("opencl"))


def network(dtype):
    """The module, its weights, an input, and each layer's result by NumPy."""
    random = np.random.default_rng(0)
    params = {name: (random.standard_normal(shape) / shape[1] ** 0.5).astype(dtype) for name, shape in WEIGHTS.items()}
    image = random.standard_normal((4, 4, 2, 2)).astype(dtype)
    x, results = relay.var("data", shape=image.shape, dtype=dtype), [image.astype("float64")]
    for name, shape in WEIGHTS.items():
        x = relay.nn.conv2d(x, relay.var(name, shape=shape, dtype=dtype))
        results.append(np.einsum("nchw,ocij->nohw", results[-1], params[name]))
    return tvm.IRModule.from_expr(x), params, image, results[1:]


@pytest.mark.parametrize(("dtype", "tolerance", "bound"), [("float32", 1e-5, True), ("float16", 1e-2, False)])
def test_scopes_are_reported_and_the_graph_runs(device, dtype, tolerance, bound):
    module, weights, image, results = network(dtype)
    with tvm.transform.PassContext(opt_level=3):
        graph, library, params = relay.build(module, "opencl -device=adreno", params=weights if bound else None)
    nodes, scopes = json.loads(graph)["nodes"], json.loads(graph)["attrs"]["storage_scope"][1]
    assert [scope for node, scope in zip(nodes, scopes, strict=True) if node["op"] == "tvm_op"] == SCOPES
    packed = [scope for node, scope in zip(nodes, scopes, strict=True) if node["name"] in params]
    assert len(packed) == len(WEIGHTS) * bound and "global" not in packed
    executor = debug_executor.create(graph, library, device)
    executor.set_input(data=image, **(params if bound else weights))
    graph_executor.GraphModule.run(executor)
    np.testing.assert_allclose(executor.get_output(0).numpy(), results[-1], atol=tolerance)
    first = next(node["name"] for node in nodes if node["op"] == "tvm_op")
    pixels = executor.debug_get_output(first).numpy()
    np.testing.assert_allclose(pixels.reshape(4, 2, 2, 16), results[0].transpose(0, 2, 3, 1), atol=tolerance)


def test_scopes_that_the_kernels_were_not_built_for_are_refused(device):
    module, weights, _, _ = network("float32")
    graph, library, _ = relay.build(module, "opencl -device=adreno", params=weights)
    document = json.loads(graph)
    del document["attrs"]["storage_scope"]
    with pytest.raises(tvm.TVMError, match="must be in the scope global"):
        graph_executor.create(json.dumps(document), library, device)
