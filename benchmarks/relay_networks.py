"""Networks that are written once, and built as Relay or as ONNX. As a program, it times one for `benchmarks.relay`.

Classic TVM runs this file too, so Tilewright and onnx are imported only where they are used.
"""

from __future__ import annotations

import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

Inference = Callable[[], np.ndarray]
IMAGE = np.random.default_rng(1).standard_normal((1, 3, 224, 224), "float32")


class Net:
    """Seeded weights. A subclass says how each step is spelt."""

    variable: Callable[..., Any]
    conv: Callable[..., Any]
    norm: Callable[..., Any]

    def __init__(self) -> None:
        self.weights: dict[str, np.ndarray] = {}
        self._random = np.random.default_rng(0)

    def weight(self, *shape: int, mean: float = 0.0) -> Any:
        spread = np.sqrt(4.5 / np.prod(shape[1:])) if shape[1:] else 0.1
        name = f"w{len(self.weights)}"
        self.weights[name] = self._random.uniform(mean - spread, mean + spread, shape).astype("float32")
        return self.variable(name, shape)

    def layer(self, x: Any, inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> Any:
        """A convolution and a batch norm."""
        x = self.conv(x, self.weight(outputs, inputs // groups, size, size), stride, size // 2, groups)
        return self.norm(x, *(self.weight(outputs, mean=mean) for mean in (1, 0, 0, 1)))


class RelayNet(Net):
    def __init__(self) -> None:
        from tvm import relay

        super().__init__()
        nn = relay.nn
        self.variable = lambda name, shape: relay.var(name, shape=shape)

        def conv(x: Any, w: Any, stride: int, pad: int, groups: int) -> Any:
            channels, _, *size = w.type_annotation.concrete_shape
            return nn.conv2d(x, w, (stride,) * 2, (pad,) * 2, groups=groups, channels=channels, kernel_size=size)

        self.conv = conv
        self.norm = lambda *operands: nn.batch_norm(*operands)[0]
        self.relu, self.add = nn.relu, relay.add
        self.max_pool = lambda x: nn.max_pool2d(x, pool_size=(3, 3), strides=(2, 2), padding=(1, 1))
        self.classify = lambda x, w, b: nn.bias_add(nn.dense(nn.batch_flatten(nn.global_avg_pool2d(x)), w), b)


class OnnxNet(Net):
    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Any] = []
        node = self._node
        self.variable = lambda name, shape: name
        self.conv = lambda x, w, stride, pad, groups: node(
            "Conv", x, w, strides=[stride] * 2, pads=[pad] * 4, group=groups
        )
        self.norm, self.relu, self.add = (
            functools.partial(node, kind) for kind in ("BatchNormalization", "Relu", "Add")
        )
        self.max_pool = lambda x: node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        self.classify = lambda x, w, b: node("Gemm", node("Flatten", node("GlobalAveragePool", x)), w, b, transB=1)

    def _node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        from onnx import helper

        self.nodes.append(helper.make_node(kind, inputs, [f"y{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]


def resnet18(net: Any, data: Any) -> Any:
    x, width = net.max_pool(net.relu(net.layer(data, 3, 64, 7, 2))), 64
    for channels in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = channels // width
        y = net.layer(net.relu(net.layer(x, width, channels, 3, stride)), channels, channels, 3)
        x, width = net.relu(net.add(y, x if stride == 1 else net.layer(x, width, channels, 1, stride))), channels
    return net.classify(x, net.weight(1000, width), net.weight(1000))


def mobilenet(net: Any, data: Any) -> Any:
    x, width = net.relu(net.layer(data, 3, 32, 3, 2)), 32
    for channels in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        x = net.relu(net.layer(x, width, width, 3, 2 if channels > width > 32 else 1, groups=width))
        x, width = net.relu(net.layer(x, width, channels, 1)), channels
    return net.classify(x, net.weight(1000, width), net.weight(1000))


NETWORKS = {"resnet18": resnet18, "mobilenet": mobilenet}


def as_onnx(name: str, batch: int | str = 1) -> Any:
    from onnx import TensorProto, helper, numpy_helper

    net = OnnxNet()
    ends = ("data", (batch, *IMAGE.shape[1:])), (NETWORKS[name](net, "data"), (batch, 1000))
    x, y = (helper.make_tensor_value_info(end, TensorProto.FLOAT, shape) for end, shape in ends)
    weights = [numpy_helper.from_array(array, key) for key, array in net.weights.items()]
    graph = helper.make_graph(net.nodes, name, [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def through_onnx(name: str, threads: int, any_batch: bool) -> Callable[[], Inference]:
    import tilewright as tw

    source, compile_model = as_onnx(name, "batch" if any_batch else 1), tw.compile
    return lambda: functools.partial(compile_model(source, threads=threads), IMAGE)


def through_relay(name: str, target: str, any_batch: bool) -> Callable[[], Inference]:
    import tvm
    from tvm import relay
    from tvm.contrib import graph_executor
    from tvm.runtime.vm import VirtualMachine

    net = RelayNet()
    data = net.variable("data", (relay.Any() if any_batch else 1, *IMAGE.shape[1:]))
    mod = tvm.IRModule.from_expr(NETWORKS[name](net, data))

    def build() -> Inference:
        with tvm.transform.PassContext(opt_level=3):
            built = (relay.vm.compile if any_batch else relay.build)(mod, target, params=net.weights)
        if any_batch:
            machine = VirtualMachine(built, tvm.cpu())
            return lambda: machine.run(IMAGE).numpy()
        module = graph_executor.GraphModule(built["default"](tvm.cpu()))

        def run() -> np.ndarray:
            module.run(data=IMAGE)
            return module.get_output(0).numpy()

        return run

    return build


@functools.cache
def compiled(name: str, target: str, threads: int, any_batch: bool) -> tuple[Inference, float]:
    """With the seconds from the model to its first result. The target "onnx" means through ONNX."""
    build = through_onnx(name, threads, any_batch) if target == "onnx" else through_relay(name, target, any_batch)
    start = time.perf_counter()
    run = build()
    run()
    return run, time.perf_counter() - start


def main() -> None:
    for line in sys.stdin:
        *arguments, reference = json.loads(line)
        (run, build), expected, times = compiled(*arguments), np.load(reference), []
        while sum(times) < float(sys.argv[2]) or len(times) < 3:
            start = time.perf_counter()
            result = run()
            times.append(time.perf_counter() - start)
        error = float(np.linalg.norm(result - expected) / np.linalg.norm(expected))
        print(json.dumps({"seconds": statistics.median(times[1:]), "build": build, "error": error}), flush=True)


if __name__ == "__main__":
    main()
