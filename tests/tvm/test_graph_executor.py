import functools
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tvm
from nets import Net, assert_close, in_float64
from random_graphs import Case, random_case
from tilewright.frontends.onnx import import_onnx
from tvm import relay
from tvm._graph.build import build_graph
from tvm.contrib import graph_executor
from tvm.contrib.cuda_graph import cuda_graph_executor
from tvm.contrib.debugger import debug_executor
from tvm.runtime import save_param_dict

CPU = tvm.cpu()


class Network:
    """A convolution, a depthwise one with a batch norm, their concatenation, and a dense layer."""

    def __init__(self, target="llvm", weights_are_inputs=False, **options):
        net = self.net = Net()

        def weight(name, *shape):
            return net.input(*shape, name=name) if weights_are_inputs else net.random(*shape)

        x = net.input(1, 8, 6, 7, name="x")
        a = net.Relu(net.Conv(x, weight("w", 16, 8, 3, 3), weight("b", 16), pads=[1] * 4), name="a")
        statistics = [weight(name, 16) for name in ("gamma", "beta", "mean")] + [net.Abs(weight("variance", 16))]
        b = net.BatchNormalization(net.Conv(a, weight("d", 16, 1, 3, 3), group=16, pads=[1] * 4), *statistics)
        pooled = net.GlobalAveragePool(net.Concat(a, b, axis=1), name="pooled")
        y = net.Gemm(net.Flatten(pooled), weight("fc", 5, 32), transB=1, name="y")
        self.model, self.feeds = net.model(y, pooled), net.feeds()
        self.factory = build_graph(import_onnx(self.model, None), target, **options)

    def module(self, *devices):
        return graph_executor.GraphModule(self.factory["default"](*devices or [CPU]))

    def check(self, module, **changed):
        outputs = [module.get_output(n).numpy() for n in range(module.get_num_outputs())]
        assert_close(outputs, in_float64(self.model, self.feeds | changed))

    @property
    def nodes(self):
        return json.loads(self.factory.get_graph_json())["nodes"]


network = functools.cache(Network)


@pytest.fixture
def bound():
    return network()


@pytest.fixture
def unbound():
    return network(weights_are_inputs=True)


def test_the_factory_unpacks_as_the_triple(bound):
    graph, library, params = bound.factory
    assert list(params) == [f"p{n}" for n in range(len(params))]
    module = graph_executor.create(graph, library, CPU)
    module.set_input(0, bound.feeds["x"].astype("float64"))
    module.set_input(unknown=np.ones(3), **params)
    module.run()
    bound.check(module)
    assert (module.get_num_inputs(), module.get_input_index("x"), module.get_input_index("z")) == (
        1 + len(params),
        0,
        -1,
    )
    assert [table["x"] for table in module.get_input_info()] == [(1, 8, 6, 7), "float32"]
    out = tvm.nd.empty((1, 5))
    assert module.get_output(0, out) is out
    np.testing.assert_array_equal(out.numpy(), module.get_output(0).numpy())


@pytest.mark.parametrize("weights_are_inputs", [False, True])
def test_each_node_can_be_called_alone_as_a_classic_runtime_would(weights_are_inputs):
    built = network(weights_are_inputs=True) if weights_are_inputs else network()
    graph, library, params = built.factory
    graph = json.loads(graph)
    storages = {number: tvm.nd.empty((1 << 16,), "uint8") for number in graph["attrs"]["storage_id"][1]}
    tables = (graph["attrs"][key][1] for key in ("storage_id", "shape", "dltype"))
    entries = [storages[number]._create_view(shape, dtype) for number, shape, dtype in zip(*tables, strict=True)]
    starts = graph["node_row_ptr"]
    for number, node in enumerate(graph["nodes"]):
        outputs = entries[starts[number] : starts[number + 1]]
        if node["op"] == "null":
            outputs[0].copyfrom({**built.feeds, **params}[node["name"]])
        else:
            library[node["attrs"]["func_name"]](*(entries[starts[n] + k] for n, k, _ in node["inputs"]), *outputs)
    assert_close([entries[starts[n] + k].numpy() for n, k, _ in graph["heads"]], in_float64(built.model, built.feeds))


