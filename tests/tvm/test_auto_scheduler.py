import json
import os
import pickle
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import tvm
from classic_kernels import floats
from tilewright.tuning import log
from tilewright.tuning.ledger import CHOICE, KNOB, TASK
from tilewright.tuning.space import OPTION, Setting
from tvm import auto_scheduler, autotvm, relay, te, topi
from tvm.auto_scheduler.loop_state import State
from tvm.contrib import graph_executor

BY_TVM = Path(__file__).with_name("auto_scheduler_by_tvm.json")
"""A trial of `matmul_add` by TVM 0.19."""


@auto_scheduler.register_workload(func_name="matmul_add", override=True)
def matmul_add(n):
    a, b, c = (te.placeholder((n, n), name=name) for name in "ABC")
    k = te.reduce_axis((0, n), name="k")
    attrs = {"layout_free_placeholders": [b]}
    product = te.compute((n, n), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="matmul", attrs=attrs)
    return [a, b, c, te.compute((n, n), lambda i, j: product[i, j] + c[i, j], name="out")]


@pytest.fixture
def task():
    return auto_scheduler.SearchTask(func=matmul_add, args=(64,), target="llvm")


def check_matmul(schedule, tensors):
    a, b, c = floats(3, 64, 64)
    out = tvm.nd.empty((64, 64))
    tvm.build(schedule, tensors, "llvm")(*map(tvm.nd.array, (a, b, c)), out)
    np.testing.assert_allclose(out.numpy(), a @ b + c, atol=1e-4)


def quickly(trials, path, *callbacks):
    return auto_scheduler.TuningOptions(
        trials,
        builder=auto_scheduler.LocalBuilder(timeout=300, n_parallel=1),
        runner=auto_scheduler.LocalRunner(timeout=300, number=1, min_repeat_ms=0),
        measure_callbacks=[auto_scheduler.RecordToFile(path), *callbacks],
    )


def trial(task, seconds, **settings):
    state = State(task.target.spec, {f"matmul.{name}": value for name, value in settings.items()})
    return auto_scheduler.MeasureInput(task, state), auto_scheduler.MeasureResult([seconds], 0, "", 1, 0)


def network():
    """Four convolutions, of which the middle two pose one problem."""
    x = y = relay.var("x", shape=(1, 8, 6, 6))
    params = dict(zip(["w0", "w1", "w2", "w3"], floats(4, 8, 8, 3, 3) / 4, strict=True))
    for name in params:
        y = relay.nn.relu(relay.nn.conv2d(y, relay.var(name, shape=(8, 8, 3, 3)), padding=(1, 1)))
    return tvm.IRModule.from_expr(relay.Function([x, *relay.analysis.free_vars(y)[1:]], y)), params


def check_network(lib, params):
    from tvm.topi.testing import conv2d_nchw_python

    expected = x = floats(1, 8, 6, 6)
    for weights in params.values():
        expected = np.maximum(conv2d_nchw_python(expected, weights, 1, 1), 0)
    module = graph_executor.GraphModule(lib["default"](tvm.cpu()))
    module.run(x=x)
    np.testing.assert_allclose(module.get_output(0).numpy(), expected, atol=1e-4, rtol=1e-4)


def test_the_fastest_record_is_applied_and_printed(task, tmp_path):
    path = tmp_path / "matmul.json"
    trials = [trial(task, 2, unroll=4), trial(task, 1, unroll=9, span=4), trial(task, 3, unroll=1)]
    auto_scheduler.save_records(path, *zip(*trials, strict=True))
    schedule, tensors = task.apply_best(path)
    check_matmul(schedule, tensors)

    best, result = auto_scheduler.load_best_record(path, task.workload_key)
    assert ([cost.value for cost in result.costs], best.task.compute_dag.flop_ct) == ([1], 2 * 64**3 + 64**2)
    assert best.task.compute_dag.print_python_code_from_state(best.state) == task.print_best(path)
    assert auto_scheduler.load_best_record(path, task.workload_key, "cuda") == (None, None)
    scope = {"te": te, "s": te.create_schedule(tensors[-1].op)}
    exec(task.print_best(path), scope)
    assert str(tvm.lower(scope["s"], tensors)) == str(tvm.lower(schedule, tensors))
    assert str(tvm.lower(schedule, tensors)) != str(tvm.lower(*auto_scheduler.auto_schedule(task)))
    assert "out(i, j) = matmul[i, j] + C[i, j]" in str(task.compute_dag)


