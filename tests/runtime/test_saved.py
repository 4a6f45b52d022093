"""The .tw file."""

import gc
import mmap
import os
import struct

import pytest

import tilewright as tw
from nets import assert_close
from tilewright.runtime import saved
from tilewright.runtime.cpu import host


@pytest.fixture
def path(dense, tmp_path):
    tw.compile(dense.model, threads=2).save(tmp_path / "dense.tw")
    return tmp_path / "dense.tw"


@pytest.mark.parametrize("threads", [1, 5])
def test_round_trip(dense, path, threads):
    model = tw.load(path, threads=threads)
    assert (model.threads, model.inputs) == (threads, (tw.TensorSpec("x0", "float32", ("n", 64)),))
    for feeds, expected in (dense.example(n=n) for n in (70, 1, 0)):
        assert_close(model.run(feeds), expected)


def test_running_needs_neither_the_compiler_nor_onnx(path, python):
    script = """
        import sys
        tw.load("dense.tw")(np.ones((2, 64), "float32"))
        print([name for name in ("onnx", "tilewright.ir", "tilewright.codegen") if name in sys.modules])
    """
    assert python(script) == ["[]"]


def test_weights_are_mapped(path):
    owner = tw.load(path)._plan.constants
    while hasattr(owner, "base"):
        owner = owner.base
    assert isinstance(owner.obj, mmap.mmap)


def test_a_loaded_model_outlives_its_file(dense, path):
    model, content = tw.load(path), path.read_bytes()
    model.save(path)
    assert path.read_bytes() == content
    path.unlink()
    gc.collect()
    feeds, expected = dense.example()
    assert_close(model.run(feeds), expected)


def test_any_changed_byte_is_noticed(path):
    content = path.read_bytes()
    for position in [*range(48), *range(48, len(content), 499), len(content) - 1]:
        path.write_bytes(content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :])
        with pytest.raises(tw.Error, match=r"can't load .*dense\.tw"):
            tw.load(path)


@pytest.mark.parametrize("length", [8, 31, 32, 5000, -1])
def test_cut_short(path, length):
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(tw.Error, match="cut short"):
        tw.load(path)


@pytest.mark.parametrize(("step", "remedy"), [(1, "upgrade"), (-1, "compile the model again")])
def test_another_version(path, step, remedy):
    content = path.read_bytes()
    path.write_bytes(content[:8] + struct.pack("<I", saved.VERSION + step) + content[12:])
    with pytest.raises(tw.Error, match=f"version {saved.VERSION + step}.*{remedy}"):
        tw.load(path)


def test_each_kind_of_file_is_told_from_the_other(path):
    with pytest.raises(tw.Error, match="must be compiled first"):
        tw.load(path.with_suffix(".onnx"))
    with pytest.raises(tw.Error, match="open it with load"):
        tw.compile(path)


@pytest.mark.parametrize("name", ["missing.tw", ".", "", "nul\0.tw", None])
def test_no_such_file(name):
    with pytest.raises(tw.Error, match=r"can't read|expected the path"):
        tw.load(name)


def test_a_failed_save_leaves_the_old_file(dense, tmp_path, monkeypatch):
    def disk_is_full(descriptor):
        raise OSError(28, "No space left on device")

    model, path = tw.compile(dense.model), tmp_path / "out" / "dense.tw"
    with pytest.raises(tw.Error, match="can't write"):
        model.save(path)
    path.parent.mkdir()
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", disk_is_full)
    with pytest.raises(tw.Error, match="No space left"):
        model.save(path)
    assert {file.name: file.read_text() for file in path.parent.iterdir()} == {"dense.tw": "old"}


def test_saving_keeps_a_link_and_the_permissions(path):
    link = path.with_name("link.tw")
    link.symlink_to(path)
    path.chmod(0o600)
    tw.load(path).save(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o600)


def test_refused_on_a_cpu_that_lacks_its_instructions(dense, path, monkeypatch):
    x86 = host.architecture(host.triple()) == "x86_64"
    tw.compile(dense.model, "llvm -mcpu=skylake-avx512" if x86 else "cpu").save(path)
    monkeypatch.setattr(host, "features", frozenset)
    with pytest.raises(tw.Error, match=f"lacks: .*{'avx512f' if x86 else 'neon'}"):
        tw.load(path)


def test_refused_on_another_architecture(dense, path):
    other = "aarch64" if host.architecture(host.triple()) == "x86_64" else "x86_64"
    model = tw.compile(dense.model, f"llvm -mtriple={other}-linux-gnu")
    model.save(path)
    for use in (lambda: tw.load(path), lambda: model.run(dense.example()[0])):
        with pytest.raises(tw.Error, match=f"compiled for {other}"):
            use()
