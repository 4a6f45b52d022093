"""Weights are read long after a model's structure. A file that changed meanwhile is not mixed into the model."""

import os

import numpy as np
import onnx
import pytest

import tilewright as tw
from nets import Net


def save(path, weight, external):
    net = Net()
    model = net.model(net.MatMul(net.input(1, 64), np.full((64, 64), weight, "float32")))
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=external, location="weights.bin")
    return path.with_name("weights.bin") if external else path


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("change", ["overwritten", "replaced", "truncated"])
def test_an_onnx_file_that_changes_while_it_is_compiled(tmp_path, change, external):
    live, new = (save(tmp_path / str(weight) / "model.onnx", weight, external) for weight in (1, 2))

    def interfere(*progress):
        if not new.exists():
            return
        if change == "overwritten":
            live.write_bytes(new.read_bytes())
        elif change == "replaced":
            new.replace(live)
        else:
            os.truncate(live, 100)
        new.unlink(missing_ok=True)

    os.utime(live, (0, 0))
    with pytest.raises(tw.Error, match="changed while the model was being compiled"):
        tw.compile(live.with_name("model.onnx"), progress=interfere)
