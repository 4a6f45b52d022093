"""Tuning with real kernels, processes and servers."""

import json
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest

import tilewright as tw
from nets import Net, assert_close, in_float64
from tilewright.api import read_model
from tilewright.cli import tune as command
from tilewright.compiler.choices import Choices
from tilewright.compiler.model import compile_graph
from tilewright.options import Options
from tilewright.remote_tuning import remote_stations
from tilewright.target import host_cpu, parse_target
from tilewright.target.placement import Placement
from tilewright.tuning import log
from tilewright.tuning.cluster import Hardware, choose_hardware
from tilewright.tuning.excerpt import Excerpt
from tilewright.tuning.ledger import ALONE, CHOICE
from tilewright.tuning.log import Status
from tilewright.tuning.race import Race, run_race
from tilewright.tuning.samples import complete_inputs
from tvm import rpc


def product(rows="n"):
    net = Net(n=9)
    return net, net.Relu(net.MatMul(net.input(rows, 24), net.random(24, 200)))


def excerpts(model, target):
    compile_graph(read_model(model), Options(Placement.on(parse_target(target)), 1), choices=(choices := Choices()))
    return [(Excerpt.of(site), site.candidates) for site in choices.sites.values()]


def race(*plans, **options):
    return Race(plans, complete_inputs(plans[0].inputs, {}, {"n": 9}), 1, 1e-4, 2, 0, 300, **options)


SCRIPT = """
import os, signal, tilewright as tw
print("started", flush=True)

def progress(text, done, total):
    if " 2 trials" in text:
        os.kill(os.getpid(), signal.SIGKILL)

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # so that there is one builder
tw.tune("net.onnx", budget="1h", threads=1, progress=progress)
"""


@pytest.mark.slow
def test_a_killed_script_is_resumed_by_the_command(tmp_path, capsys, monkeypatch):
    net, y = product()
    onnx.save(net.model(y), path := tmp_path / "net.onnx")
    (tmp_path / "script.py").write_text(SCRIPT)
    ended = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, timeout=600)
    assert (ended.returncode, (ended.stdout + ended.stderr).count(b"started")) == (-signal.SIGKILL, 1), ended.stderr

    monkeypatch.setattr("tilewright.tuning.measure.thread_count", lambda _: 1)
    command.tune(path, [], command.Settings(threads=1), budget="2s", trials=1, cluster=None, as_json=True)
    result = json.loads(capsys.readouterr().out)
    assert (result["trials"], result["kernels"], result["failures"]) == (1, 1, {}) and result["speedup"] >= 1
    records = log.read(tmp_path / "net.tune.log")
    assert len({record.workload[1:] for record in records}) == 1 and records[-1].workload[0] == CHOICE
    tried = [record.index for record in records if record.workload[0] == ALONE]
    assert len(tried) == len(set(tried)) == 4  # with the default
    feeds = net.feeds()
    assert_close(tw.compile(path, threads=1, log=result["log"]).run(feeds), in_float64(net.model(y), feeds))


def test_the_last_candidate_of_each_family_is_right():
    net = Net()
    y = net.Relu(net.Conv(net.input(1, 3, 96, 96), net.random(44, 3, 1, 1)))
    y = net.Conv(y, net.random(44, 1, 3, 3), group=44, pads=[1] * 4, strides=[8, 8])
    y = net.Conv(net.AveragePool(y, kernel_shape=[2, 2]), net.random(16, 44, 3, 3))
    for excerpt, candidates in excerpts(net.model(y), "cpu"):
        times = run_race(race(excerpt.build(None).plan, excerpt.build(candidates[-1]).plan, copies=3))
        assert np.shape(times) == (2, 2, 1), times


