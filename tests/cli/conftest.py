import json
import sys
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx import helper

from tilewright.cli import main


@dataclass
class Result:
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Each test runs in a folder of its own."""
    work = tmp_path / "work"
    work.mkdir()
    monkeypatch.chdir(work)
    return work


@pytest.fixture
def tilewright(monkeypatch, capsys):
    """Runs the command in this process. Anything that would print a traceback fails the test."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tilewright", *arguments])
        with pytest.raises(SystemExit) as exit:
            main()
        return Result(exit.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def write_model():
    """Writes a model of two inputs, x and y, both (batch, 3). Each keyword names an output and its operator."""

    def write(path, **operators):
        def tensors(names):
            return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ("batch", 3)) for name in names]

        nodes = [helper.make_node(operator, ["x", "y"], [name], name) for name, operator in operators.items()]
        graph = helper.make_graph(nodes, "example", tensors("xy"), tensors(operators))
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)

    return write


@pytest.fixture
def example(folder, write_model):
    """Writes sub.onnx, both.onnx and inputs for them, and returns the inputs."""
    write_model("sub.onnx", difference="Sub")
    write_model("both.onnx", difference="Sub", file="Mul")
    x, y = np.random.default_rng(0).standard_normal((2, 4, 3), np.float32)
    np.save("x.npy", x)
    np.save("y.npy", y)
    np.savez("xy.npz", y=y, x=x)
    return x, y
