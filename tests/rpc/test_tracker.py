import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tvm
from nets import Net
from tilewright.cli import main
from tilewright.rpc.tracker import Ask, TrackerClient
from tvm import rpc

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(scope="module")
def address():
    tracker = rpc.tracker.Tracker(port=0)
    yield tracker.host, tracker.port
    tracker.terminate()


def queue(address, key):
    return rpc.connect_tracker(*address).summary()["queue_info"].get(key)


def test_higher_priorities_go_first_and_ties_by_arrival(start, address, eventually):
    start(tracker_addr=address, key="order")
    assert queue(address, "order") == {"free": 1, "pending": 0}
    tracker, served = rpc.connect_tracker(*address), []
    first = tracker.request("order")

    def wait(number, priority):
        with tracker.request("order", priority):
            served.append(number)

    with ThreadPoolExecutor(3) as pool:
        for number, priority in enumerate((1, 5, 1)):
            pool.submit(wait, number, priority)
            eventually(lambda count=number + 1: queue(address, "order") == {"free": 0, "pending": count})
        del first
    assert served == [1, 0, 2]


def test_those_who_leave_are_forgotten(start, address, eventually):
    waiting = TrackerClient(address, "")
    waiting._channel.send_json([Ask.REQUEST, "leave", "", 1])
    eventually(lambda: queue(address, "leave") == {"free": 0, "pending": 1})
    waiting.close()
    server = start(tracker_addr=address, key="leave")
    eventually(lambda: queue(address, "leave") == {"free": 1, "pending": 0})
    os.kill(server.pid, signal.SIGKILL)
    eventually(lambda: queue(address, "leave") == {"free": 0, "pending": 0})


def test_idle_keys_do_not_pile_up(address, eventually):
    for number in range(250):
        server = TrackerClient(address, "")
        assert server.ask(Ask.PUT, f"brief{number}", [1, "match"], None) == 0
        server.close()
    eventually(lambda: len(rpc.connect_tracker(*address).summary()["queue_info"]) <= 200)


def test_an_unclaimed_server_is_offered_again(start, address, monkeypatch):
    monkeypatch.setattr("tilewright.rpc.server._TICK_SECONDS", 0.05)
    monkeypatch.setattr("tilewright.rpc.server._UNCLAIMED_SECONDS", 0.3)
    start(tracker_addr=address, key="unclaimed")
    keys = {TrackerClient(address, "").ask(Ask.REQUEST, "unclaimed", "", 1, patient=True)[1][2] for _ in range(2)}
    assert len(keys) == 2


def test_bad_requests_end_only_their_connection(address):
    for message in ([99], [Ask.PUT, "key", None], [Ask.REQUEST, "k" * 2000, "", 1], [Ask.REQUEST, "k", "", np.nan]):
        with pytest.raises(tvm.TVMError, match="didn't answer"):
            TrackerClient(address, "").ask(*message)
    assert TrackerClient(address, "").ask(Ask.PING) == 0


def test_servers_register_again_after_a_restart(start):
    tracker = rpc.tracker.Tracker(port=0)
    start(tracker_addr=(tracker.host, tracker.port), key="again")
    session = rpc.connect_tracker(tracker.host, tracker.port)
    tracker.terminate()
    tracker = rpc.tracker.Tracker(port=tracker.port, port_end=0)
    assert session.request("again").cpu().exist
    tracker.terminate()


def test_commands(address, tmp_path, monkeypatch, capsys):
    def tilewright(*arguments):
        monkeypatch.setattr(sys, "argv", ["tilewright", *map(str, arguments), "--json"])
        with pytest.raises(SystemExit, match="0"):
            main()
        return json.loads(capsys.readouterr().out)

    net, x = Net(), np.arange(-3, 3, dtype="float32").reshape(2, 3)
    (tmp_path / "net.onnx").write_bytes(net.model(net.Relu(net.input(2, 3))).SerializeToString())
    np.save(tmp_path / "x.npy", x)
    where = "{}:{}".format(*address)
    command = [sys.executable, "-m", "tvm.exec.rpc_server", "--port=0", f"--tracker={where}", "--key=cli", "--silent"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert "listening on 127.0.0.1" in server.stdout.readline()
            assert tilewright("rpc", "status", "--host", address[0], "--port", address[1])["queue_info"]["cli"]["free"]
            common = tmp_path / "net.onnx", tmp_path / "x.npy", "--remote", f"cli@{where}"
            tilewright("run", *common, "-o", tmp_path / "y.npy")
            np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), np.maximum(x, 0))
            assert tilewright("bench", *common, "--runs", 3)["runs"] == 3
        finally:
            server.terminate()
    assert server.returncode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.slow
def test_a_crowd_while_servers_are_killed():
    command = [sys.executable, "-m", "benchmarks.rpc_crowd", "--clients=6", "--servers=1", "--kills=1"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_server_stops_even_if_the_interrupt_is_lost():
    script = """
import os, signal
from tilewright.rpc import process, server

def lose_it(self, is_free):
    server.Server._keep_listed = lambda self, is_free: None
    try:
        os.kill(os.getpid(), signal.SIGTERM)
        signal.pause()
    except KeyboardInterrupt:
        pass

server.Server._keep_listed = lose_it
process.serve("server", ("127.0.0.1", 0, 0), False, True, service="tilewright.rpc.service:Service")
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0
