import os
import subprocess
import sys
import textwrap

import onnx
import pytest

from nets import Net, in_float64


class Dense:
    """A layer with a symbolic batch, large enough for several threads."""

    def __init__(self):
        self.net = Net(n=70)
        self.model = self.net.model(
            self.net.Tanh(self.net.MatMul(self.net.input("n", 64), self.net.random(64, 80) / 8))
        )

    def example(self, **sizes):
        feeds = self.net.feeds(**sizes)
        return feeds, in_float64(self.model, feeds)


@pytest.fixture
def dense(tmp_path):
    """It is also in the file dense.onnx, for `python`."""
    layer = Dense()
    onnx.save(layer.model, tmp_path / "dense.onnx")
    return layer


@pytest.fixture
def python(tmp_path):
    """Runs a script in `copies` fresh processes at once, in the test's folder. Gives what each printed."""

    def run(script, copies=1):
        command = [sys.executable, "-c", "import numpy as np, tilewright as tw\n" + textwrap.dedent(script)]
        options = dict(cwd=tmp_path, text=True, stdout=subprocess.PIPE, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
        processes = [subprocess.Popen(command, **options) for _ in range(copies)]
        try:
            printed = [process.communicate(timeout=300)[0].strip() for process in processes]
        finally:
            for process in processes:
                process.kill()
        assert [process.returncode for process in processes] == [0] * copies
        return printed

    return run