@pytest.mark.parametrize("kind", ["opencl", "rocm"])
def test_candidates_race_on_a_gpu(kind, require_gpu):
    net, y = product(rows=9)
    [(excerpt, candidates)] = excerpts(net.model(y), require_gpu(kind))
    plans = [excerpt.build(name).plan for name in candidates[:2]]
    assert plans[0].kernels != plans[1].kernels
    times = run_race(race(*plans, copies=2))
    assert np.shape(times) == (2, 2, 1) and times.min() > 0, times


def test_a_tile_that_was_stored_before_it_gained_settings_is_still_taken(require_compiler):
    require_compiler("cuda")
    net = Net(dtype="float16")
    model, options = (
        net.model(net.MatMul(net.input(512, 256), net.random(256, 512))),
        Options(Placement.on(parse_target("cuda -arch=sm_90a")), 1),
    )
    default = compile_graph(read_model(model), options, choices=(choices := Choices()))
    (site,) = choices.sites.values()
    stored = site.candidates[-1].partition(" boxed=")[0]
    tuned = compile_graph(read_model(model), options, choices=(choices := Choices(lambda _: stored)))
    assert stored not in site.candidates and choices.sites[site.key].taken == stored
    assert tuned.kernels != default.kernels


def test_a_trackers_server_times_steps_and_notices_a_wrong_answer():
    net, y = product()
    right, wrong = (tw.compile(net.model(each), threads=1)._plan for each in (y, net.Mul(y, np.float32(1.01))))
    tracker = rpc.tracker.Tracker(port=0, silent=True)
    server = rpc.Server(port=0, tracker_addr=(tracker.host, tracker.port), key="board", silent=True)
    try:
        with remote_stations(f"board@{tracker.host}:{tracker.port}", None, None) as stations:
            results = {number: result for number, result, _ in stations.run([race(right, right), race(right, wrong)])}
    finally:
        server.terminate()
        tracker.terminate()
    assert results[0].shape == (2, 2, 1) and results[1].status == Status.WRONG_ANSWER


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "name one with log="),
        ({"log": "no/such/log", "trials": 0}, "trials must be"),
        ({"log": "no/such/log"}, "can't write the log"),
        ({"log": __file__}, "line 1 of the log"),
    ],
)
def test_mistakes_are_explained(options, message):
    net, y = product()
    with pytest.raises(tw.Error, match=message):
        tw.tune(net.model(y), **options)


def test_a_cluster_gives_hardware_like_this_machines_or_else_the_most_common():
    own, few, many = Hardware.here("cpu"), Hardware(host_cpu(), "few", 4), Hardware(host_cpu(), "many", 4)
    assert choose_hardware([few, many, many, own], "cpu") == own
    assert choose_hardware([few, many, many], "cpu") == many


CLUSTER = """
import dataclasses, json, time, ray, tilewright as tw
from ray.cluster_utils import Cluster

small = {"object_store_memory": 80 << 20, "num_cpus": 1}
cluster = Cluster(initialize_head=True, head_node_args={"include_dashboard": False, **small})
doomed = [cluster.add_node(**small)]

def progress(text, done, total):
    if doomed and " 0 trials" not in text:
        cluster.remove_node(doomed.pop(), allow_graceful=False)
        # An actor outlives its node for a while, and could finish the few trials that are left.
        while all(node["Alive"] for node in ray.nodes()):
            time.sleep(0.1)

try:
    result = tw.tune("net.onnx", budget=120, trials=10, threads=1, cluster=cluster.address, progress=progress)
finally:
    cluster.shutdown()
print(json.dumps(dataclasses.asdict(result)))
"""


@pytest.mark.slow
def test_a_cluster_finishes_although_a_node_is_killed(tmp_path, run_with_ray):
    net, y = product()
    onnx.save(net.model(y), tmp_path / "net.onnx")
    ended = run_with_ray(CLUSTER)
    result = json.loads(ended.stdout.splitlines()[-1])
    assert (result["trials"], result["failures"], result["devices"]) == (10, {}, 1)
    assert "goes on without a device" in ended.stderr
