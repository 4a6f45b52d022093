"""The .tw file."""

import gc
import os
import shutil
import struct

import numpy as np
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


def test_copying_over_the_file_changes_nothing(dense, path):
    model, (feeds, expected) = tw.load(path), dense.example()
    weights = dense.model.graph.initializer[0]
    weights.raw_data = weights.raw_data[4:] + weights.raw_data[:4]
    tw.compile(dense.model).save(path.with_name("new.tw"))
    shutil.copyfile(path.with_name("new.tw"), path)
    assert_close(model.run(feeds), expected)
    os.truncate(path, 0)
    assert_close(model.run(feeds), expected)


def test_weights_are_the_files_own_on_request(path):
    constants = tw.load(path, mmap=True)._plan.constants
    with open(path, "r+b") as file:
        file.seek(-constants.nbytes, os.SEEK_END)
        file.write(b"changed")
    assert np.array_equal(constants[:7], list(b"changed"))


@pytest.mark.parametrize("mmap", [False, True])
def test_a_loaded_model_outlives_its_file(dense, path, mmap):
    model, content = tw.load(path, mmap=mmap), path.read_bytes()
    model.save(path)
    assert path.read_bytes() == content
    path.unlink()
    gc.collect()
    feeds, expected = dense.example()
    assert_close(model.run(feeds), expected)


@pytest.mark.parametrize("mmap", [False, True])
def test_any_changed_byte_is_noticed(path, mmap):
    content = path.read_bytes()
    for position in [*range(48), *range(48, len(content), 499), len(content) - 1]:
        path.write_bytes(content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :])
        with pytest.raises(tw.Error, match=r"can't load .*dense\.tw"):
            tw.load(path, mmap=mmap)


@pytest.mark.parametrize("length", [8, 31, 32, 5000, -1])
def test_cut_short(path, length):
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(tw.Error, match="cut short"):
        tw.load(path)


@pytest.mark.parametrize(("version", "remedy"), [(saved.VERSION + 1, "upgrade"), (0, "compile the model again")])
def test_another_version(path, version, remedy):
    content = path.read_bytes()
    path.write_bytes(content[:8] + struct.pack("<I", version) + content[12:])
    with pytest.raises(tw.Error, match=f"version {version}.*{remedy}"):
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


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="only Linux has files without names")
def test_a_killed_save_leaves_nothing(path, python):
    script = """
        import os, signal
        model = tw.load("dense.tw")
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        if os.fork() == 0:
            model.save("other.tw")
        print(os.wait()[1] == signal.SIGKILL)
    """
    before = set(path.parent.iterdir())
    assert python(script) == ["True"] and set(path.parent.iterdir()) == before


def test_what_a_killed_save_left_elsewhere_is_removed_by_a_later_one(path):
    folder = path.with_name("out")
    folder.mkdir()
    abandoned, in_progress, foreign = (folder / f".{name}.partial" for name in ("0" * 32, "1" * 32, "download"))
    for file in (abandoned, in_progress, foreign):
        file.touch()
    for file in (abandoned, foreign):
        os.utime(file, (0, 0))
    tw.load(path).save(folder / "dense.tw")
    assert set(folder.iterdir()) == {in_progress, foreign, folder / "dense.tw"}


@pytest.mark.parametrize("lacking", [None, "nameless files", "links"])
def test_saving_keeps_a_link_and_the_permissions(path, monkeypatch, lacking):
    def refuse(*arguments, **options):
        raise PermissionError

    if lacking == "nameless files":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    elif lacking == "links":
        monkeypatch.setattr(os, "link", refuse)
    content = path.read_bytes()
    link = path.with_name("link.tw")
    link.symlink_to(path)
    path.chmod(0o600)
    tw.load(path).save(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777, path.read_bytes()) == (True, 0o600, content)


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
