import struct

import ml_dtypes
import numpy as np
import pytest

import tvm
from tvm.runtime import load_param_dict, load_param_dict_from_file, save_param_dict, save_param_dict_to_file

# What classic TVM 0.19 writes for FLAGS.
FLAGS = {"é": np.array([[True], [False]])}
FLAGS_BYTES = bytes.fromhex(
    "b79c04054f8de5f7000000000000000001000000000000000200000000000000c3a901000000000000003fa1b496f040"
    "5edd00000000000000000100000000000000020000000101010002000000000000000100000000000000020000000000"
    "00000100"
)
TYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
TYPES += ["float16", "float32", "float64", ml_dtypes.bfloat16]


def test_the_bytes_are_those_of_classic_tvm():
    assert save_param_dict(FLAGS) == FLAGS_BYTES
    loaded = load_param_dict(FLAGS_BYTES)["é"]
    assert (loaded.dtype, loaded.numpy().tolist()) == ("bool", [[True], [False]])


def test_every_type_and_shape_comes_back(tmp_path):
    params = {f"w{n}": (np.arange(6).reshape(2, 3).T % 5).astype(dtype) for n, dtype in enumerate(TYPES)}
    params |= {"scalar": np.float32(2.5), "empty": np.zeros((4, 0), "int32"), "swapped": np.arange(3, dtype=">i4")}
    save_param_dict_to_file({**params, "nd": tvm.nd.array(params["w5"])}, tmp_path / "net.params")
    loaded = load_param_dict_from_file(tmp_path / "net.params")
    assert list(loaded) == [*params, "nd"]
    for name, expected in {**params, "nd": params["w5"]}.items():
        assert (loaded[name].dtype, loaded[name].shape) == (expected.dtype.name, expected.shape)
        assert np.asarray(loaded[name]).tolist() == expected.tolist()


def test_a_file_cut_anywhere_is_refused():
    content = save_param_dict({"a": np.ones(3, "float32"), "b": np.ones((1, 2), "int8")})
    for length in range(len(content)):
        with pytest.raises(tvm.TVMError, match="cut short"):
            load_param_dict(content[:length])


def test_a_damaged_file_is_read_or_refused_but_never_crashes():
    content, refused = save_param_dict({"a": np.ones(3, "float32"), "b": np.ones((0, 2), "int8")}), 0
    for position in range(len(content)):
        try:
            load_param_dict(content[:position] + b"\xff" + content[position + 1 :])
        except tvm.TVMError:
            refused += 1
    assert refused > len(content) / 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (struct.pack("<QQQQ", 0x112, 0, 0, 0), "MXNet's .params are another format"),
        (FLAGS_BYTES + b"??", "2 bytes follow"),
        ("net.params", "expected the bytes"),
    ],
)
def test_foreign_content_is_named(content, message):
    with pytest.raises(tvm.TVMError, match=message):
        load_param_dict(content)


def test_a_failed_save_leaves_the_old_file(tmp_path):
    save_param_dict_to_file(FLAGS, tmp_path / "net.params")
    with pytest.raises(tvm.TVMError, match="'z' holds complex64"):
        save_param_dict_to_file({"z": np.ones(2, "complex64")}, tmp_path / "net.params")
    assert (tmp_path / "net.params").read_bytes() == FLAGS_BYTES
