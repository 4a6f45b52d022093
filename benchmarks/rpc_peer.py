"""Checks RPC in both directions against classic TVM 0.19, given the Python of an environment that has it.

That release's servers may listen on every interface, so run this under tools/loopback-only.
"""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import tvm
from tilewright.cli.resnet import resnet18
from tvm import relay, rpc
from tvm.contrib import graph_executor

THEIR_SERVER = """
import sys
from tvm import rpc
from tvm.rpc.tracker import Tracker
tracker = Tracker("127.0.0.1", silent=True)
server = rpc.Server("127.0.0.1", tracker_addr=("127.0.0.1", tracker.port), key="theirs", silent=True)
print(tracker.port, flush=True)
sys.stdin.read()
server.terminate()
tracker.terminate()
"""
THEIR_CLIENT = """
import sys
import numpy as np, tvm
from tvm import rpc
from tvm.contrib import graph_executor
tracker = rpc.connect_tracker("127.0.0.1", int(sys.argv[1]))
assert "ours" in tracker.text_summary()
remote = tracker.request("ours", session_timeout=300)
device, values = remote.cpu(0), np.arange(100000, dtype="float32").reshape(100, -1)
array = tvm.nd.array(values, device)
assert device.exist and (array.copyto(device).numpy() == values).all()
assert remote.get_function("peer.adder")(3)(4) == 7
remote.upload("net.so")
executor = graph_executor.GraphModule(remote.load_module("net.so")["default"](device))
executor.run(image=np.load("image.npy"))
np.save("scores.npy", executor.get_output(0).numpy())
assert executor.benchmark(device, repeat=2, number=1).mean > 0
"""


def main() -> None:
    if len(sys.argv) != 2 or [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("usage: tools/loopback-only python -m benchmarks.rpc_peer PYTHON")
    python, environment = os.path.abspath(sys.argv[1]), os.environ | {"TOPHUB_LOCATION": "NONE", "PYTHONPATH": ""}
    example = resnet18()
    module, params = relay.frontend.from_onnx(example.model)
    factory = relay.build(module, "llvm", params=params)

    def check(what: str, scores: np.ndarray) -> None:
        error = np.linalg.norm(scores - example.expected) / np.linalg.norm(example.expected)
        print(f"{what}: relative error {error:.1e}", flush=True)
        assert error < 1e-5

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        factory.get_lib().export_library(folder / "lib.so")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([python, "-c", THEIR_SERVER], env=environment, cwd=folder, **pipes) as theirs:
            with rpc.connect_tracker("127.0.0.1", int(theirs.stdout.readline())).request("theirs") as remote:
                remote.upload(folder / "lib.so")
                executor = graph_executor.create(factory.get_graph_json(), remote.load_module("lib.so"), remote.cpu())
                executor.set_input(image=example.image, **factory.get_params())
                executor.run()
                check("ResNet-18 through their tracker and server", executor.get_output(0).numpy())
                assert executor.benchmark(remote.cpu(), repeat=2, number=1).mean > 0

        factory.export_library(folder / "net.so")
        np.save(folder / "image.npy", example.image)
        tvm.register_func("peer.adder", lambda x: lambda y: x + y)
        tracker = rpc.tracker.Tracker(port=0)
        server = rpc.Server(port=0, tracker_addr=(tracker.host, tracker.port), key="ours")
        subprocess.run([python, "-c", THEIR_CLIENT, str(tracker.port)], env=environment, cwd=folder, check=True)
        check("ResNet-18 from their client, through our tracker and server", np.load(folder / "scores.npy"))
        server.terminate()


if __name__ == "__main__":
    main()