def test_weights_that_are_inputs_get_the_kernels_of_constants(bound, unbound):
    families = [[node["attrs"]["family"] for node in each.nodes if node["op"] != "null"] for each in (bound, unbound)]
    assert families[0] == families[1]
    assert unbound.factory.get_params() == {}


def test_weights_are_packed_again_only_when_they_change(unbound, monkeypatch):
    module, packed = unbound.module(), []
    executor = module.module
    instance = executor._instance
    monkeypatch.setattr(executor, "_instance", lambda steps: packed.append(steps != executor._steps) or instance(steps))

    def packs(**inputs):
        packed.clear()
        module.run(**inputs)
        unbound.check(module, **changed)
        return sum(packed)

    changed = {}
    assert packs(**unbound.feeds) == 3
    assert packs(x=unbound.feeds["x"]) == 0
    changed["gamma"] = -unbound.feeds["gamma"]
    assert packs(gamma=changed["gamma"]) == 1

    borrowed = module.get_input("fc")._create_view((5, 32))
    for factor in (2, 3):
        changed["fc"] = borrowed.copyfrom(unbound.feeds["fc"] * factor).numpy()
        assert packs() == 1
    del borrowed
    assert [packs(), packs()] == [1, 0]


def test_a_missing_input_or_weight_is_named(bound, unbound):
    module = unbound.module()
    with pytest.raises(tvm.TVMError, match="no outputs yet"):
        module.get_output(0)
    assert module.get_input("fc").shape == (5, 32)  # to look is not to set
    with pytest.raises(tvm.TVMError, match="no value was given for 'x', 'fc'"):
        module.run(**{name: value for name, value in unbound.feeds.items() if name not in ("x", "fc")})
    module.get_input("fc").copyfrom(np.zeros((5, 32)))
    module.run(x=unbound.feeds["x"])
    unbound.check(module, fc=np.zeros((5, 32), "float32"))
    with pytest.raises(tvm.TVMError, match="no value was given for 'p0', 'p1'"):
        graph_executor.create(bound.factory.graph_json, bound.factory.lib, CPU).run(**bound.feeds)


def test_timing_fills_unset_inputs_but_does_not_set_them(unbound):
    module = unbound.module()
    assert len(module.benchmark(CPU, repeat=3, number=2).results) == 3
    assert module.benchmark(CPU, end_to_end=True, x=unbound.feeds["x"]).mean > 0
    assert module.module.time_evaluator("run", CPU, number=1)().mean > 0
    with pytest.raises(tvm.TVMError, match="no outputs yet"):
        module.get_output(0)
    with pytest.raises(tvm.TVMError, match="no value was given for 'w', 'b'"):
        module.run()
    module.benchmark(CPU, **unbound.feeds)
    unbound.check(module)


def test_parameters_load_whole_or_not_at_all(unbound):
    module = unbound.module()
    module.load_params(save_param_dict({**unbound.feeds, "unused": np.ones(2)}))
    with pytest.raises(
        tvm.TVMError, match=r"parameter 'fc' is float32\(5, 32\) in the graph, but the array is float64"
    ):
        module.load_params(save_param_dict({"w": -unbound.feeds["w"], "fc": np.ones((5, 32))}))
    module.run()
    unbound.check(module)


def test_executors_share_parameters(unbound):
    weights = {name: value for name, value in unbound.feeds.items() if name != "x"}
    first, second = unbound.module(), unbound.module()
    first.set_input(**weights)
    second.share_params(first, save_param_dict(weights))
    second.run(x=unbound.feeds["x"])
    unbound.check(second)
    first.set_input("w", -weights["w"])
    del first
    second.run()
    unbound.check(second, w=-weights["w"])


