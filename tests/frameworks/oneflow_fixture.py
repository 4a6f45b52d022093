"""Writes tests/frontends/fixtures/oneflow with the real OneFlow: a small model with each operator, and its results."""

import shutil
from pathlib import Path

import numpy as np
import oneflow as flow
from oneflow import nn
from oneflow.nn import functional as F
from real_models import random_weight


class Wrapped(nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.m = model

    def build(self, x):
        return self.m(x)


def compiled(model, x):
    graph = Wrapped(model)
    graph._compile(flow.tensor(x))
    return graph


def randomise(model, rng):
    for name, tensor in model.state_dict().items():
        if tensor.dtype == flow.float32:
            tensor.data.copy_(flow.tensor(random_weight(name, tuple(tensor.shape), rng)))
    return model.eval()


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3, stride=2, padding=1, groups=2)
        self.norm = nn.BatchNorm2d(4)
        self.up = nn.ConvTranspose2d(4, 1, 3, stride=2, padding=1, output_padding=1, bias=False)
        self.prelu = nn.PReLU(4)
        self.dense = nn.Linear(4, 3, bias=False)
        self.table = nn.Embedding(4, 2)

    def forward(self, x):
        image = self.norm(self.conv(x))
        y = image.mean(3)[0]
        activations = [
            F.relu,
            F.gelu,
            F.silu,
            F.mish,
            F.selu,
            F.hardswish,
            F.hardsigmoid,
            F.softplus,
            F.tanh,
            F.sigmoid,
        ]
        return (
            flow.stack(
                [*(f(y * 3) for f in activations), F.elu(y, 0.5), F.leaky_relu(y, 0.2), F.hardtanh(y, -0.1, 0.2)]
            ),
            flow.cat(
                [1 - y, y / 3, y**2, flow.maximum(y, -y), y.clamp(min=0), flow.where(y > 0, y, flow.ones_like(y))]
            ),
            self.up(self.prelu(image)),
            F.max_pool2d(image, 2, 2, ceil_mode=True) + F.avg_pool2d(image, 3, 2, 1, count_include_pad=False),
            F.adaptive_avg_pool2d(x, (4, 2)),
            F.interpolate(image[:, :1], scale_factor=2.0) - F.interpolate(image[:, 1:2], size=(6, 8), mode="bilinear"),
            F.pad(image[:, ::3], (1, 0, 2, 1), value=2.0) * F.pad(image[:, 2:].flip(1), (0, 1, 1, 2), mode="reflect"),
            F.softmax(self.dense(F.layer_norm(image, (4,))), 1),
            F.log_softmax(y @ y.transpose(0, 1), -1) + y.var(1).unsqueeze(0).expand(4, 4),
            self.table(y.argmax(0)),
        )


def main():
    folder = Path(__file__).parents[1] / "frontends/fixtures/oneflow"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    rng = np.random.default_rng(0)
    model, x = randomise(Everything(), rng), rng.standard_normal((1, 2, 6, 7), "float32")
    graph = compiled(model, x)
    flow.save(model.state_dict(), str(folder / "weights"))
    np.savez_compressed(folder / "expected.npz", x, *(y.numpy() for y in graph(flow.tensor(x))))
    job = type(graph._graph_proto)()
    job.net.op.extend(graph._graph_proto.net.op)
    for operator in job.net.op:
        operator.ClearField("loc")  # paths of this machine
    (folder / "graph.txt").write_text(" ".join(str(job).split()).replace(" op { name", "\nop { name") + "\n")


if __name__ == "__main__":
    main()
