import io
import os
import signal
import subprocess
import sys
import warnings

import numpy as np
import pytest
from topi.testing import conv2d_nchw_python

import tvm
from classic_kernels import floats
from tilewright.tuning import measure as core
from tilewright.tuning.log import Status
from tuning_templates import conv2d_no_batching, matmul
from tvm import autotvm, relay, rpc, te
from tvm.autotvm.task.space import ConfigSpace, FallbackConfigEntity
from tvm.contrib import graph_executor


def quickly(**runner):
    runner = autotvm.LocalRunner(timeout=300, number=1, repeat=2, cooldown_interval=0, **runner)
    return autotvm.measure_option(autotvm.LocalBuilder(timeout=300, n_parallel=1), runner)


def trial(task, index, seconds=1.0):
    result = autotvm.MeasureResult((seconds,), 0, 0.1, 0.0)
    return autotvm.MeasureInput(task.target, task, task.config_space.get(index)), result


@pytest.fixture
def task():
    return autotvm.task.create("tests/matmul", args=(4, 6, 8), target="llvm")


@pytest.mark.parametrize("kind", ["opencl", "rocm", "cuda"])
@pytest.mark.slow
def test_a_convolution_is_tuned_logged_and_rebuilt(kind, require_gpu, tmp_path):
    if kind == "cuda" and not tvm.cuda().exist:
        pytest.skip("there is no NVIDIA GPU, and ROCm's case covers the emulator")
    args, path = (1, 4, 4, 4, 2, 3, 3, (1, 1), (1, 1)), str(tmp_path / "conv2d.log")
    task = autotvm.task.create(conv2d_no_batching, args=args, target=require_gpu(kind))
    tuner = autotvm.tuner.RandomTuner(task, seed=0)
    tuner.tune(1, quickly(), callbacks=[autotvm.callback.log_to_file(path)])
    assert autotvm.apply_history_best(path).query(task.target, task.workload).settings == tuner.best_config.settings
    with autotvm.apply_history_best(path), tvm.target.create(kind):
        function = tvm.build(*conv2d_no_batching(*args))
    device, data, kernel = tvm.context(kind), floats(1, 2, 4, 4), floats(4, 2, 3, 3)
    arrays = [tvm.nd.array(data, device), tvm.nd.array(kernel, device), tvm.nd.empty((1, 4, 4, 4), ctx=device)]
    assert function.time_evaluator(function.entry_name, device, number=1)(*arrays).mean > 0
    tvm.testing.assert_allclose(arrays[2].numpy(), conv2d_nchw_python(data, kernel, 1, 1), atol=1e-5)
    assert "conv2d_nchw_local" in function.imported_modules[0].get_source()


def test_a_failure_costs_only_its_trial(capsys):
    one, modes = tvm.tir.const(1, "float32"), ["reject", "raise", "exit", "wrong", "fine"]

    @autotvm.template
    def moody(a):
        cfg = autotvm.get_config()
        cfg.define_knob("mode", ["fine", *modes])
        mode = cfg["mode"].val
        print("chatter")
        if mode == "reject":
            cfg.raise_error("not this one")
        if mode == "raise":
            raise KeyError("oops")
        if mode == "exit":
            os._exit(3)
        b = te.compute(a.shape, lambda i: a[i] + (2 if mode == "wrong" else one))
        return te.create_schedule(b.op), [a, b]

    tuner = autotvm.tuner.GridSearchTuner(autotvm.task.create(moody, [te.placeholder((8,))], "llvm"), (1, 5))
    results = []
    callbacks = [lambda _, inputs, new: results.extend(new), autotvm.callback.progress_bar(9)]
    tuner.tune(9, quickly(check_correctness=True), callbacks=callbacks)
    assert [result.error_no for result in results] == [1, 2, 2, 5, 0]
    assert "KeyError: 'oops'" in str(results[1].costs[0]) and "status 3" in str(results[2].costs[0])
    assert tuner.best_config["mode"].val == "fine" and tuner.best_flops == 8 / np.mean(results[-1].costs)
    assert "trial 5/9" in capsys.readouterr().out


