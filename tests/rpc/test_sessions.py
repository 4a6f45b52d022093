"""Arrays, files, functions and faults, between our own ends."""

import copy
import os
import signal
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tvm
from tilewright.dtype import as_dtype
from tilewright.rpc import wire
from tilewright.rpc.responder import Responder
from tvm import relay, rpc, te
from tvm.contrib import graph_executor

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def server(start):
    return start()


def connect(server, **options):
    return rpc.connect(server.host, server.port, **options)


def is_serving(server):
    return connect(server).get_function("test.echo")(7) == 7


def test_values_and_functions(server):
    remote = connect(server)
    echo = remote.get_function("test.echo")
    for value in (None, -(2**63), 0.1, "näme\0", bytearray(b"\0\xff"), remote.cpu(0)):
        assert echo(value) == value
    assert remote.get_function("test.adder")(3)(4) == 7
    with pytest.raises(tvm.TVMError, match="ZeroDivisionError"):
        remote.get_function("test.fail")()
    with pytest.raises(tvm.TVMError, match="no function 'absent'"):
        remote.get_function("absent")
    for local in (np.ones(2), tvm.nd.array(np.ones(2)), tvm.cpu()):
        with pytest.raises(tvm.TVMError, match="is not on"):
            echo(local)
    assert echo(1) == 1


def test_arrays(server):
    remote = connect(server)
    device = remote.cpu(0)
    assert device.exist and not remote.ext_dev(0).exist and device != tvm.cpu(0)
    assert device.device_type % 128 == 1 and repr(device).endswith("]:cpu(0)")
    assert device.device_name == tvm.cpu(0).device_name
    for shape, dtype in [((), "float64"), ((0, 3), "int8"), ((5, 3), "bool"), ((300, 1001), "float16")]:
        values = np.asarray(np.random.default_rng(0).integers(0, 99, shape)).astype(dtype)
        array = tvm.nd.array(values, device)
        assert array.device == device
        for each in (array, array.copyto(device), array.copyto(tvm.cpu()), remote.get_function("test.echo")(array)):
            np.testing.assert_array_equal(each.numpy(), values, strict=True)
    np.testing.assert_array_equal(array._create_view((4,), relative_byte_offset=6).numpy(), values[0, 3:7])
    with pytest.raises(tvm.TVMError, match="no device ext_dev"):
        tvm.nd.empty((1,), device=remote.ext_dev(0))


def test_a_copy_of_a_remote_array_stays_on_the_server(server):
    original = tvm.nd.array(np.arange(3), connect(server).cpu(0))
    copies = [(duplicate(x), x.device) for duplicate in (copy.copy, copy.deepcopy) for x in (original, original.native)]
    original.copyfrom(np.zeros(3))
    assert all(each.device == device and each.numpy().tolist() == [0, 1, 2] for each, device in copies)


@pytest.mark.parametrize("is_local", [False, True])
def test_a_kernel_is_uploaded_called_and_timed(server, tmp_path, is_local):
    x = te.placeholder((33,))
    y = te.compute(x.shape, lambda i: x[i] * 2 + 1)
    tvm.build(te.create_schedule(y.op), [x, y], "llvm").export_library(tmp_path / "f.tar")
    remote = rpc.LocalSession() if is_local else connect(server)
    remote.upload(tmp_path / "f.tar")
    module, device = remote.load_module("f.tar"), remote.cpu()
    a, b = tvm.nd.array(np.arange(33, dtype="float32"), device), tvm.nd.empty((33,), device=device)
    module(a, b)
    np.testing.assert_array_equal(b.numpy(), np.arange(33) * 2 + 1)
    times = module.time_evaluator(module.entry_name, device, number=2, repeat=3)(a, b)
    assert len(times.results) == 3 and times.min > 0
    assert not module.implements_function("absent")


@pytest.mark.slow
def test_a_graph_runs_on_a_trackers_opencl_device(require_gpu, tmp_path):
    random = np.random.default_rng(0)
    image, weight = random.standard_normal((1, 4, 6, 6), "float32"), random.standard_normal((8, 4, 1, 1), "float32")
    net = relay.nn.relu(relay.nn.conv2d(relay.var("data", shape=image.shape), relay.var("w", shape=weight.shape)))
    factory = relay.build(tvm.IRModule.from_expr(net), f"{require_gpu('opencl')} -device=adreno", params={"w": weight})
    factory.export_library(tmp_path / "net.tar")
    tracker = rpc.tracker.Tracker(port=0)
    server = rpc.Server(port=0, tracker_addr=(tracker.host, tracker.port), key="android", no_fork=True)
    remote = rpc.connect_tracker(tracker.host, tracker.port).request("android", priority=0, session_timeout=600)
    remote.upload(tmp_path / "net.tar")
    library, device = remote.load_module("net.tar"), remote.cl(0)
    by_parts = graph_executor.create(factory.get_graph_json(), library, device)
    by_parts.set_input(**factory.get_params())
    for executor in (by_parts, graph_executor.GraphModule(library["default"](device))):
        executor.run(data=image)
        expected = np.maximum(np.einsum("nchw,ocij->nohw", image, weight), 0)
        np.testing.assert_allclose(executor.get_output(0).numpy(), expected, atol=1e-5)
    assert executor.benchmark(device, repeat=2, number=1).min > 0
    server.terminate()
    tracker.terminate()