def test_the_callers_own_arrays_are_read_and_written(unbound):
    module, out = unbound.module(), tvm.nd.empty((1, 5))
    arrays = {name: tvm.nd.array(value) for name, value in unbound.feeds.items()}
    module.set_input_zero_copy(**arrays)
    module.set_output_zero_copy(0, out)
    module.run()
    changed = {name: arrays[name].copyfrom(-unbound.feeds[name]).numpy() for name in ("x", "w")}
    module.run()
    assert_close([out.numpy()], in_float64(unbound.model, unbound.feeds | changed)[:1])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m: m.set_input("data", np.ones(3)), "no input 'data'; its .* inputs are 'x', 'p0'"),
        (lambda m: m.set_input("x", np.ones(3)), r"input 'x' can't be set.*\(3,\).*\(1, 8, 6, 7\)"),
        (lambda m: m.get_output(2), "no output 2: the graph has 2"),
        (lambda m: m.get_output(0, tvm.nd.empty((5,))), r"output 0 is float32\(1, 5\)"),
        (lambda m: m.set_input_zero_copy("x", np.ones(3)), "expected an array from tvm.nd"),
        (lambda m: graph_executor.GraphModule(network().factory), "expected an executor"),
        (lambda m: network().factory["default"]("llvm"), "expected a device"),
        (lambda m: network().factory["default"](tvm.vpi()), "built for cpu, but its tensors are on vpi"),
    ],
)
def test_a_mistake_is_explained(bound, mistake, message):
    module = bound.module()
    module.run(**bound.feeds)
    with pytest.raises(tvm.TVMError, match=message):
        mistake(module)


def test_level_0_fuses_nothing_and_agrees(bound):
    plain = Network(opt_level=0)
    module = plain.module()
    module.run(**plain.feeds)
    plain.check(module)
    assert sum(node["op"] != "null" for node in plain.nodes) > 2 * sum(node["op"] != "null" for node in bound.nodes)


def test_inputs_and_constants_may_be_outputs_and_inputs_may_be_unused_or_empty():
    net = Net()
    x, empty, _ = net.input(3), net.input(0, 2), net.input(4)
    model = net.model(net.Identity(x), net.Neg(net.random(2)), net.Exp(empty), net.Concat(x, x, net.random(2), axis=0))
    module = graph_executor.GraphModule(build_graph(import_onnx(model, {"x1": (0, 2)}), "llvm")["default"](CPU))
    feeds = net.feeds()
    module.run(x0=feeds["x0"])
    assert_close([module.get_output(n).numpy() for n in range(4)], in_float64(model, feeds))


def test_inputs_of_one_name_are_set_by_index():
    x, w = relay.var("x", shape=(2, 3)), relay.var("x", shape=(4, 3))
    module = graph_executor.GraphModule(
        relay.build(relay.Function([w, x], relay.nn.dense(x, w)), "llvm")["default"](CPU)
    )
    data = np.arange(6).reshape(2, 3)
    module.set_input(1, data)
    for weights in (np.eye(4, 3), np.ones((4, 3))):
        module.set_input(0, weights)
        module.run()
        np.testing.assert_array_equal(module.get_output(0).numpy(), data @ weights.T)


def test_the_library_shows_its_source(bound):
    assert "define void" in bound.factory.get_lib().get_source()


def test_symbolic_sizes_are_refused():
    net = Net()
    with pytest.raises(tvm.TVMError, match=r"needs fixed sizes, but an input is x0: float32\(n, 3\)"):
        build_graph(import_onnx(net.model(net.Exp(net.input("n", 3))), None), "llvm")


