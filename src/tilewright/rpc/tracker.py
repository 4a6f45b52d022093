"""The tracker, which hands free servers to waiting clients, and the connection that either has with it."""

from __future__ import annotations

import contextlib
import enum
import itertools
import logging
import math
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tilewright.errors import Error
from tilewright.rpc import client
from tilewright.rpc.channel import Address, Broken, Channel, show
from tilewright.rpc.security import Gate, Refused, open_channel, require_answer

TRACKER_MAGIC = 0x2F271
MAX_CONNECTIONS, MAX_OFFERS, MAX_KEY_LENGTH = 1000, 1000, 1000
_LOOK_SECONDS = 0.25
_KEYS_REMEMBERED = 200
log = logging.getLogger("tilewright.rpc")


class Ask(enum.IntEnum):
    PING = 1
    STOP = 2
    PUT = 3
    REQUEST = 4
    UPDATE_INFO = 5
    SUMMARY = 6
    PENDING_KEYS = 7


@dataclass(eq=False)
class _Peer:
    channel: Channel
    host: str
    info: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class _Offer:
    peer: _Peer
    host: str
    port: int
    match_key: str


@dataclass(eq=False)
class _Request:
    peer: _Peer
    rank: tuple[float, int]
    offer: _Offer | None = None
    is_served: threading.Event = field(default_factory=threading.Event)


@dataclass
class _Queue:
    offers: list[_Offer] = field(default_factory=list)
    requests: list[_Request] = field(default_factory=list)

    def match(self) -> None:
        while self.offers and self.requests:
            request = min(self.requests, key=lambda each: each.rank)
            self.requests.remove(request)
            if not request.peer.channel.has_hung_up():
                request.offer = self.offers.pop(0)
            request.is_served.set()


class Tracker:
    """Each connection has a thread."""

    def __init__(self, listener: socket.socket, secret: str) -> None:
        self._listener, self._gate = listener, Gate(secret)
        self._lock, self._arrivals = threading.Lock(), itertools.count()
        self._queues: defaultdict[str, _Queue] = defaultdict(_Queue)
        self._peers: list[_Peer] = []

    def serve(self, on_ready: Callable[[], None]) -> None:
        on_ready()
        while self._listener.fileno() >= 0:
            try:
                connection, address = self._listener.accept()
            except OSError as error:
                log.warning("can't accept a connection: %s", error)
                time.sleep(_LOOK_SECONDS)
                continue
            with self._lock:
                if len(self._peers) >= MAX_CONNECTIONS:
                    connection.close()
                    continue
                self._peers.append(peer := _Peer(Channel(connection), address[0]))
            threading.Thread(target=self._talk, args=(peer,), daemon=True).start()

    def _talk(self, peer: _Peer) -> None:
        channel = peer.channel
        try:
            self._gate.admit(channel, TRACKER_MAGIC)
            channel.deadline = math.inf
            channel.send_integer(TRACKER_MAGIC)
            while True:
                channel.send_json(self._answer(peer, channel.read_json(patient=True)))
        except Error as error:
            log.log(logging.WARNING if isinstance(error, Refused) else logging.DEBUG, "%s: %s", peer.host, error)
        finally:
            with self._lock:
                self._peers.remove(peer)
                for queue in self._queues.values():
                    queue.offers = [offer for offer in queue.offers if offer.peer is not peer]
                    queue.requests = [request for request in queue.requests if request.peer is not peer]
                if len(self._queues) > _KEYS_REMEMBERED:
                    self._forget_idle_keys()
            channel.close()

    def _forget_idle_keys(self) -> None:
        """A key stays while a server has it, even a busy one."""
        served = {peer.info.get("key") for peer in self._peers}
        for key, queue in list(self._queues.items()):
            if not (queue.offers or queue.requests or f"server:{key}" in served):
                del self._queues[key]

    def _answer(self, peer: _Peer, message: Any) -> Any:
        match message:
            case [Ask.REQUEST, str(key), _, int(priority) | float(priority)] if (
                len(key) <= MAX_KEY_LENGTH and abs(priority) < math.inf
            ):
                offer = self._wait_for_server(peer, key, priority)
                return [0, [offer.host, offer.port, offer.match_key]]
        with self._lock:
            offered = [x.match_key for queue in self._queues.values() for x in queue.offers if x.peer is peer]
            match message:
                case [Ask.PING]:
                    return 0
                case [Ask.STOP, _]:
                    return -1  # only a signal stops this tracker
                case [Ask.PUT, str(key), [int(port), str(match_key)], *rest] if len(offered) < MAX_OFFERS:
                    host = rest[0] if rest and isinstance(rest[0], str) else peer.host
                    if max(len(key), len(match_key), len(host)) <= MAX_KEY_LENGTH:
                        self._queues[key].offers.append(_Offer(peer, host, port, match_key))
                        self._queues[key].match()
                        return 0
                case [Ask.UPDATE_INFO, {"key": str(key)} as info] if len(str(info)) <= 2 * MAX_KEY_LENGTH:
                    given = x if isinstance(x := info.get("addr"), list) and len(x) == 2 else [None, 0]
                    peer.info = info | {"addr": [given[0] or peer.host, given[1]]}
                    return 0
                case [Ask.SUMMARY]:
                    queues = {
                        key: {"free": len(x.offers), "pending": len(x.requests)} for key, x in self._queues.items()
                    }
                    servers = [x.info for x in self._peers if x.info.get("key", "").startswith("server")]
                    return [0, {"queue_info": queues, "server_info": servers}]
                case [Ask.PENDING_KEYS]:
                    return offered
        raise Broken("the peer sent a request that is unknown or too large")

    def _wait_for_server(self, peer: _Peer, key: str, priority: float) -> _Offer:
        with self._lock:
            self._queues[key].requests.append(request := _Request(peer, (-priority, next(self._arrivals))))
            self._queues[key].match()
        while not request.is_served.wait(_LOOK_SECONDS) and not peer.channel.has_hung_up():
            pass
        if request.offer is None:
            raise Broken("the client left the queue")
        return request.offer