def test_a_builder_gets_the_very_computation():
    x, rows = te.placeholder((9, 40)), te.placeholder((9,), "int32")
    dag = auto_scheduler.ComputeDAG([x, rows, topi.nn.softmax(topi.erf(topi.take(x, rows, 0, mode="fast")))])
    sent, state = pickle.loads(pickle.dumps(dag)), State(tvm.target.Target("llvm").spec, {})
    ours, theirs = (tvm.build(*each.apply_steps_from_state(state)).get_source() for each in (dag, sent))
    assert ours == theirs


def test_a_log_by_tvm_is_skipped_with_one_warning(task, tmp_path):
    (path := tmp_path / "old.json").write_text(BY_TVM.read_text() * 3)
    with pytest.warns(UserWarning, match="TVM's own auto-scheduler") as caught:
        untuned = task.apply_best(path)
    assert len(caught) == 1
    assert str(tvm.lower(*untuned)) == str(tvm.lower(*auto_scheduler.auto_schedule(task)))

    auto_scheduler.save_records(path, *zip(trial(task, 1, unroll=1), trial(task, 2, unroll=9), strict=True))
    with pytest.warns(UserWarning, match="TVM's own auto-scheduler"):
        assert str(tvm.lower(*task.apply_best(path))) != str(tvm.lower(*untuned))
        auto_scheduler.measure_record.distill_record_file(path, path)
    assert path.read_text().startswith(BY_TVM.read_text() * 3) and path.read_text().count("\n") == 4

    mod, params = network()
    with pytest.warns(UserWarning) as caught, auto_scheduler.ApplyHistoryBest(BY_TVM):
        check_network(relay.build(mod, "llvm", params=params), params)
    assert len(caught) == 1


def test_bad_logs_and_mistakes(task, tmp_path):
    path = tmp_path / "log.json"
    auto_scheduler.save_records(path, *zip(trial(task, 1, tile="7x7x7"), strict=True))
    whole = path.read_text()
    path.write_text(whole + whole[:50])
    with pytest.warns(UserWarning, match="matmul.tile don't fit"):
        check_matmul(*task.apply_best(path))
    (foreign := tmp_path / "foreign.json").write_bytes(b"\x89PNG\r\n")
    other = auto_scheduler.SearchTask(matmul_add, (32,), target="llvm")
    symbolic = auto_scheduler.ComputeDAG(matmul_add(te.var("n")))
    symbolic = auto_scheduler.SearchTask(compute_dag=symbolic, target="llvm")
    for mistake, message in [
        (lambda: task.apply_best(foreign), "line 1 of the log"),
        (lambda: task.apply_best(tmp_path / "none.json"), "can't read the log"),
        (lambda: other.apply_best(path), r'no successful trial of \["matmul_add", 32\]'),
        (lambda: task.print_best(path, "cuda"), "print_mode"),
        (lambda: symbolic.tune(quickly(1, path)), "shape of 'A' is symbolic"),
        (lambda: auto_scheduler.SearchTask(floats, (), target="llvm"), "'floats' is not registered"),
        (lambda: auto_scheduler.SearchTask(matmul_add, (8,)), "needs a target"),
        (lambda: auto_scheduler.register_workload(matmul_add), "registered already"),
        (lambda: auto_scheduler.ComputeDAG(matmul_add(8)[1:]), "reads 'A'"),
        (lambda: auto_scheduler.TuningOptions(-1), "whole number"),
        (lambda: auto_scheduler.TuningOptions(measure_callbacks=["log"]), "RecordToFile"),
        (lambda: auto_scheduler.TaskScheduler([task, task], [1]), "2 tasks, but 1 weights"),
        (lambda: auto_scheduler.cost_model.PythonBasedModel, "left out"),
    ]:
        with pytest.raises(tvm.TVMError, match=message):
            mistake()


KILLED = """
import os, signal, sys
from tvm import auto_scheduler
from test_auto_scheduler import matmul_add, quickly

class Kill(auto_scheduler.measure.PythonBasedMeasureCallback):
    def callback(self, policy, inputs, results):
        if len(policy.records) == 2:
            os.kill(os.getpid(), signal.SIGKILL)

auto_scheduler.SearchTask(matmul_add, (64,), target="llvm").tune(quickly(3, sys.argv[1], Kill()))
"""


