"""TCP connections on which a message that has begun must keep coming."""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import json
import math
import select
import socket
import struct
import time
from typing import Any, TypeAlias

from tilewright.errors import Error
from tilewright.parsing import parse_json

LOOPBACK = "127.0.0.1"
STALL_SECONDS = 10.0
MAX_TEXT_BYTES = 1 << 20
# A peer whose machine is gone is noticed after about half a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
HANG_UP = getattr(select, "POLLRDHUP", select.POLLHUP)
_INTEGER = struct.Struct("<i")

Address: TypeAlias = tuple[str, int]


class Broken(Error):
    """The connection is of no more use."""


class Channel:
    def __init__(self, connection: socket.socket, stall_seconds: float = STALL_SECONDS) -> None:
        self.socket, self.is_encrypted = connection, False
        self.deadline = math.inf
        """When reading gives up, on the monotonic clock, even if bytes still trickle in."""
        connection.settimeout(stall_seconds)
        if connection.family != socket.AF_UNIX:
            options = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1), (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]
            options += [
                (socket.IPPROTO_TCP, getattr(socket, k), n) for k, n in _KEEPALIVE.items() if hasattr(socket, k)
            ]
            for option in options:
                with contextlib.suppress(OSError):
                    connection.setsockopt(*option)

    def send(self, content: Any) -> None:
        rest = memoryview(content).cast("B")
        try:
            while rest:
                rest = rest[self.socket.send(rest) :]
        except OSError as error:
            raise Broken(f"the connection was lost ({error.strerror or error})") from None

    def read_into(self, buffer: Any, patient: bool = False) -> None:
        """A `patient` reader waits for the first byte without limit."""
        rest = memoryview(buffer).cast("B")
        while rest:
            if time.monotonic() > self.deadline:
                raise Broken("the peer took too long")
            try:
                count = self.socket.recv_into(rest)
            except OSError as error:
                if not isinstance(error, TimeoutError) or error.errno == errno.ETIMEDOUT:
                    raise Broken(f"the connection was lost ({error.strerror or error})") from None
                if patient:
                    continue
                raise Broken(f"the peer sent nothing for {self.socket.gettimeout():g} s") from None
            if count == 0:
                raise Broken("the connection was closed")
            rest, patient = rest[count:], False

    def read(self, nbytes: int, patient: bool = False) -> bytearray:
        content = bytearray(nbytes)
        self.read_into(content, patient)
        return content

    def send_integer(self, number: int) -> None:
        self.send(_INTEGER.pack(number))

    def read_integer(self, patient: bool = False) -> int:
        return _INTEGER.unpack(self.read(_INTEGER.size, patient))[0]

    def send_text(self, text: str) -> None:
        self.send(_INTEGER.pack(len(content := text.encode())) + content)

    def read_text(self, patient: bool = False) -> str:
        if not 0 <= (nbytes := self.read_integer(patient)) <= MAX_TEXT_BYTES:
            raise Broken(f"a message of {nbytes:,} bytes was refused: the limit is {MAX_TEXT_BYTES:,}")
        return self.read(nbytes).decode(errors="replace")

    def send_json(self, value: Any) -> None:
        self.send_text(json.dumps(value))

    def read_json(self, patient: bool = False) -> Any:
        try:
            return parse_json(self.read_text(patient))
        except ValueError:
            raise Broken("the peer sent a message that is not JSON") from None

    def has_hung_up(self) -> bool:
        poll = select.poll()
        poll.register(self.socket, HANG_UP)
        return bool(poll.poll(0))

    def close(self) -> None:
        self.socket.close()


def show(address: Address) -> str:
    return f"[{address[0]}]:{address[1]}" if ":" in address[0] else f"{address[0]}:{address[1]}"


def parse_address(text: str) -> Address:
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536):
        raise Error(f"expected an address as HOST:PORT, not {text!r}")
    return host.strip("[]"), int(port)


def dial(address: Address, stall_seconds: float = STALL_SECONDS) -> Channel:
    try:
        return Channel(socket.create_connection(address, STALL_SECONDS), stall_seconds)
    except (OSError, OverflowError, UnicodeError) as error:
        raise Broken(f"can't connect to {show(address)}: {getattr(error, 'strerror', None) or error}") from None


def _resolve(host: str) -> tuple[socket.AddressFamily, str]:
    """IPv4 if the name has both kinds, as classic peers expect."""
    try:
        found = socket.getaddrinfo(host or None, 0, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise Error(f"can't listen on {host!r}: {getattr(error, 'strerror', None) or error}") from None
    return min((family, str(address[0])) for family, _, _, _, address in found)


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(_resolve(host)[1]).is_loopback


def listen(host: str, port: int, port_end: int) -> socket.socket:
    """On the first free port from `port` up to but not including `port_end`. Port 0 lets the system choose."""
    family, number = _resolve(host)
    ports = range(port, max(port_end, port + 1))
    for each in ports:
        try:
            return socket.create_server((number, each), family=family, backlog=256)
        except (OSError, OverflowError) as error:
            if getattr(error, "errno", None) != errno.EADDRINUSE:
                raise Error(f"can't listen on {show((host, each))}: {error}") from None
    raise Error(f"can't listen on {host}: no port from {ports[0]} to {ports[-1]} is free")