def test_files_stay_in_the_sessions_folder(server, folders, eventually):
    with connect(server) as remote:
        remote.upload(b"abc", "sub/a.bin")
        assert remote.download("sub/a.bin") == b"abc" and remote.listdir("sub") == ["a.bin"]
        for name in ("../out", str(folders / "out"), "sub/../../out", "a\0"):
            for act in (lambda name: remote.upload(b"x", name), remote.download, remote.remove, remote.load_module):
                with pytest.raises(tvm.TVMError, match="within the session's folder"):
                    act(name)
        assert len(list(folders.iterdir())) == 1
    eventually(lambda: not list(folders.iterdir()))
    with pytest.raises(tvm.TVMError, match="upload it first"):
        connect(server).download("sub/a.bin")


def test_a_key_must_match(start):
    server = start(key="board")
    with pytest.raises(tvm.TVMError, match="doesn't take the key 'phone'"):
        connect(server, key="phone")
    assert connect(server, key="board").cpu().exist


def test_a_crash_ends_only_its_session(server):
    remote = connect(server)
    with pytest.raises(tvm.TVMError, match=r"crashed \(Segmentation"):
        remote.get_function("test.crash")()
    with pytest.raises(tvm.TVMError, match="has ended"):
        remote.listdir()
    assert is_serving(server)


def test_a_hang_ends_at_the_time_limit(server, tmp_path):
    with pytest.raises(tvm.TVMError, match="RPCSessionTimeoutError"):
        connect(server, session_timeout=0.2).get_function("test.hang")(str(tmp_path / "mark"))
    assert is_serving(server)


def test_a_client_that_vanishes_during_a_call_frees_the_server(server, tmp_path, eventually):
    remote = connect(server)
    hang = remote.get_function("test.hang")
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(hang, str(tmp_path / "mark"))
        eventually((tmp_path / "mark").exists)
        remote.native._channel.socket.shutdown(socket.SHUT_RDWR)
    assert isinstance(call.exception(), tvm.TVMError)
    assert is_serving(server)


def test_a_killed_server_leaves_no_session(server, folders, eventually):
    remote = connect(server)
    remote.upload(b"abc", "a.bin")
    os.kill(server.pid, signal.SIGKILL)
    eventually(remote.native._channel.has_hung_up)
    assert not list(folders.iterdir())


@pytest.mark.parametrize(
    ("packet", "complaint"),
    [
        (struct.pack("<Qi", 2**62, 3), b"the limit is"),
        (struct.pack("<Qi", 2, 3), b"no room"),
        (struct.pack("<Qi", 4, 99), b"unknown code"),
        (struct.pack("<Qii", 8, 9, 2**30), b"the limit is"),
        (struct.pack("<QiiiQ", 20, 9, 1, 11, 2**40), b"ends too soon"),
        (struct.pack("<QiQiiiBBHQQ", 2**50, 7, 5, 1, 0, 0, 1, 8, 1, 0, 2**50), b"write was refused"),
        (struct.pack("<Qi", 100, 3) + b"cut", b"sent nothing"),
    ],
    ids=range(7),
)
def test_bad_packets_end_only_their_session(start, packet, complaint, monkeypatch):
    if complaint == b"sent nothing":
        serve = Responder.serve
        monkeypatch.setattr(Responder, "serve", lambda self: self._channel.socket.settimeout(0.2) or serve(self))
    server = start()
    with socket.create_connection((server.host, server.port)) as raw:
        raw.sendall(struct.pack("<ii", 0xFF271, 7) + b"client:" + packet)
        with raw.makefile("rb") as replies:
            assert replies.read(15) == struct.pack("<ii", 0xFF271, 7) + b"server:"
            nbytes, code = struct.unpack("<Qi", replies.read(12))
            assert code == 5 and complaint in replies.read(nbytes - 4)
    assert is_serving(server)


def test_an_access_beyond_an_array_is_refused(server):
    array = tvm.nd.empty((4,), "uint8", connect(server).cpu()).native
    with pytest.raises(tvm.TVMError, match="no part of an array"):
        array.device.read(np.empty(5, "uint8"), array.memory)


def test_a_packet_byte_for_byte():
    tensor = wire.Tensor(9, wire.Place(4, 1), as_dtype("float16x2"), (3,), 16)
    body = struct.pack("<i4iq", 3, 3, 0, 11, 7, -1) + struct.pack(
        "<Q2sQiiiBBHqQ", 2, b"hi", 9, 4, 1, 1, 2, 16, 2, 3, 16
    )
    assert wire.packet(wire.Code.CALL, [-1, "hi", tensor]) == struct.pack("<Q", len(body)) + body
    assert wire.Reader(body[4:]).values() == [-1, "hi", tensor]