@pytest.mark.slow
def test_tuning_survives_a_kill_and_resumes(task, tmp_path):
    path, folders = tmp_path / "matmul.json", os.pathsep.join([str(Path(__file__).parent), *sys.path])
    killed = subprocess.run([sys.executable, "-c", KILLED, path], env={**os.environ, "PYTHONPATH": folders})
    assert (killed.returncode, len(log.read(path))) == (-signal.SIGKILL, 2)

    # One trial is now in another log, and one in the log that is written.
    first, second = path.read_text().splitlines(keepends=True)
    (earlier := tmp_path / "earlier.json").write_text(first)
    path.write_text(second)
    preload = [auto_scheduler.PreloadMeasuredStates(earlier)]
    policy = auto_scheduler.SketchPolicy(task, auto_scheduler.XGBModel(), init_search_callbacks=preload)
    task.tune(quickly(1, path), policy)
    pairs = [*auto_scheduler.load_records(earlier), *auto_scheduler.load_records(path)]
    programs = [task.compute_dag.print_python_code_from_state(tried.state) for tried, _ in pairs]
    assert len(set(programs)) == 3 and not any(result.error_no for _, result in pairs)
    assert programs[0] == task.compute_dag.print_python_code_from_state(task.best_of([]))
    check_matmul(*task.apply_best(path))


@pytest.mark.slow
def test_a_network_is_tuned_and_built_with_its_log(tmp_path, capsys):
    (mod, params), path = network(), tmp_path / "network.json"
    tasks, weights = auto_scheduler.extract_tasks(mod["main"], params, tvm.target.Target("llvm"))
    assert sum(weights) == 4 > len(tasks) and all("conv" in str(task.compute_dag) for task in tasks)
    auto_scheduler.TaskScheduler(tasks[:1], weights).tune(quickly(1, path))
    assert "1 trials" in capsys.readouterr().out
    assert {tried.task.workload_key for tried, _ in auto_scheduler.load_records(path)} == {tasks[0].workload_key}

    # Which candidate wins is left to chance, so one is put in the log.
    confirmed = json.loads(path.read_text().splitlines()[-1])
    assert confirmed["input"][1] == CHOICE
    confirmed["config"]["entity"][0][2] = last = tasks[0].site.candidates[-1]
    path.write_text(path.read_text() + json.dumps(confirmed) + "\n")
    assert last in tasks[0].print_best(path)
    context = tvm.transform.PassContext(opt_level=3, config={"relay.backend.use_auto_scheduler": True})
    with warnings.catch_warnings(), auto_scheduler.ApplyHistoryBest(path), context:
        warnings.simplefilter("error")
        lib = relay.build(mod, "llvm", params=params)
    check_network(lib, params)
    assert lib.get_source() != relay.build(mod, "llvm", params=params).get_source()


def test_a_graph_tuner_keeps_the_best_of_each_kernel(tmp_path):
    from tvm.autotvm.graph_tuner import DPTuner

    (mod, params), path = network(), tmp_path / "graph.log"
    first, second, *_ = autotvm.task.extract_from_program(mod["main"], params, "llvm")

    def record(task, index, *costs):
        setting = Setting(KNOB, OPTION, task.config_space.get(index)[KNOB].val)
        return log.Record("llvm", (TASK, *task.args), index, (setting,), log.Outcome(costs, 0, 1, 0))

    # The second kernel's other candidate is no faster than its default in every repeat.
    records = [record(first, 0, 3, 3), record(first, 5, 1, 2), record(second, 0, 2, 4), record(second, 1, 2, 3)]
    log.append(tmp_path / "trials.log", records)
    tuner = DPTuner(mod["main"], {"x": (1, 8, 6, 6)}, tmp_path / "trials.log", [relay.op.get("nn.conv2d")], "llvm")
    tuner.benchmark_layout_transform(min_exec_num=2000)
    tuner.run()
    tuner.write_opt_sch2record_file(path)
    assert [tried.config.index for tried, _ in tuner.get_optimal_records()] == [5, 0]
    with warnings.catch_warnings(), autotvm.apply_graph_best(path):
        warnings.simplefilter("error")
        lib = relay.build(mod, "llvm", params=params)
    check_network(lib, params)
    assert lib.get_source() != relay.build(mod, "llvm", params=params).get_source()
