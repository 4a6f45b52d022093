"""Files as people really have them either work, or get a message that names the cause."""

import io
import sys

import numpy as np
import onnx
import pytest

import tvm
from nets import Net
from tilewright.cli.shapes import parse_shapes
from tvm._graph.description import read_description

IMPOSTORS = {
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
    "web page": b"\xef\xbb\xbf\r\n<!DOCTYPE html>\r\n<html>",
    "empty": b"",
}


def test_spaces_accents_and_capitals_in_paths(tilewright, example, folder):
    (place := folder / "Mes modèles (2)").mkdir()
    for name in ("sub.onnx", "x.npy"):
        (folder / name).rename(place / f"été {name.upper()}")
    assert tilewright("compile", f"{place}/été SUB.ONNX", "-o", f"{place}/-À B.TW").status == 0
    result = tilewright("run", f"{place}/-À B.TW", f"{place}/été X.NPY", "y.npy", "-o", f"{place}/Ü.NPY")
    assert result.status == 0, result.err
    np.testing.assert_array_equal(np.load(place / "Ü.NPY"), example[0] - example[1])


def test_a_library_with_such_a_path(tilewright, example, folder, require_programs):
    require_programs("ld")
    (place := folder / "Mes modèles (2)").mkdir()
    assert tilewright("compile", "sub.onnx", "-o", f"{place}/À B.SO").status == 0
    assert (place / "À B.SO").read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize("cause", IMPOSTORS)
def test_something_else_in_place_of_a_file(tilewright, example, folder, cause):
    net = Net()
    model = net.model(net.Add(net.input(99), net.random(99)))
    onnx.save(model, "outer.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    for name in ("a.onnx", "a.tw", "a.npy", "weights.bin", "a-symbol.json", "a-0000.params", "a.so"):
        (folder / name).write_bytes(IMPOSTORS[cause])
    for command in ("run a.onnx", "run a.tw", "run sub.onnx a.npy", "run outer.onnx", "run a-symbol.json"):
        result = tilewright(*command.split())
        assert (result.status, cause in result.err) == (1, True), result.err
    with pytest.raises(tvm.TVMError, match=cause):
        tvm.runtime.load_module("a.so")
    with pytest.raises(tvm.TVMError, match=cause):
        read_description(IMPOSTORS[cause].decode())
    with pytest.raises(tvm.TVMError, match=cause if IMPOSTORS[cause] else "cut short"):
        tvm.runtime.load_param_dict_from_file("a-0000.params")


def test_external_data_in_a_folder_as_windows_spells_it(tilewright, folder):
    net = Net()
    model = net.model(net.Neg(net.weight(values := net.random(5))))
    (folder / "data").mkdir()
    (folder / "data" / "w.bin").write_bytes(values.tobytes())
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "data\\w.bin")
    model.graph.initializer[0].ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    assert tilewright("run", "model.onnx", "-o", "y.npy").status == 0
    np.testing.assert_array_equal(np.load("y.npy"), -values)


def test_unnamed_sizes_are_open_and_independent(tilewright):
    net = Net()
    onnx.save(net.model(net.Neg(net.input(None, -1, "?", "?", "-1", "-1", "#threads"))), "model.onnx")
    np.save("x.npy", x := net.random(2, 3, 1, 2, 1, 3, 7))
    assert tilewright("run", "model.onnx", "x.npy", "-o", "y.npy", "--threads=1").status == 0
    np.testing.assert_array_equal(np.load("y.npy"), -x)


def test_arrays_in_any_order_of_axes_or_bytes_but_not_of_any_type(tilewright, example):
    x, y = example
    np.save("x.npy", np.asfortranarray(x))
    np.save("y.npy", y.astype(">f4"))
    assert tilewright("run", "sub.onnx", "x.npy", "y.npy", "-o", "out.npy").status == 0
    np.testing.assert_array_equal(np.load("out.npy"), x - y)
    np.save("x.npy", x.astype("float64"))
    assert "given float64 values; convert them to float32" in tilewright("run", "sub.onnx", "x.npy", "y.npy").err


@pytest.mark.parametrize("typed", ["1x3x224", "1,3,224", "1X3X224", "1\u00d73\u00d7224", "(1, 3, 224)", "[1,3,224]"])
def test_shapes_as_people_type_them(typed):
    assert parse_shapes([f"a=b={typed}"]) == {"a=b": (1, 3, 224)}


def test_a_terminal_that_lacks_a_names_letters(tilewright, write_model, monkeypatch):
    write_model("model.onnx", **{"différence": "Sub"})
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert tilewright("compile", "model.onnx").status == 0
    assert b"diff\\xe9rence" in terminal.buffer.getvalue()
