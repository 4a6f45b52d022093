import numpy as np
import pytest


@pytest.fixture
def bad_files(example, folder, write_model):
    write_model("unknown.onnx", mystery="Frobnicate")
    for name in ("text.onnx", "text.tw", "text.npy"):
        (folder / name).write_text("Not what the name says.\n")
    for name in ("sub.onnx", "x.npy", "xy.npz"):
        (folder / f"cut-{name}").write_bytes((folder / name).read_bytes()[:-20])
    (folder / "empty.npy").touch()
    np.save("objects.npy", np.array([{}]), allow_pickle=True)
    np.save("wide.npy", np.zeros((4, 5), np.float32))
    np.save("integers.npy", np.zeros((4, 3), np.int32))


@pytest.mark.parametrize(
    ("command", "mentioned"),
    [
        ("compile missing.onnx", "missing.onnx"),
        ("compile text.onnx", "text.onnx"),
        ("compile cut-sub.onnx", "cut-sub.onnx"),
        ("compile unknown.onnx", "Frobnicate"),
        ("compile text.tw", "already compiled"),
        ("compile sub.onnx -o sub.onnx", "must end in .tw"),
        ("compile sub.onnx -o nowhere/sub.tw", "nowhere/sub.tw"),
        ("compile sub.onnx --target abacus", "abacus"),
        ("compile sub.onnx --shape 4x3", "input=1x3x224x224"),
        ("compile sub.onnx --shape x=4x-3", "x=4x-3"),
        ("compile sub.onnx --shape x=4x3 --shape x=5x3", "twice"),
        ("compile sub.onnx --shape zebra=4x3", "zebra"),
        ("run text.tw xy.npz", "text.tw"),
        ("run text.tw xy.npz --target cpu", "--target"),
        ("run sub.onnx missing.npy y.npy", "missing.npy"),
        ("run sub.onnx text.npy y.npy", "text.npy"),
        ("run sub.onnx empty.npy y.npy", "empty.npy"),
        ("run sub.onnx objects.npy y.npy", "objects.npy"),
        ("run sub.onnx cut-x.npy y.npy", "cut-x.npy"),
        ("run sub.onnx cut-xy.npz", "cut-xy.npz"),
        ("run sub.onnx x=xy.npz", "names its own arrays"),
        ("run sub.onnx x.npy", "'y'"),
        ("run sub.onnx x.npy y.npy y.npy", "too many"),
        ("run sub.onnx xy.npz x=x.npy", "twice"),
        ("run sub.onnx xy.npz zebra=x.npy", "zebra"),
        ("run sub.onnx wide.npy y.npy -o out.npy", "'x'"),
        ("run sub.onnx integers.npy y.npy -o out.npy", "float32"),
        ("run sub.onnx xy.npz -o out.txt", ".npy or .npz"),
        ("run sub.onnx xy.npz -o nowhere/out.npy", "nowhere/out.npy"),
        ("run both.onnx xy.npz -o out.npy", "2 outputs"),
        ("bench sub.onnx", "--shape x=1x3"),
    ],
)
def test_is_told_briefly_and_changes_no_file(tilewright, bad_files, folder, command, mentioned):
    before = {file: file.read_bytes() for file in folder.iterdir()}
    result = tilewright(*command.split())
    assert (result.status, result.out) == (1, "")
    assert result.err.startswith("error: ")
    assert mentioned in result.err
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


@pytest.mark.parametrize(("shape", "mentioned"), [("x=5x3", "[5, 3]"), ("zebra=4x3", "zebra")])
def test_shape_is_checked_for_a_saved_model_too(tilewright, example, shape, mentioned):
    tilewright("compile", "sub.onnx")
    result = tilewright("run", "sub.tw", "xy.npz", "--shape", shape)
    assert result.status == 1
    assert mentioned in result.err


def test_thread_count_must_be_positive(tilewright):
    result = tilewright("demo", "--threads", "0")
    assert result.status == 2
    assert "--threads" in result.err
