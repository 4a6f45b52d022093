"""The four ends of RPC, as in `parsers.py`. Each reads a peer's bytes from memory, and no socket is opened."""

import collections
import io
import json
import math
import struct
from types import SimpleNamespace
from unittest import mock

from parser_fuzz import mutate
from tilewright.dtype import FLOAT32
from tilewright.remote import server_cpu
from tilewright.rpc import tracker, wire
from tilewright.rpc.channel import Channel
from tilewright.rpc.client import Session
from tilewright.rpc.responder import Responder
from tilewright.rpc.service import Service
from tilewright.rpc.wire import Code, Handle, Place, Tag, Tensor
from tvm import nd, rpc

CPU = Place(1, 0)
ADDRESS = ("memory", 0)


def tensor(handle, shape=(2, 3), offset=0):
    return Tensor(handle, CPU, FLOAT32, shape, offset)


VALUES = (None, 0, 1, 9, 10, 13, -1, 2**62, 0.5, "", "[1", "5", "[]", b"", b"\0" * 7, CPU, Place(99, -1), Handle(0))
VALUES += (Handle(1), Handle(2, Tag.FUNCTION), Handle(1, Tag.OBJECT), wire.TypeValue(FLOAT32), tensor(1), tensor(2, ()))
VALUES += (tensor(2, (-2, -3)), tensor(2, (2**62, 0)), tensor(2, (1,) * 64), tensor(2, offset=2**63))


class Recorded(Channel):
    def __init__(self, content):
        reader = io.BytesIO(content)
        self.has_hung_up = lambda: reader.tell() == len(content)
        self.socket = SimpleNamespace(
            send=len, recv_into=reader.readinto, close=lambda: None, settimeout=lambda _: None
        )
        self.is_encrypted, self.deadline = False, math.inf


def _conversation(messages):
    """Each message is a packet's bytes, or its code, its values and what goes before them."""

    def pack(message):
        return message if isinstance(message, bytes) else wire.packet(*message)

    def changed(rng, message):
        if isinstance(message, bytes) or rng.random() < 0.4:
            body = mutate.of_bytes(rng, pack(message)[8:])
            return struct.pack("<Q", len(body)) + body
        code, values, *prefix = message
        at = rng.randrange(len(values) + 1)
        values = [*values[:at], *rng.sample(VALUES, rng.choice((0, 1, 1, 1, 2))), *values[at + 1 :]]
        return wire.packet(rng.choice((code, code, code, rng.choice(list(Code)))), values, *prefix)

    def make(rng):
        chosen = {rng.randrange(len(messages)) for _ in mutate.times(rng)}
        content = b"".join(changed(rng, x) if n in chosen else pack(x) for n, x in enumerate(messages))
        return mutate.of_bytes(rng, content) if rng.random() < 0.1 else content

    return make


def _raw(code, body):
    return wire.HEADER.pack(4 + len(body), code) + body


def rpc_server(folder):
    class Echo(Service):
        def find(self, name):
            return (lambda value, *rest: value) if name == "echo" else None

    span = wire.pack_tensor(tensor(2)) + wire.COUNT.pack(24)
    requests = [
        (Code.INITIALISE, [], wire.pack_string(wire.VERSION.encode())),
        (Code.GET_FUNCTION, ["echo"]),
        (Code.ALLOCATE, [CPU, 24, 64, wire.TypeValue(FLOAT32)]),
        (Code.ALLOCATE_TENSOR, [tensor(0), "global"]),
        _raw(Code.WRITE, span + bytes(24)),
        (Code.COPY, [tensor(2), tensor(3), Handle(0)]),
        (Code.CALL, [tensor(3), 1, 0.5, "text", b"bytes", None, CPU], wire.COUNT.pack(1)),
        _raw(Code.READ, span),
        (Code.GET_ATTRIBUTE, [CPU, 8]),
        (Code.SYNCHRONIZE, [CPU, Handle(0)]),
        (Code.FREE_DATA, [CPU, Handle(2)]),
        _raw(Code.SHUTDOWN, b""),
    ]
    return _conversation(requests), lambda content: Responder(Recorded(content), Echo(folder), [0]).serve()


def rpc_client(folder):
    def returns(*values):
        return Code.RETURN, values

    described = returns(Handle(1)), returns(Tag.TEXT, '["x86_64-linux-gnu", "generic", ["avx"], 2]')
    limits = [returns(x) for x in (1, 1, 1, 0, "x86_64", "name", 2, "[1, 1, 1]", 0)]
    array = returns(Handle(2)), returns(Tag.ARRAY, tensor(3), Handle(3)), _raw(Code.READ_REPLY, bytes(24))
    module = returns(Handle(4)), returns(Tag.MODULE, Handle(5))
    timed = returns(Handle(6)), returns(Tag.FUNCTION, Handle(7)), returns(Tag.BYTES, bytes(8))
    files = returns(Handle(8)), returns(Tag.TEXT, "a,b"), returns(Handle(9)), returns(Tag.BYTES, b"content")
    replies = [*described, *limits, *array, *module, *timed, *files, returns(Handle(10))]

    def talk(content):
        session = Session(Recorded(content), ADDRESS, math.inf)
        session.releases = collections.deque(maxlen=0)  # whose replies would be due at any moment
        remote = rpc.RPCSession(session)
        server_cpu(session)
        _ = remote.cpu().max_thread_dimensions
        if isinstance(result := remote.get_function("array")(), nd.NDArray):
            result.numpy()
        remote.load_module("lib.so").time_evaluator("f", remote.cpu())()
        remote.listdir()
        remote.download("a")
        nd.empty((2,), device=remote.cpu())

    return _conversation(replies), talk


def _json_conversation(messages):
    def make(rng):
        chosen = {rng.randrange(len(messages)) for _ in mutate.times(rng)}
        texts = [mutate.of_json(rng, x) if n in chosen else json.dumps(x).encode() for n, x in enumerate(messages)]
        content = struct.pack("<i", tracker.TRACKER_MAGIC) + b"".join(struct.pack("<i", len(x)) + x for x in texts)
        return mutate.of_bytes(rng, content) if rng.random() < 0.1 else content

    return make


def rpc_tracker(folder):
    info, offer = {"key": "server:pi", "addr": [None, 9090]}, [3, "pi", [9090, "pi:0.5"], None]
    asks = [[1], [5, info], offer, [7], [6], [4, "pi", "", 1], [6], [2, "stop"], offer, [6]]

    def talk(content):
        served, peer = tracker.Tracker(None, ""), tracker._Peer(Recorded(content), "memory")
        served._peers.append(peer)
        with mock.patch.object(tracker, "_LOOK_SECONDS", 0), mock.patch.object(tracker, "log"):
            peer.channel.has_hung_up = mock.Mock(side_effect=[False, *[True] * 99])
            served._talk(peer)
        assert not served._peers
        assert not any(queue.offers or queue.requests for queue in served._queues.values())

    return _json_conversation(asks), talk


def rpc_summary(folder):
    servers = [{"key": "server:pi", "addr": ["board", 9090]}]
    reply = [0, {"queue_info": {"pi": {"free": 1, "pending": 0}}, "server_info": servers}]

    def talk(content):
        with mock.patch.object(tracker, "open_channel", lambda *_: Recorded(content)):
            tracker.format_summary(tracker.summary(ADDRESS, ""))

    return _json_conversation([reply]), talk


PARSERS = (rpc_server, rpc_client, rpc_tracker, rpc_summary)
