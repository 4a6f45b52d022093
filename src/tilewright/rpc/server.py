"""The server: it admits one client at a time, and gives each a process and a folder that end with the session."""

from __future__ import annotations

import contextlib
import importlib
import math
import mmap
import os
import re
import secrets
import select
import shutil
import signal
import socket
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from tilewright.errors import Error
from tilewright.rpc import wire
from tilewright.rpc.channel import HANG_UP, Address, Broken, Channel, is_loopback, show
from tilewright.rpc.responder import Responder
from tilewright.rpc.security import Gate, open_channel, require_answer
from tilewright.rpc.tracker import Ask, TrackerClient, log

FOLDER_PREFIX = "tilewright-rpc-"
_TICK_SECONDS = 1.0
# A client that was given this server and hasn't come by then has lost its turn.
_UNCLAIMED_SECONDS = 8.0


class Listing:
    """The server's entry at a tracker, which it makes again whenever that is lost."""

    def __init__(self, tracker: Address, secret: str, key: str, host: str | None, port: int) -> None:
        self._address, self._secret, self._key, self._host, self._port = tracker, secret, key, host, port
        self._tracker: TrackerClient | None = None
        self.match_key: str | None = None
        self._last_seen, self._due, self._problem = 0.0, 0.0, ""

    def keep(self, is_free: bool) -> None:
        must_offer = is_free and self.match_key is None and self._tracker is not None
        if time.monotonic() < self._due and not must_offer:
            return
        try:
            self._refresh(is_free)
            self._problem = ""
        except Error as error:
            if str(error) != self._problem:
                log.warning("%s; trying again every second", error)
            self._problem = str(error)
            self.close()
        self._due = time.monotonic() + _TICK_SECONDS

    def _refresh(self, is_free: bool) -> None:
        if self._tracker is None:
            self._tracker, self.match_key = TrackerClient(self._address, self._secret), None
            self._tracker.ask(Ask.UPDATE_INFO, {"key": f"server:{self._key}", "addr": [self._host, self._port]})
            log.info("registered as %r with the tracker at %s", self._key, show(self._address))
        if isinstance(pending := self._tracker.ask(Ask.PENDING_KEYS), list) and self.match_key in pending:
            self._last_seen = time.monotonic()
        elif is_free and (self.match_key is None or time.monotonic() > self._last_seen + _UNCLAIMED_SECONDS):
            self.match_key, self._last_seen = f"{self._key}:0.{secrets.randbelow(10**30)}", time.monotonic()
            self._tracker.ask(Ask.PUT, self._key, [self._port, self.match_key], self._host)

    def close(self) -> None:
        if self._tracker is not None:
            self._tracker.close()
        self._tracker = None


