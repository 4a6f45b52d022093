"""Array transfer against a plain socket, and the cost of a remote call, on loopback."""

from __future__ import annotations

import multiprocessing
import secrets
import socket
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import tvm
from tilewright.rpc.channel import LOOPBACK, Channel, dial
from tvm import rpc, te

NBYTES, ROUNDS, CALLS = 64 << 20, 9, 2000


def plain_peer(listener: socket.socket) -> None:
    connection, buffer = listener.accept()[0], np.ones(NBYTES, np.uint8)
    while request := connection.recv(1):
        if request == b"w":
            connection.recv_into(buffer, NBYTES, socket.MSG_WAITALL)
            connection.sendall(b".")
        else:
            connection.sendall(buffer)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure(label: str, secret: str, plain: Channel, library: Path) -> None:
    server = rpc.Server(port=0, secret=secret)
    remote = rpc.connect(server.host, server.port, secret=secret)
    values = np.random.default_rng(0).integers(0, 256, NBYTES, np.uint8)
    array, back = tvm.nd.array(values, remote.cpu()), tvm.nd.empty(values.shape, "uint8")
    received = np.ones_like(values)
    races = {
        "to the server": (
            lambda: array.copyfrom(values),
            lambda: (plain.send(b"w"), plain.send(values), plain.read(1)),
        ),
        "from the server": (lambda: array.copyto(back), lambda: (plain.send(b"r"), plain.read_into(received))),
    }
    for direction, (ours, bare) in races.items():
        rounds = [(seconds(ours), seconds(bare)) for _ in range(ROUNDS)]
        rate, ratio = (statistics.median(x) for x in zip(*((NBYTES / a, b / a) for a, b in rounds), strict=True))
        print(f"{label}, {direction}: {rate / 1e9:.2f} GB/s, {ratio:.2f} of a plain socket's rate")
    np.testing.assert_array_equal(back.numpy(), values)

    remote.upload(library)
    function = remote.load_module(library.name).entry_func
    a, b = (tvm.nd.array(np.ones(1, "float32"), remote.cpu()) for _ in range(2))
    call = statistics.median(seconds(lambda: function(a, b)) for _ in range(CALLS))
    assert b.numpy() == 2
    print(f"{label}, a call of a kernel with two arrays: {call * 1e3:.3f} ms")
    server.terminate()


def main() -> None:
    x = te.placeholder((1,))
    y = te.compute(x.shape, lambda i: x[i] + 1)
    with socket.create_server((LOOPBACK, 0)) as listener, tempfile.TemporaryDirectory() as folder:
        multiprocessing.Process(target=plain_peer, args=(listener,), daemon=True).start()
        plain = dial(listener.getsockname())
        tvm.build(te.create_schedule(y.op), [x, y], "llvm").export_library(library := Path(folder, "add.tar"))
        measure("no secret", "", plain, library)
        measure("with a secret", secrets.token_hex(), plain, library)


if __name__ == "__main__":
    main()
