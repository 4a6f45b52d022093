"""A model as a stage of Ray Data."""

import numpy as np
import onnx
import pytest

import tilewright as tw
from nets import Net

SCRIPT = """
import sys, numpy as np, ray, tilewright as tw
from ray.cluster_utils import Cluster

small = {"object_store_memory": 200 << 20, "num_cpus": 1}
cluster = Cluster(initialize_head=True, head_node_args={"include_dashboard": False, **small})
doomed = [cluster.add_node(**small)]
ray.init(cluster.address)
model, ids = tw.compile("embedder.onnx", threads=1), np.load("ids.npy")

def without_compiling(batch):
    assert "tilewright.compiler" not in sys.modules
    return batch

try:
    rows = ray.data.range(len(ids), override_num_blocks=20).map_batches(lambda rows: {**rows, "ids": ids[rows["id"]]})
    found = np.full((len(ids), 16), np.nan, "float32")
    for batch in rows.map_batches(model, batch_size=125).map_batches(without_compiling).iter_batches(batch_size=None):
        found[batch["id"]] = batch[model.outputs[0].name]
        if doomed:
            cluster.remove_node(doomed.pop(), allow_graceful=False)
finally:
    ray.shutdown()
    cluster.shutdown()
np.save("found.npy", found)
"""


def embedder():
    net = Net()
    words = net.Gather(net.random(500, 32), net.input("batch", 12, dtype="int64", name="ids"))
    return net.model(net.ReduceMax(net.Tanh(net.MatMul(words, net.random(32, 16))), [1], keepdims=0))


def test_a_dictionary_of_columns_gains_the_outputs():
    model, ids = tw.compile(embedder()), np.arange(24).reshape(2, 12)
    result = model({"text": ["a", "b"], "ids": ids})
    assert list(result) == ["text", "ids", model.outputs[0].name]
    np.testing.assert_array_equal(result[model.outputs[0].name], model(ids))
    with pytest.raises(tw.Error, match="'ids'"):
        model({"text": ["a", "b"]})


def test_a_column_replaces_an_inputs_default():
    text = '<ir_version: 10, opset_import: ["" : 21]> g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 1}>'
    model, x = tw.compile(onnx.parser.parse_model(text + "{ y = Mul(x, w) }")), np.float32([2, 3])
    assert model({"x": x, "w": x, "text": ["a", "b"]})["y"].tolist() == [4, 9]
    assert model({"x": x})["y"].tolist() == [2, 3]


@pytest.mark.slow
def test_two_nodes_give_the_results_of_one_process_although_one_is_killed(tmp_path, run_with_ray):
    onnx.save(model := embedder(), tmp_path / "embedder.onnx")
    np.save(tmp_path / "ids.npy", ids := np.random.default_rng(0).integers(500, size=(10_000, 12)))
    run_with_ray(SCRIPT)
    np.testing.assert_array_equal(np.load(tmp_path / "found.npy"), tw.compile(model, threads=1)(ids))