def test_a_kernel_that_hangs_costs_only_its_trial():
    a = te.placeholder((1,))
    b = te.compute((1,), lambda i: a[i] + 1)
    code = tvm.build(te.create_schedule(b.op), [a, b]).entry_func.built.to_bytes()
    runner = core.LocalRunner("cpu", core.Experiment(number=10**15, repeat=1), timeout=0.05)
    try:
        assert runner.run(code).status == Status.RUN_TIMEOUT
        runner.experiment, runner.timeout = core.Experiment(number=1, repeat=3), 300
        assert len(runner.run(code)) == 3
    finally:
        runner.close()


def test_a_trial_runs_on_a_trackers_server(task):
    tracker = rpc.tracker.Tracker(port=0, silent=True)
    server = rpc.Server(port=0, tracker_addr=(tracker.host, tracker.port), key="board", silent=True)
    code = tvm.build(*matmul(*task.args)).entry_func.built.to_bytes()
    try:
        rpc.connect_tracker(tracker.host, tracker.port).request("board").close()
        runner = autotvm.RPCRunner("board", tracker.host, tracker.port, timeout=300, check_correctness=True)
        assert len(runner.open(task, autotvm.LocalBuilder()).run(code)) == 3
        runner.key = "phone"
        with pytest.raises(tvm.TVMError, match="no server with the key 'phone'"):
            autotvm.tuner.RandomTuner(task).tune(1, autotvm.measure_option("local", runner))
    finally:
        server.terminate()
        tracker.terminate()


SCRIPT = """
import os, signal, sys
from tvm import autotvm, te
print("started", flush=True)
x, k = te.placeholder((8,)), te.reduce_axis((0, 8))
product = te.comm_reducer(lambda a, b: a * b, lambda dtype: 1)

@autotvm.template("scale")
def scale():
    cfg = autotvm.get_config()
    cfg.define_knob("by", range(4))
    y = te.compute((8,), lambda i: product(x[k] * cfg["by"].val, axis=k))
    return te.create_schedule(y.op), [x, y]

def die(tuner, inputs, results):
    if inputs[0].config.index == 1:
        os.kill(os.getpid(), signal.SIGKILL)

option = autotvm.measure_option(autotvm.LocalBuilder(300, 1), autotvm.LocalRunner(300, cooldown_interval=0))
tuner = autotvm.tuner.GridSearchTuner(autotvm.task.create("scale", (), "llvm"))
tuner.tune(4, option, callbacks=[autotvm.callback.log_to_file(sys.argv[1]), die])
"""


