import numpy as np
import pytest

import nnvm
import nnvm.symbol as sym
import tvm
from nnvm.compiler import build, build_config, graph_util
from nnvm.testing.check_computation import check_function
from tvm.contrib import graph_runtime

X = np.float32([[1, 2, 3], [4, 5, 6]])


def layers():
    x = sym.conv2d(data=sym.Variable("data"), channels=4, kernel_size=(3, 3), name="conv")
    return sym.dense(sym.flatten(sym.relu(sym.batch_norm(x, name="norm"))), units=5, use_bias=False, name="fc")


def result(built, **inputs):
    graph, library, params = built
    module = graph_runtime.create(graph, library, tvm.cpu())
    module.load_params(nnvm.compiler.save_param_dict(params))
    module.run(**inputs)
    return module.get_output(0).asnumpy()


def test_shapes_travel_both_ways_through_elementwise_operators():
    x, y = sym.Variable("x"), sym.Variable("y")
    for net in (sym.elemwise_add(x, sym.sqrt(y * 4)), sym.elemwise_add(sym.sqrt(y * 4), x)):
        built = build(net, "llvm", shape={"x": X.shape}, params={})
        module = graph_runtime.create(*built[:2], tvm.cpu())
        module.run(x=X, y=X * X)
        np.testing.assert_array_equal(module.get_output(0).asnumpy(), X * 3)
    with pytest.raises(tvm.TVMError, match="the shape of 'y' is not known"):
        build(sym.elemwise_add(x, sym.flatten(y)), "llvm", shape={"x": X.shape})


def test_missing_weights_become_variables_with_inferred_shapes():
    statistics = ["norm_gamma", "norm_beta", "norm_moving_mean", "norm_moving_var"]
    net = layers()
    assert net.list_input_names() == ["data", "conv_weight", "conv_bias", *statistics, "fc_weight"]
    assert (net.list_input_names("aux_state"), net.list_output_names()) == (statistics[2:], ["fc_output"])
    inputs, outputs = graph_util.infer_shape(nnvm.graph.create(net), data=(2, 3, 5, 6))
    assert (inputs, outputs) == ([[2, 3, 5, 6], [4, 3, 3, 3], *[[4]] * 5, [5, 48]], [[2, 5]])
    assert net.get_internals()["conv_output"].attr("kernel_size") == "(3, 3)"


def test_a_graph_survives_json():
    parts = sym.split(sym.Variable("x", shape=(2, 4), dtype="int32"), indices_or_sections=2, name="halves")
    graph = nnvm.graph.create(sym.Group([parts[1], parts[0] + 1]))
    loaded = nnvm.graph.load_json(graph.json())
    assert loaded.symbol.debug_str() == graph.symbol().debug_str()
    assert (loaded.index.num_nodes, loaded.index.input_names, loaded.index.entry_id("halves", 1)) == (3, ["x"], 2)
    assert loaded.symbol.list_output_names()[0] == "halves_output1"
    built = build(loaded)[0]
    assert (graph_util.infer_shape(built), built.json_attr("dltype")[0]) == (([[2, 4]], [[2, 2], [2, 2]]), "int32")


def test_what_depends_on_parameters_alone_is_computed_once():
    w, b, x = map(sym.Variable, "wbx")
    y, params = x * sym.exp(w + 1, name="scale") + b, {"w": X[0], "b": X[1], "unused": X}
    built = build(y, "llvm", {"x": X.shape}, params=params)
    assert set(built[2]) == {"scale_output", "b"}
    assert built[0].index.num_nodes == 4
    with build_config(opt_level=0):
        plain = build(y, "llvm", {"x": X.shape}, params=params)
    assert set(plain[2]) == {"w", "b"}
    for each in (built, plain):
        np.testing.assert_allclose(result(each, x=X), X * np.exp(X[0] + 1) + X[1], rtol=1e-6)


def test_a_variable_may_bring_its_own_value():
    built = build(sym.Variable("x", shape=X.shape) - sym.Variable("offset", init=X[1]))
    np.testing.assert_array_equal(result(built, x=X), X - X[1])
    assert build(sym.exp(sym.Variable("x", shape=(1,))))[2] is None


def test_a_workload_has_weights_for_all_but_the_data():
    net, params = nnvm.testing.utils.create_workload(layers(), 2, image_shape=(3, 5, 6))
    assert list(params) == net.list_input_names()[1:]
    assert params["conv_weight"].asnumpy().std() > 0
    np.testing.assert_array_equal(params["norm_moving_var"].asnumpy(), np.ones(4))


def test_check_function_tells_right_from_wrong(monkeypatch):
    monkeypatch.setenv("NNVM_TEST_TARGETS", "llvm")
    x, y = sym.Variable("x"), sym.Variable("y")
    options = {"shape": {x: (2, 3)}, "in_range": {"x": (1, 2)}}
    check_function(sym.elemwise_add(sym.log(x), y), lambda x, y: np.log(x) + y, **options)
    with pytest.raises(AssertionError):
        check_function(sym.elemwise_add(sym.log(x), y), lambda x, y: np.log(x) - y, **options)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda x: build(sym.elemwise_add(x, sym.ones(shape=(3,)), name="y")),
            r"elemwise_add\(float32\(2, 3\), float32\(3,\)\) at 'y'",
        ),
        (lambda x: build(x + sym.Variable("y")), "the shape of 'y' is not known"),
        (lambda x: sym.dense(x, unit=3, name="fc"), "dense 'fc': it has no attribute 'unit'"),
        (lambda x: sym.dense(x, name="fc"), "it needs the attribute 'units'"),
        (lambda x: sym.exp(x, x), "takes one symbol for each of: data"),
        (lambda x: sym.reshape(x, (6,)), "each attribute have a keyword"),
        (lambda x: build(x, shape={"x": (2, 3)}, params={"x": X[0]}), r"parameter 'x' has the shape \(3,\)"),
        (lambda x: build(build(-x)[0]), "has been built already"),
        (lambda x: build(layers(), layout={"data": "NHWC"}), "are not converted"),
        (lambda x: graph_runtime.create(nnvm.graph.create(-x), build(-x)[1], tvm.cpu()), "has not been built"),
        (lambda x: nnvm.graph.load_json('{"nodes": ['), "cut short"),
        (lambda x: nnvm.frontend, "nnvm.frontend is not in"),
    ],
)
def test_a_mistake_is_explained(mistake, message):
    with pytest.raises(tvm.TVMError, match=message):
        mistake(sym.Variable("x", shape=X.shape))


def test_an_unknown_option_is_a_value_error():
    with pytest.raises(ValueError, match="not level"):
        build_config(level=3)
