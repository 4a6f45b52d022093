import numpy as np
import onnx
import pytest

from nets import Net


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "int4"])
def test_types_that_npy_has_no_name_for_are_raw_bytes(tilewright, name):
    net, values = Net(), np.int8([[1, -2, 3], [4, 5, -6]]).astype(name)
    onnx.save(net.model(net.Transpose(net.feed(values))), "m.onnx")
    np.save("x.npy", values.view(f"V{values.itemsize}"))
    assert tilewright("run", "m.onnx", "x.npy", "-o", "y.npy", "--json").json()["outputs"][0]["dtype"] == name
    np.testing.assert_array_equal(np.load("y.npy").view(name), values.T)