@pytest.mark.slow
def test_a_killed_script_with_no_main_guard_keeps_its_trials(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    # The workers share the script's stderr, so this returns only when they have ended too.
    ended = subprocess.run([sys.executable, "script.py", "log"], cwd=tmp_path, capture_output=True, timeout=600)
    assert (ended.returncode, (ended.stdout + ended.stderr).count(b"started")) == (-signal.SIGKILL, 1), ended.stderr
    pairs = autotvm.record.load_from_file(tmp_path / "log")
    assert [(given.config["by"].val, result.error_no) for given, result in pairs] == [(0, 0), (1, 0)]


def test_a_run_resumes_from_its_own_records_only(task):
    others = [autotvm.task.create(matmul, *rest) for rest in [((4, 6, 4), "llvm"), ((4, 6, 8), "cuda")]]
    tuner = autotvm.tuner.GridSearchTuner(task)
    tuner.load_history([trial(task, 0, 2.0), trial(task, 2), *(trial(other, 1, 0.1) for other in others)])
    assert [config.index for config in tuner.next_batch(2)] == [1, 3]
    assert (tuner.best_config.index, tuner.best_flops) == (2, 2 * 4 * 6 * 8)


def test_every_kind_of_knob_survives_a_log(task, tmp_path):
    assert len(task.config_space) == 3 * 4 * 2 * 3 * 2
    file = io.StringIO()
    autotvm.callback.log_to_file(file)(None, *zip(trial(task, 0, 2.0), trial(task, 139), strict=True))
    file.seek(0)
    autotvm.record.pick_best(file, tmp_path / "best")
    [(given, _)] = autotvm.record.load_from_file(tmp_path / "best")
    function = tvm.build(*given.task.instantiate(given.config))
    assert str(given.config) == (
        "[('i', [-1, 2]), ('j', [-1, 4]), ('order', [1, 0]), ('marks', ['vec']), ('pair', (3, 4))],None,139"
    )
    with autotvm.apply_history_best(tmp_path / "best"), task.target:
        assert str(tvm.lower(*matmul(4, 6, m=8))) == str(tvm.lower(*task.instantiate(given.config)))
    a, b, c = tvm.nd.array(floats(4, 6)), tvm.nd.array(floats(6, 8)), tvm.nd.empty((4, 8))
    function(a, b, c)
    tvm.testing.assert_allclose(c.numpy(), a.numpy() @ b.numpy(), atol=1e-5)


def test_a_log_for_something_else_is_not_silently_applied(task):
    best = autotvm.apply_history_best([trial(autotvm.task.create(matmul, task.args, "cuda"), 5)])
    for target, workload in [("llvm", task.workload), ("cuda", ("tests/matmul", 4, 6, 9)), (None, task.workload)]:
        with pytest.warns(UserWarning, match="fallback configuration"):
            assert best.query(target, workload).is_fallback
    with pytest.warns(UserWarning, match="was tuned for 'cuda"):
        assert best.query("opencl", task.workload).index == 5


def test_relay_skips_the_records_of_built_in_templates_with_one_warning(task):
    given, result = trial(task, 0)
    pairs = [(given._replace(task=autotvm.task.Task(name, ())), result) for name in ("conv2d_nchw.cuda", "dense.x86")]
    x = relay.var("x", shape=(2,))
    with warnings.catch_warnings(record=True) as caught, autotvm.apply_history_best(pairs):
        warnings.simplefilter("always")
        for _ in range(2):
            relay.build(relay.Function([x], x + x), "llvm")
    assert len(caught) == 1 and "conv2d_nchw.cuda, dense.x86" in str(caught[0].message)


def test_relay_builds_with_the_records_of_its_extracted_tasks(tmp_path):
    x, w, v = relay.var("x", shape=(1, 8, 6, 6)), relay.var("w", shape=(16, 8, 1, 1)), relay.var("v", shape=(24, 576))
    y = relay.nn.dense(relay.nn.batch_flatten(relay.nn.relu(relay.nn.conv2d(x, w))), v)
    main, params = relay.Function([x, w, v], y), {"w": floats(16, 8, 1, 1), "v": floats(24, 576)}
    assert [each.args[0] for each in autotvm.task.extract_from_program(main, params, "llvm")] == ["conv", "matmul"]
    [task] = autotvm.task.extract_from_program(main, target="llvm", params=params, ops=[relay.op.get("nn.conv2d")])
    autotvm.tuner.RandomTuner(task, seed=0).tune(
        2, quickly(), callbacks=[autotvm.callback.log_to_file(tmp_path / "log")]
    )
    pairs = list(autotvm.record.load_from_file(tmp_path / "log"))
    assert [(given.config.index > 0, result.error_no) for given, result in pairs] == [(False, 0), (True, 0)]

    def built(records):
        with warnings.catch_warnings(), autotvm.apply_history_best(records), tvm.transform.PassContext(opt_level=3):
            warnings.simplefilter("error")
            return relay.build(main, "llvm", params=params)

    last = len(task.config_space) - 1
    default, faster, slower = (
        built(each) for each in (None, [trial(task, last)], [trial(task, 0), trial(task, last, 2)])
    )
    assert default.lib.get_source() == slower.lib.get_source() != faster.lib.get_source()
    module, data = graph_executor.GraphModule(faster["default"](tvm.cpu())), floats(1, 8, 6, 6)
    module.run(x=data)
    expected = np.maximum(conv2d_nchw_python(data, params["w"], 1, 0), 0).reshape(1, -1) @ params["v"].T
    tvm.testing.assert_allclose(module.get_output(0).numpy(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 18),
        ({"policy": "power2"}, 10),
        ({"policy": "verbose"}, 23),
        ({"policy": "verbose", "no_tail": True}, 18),
        ({"max_factor": 3}, 8),
        ({"filter": lambda split: split.size[-1] == 4}, 2),
        ({"policy": "candidate", "candidate": [[-1, 2, 2]]}, 1),
    ],
)
def test_policies_of_splits(options, count):
    cfg = ConfigSpace()
    assert len(cfg.define_split("tile", cfg.axis(12), num_outputs=3, **options)) == 3
    assert len(cfg) == count


