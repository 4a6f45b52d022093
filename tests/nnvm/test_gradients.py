import numpy as np
import pytest

import nnvm
import nnvm.symbol as sym
import tvm
from nnvm.compiler import graph_util
from nnvm.testing.check_computation import check_function
from tvm.contrib import graph_runtime


def test_a_gradient_graph_is_saved_and_built():
    x, unused = sym.Variable("x"), sym.Variable("unused")
    hidden = sym.dropout(x)
    ys = [hidden * hidden + x, sym.block_grad(x) * x]
    graph = graph_util.get_gradient_graph(ys, [x, hidden, unused], [sym.Variable("head"), sym.ones_like(x)])
    graph, library, _ = nnvm.compiler.build(nnvm.graph.load_json(graph.json()), "llvm", {"x": (3,), "unused": (2,)})
    module = graph_runtime.create(graph, library, tvm.cpu())
    module.run(x=np.float32([1, 2, 3]), head=np.float32([1, 10, 100]))
    assert [module.get_output(n).asnumpy().tolist() for n in range(3)] == [[4, 52, 703], [2, 40, 600], [0, 0]]
    with pytest.raises(tvm.TVMError, match="one of grad_ys for each of the 2 ys"):
        nnvm.graph.gradients(ys, x, x)


def test_check_function_checks_gradients(monkeypatch):
    monkeypatch.setenv("NNVM_TEST_TARGETS", "llvm")
    x, y = sym.Variable("x"), sym.Variable("y")
    product, shape = sym.elemwise_mul(sym.exp(x), y), {"x": (2, 3)}
    check_function(
        product, backward=lambda head_grads, x, y: [head_grads * np.exp(x) * y, head_grads * np.exp(x)], shape=shape
    )
    with pytest.raises(AssertionError, match="Mismatched"):
        check_function(product, backward=lambda head_grads, x, y: {"y": head_grads * x}, shape=shape)
    np.random.seed(0)
    with pytest.raises(AssertionError, match="from the numerical one"):
        check_function(sym.block_grad(x), shape=shape)
