"""Clients queue at a tracker while its servers are killed at random. All must end, and nothing may be left."""

from __future__ import annotations

import argparse
import collections
import contextlib
import os
import random
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import tvm
from tvm import rpc


def visit(tracker: rpc.TrackerSession, number: int, outcomes: list[str]) -> None:
    values = np.arange(1000) + number
    try:
        with tracker.request("crowd", priority=number % 3, session_timeout=60) as remote:
            remote.upload(values.tobytes(), "values")
            array = tvm.nd.array(values, remote.cpu())
            time.sleep(0.1)
            is_right = remote.download("values") == values.tobytes() == array.numpy().tobytes()
        outcomes.append("finished" if is_right else "wrong")
    except tvm.TVMError as error:
        print(f"client {number}: {error}")
        outcomes.append("told why")


def processes_using(folder: str) -> list[str]:
    """Every process that this one starts has the folder in its environment."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"TMPDIR={folder}\0".encode() in (process / "environ").read_bytes():
                found.append(process.name)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"clients": 50, "servers": 4, "kills": 8, "seed": 0, "seconds": 120}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    chance, outcomes, deadline = random.Random(options.seed), list[str](), time.monotonic() + options.seconds

    with tempfile.TemporaryDirectory() as folder:
        os.environ["TMPDIR"] = folder
        tracker = rpc.tracker.Tracker(port=0)

        def start() -> rpc.Server:
            return rpc.Server(port=0, tracker_addr=(tracker.host, tracker.port), key="crowd", silent=True)

        servers, session = [start() for _ in range(options.servers)], rpc.connect_tracker(tracker.host, tracker.port)
        clients = [
            threading.Thread(target=visit, args=(session, n, outcomes), daemon=True) for n in range(options.clients)
        ]
        for client in clients:
            client.start()
        killed = []
        for _ in range(options.kills):
            time.sleep(chance.uniform(0.03, 0.15))
            killed.append(servers.pop(chance.randrange(len(servers))))
            os.kill(killed[-1].pid, signal.SIGKILL)
            servers.append(start())
        for client in clients:
            client.join(max(0, deadline - time.monotonic()))
        for each in (*servers, *killed, tracker):
            each.terminate()
        while (left := processes_using(folder) + os.listdir(folder)) and time.monotonic() < deadline:
            time.sleep(0.05)

    counts = collections.Counter(outcomes)
    print(
        f"{options.clients} clients, {options.kills} servers killed: {dict(counts)}; left behind: {left or 'nothing'}"
    )
    sys.exit(bool(left) or not counts["finished"] or counts["finished"] + counts["told why"] != options.clients)


if __name__ == "__main__":
    main()