def test_the_debug_executor_times_and_shows_each_node(bound, tmp_path, capsys):
    created = bound.factory["debug_create"]("default", CPU)
    module = debug_executor.GraphModuleDebug(created, [CPU], bound.factory.get_graph_json(), tmp_path)
    times = module.run_individual(number=2, repeat=3)
    assert [len(row) for row in times] == [3] * len(bound.nodes)
    assert [min(row) > 0 for row in times] == [node["op"] != "null" for node in bound.nodes]
    module.run(**bound.feeds)
    bound.check(module)
    assert {"Name", "pooled", "y", "Total"} <= {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    expected = in_float64(bound.model, bound.feeds)[1:]
    assert_close([module.debug_get_output("pooled").numpy()], expected)
    dumped = tvm.runtime.load_param_dict_from_file(tmp_path / "output_tensors.params")
    assert_close([value.numpy() for name, value in dumped.items() if name.startswith("pooled_")], expected)
    assert sum(call["Time (%)"] for call in module.profile().calls) == pytest.approx(100)


IN_A_NEW_PROCESS = """
import sys, numpy as np, tvm
from tvm.contrib import graph_executor
library, inputs, result, *devices = sys.argv[1:]
module = graph_executor.GraphModule(tvm.runtime.load_module(library)["default"](*map(tvm.device, devices)))
module.run(**np.load(inputs))
np.save(result, module.get_output(0).numpy())
"""


def check_in_a_new_process(built, path, *devices):
    inputs, result = path.with_name("inputs.npz"), path.with_name("result.npy")
    built.factory.export_library(path)
    np.savez(inputs, **built.feeds)
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    subprocess.run(
        [sys.executable, "-c", IN_A_NEW_PROCESS, path, inputs, result, *devices], check=True, env=environment
    )
    assert_close([np.load(result)], in_float64(built.model, built.feeds)[:1])


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a linker")
def test_a_shared_library_holds_the_whole_model(bound, tmp_path):
    check_in_a_new_process(bound, tmp_path / "net.so", "cpu")


@pytest.mark.parametrize("kind", ["cuda", "opencl"])
@pytest.mark.slow
def test_a_split_model_with_late_weights_runs_here_and_from_an_archive(kind, require_gpu, tmp_path):
    gpu = require_gpu(kind)
    built = Network(["llvm", gpu], weights_are_inputs=True, placement={"Gemm": gpu, "BatchNormalization": gpu})
    module = cuda_graph_executor.create(built.factory.graph_json, built.factory.lib, [tvm.device(gpu), CPU])
    module.set_input(**built.feeds)
    module.run_cuda_graph()
    built.check(module)
    assert (module.get_output(0).device, module.get_output(1).device) == (tvm.device(gpu), CPU)
    assert module.benchmark(CPU, repeat=1, number=1).mean > 0
    check_in_a_new_process(built, tmp_path / "net.tar", "cpu", gpu)


def check_random_graph(seed, gpu=None):
    """Most of its weights are inputs, and with a GPU about half of its nodes run there."""
    case, rng = random_case(seed, symbolic=False, branches=False, most_elements=3000), np.random.default_rng(seed)
    weights = [x for x in case.tensors if x.is_weight and x.is_float and x.rank]
    case = Case(case.outputs, frozenset(x for x in weights if rng.random() < 0.7))
    model, kinds = case.model(), ["cpu", gpu] if gpu else ["cpu"]
    placement = {node.name: str(rng.choice(kinds)) for node in model.graph.node}
    factory = build_graph(import_onnx(model, None), gpu or "llvm", placement=placement, opt_level=seed % 3)
    module = graph_executor.GraphModule(factory["default"](*map(tvm.device, kinds)))

    def run(feeds):
        module.run(**feeds)
        module.run()
        return [module.get_output(n).numpy() for n in range(len(case.outputs))]

    case.check(run)


@pytest.mark.parametrize("seed", range(6))
def test_random_graph(seed):
    check_random_graph(seed)


@pytest.mark.parametrize("seed", range(6, 9))
def test_random_graph_on_two_devices(seed, require_gpu):
    check_random_graph(seed, require_gpu("opencl"))