def test_policies_of_orders_and_annotations():
    a = te.placeholder((2, 3, 4))
    b = te.compute(a.shape, lambda *i: a[i] + 1)
    cfg, s = ConfigSpace(), te.create_schedule(b.op)
    i, j, k = b.op.axis
    cfg.define_reorder("some", b.op.axis, "interval_all", interval=(1, 3))
    cfg.define_reorder("given", b.op.axis, "candidate", candidate=[[k, i, j]])
    cfg.define_annotate("threads", b.op.axis, "bind_gpu")
    assert [cfg.get(n)["some"].perm for n in range(len(cfg))] == [[0, 1, 2], [0, 2, 1]]
    assert cfg["threads"].anns == ["fuse", "blockIdx.x", "threadIdx.x"]
    cfg["threads"].apply(s, b, cfg["given"].apply(s, b, [i, j, k]))
    assert [int(axis.dom.extent) for axis in s[b].leaf_iter_vars] == [8, 3]


@pytest.mark.parametrize(("length", "bounds", "size"), [(128, [-1, 8, 4], [4, 8, 4]), (49, [-1, 8, 4], [7, 7, 1])])
def test_fallback_splits(length, bounds, size):
    cfg = FallbackConfigEntity()
    cfg.define_split("tile", length, num_outputs=3)
    cfg.fallback_split("tile", bounds)
    assert cfg["tile"].size == size


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: autotvm.graph_tuner.DPTuner("net", {}, [], [], "llvm"), "takes a Relay function"),
        (lambda: autotvm.task.create("conv2d_nchw.cuda", (), "cuda"), "no template named"),
        (lambda: autotvm.callback.log_to_file("log", protocol="pickle"), "pickled logs are refused"),
        (lambda: autotvm.apply_history_best("no/such.log"), "can't read the log"),
        (lambda: ConfigSpace().define_split("tile", 8), "'tile'.*num_outputs"),
        (lambda: ConfigSpace().define_split("tile", te.var("n"), num_outputs=2), "unknown length"),
        (lambda: ConfigSpace().define_knob("mode", []), "no value"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(tvm.TVMError, match=message):
        mistake()


class Bowl(autotvm.measure.Runner):
    """A program's own runner. A configuration is the slower, the further its knobs are from their second values."""

    def run(self, measure_inputs, build_results):
        digits = [each.task.config_space.point2knob(each.config.index) for each in measure_inputs]
        return [autotvm.MeasureResult((1.0 + sum(abs(n - 1) for n in each),), 0, 0.1, 0.0) for each in digits]


class Idle(autotvm.measure.Builder):
    def build(self, measure_inputs):
        return [None] * len(measure_inputs)


def test_a_descent_finds_the_bottom_with_a_programs_own_builder_and_runner(task):
    tuner, monitor = autotvm.tuner.DropletTuner(task), autotvm.callback.Monitor()
    tuner.tune(1000, autotvm.measure_option(Idle(), Bowl()), callbacks=[monitor])
    assert task.config_space.point2knob(tuner.best_config.index) == [1] * len(task.config_space.dims)
    assert len(monitor.trial_scores()) < len(task.config_space) and monitor.trial_scores().max() == task.flop


def test_a_tuner_passes_over_what_a_filter_rejects(task):
    space, tuner, seen = task.config_space, autotvm.tuner.GridSearchTuner(task), []
    name = next(iter(space.space_map))
    space.multi_filter(lambda knobs: knobs[name].size[-1] == 2)
    option = autotvm.measure_option(Idle(), Bowl())
    tuner.tune(1000, option, callbacks=[lambda _, inputs, results: seen.append(inputs[0].config[name].size[-1])])
    assert seen == [2] * len(space) != []


@pytest.mark.slow
def test_a_batch_is_measured_through_files(task):
    measure = autotvm.measure.create_measure_batch(task, quickly(check_correctness=True))
    results = measure([trial(task, index)[0] for index in (0, 1)])
    assert [(result.error_no, len(result.costs)) for result in results] == [(0, 2)] * 2