class Server:
    """It never opens a device itself, since a driver's state doesn't survive a fork."""

    def __init__(
        self,
        listener: socket.socket,
        secret: str,
        service: str,
        key: str = "",
        tracker: Sequence[str | int] | None = None,
        advertised: str | None = None,
        time_limit: float = 0,
        proxy: Sequence[str | int] | None = None,
    ) -> None:
        """`service` names a subclass of `Service` as module:class. A `time_limit` caps what clients ask for.

        With a `proxy`, clients come only through that.
        """
        if proxy and tracker:
            raise Error("a server behind a proxy has no tracker of its own; give the tracker to the proxy")
        self._proxy, self._secret = (str(proxy[0]), int(proxy[1])) if proxy else None, secret
        if any(character.isspace() for character in key) or (tracker and not key):
            raise Error(f"a server's key is one word, which a tracker requires, not {key!r}")
        module, _, name = service.partition(":")
        self._service, self._gate = getattr(importlib.import_module(module), name), Gate(secret)
        self._listener, self._key, self._time_limit = listener, key, time_limit or math.inf
        self._listing = None
        if tracker:
            host, port = listener.getsockname()[:2]
            shown = advertised or (None if host in ("0.0.0.0", "::") else host)
            self._listing = Listing((str(tracker[0]), int(tracker[1])), secret, key, shown, port)
            if not advertised and is_loopback(host) and not re.fullmatch(r"localhost|127\..*|::1", str(tracker[0])):
                log.warning("this server listens on loopback, so the tracker's clients elsewhere can't reach it")

    def serve(self, on_ready: Callable[[], None]) -> None:
        if self._proxy:
            on_ready()
            self._serve_through(self._proxy)
        self._listener.settimeout(_TICK_SECONDS)
        self._keep_listed(is_free=True)
        on_ready()
        while True:
            self._keep_listed(is_free=True)
            try:
                connection, address = self._listener.accept()
            except (TimeoutError, ConnectionError):
                continue
            with contextlib.closing(Channel(connection)) as channel:
                try:
                    seconds = self._greet(channel)
                    log.info("%s: a session begins", show(address))
                    log.info("%s: %s", show(address), self._supervise(channel, seconds))
                except (Error, OSError) as error:
                    log.warning("%s was turned away: %s", show(address), error)

    def _serve_through(self, proxy: Address) -> NoReturn:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        problem = ""
        while self._listener.fileno() >= 0:
            try:
                with contextlib.closing(open_channel(proxy, self._secret)) as channel:
                    channel.send_integer(wire.SERVER_MAGIC)
                    channel.send_text(f"server:{self._key}")
                    if (answer := channel.read_integer(patient=True)) != wire.KEY_MISMATCH:  # or no client came
                        require_answer(answer, wire.SERVER_MAGIC, proxy, "a proxy that takes this key")
                        seconds, problem = self._seconds(channel.read_text().split()), ""
                        log.info("%s: %s", show(proxy), self._supervise(channel, seconds))
            except (Error, OSError) as error:
                if str(error) != problem:
                    log.warning("%s; trying again every second", error)
                problem = str(error)
                time.sleep(_TICK_SECONDS)
        raise KeyboardInterrupt

    def _seconds(self, options: Sequence[str]) -> float:
        limits = [float(x[1]) for option in options if (x := re.fullmatch(r"-timeout=(\d+\.?\d*(e[-+]?\d+)?)", option))]
        return min([self._time_limit, *filter(None, limits)])

    def _keep_listed(self, is_free: bool) -> None:
        if self._listing:
            self._listing.keep(is_free)

    def _greet(self, channel: Channel) -> float:
        """Gives the session's time limit."""
        self._gate.admit(channel, wire.SERVER_MAGIC)
        name, *options = channel.read_text().split() or [""]
        expected = self._listing.match_key if self._listing else self._key
        if expected is None or name != f"client:{expected}":
            channel.send_integer(wire.KEY_MISMATCH)
            raise Error("its key doesn't match")
        if self._listing:
            self._listing.match_key = None
        channel.deadline = math.inf
        channel.send_integer(wire.SERVER_MAGIC)
        channel.send_text(f"server:{self._key}")
        return self._seconds(options)

    def _supervise(self, channel: Channel, seconds: float) -> str:
        """Runs a session to its end, and says what that was."""
        # The worker makes the folder, so that there is no moment at which killing the server would leave it.
        folder = Path(tempfile.gettempdir(), FOLDER_PREFIX + secrets.token_hex(8))
        replying, (lifeline, workers_end) = mmap.mmap(-1, 1), socket.socketpair()
        with replying, lifeline, workers_end:
            if (worker := os.fork()) == 0:
                lifeline.close()
                self._work(channel, folder, workers_end, replying)
            workers_end.close()
            try:
                has_expired = self._watch(channel, lifeline, time.monotonic() + seconds)
            finally:
                status = _end(worker, folder)
            if has_expired:
                ending = f"{wire.TIMEOUT_PREFIX} the session's time limit of {seconds:g} s ran out"
            elif status == 0 or channel.has_hung_up():
                return "the session is over"
            else:
                cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
                ending = f"the session's process crashed ({cause}), which ends the session"
            # The state of TLS died with the worker.
            if not (channel.is_encrypted or replying[0]):
                with contextlib.suppress(Broken):
                    channel.send(wire.packet(wire.Code.EXCEPTION, [ending]))
            return ending

    def _watch(self, channel: Channel, lifeline: socket.socket, expiry: float) -> bool:
        """Waits until the worker or the client has gone, or the time is up. Tells whether it is."""
        poll = select.poll()
        poll.register(lifeline, select.POLLIN)
        poll.register(channel.socket, HANG_UP)
        while (left := expiry - time.monotonic()) > 0:
            if poll.poll(min(left, _TICK_SECONDS) * 1e3):
                return False
            self._keep_listed(is_free=False)
        return True

    def _work(self, channel: Channel, folder: Path, lifeline: socket.socket, replying: mmap.mmap) -> NoReturn:
        def leave(status: int) -> NoReturn:
            shutil.rmtree(folder, ignore_errors=True)
            os._exit(status)

        def follow_server() -> None:
            with contextlib.suppress(OSError):
                lifeline.recv(1)
            shutil.rmtree(folder, ignore_errors=True)
            os.killpg(0, signal.SIGKILL)

        try:
            os.setsid()
            self._listener.close()
            if self._listing:
                self._listing.close()
            folder.mkdir(0o700)
            threading.Thread(target=follow_server, daemon=True).start()
            responder = Responder(channel, self._service(folder), replying)
            try:
                responder.serve()
            except Broken as error:
                with contextlib.suppress(Broken):
                    responder.send(wire.packet(wire.Code.EXCEPTION, [f"{error}, which ends the session"]))
        except BaseException:
            traceback.print_exc()
            leave(1)
        leave(0)


def _end(worker: int, folder: Path) -> int:
    """Ends a worker and what it started, and gives its exit status."""
    shutil.rmtree(folder, ignore_errors=True)  # first too, in case this process is killed next
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(OSError):
            kill(worker, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    shutil.rmtree(folder, ignore_errors=True)
    return status
