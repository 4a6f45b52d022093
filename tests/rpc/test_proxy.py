import contextlib

import numpy as np
import pytest

import tvm
from tvm import rpc
from tvm.rpc.proxy import Proxy
from tvm.rpc.tracker import Tracker

pytestmark = pytest.mark.slow


@pytest.fixture
def started():
    with contextlib.ExitStack() as stack:
        yield lambda process: (stack.callback(process.terminate), process)[1]


def check(session):
    values = np.arange(1 << 20, dtype="float32")
    np.testing.assert_array_equal(tvm.nd.array(values, session.cpu()).numpy(), values)


@pytest.mark.parametrize("secret", ["", "sixteen or more letters"])
def test_clients_in_turn_reach_a_server_that_dials_out(started, monkeypatch, secret):
    monkeypatch.setenv("TILEWRIGHT_RPC_SECRET", secret)
    proxy = started(Proxy("127.0.0.1", 0))
    started(rpc.Server(proxy.host, proxy.port, is_proxy=True, key="board"))
    for _ in range(2):
        check(rpc.connect(proxy.host, proxy.port, key="board"))
    if secret:
        monkeypatch.setenv("TILEWRIGHT_RPC_SECRET", "")
        with pytest.raises(tvm.TVMError, match="requires a secret"):
            rpc.connect(proxy.host, proxy.port, key="board")


def test_a_tracker_lists_the_servers_behind_a_proxy(started):
    tracker = started(Tracker(port=0))
    proxy = started(Proxy("127.0.0.1", 0, tracker_addr=(tracker.host, tracker.port)))
    started(rpc.Server(proxy.host, proxy.port, is_proxy=True, key="board"))
    for _ in range(2):
        check(rpc.connect_tracker(tracker.host, tracker.port).request("board"))
    with pytest.raises(tvm.TVMError, match="doesn't take the key"):
        rpc.connect(proxy.host, proxy.port, key="board")
