import socket
import threading

import numpy as np
import pytest

import tvm
from tilewright.rpc import process, security
from tilewright.rpc.channel import Channel, listen
from tvm import rpc

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
SECRET, OTHER = "0123456789abcdef", "fedcba9876543210"


def test_only_the_same_secret_gets_in(start):
    server = start(secret=SECRET)
    for secret, complaint in [("", "requires a secret"), (OTHER, "another secret"), ("short", "at least 16")]:
        with pytest.raises(tvm.TVMError, match=complaint):
            rpc.connect(server.host, server.port, secret=secret)
    remote = rpc.connect(server.host, server.port, secret=SECRET)
    assert remote.native._channel.socket.version() == "TLSv1.3"
    np.testing.assert_array_equal(tvm.nd.array(np.arange(99999), remote.cpu()).numpy(), np.arange(99999))
    with pytest.raises(tvm.TVMError, match="may have crashed"):
        remote.get_function("test.crash")()
    assert rpc.connect(server.host, server.port, secret=SECRET).cpu().exist


def test_a_client_with_a_secret_never_talks_in_the_clear(start):
    server = start()
    with pytest.raises(tvm.TVMError, match="has no secret"):
        rpc.connect(server.host, server.port, secret=SECRET)


def test_a_tracker_takes_the_secret_from_the_environment(start, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_RPC_SECRET", SECRET)
    tracker = rpc.tracker.Tracker(port=0, silent=True)
    start(tracker_addr=(tracker.host, tracker.port), key="board")
    assert rpc.connect_tracker(tracker.host, tracker.port).request("board").cpu().exist
    with pytest.raises(tvm.TVMError, match="requires a secret"):
        rpc.connect_tracker(tracker.host, tracker.port, secret="")
    tracker.terminate()


def test_a_proof_is_bound_to_the_certificate_that_the_client_saw():
    gate, refusals = security.Gate(SECRET), []
    gate._context = security.Gate(SECRET)._context  # as if something between had shown its own

    def admit():
        channel = Channel(listener.accept()[0])
        with pytest.raises(security.Refused) as refusal:
            gate.admit(channel, 0)
        refusals.append(refusal)
        channel.close()

    with listen("127.0.0.1", 0, 0) as listener:
        (thread := threading.Thread(target=admit)).start()
        with pytest.raises(security.Refused):
            security.open_channel(listener.getsockname(), SECRET)
        thread.join()
    assert refusals


def test_other_addresses_need_a_secret_or_consent(monkeypatch):
    class Listening(Exception):
        pass

    def pretend(*where):
        raise Listening

    monkeypatch.setattr(process, "listen", pretend)
    monkeypatch.setattr(process, "is_loopback", lambda host: False)
    monkeypatch.setattr("logging.basicConfig", lambda **options: None)
    for role, make in (("server", rpc.Server), ("tracker", rpc.tracker.Tracker)):
        with pytest.raises(tvm.TVMError, match="--insecure"):
            process.serve(role, ("127.0.0.1", 0, 0), insecure=False, silent=True)
        with pytest.raises(Listening):
            process.serve(role, ("127.0.0.1", 0, 0), insecure=True, silent=True)
        with pytest.warns(UserWarning, match="no secret"), pytest.raises(Listening):
            make()


def test_a_stranger_is_dropped_and_the_server_goes_on(start):
    server = start()
    assert server.host == "127.0.0.1"
    with socket.create_connection((server.host, server.port)) as raw:
        raw.sendall(b"GET ")
        assert raw.recv(1) == b""
    assert rpc.connect(server.host, server.port).cpu().exist
