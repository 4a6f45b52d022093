"""The protocol's numbers and messages, for programs that talk to a tracker by hand."""

from __future__ import annotations

import json
import secrets
import socket
import struct
import time
from collections.abc import Container
from typing import Any

from tilewright.parsing import parse_json
from tilewright.rpc import wire
from tilewright.rpc.channel import MAX_TEXT_BYTES, Address
from tilewright.rpc.tracker import TRACKER_MAGIC, Ask
from tvm.error import TVMError

RPC_MAGIC = RPC_CODE_SUCCESS = wire.SERVER_MAGIC
RPC_CODE_DUPLICATE, RPC_CODE_MISMATCH = wire.KEY_IN_USE, wire.KEY_MISMATCH
RPC_TRACKER_MAGIC = TRACKER_MAGIC
RPC_SESS_MASK = 128


class TrackerCode:
    FAIL, SUCCESS = -1, 0
    PING, STOP, PUT, REQUEST, UPDATE_INFO, SUMMARY, GET_PENDING_MATCHKEYS = map(int, Ask)


def get_addr_family(addr: Address) -> socket.AddressFamily:
    return socket.getaddrinfo(*addr, type=socket.SOCK_STREAM)[0][0]


def recvall(sock: socket.socket, nbytes: int) -> bytes:
    received = bytearray()
    while len(received) < nbytes:
        if not (piece := sock.recv(min(nbytes - len(received), 1 << 20))):
            raise ConnectionResetError("the other end closed the connection")
        received += piece
    return bytes(received)


def sendjson(sock: socket.socket, data: object) -> None:
    text = json.dumps(data).encode()
    sock.sendall(struct.pack("<i", len(text)) + text)


def recvjson(sock: socket.socket) -> Any:
    (length,) = struct.unpack("<i", recvall(sock, 4))
    if not 0 <= length <= MAX_TEXT_BYTES:
        raise TVMError(f"a message has at most {MAX_TEXT_BYTES:,} bytes, not {length:,}")
    return parse_json(recvall(sock, length).decode())


def random_key(prefix: str, delimiter: str = ":", cmap: Container[str] | None = None) -> str:
    while (key := f"{prefix}{delimiter}{secrets.randbits(64)}") in (cmap or ()):
        pass
    return key


def split_random_key(key: str, delimiter: str = ":") -> list[str]:
    return key.rsplit(delimiter, 1)


def connect_with_retry(addr: Address, timeout: float = 60, retry_period: float = 5) -> socket.socket:
    deadline = time.monotonic() + timeout
    while True:
        try:
            return socket.create_connection(addr)
        except ConnectionRefusedError:
            if time.monotonic() + retry_period > deadline:
                raise TVMError(f"nothing answered at {addr[0]}:{addr[1]} within {timeout} s") from None
            time.sleep(retry_period)
