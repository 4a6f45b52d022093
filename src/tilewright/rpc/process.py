"""Runs a server, a tracker or a proxy, in this process or in another that ends when this one does."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import signal
import socket
import stat
import subprocess
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from tilewright.errors import Error
from tilewright.rpc.channel import Channel, is_loopback, listen, show
from tilewright.rpc.proxy import Proxy
from tilewright.rpc.security import SECRET_VARIABLE, find_secret
from tilewright.rpc.server import Server
from tilewright.rpc.tracker import Tracker

_ROLES: dict[str, Any] = {"server": Server, "tracker": Tracker, "proxy": Proxy}
_RISKS = {"server": "run code on this machine", "tracker": "take its servers, or pose as one"}
_RISKS["proxy"] = _RISKS["tracker"]
_START = "import sys; sys.path[:] = sys.argv[3:]; from tilewright.rpc.process import _spawned; _spawned()"


def _exposure(role: str, host: str, secret: str) -> str | None:
    if secret or is_loopback(host):
        return None
    return f"an RPC {role} on {host or 'every address'} with no secret lets anyone who can reach it {_RISKS[role]}"


def _serve(role: str, listener: socket.socket, options: dict[str, Any], on_ready: Callable[[], None]) -> None:
    def stop(number: int, frame: object) -> None:
        # Code that cleans up may turn the exception into another, which is handled. A closed listener stays closed.
        listener.close()
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    with contextlib.suppress(KeyboardInterrupt), listener:
        try:
            _ROLES[role](listener, **options).serve(on_ready)
        except OSError:
            if listener.fileno() >= 0:
                raise


def serve(role: str, where: tuple[str, int, int], insecure: bool, silent: bool, **options: Any) -> None:
    """For a command: serves until it is interrupted or terminated. `where` is a host and a range of ports."""
    options["secret"] = find_secret(None)
    if (risk := _exposure(role, where[0], options["secret"])) and not insecure:
        raise Error(f"{risk}. Set {SECRET_VARIABLE} at each end, or on a network that you trust, pass --insecure.")
    logging.basicConfig(format="%(asctime)s %(message)s", level=logging.ERROR if silent else logging.INFO)
    listener = listen(*where)
    protection = "with a secret" if options["secret"] else "with no secret"
    announcement = f"{role} listening on {show(listener.getsockname())} {protection}"
    _serve(role, listener, options, lambda: print(announcement, flush=True))


class Background:
    """Ready once it is made. It needs no `__main__` guard, since the user's script is not imported again."""

    def __init__(
        self,
        role: str,
        host: str,
        port: int,
        port_end: int,
        *,
        fork: bool = False,
        prepare: Callable[[], object] | None = None,
        silent: bool = False,
        **options: Any,
    ) -> None:
        """With `fork` it has this process's Python objects, but can't use a GPU that this process has opened.

        A fork calls `prepare` before it serves.
        """
        if risk := _exposure(role, host, options["secret"]):
            warnings.warn(f"{risk}; pass secret= or set {SECRET_VARIABLE}", stacklevel=3)
        ours, theirs = socket.socketpair()
        with theirs, listen(host, port, port_end) as listener:
            self.host, self.port = host, listener.getsockname()[1]
            self.pid, wait = _fork(listener, theirs, prepare) if fork else _spawn(listener, theirs)
        lifeline = Channel(ours)
        self._finalizer = weakref.finalize(self, _stop, os.getpid(), self.pid, wait, lifeline)
        try:
            lifeline.send_json([role, options, silent])
            problem = lifeline.read_json(patient=True)
        except Error:
            problem = "its process ended at once"
        if problem:
            self.terminate()
            raise Error(f"the RPC {role} can't start: {problem}")

    def terminate(self) -> None:
        self._finalizer()


def _stop(owner: int, pid: int, wait: Callable[[], object], lifeline: Channel) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGTERM)
            wait()
    lifeline.close()


def _spawn(listener: socket.socket, lifeline: socket.socket) -> tuple[int, Callable[[], object]]:
    files = listener.fileno(), lifeline.fileno()
    command = [sys.executable, "-c", _START, *map(str, files), *map(str, sys.path)]
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=files, start_new_session=True)
    return process.pid, process.wait


def _spawned() -> None:
    listener, lifeline = (socket.socket(fileno=int(number)) for number in sys.argv[1:3])
    _run_child(listener, lifeline)


def _fork(
    listener: socket.socket, lifeline: socket.socket, prepare: Callable[[], object] | None
) -> tuple[int, Callable[[], object]]:
    if pid := os.fork():
        return pid, lambda: os.waitpid(pid, 0)
    try:
        gc.freeze()
        os.setsid()
        # Copies of the parent's connections would keep them open. Their numbers stay taken, as objects own them.
        nothing = os.open(os.devnull, os.O_RDWR)
        for number in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2, listener.fileno(), lifeline.fileno()}:
            with contextlib.suppress(OSError):
                if stat.S_IFMT(os.fstat(number).st_mode) in (stat.S_IFSOCK, stat.S_IFIFO):
                    os.dup2(nothing, number)
        _run_child(listener, lifeline, prepare)
    finally:
        os._exit(0)


def _run_child(listener: socket.socket, lifeline: socket.socket, prepare: Callable[[], object] | None = None) -> None:
    channel = Channel(lifeline)

    def follow_parent() -> None:
        with contextlib.suppress(Error):
            channel.read(1, patient=True)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def on_ready() -> None:
        channel.send_json(None)
        threading.Thread(target=follow_parent, daemon=True).start()

    try:
        role, options, silent = channel.read_json(patient=True)
        logging.getLogger("tilewright.rpc").setLevel(logging.ERROR if silent else logging.WARNING)
        if prepare:
            try:
                prepare()
            except Exception as error:
                raise Error(f"{type(error).__name__}: {error}") from None
        _serve(role, listener, options, on_ready)
    except Error as error:
        with contextlib.suppress(Error):
            channel.send_json(str(error))