class TrackerClient:
    def __init__(self, address: Address, secret: str) -> None:
        self.address, self._secret = address, secret
        self._channel = open_channel(address, secret)
        try:
            self._channel.send_integer(TRACKER_MAGIC)
            require_answer(self._channel.read_integer(), TRACKER_MAGIC, address, "an RPC tracker")
        except Error as error:
            self.close()
            raise type(error)(f"can't use the tracker at {show(address)}: {error}") from None

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError):
            self.close()

    def close(self) -> None:
        self._channel.close()

    def ask(self, *message: Any, patient: bool = False) -> Any:
        try:
            self._channel.send_json(message)
            return self._channel.read_json(patient)
        except Broken as error:
            raise Broken(f"the tracker at {show(self.address)} didn't answer: {error}") from None


def summary(address: Address, secret: str) -> dict[str, Any]:
    with contextlib.closing(TrackerClient(address, secret)) as tracker:
        match tracker.ask(Ask.SUMMARY):
            case [0, {"queue_info": dict(queues), "server_info": list(servers)} as found]:
                if all(map(_is_queue, queues.values())) and all(map(_is_server, servers)):
                    return found
    raise Error(f"the tracker at {show(address)} gave no summary")


def _is_queue(entry: Any) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), int) for key in ("free", "pending"))


def _is_server(entry: Any) -> bool:
    return isinstance(entry, dict) and "key" in entry and isinstance(entry.get("addr", []), list)


def format_summary(found: dict[str, Any]) -> list[str]:
    servers = [(str(x["key"]), ":".join(map(str, x.get("addr", ())))) for x in found["server_info"]]
    lines = [f"{'server':24} key", *(f"{where:24} {key.partition(':')[2]}" for key, where in sorted(servers)), ""]
    lines.append(f"{'key':24} total  free  pending")
    for key, queue in sorted(found["queue_info"].items()):
        total = sum(name == f"server:{key}" for name, _ in servers)
        lines.append(f"{key:24} {total:5} {queue['free']:5} {queue['pending']:8}")
    return lines


def request(
    address: Address, key: str, secret: str, priority: float = 1, time_limit: float = 0, tries: int = 5
) -> client.Session:
    """Waits, without limit, for a free server. It queues again if that server or the tracker has gone."""
    problem = ""
    for attempt in range(tries):
        time.sleep(min(0.25 * attempt, 2))
        try:
            with contextlib.closing(TrackerClient(address, secret)) as tracker:
                reply = tracker.ask(Ask.REQUEST, key, "", priority, patient=True)
            match reply:
                case [0, [str(host), int(port), str(match_key)]]:
                    return client.connect((host, port), match_key, time_limit, secret, patient=False)
            problem = f"the tracker answered {reply!r:.200}"
        except Refused:
            raise
        except Error as error:
            problem = str(error)
    raise Error(f"no server with the key {key!r} could be had in {tries} tries; the last time, {problem}")
