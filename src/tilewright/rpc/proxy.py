"""The proxy: servers that can't be reached dial it, and it joins each to a client that asks for its key."""

from __future__ import annotations

import contextlib
import math
import queue
import select
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tilewright.errors import Error
from tilewright.rpc import wire
from tilewright.rpc.channel import Address, Channel, show
from tilewright.rpc.security import Gate
from tilewright.rpc.server import Listing
from tilewright.rpc.tracker import log

MAX_CONNECTIONS = 256
_TICK_SECONDS = 0.05
_CHUNK_BYTES = 1 << 18


@dataclass(eq=False)
class _Offer:
    """A server that waits. Its thread runs the session, once it is handed a client and that one's greeting."""

    greeting: str
    key: str | None
    """What a client must ask for."""
    clients: queue.SimpleQueue[tuple[Channel, str]] = field(default_factory=queue.SimpleQueue)


class Proxy:
    def __init__(
        self,
        listener: socket.socket,
        secret: str,
        tracker: Sequence[str | int] | None = None,
        client_seconds: float = 600,
        server_seconds: float = 600,
    ) -> None:
        """A client or a server that has waited so many seconds for the other is turned away."""
        self._listener, self._secret, self._gate = listener, secret, Gate(secret)
        self._tracker = (str(tracker[0]), int(tracker[1])) if tracker else None
        self._client_seconds, self._server_seconds = client_seconds, server_seconds
        self._offers: list[_Offer] = []
        self._lock, self._room = threading.Lock(), threading.Semaphore(MAX_CONNECTIONS)

    def serve(self, on_ready: Callable[[], None]) -> None:
        on_ready()
        while True:
            with contextlib.suppress(ConnectionError):
                connection, address = self._listener.accept()
                if self._room.acquire(blocking=False):
                    threading.Thread(target=self._attend, args=(Channel(connection), address), daemon=True).start()
                else:
                    connection.close()

    def _attend(self, channel: Channel, address: Address) -> None:
        is_handed_over = False
        try:
            self._gate.admit(channel, wire.SERVER_MAGIC)
            greeting, channel.deadline = channel.read_text(), math.inf
            role, _, key = greeting.partition(" ")[0].partition(":")
            if role == "server":
                self._offer(channel, _Offer(greeting, None if self._tracker else key), key)
            elif role == "client":
                is_handed_over = self._ask(channel, greeting, key)
        except (Error, OSError) as error:
            log.warning("%s: %s", show(address), error)
        finally:
            self._room.release()
            if not is_handed_over:
                channel.close()

    def _ask(self, channel: Channel, greeting: str, key: str) -> bool:
        # A tracker hands out only keys that are on offer, so there is nothing to wait for.
        expiry = time.monotonic() + (1 if self._tracker else self._client_seconds)
        while time.monotonic() < expiry and not channel.has_hung_up():
            with self._lock:
                if offer := next((each for each in self._offers if each.key == key), None):
                    self._offers.remove(offer)
                    offer.clients.put((channel, greeting))
                    return True
            time.sleep(_TICK_SECONDS)
        channel.send_integer(wire.KEY_MISMATCH)
        return False

    def _offer(self, server: Channel, offer: _Offer, key: str) -> None:
        with self._lock:
            self._offers.append(offer)
        try:
            self._wait(server, offer, key)
        finally:
            with self._lock, contextlib.suppress(ValueError):
                self._offers.remove(offer)
        if offer.clients.empty():
            server.send_integer(wire.KEY_MISMATCH)
            return
        client, greeting = offer.clients.get()
        with contextlib.closing(client):
            for channel, others in ((server, greeting), (client, offer.greeting)):
                channel.send_integer(wire.SERVER_MAGIC)
                channel.send_text(others)
            _relay(server, client)

    def _wait(self, server: Channel, offer: _Offer, key: str) -> None:
        """Until it has a client, has gone or has waited too long. Meanwhile the tracker lists it."""
        host, port = self._listener.getsockname()[:2]
        shown = None if host in ("0.0.0.0", "::") else host
        listing = Listing(self._tracker, self._secret, key, shown, port) if self._tracker else None
        expiry = math.inf if listing else time.monotonic() + self._server_seconds
        try:
            while offer.clients.empty() and time.monotonic() < expiry and not server.has_hung_up():
                if listing:
                    listing.keep(is_free=True)
                    offer.key = listing.match_key
                time.sleep(_TICK_SECONDS)
        finally:
            if listing:
                listing.close()


def _relay(one: Channel, other: Channel) -> None:
    """Until either end closes. A read takes a whole record of TLS, so none is left where `poll` can't see it."""
    poll, ends = select.poll(), {one.socket.fileno(): (one, other), other.socket.fileno(): (other, one)}
    for channel in (one, other):
        channel.socket.settimeout(None)
        poll.register(channel.socket, select.POLLIN)
    while True:
        for number, _ in poll.poll():
            source, destination = ends[number]
            if not (content := source.socket.recv(_CHUNK_BYTES)):
                return
            destination.send(content)
