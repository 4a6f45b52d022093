"""Pipelines, pictures of programs, and built models as PyTorch modules."""

import json

import numpy as np
import pytest

import tvm
from tvm import relay, te, topi
from tvm.contrib import pipeline_executor, pipeline_executor_build, relay_viz, tedd


@pytest.fixture
def pipeline():
    """(a, b) -> (a * a, (a + a) * w - b). The last module is named first."""
    x, y, w = (relay.var(name, shape=(2,)) for name in "xyw")
    first = tvm.IRModule.from_expr(relay.Tuple([x + x, x * x]))
    last = tvm.IRModule.from_expr(x * w - y)
    config = pipeline_executor_build.PipelineConfig()
    config[last]["output"][0].connect(config["output"]["1"])
    config["input"]["a"].connect(config[first]["input"]["x"])
    config["input"]["b"].connect(config[last]["input"]["y"])
    config[first]["output"][0].connect(config[last]["input"]["x"])
    config[first]["output"][1].connect(config["output"][0])
    config["param_group"]["weights"].connect(config[last]["param"])
    config[first].target = config[last].target = "llvm"
    return config, first, last


def test_a_pipeline_keeps_its_batches_apart_and_in_order(pipeline, tmp_path):
    factory = pipeline_executor_build.build(pipeline[0])
    module = pipeline_executor.PipelineModule.load_library(factory.export_library(tmp_path))
    assert (module.num_inputs, module.num_outputs, module.get_input_pipeline_map("b")) == (2, 2, ["1", "y"])
    assert module.get_output(synchronize=False) == []
    with pytest.raises(tvm.TVMError, match="no value was given for 'a', 'b'"):
        module.run()
    a = np.zeros(2, "float32")
    for batch in range(20):
        a[:] = batch, -1
        module.set_input("a", a)
        module.set_input("b", a * 3)
        if batch % 10 == 0:
            module.set_params("weights", {"w": np.full(2, batch + 1, "float32")})
        module.run()
    for batch in range(20):
        a[:] = batch, -1
        expected = [a * a, 2 * a * (batch // 10 * 10 + 1) - 3 * a]
        np.testing.assert_array_equal([each.numpy() for each in module.get_output()], expected)
    with pytest.raises(tvm.TVMError, match="no batch is under way"):
        module.get_output()


def test_a_pipeline_refuses_what_cannot_run(pipeline, tmp_path):
    config, first, last = pipeline
    wide = tvm.IRModule.from_expr(relay.negative(relay.var("x", shape=(3,))))
    with pytest.raises(tvm.TVMError, match=r"Tensor\[\(2\).*Tensor\[\(3\)"):
        config[first]["output"][0].connect(config[wide]["input"]["x"])
    with pytest.raises(tvm.TVMError, match="cycle"):
        config[last]["output"][0].connect(config[last]["input"]["w"])
    with pytest.raises(tvm.TVMError, match="fed by"):
        config["input"]["c"].connect(config[first]["input"]["x"])
    (tmp_path / "config").write_text("[]")
    with pytest.raises(tvm.TVMError, match="is no pipeline"):
        pipeline_executor.PipelineModule.load_library(tmp_path / "config")


def test_a_drawing_of_relay_grows_only_as_the_network_does(capsys):
    y = relay.var("x", shape=(2,)) * relay.var("w", shape=(2,))
    relay_viz.RelayVisualizer(tvm.IRModule.from_expr(y + y), {"w": None}).render()
    assert [line.rstrip() for line in capsys.readouterr().out.splitlines()] == [
        "@main(x, w)",
        "`--Call",
        "   |--add",
        "   |--Call",
        "   |  |--multiply",
        "   |  |--Var(Input) name_hint: x, shape: (2,), dtype: float32",
        "   |  `--Var(Param) name_hint: w, shape: (2,), dtype: float32",
        "   `--Call (as above)",
    ]
    for _ in range(2000):
        y += y
    relay_viz.RelayVisualizer(tvm.IRModule.from_expr(y)).render()
    assert len(capsys.readouterr().out) < 2_000_000


def test_pictures_of_a_schedule(tmp_path):
    a = te.placeholder((8,), name='a "quoted" name')
    b = te.compute((8,), lambda i: a[i] + 1, "b")
    s = te.create_schedule(b.op)
    outer, inner = s[b].split(b.op.axis[0], 4)
    s[b].vectorize(inner)
    s[s.cache_read(a, "local", [b])].compute_at(s[b], outer)
    tree = tedd.viz_schedule_tree(s, output_dot_string=True)
    assert "i.inner in range(0, 4) vectorized" in tree and '[label="i.outer"]' in tree and r"a \"quoted\"" in tree
    assert tedd.viz_dataflow_graph(s, output_dot_string=True).count("->") == 5
    tedd.viz_itervar_relationship_graph(s, dot_file_path=tmp_path / "loops.dot")
    assert (tmp_path / "loops.dot").read_text().count("->") == 3
    stages = json.loads(tedd.dump_json(s, True))["stages"]
    assert stages[1]["attaching_to"] == stages[2]["relations"][0]["outer"] == [2, 1]


@pytest.mark.parametrize("lanes", [1, 16])
def test_topis_dot_products(lanes):
    x, w, k = te.placeholder((8,), "uint8"), te.placeholder((32, 8), "int8"), te.reduce_axis((0, 8))
    y = te.compute((32,), lambda i: te.sum(x[k].astype("int32") * w[i, k].astype("int32"), k))
    s = te.create_schedule(y.op)
    (outer, inner), (step, within) = s[y].split(y.op.axis[0], lanes), s[y].split(k, 4)
    s[y].reorder(outer, step, inner, within)
    dot = topi.cuda.dp4a(dtypes=("uint8", "int8")) if lanes == 1 else topi.x86.dot_16x1x16_uint8_int8_int32()
    s[y].tensorize(inner, dot)
    data, weights = np.arange(248, 256, dtype="uint8"), np.arange(-128, 128, dtype="int8").reshape(32, 8)
    result = tvm.nd.empty((32,), "int32")
    tvm.build(s, [x, w, y])(tvm.nd.array(data), tvm.nd.array(weights), result)
    np.testing.assert_array_equal(result.numpy(), weights.astype("int32") @ data)


@pytest.mark.slow
def test_a_built_model_as_a_pytorch_module(tmp_path):
    import torch

    from tvm.contrib import torch as classic_torch

    layer, x = torch.nn.Linear(3, 2).eval(), torch.randn(3, 4).T
    option = {"input_infos": [("x", (4, 3))], "target": "llvm", "export_dir": tmp_path, "tuning_n_trials": 0}
    module = classic_torch.TraceTvmModule(classic_torch.compile(torch.jit.trace(layer, x), option))
    torch.testing.assert_close([module(x), module(-x)], [layer(x), layer(-x)])
    with pytest.raises(tvm.TVMError, match="built for inputs of the shapes"):
        module(x[:2])


@pytest.mark.slow
def test_a_convolution_with_transformed_weights():
    """TVM builds it only for GPUs or under its auto-scheduler, so the plain convolution is the reference."""
    rng, nn = np.random.default_rng(0), relay.nn
    x, kernel = (relay.const(rng.standard_normal(shape, "float32")) for shape in ((1, 2, 5, 6), (3, 2, 3, 3)))
    weight = relay.transpose(nn.contrib_conv2d_winograd_weight_transform(kernel, 4), (0, 1, 3, 2))
    both = nn.contrib_conv2d_winograd_without_weight_transform(x, weight, 4, padding=1), nn.conv2d(x, kernel, padding=1)
    folded = relay.frontend.common.fold_constant(relay.Tuple(both))
    np.testing.assert_allclose(*(each.data.numpy() for each in folded.fields), atol=1e-4)
