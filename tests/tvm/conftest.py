import pytest


@pytest.fixture
def tracked(monkeypatch):
    """The key, the host and the port by which a tracker on loopback lends a server."""
    from tvm import autotvm, rpc
    from tvm.rpc.tracker import Tracker

    monkeypatch.delenv("TILEWRIGHT_RPC_SECRET", raising=False)
    tracker = Tracker(port=0, silent=True)
    server = rpc.Server(port=0, key="board", tracker_addr=("127.0.0.1", tracker.port), silent=True)
    assert autotvm.measure.check_remote("llvm", "board", "127.0.0.1", tracker.port, timeout=120)
    yield "board", "127.0.0.1", tracker.port
    server.terminate()
    tracker.terminate()
