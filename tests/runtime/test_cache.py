"""The disk cache of kernels."""

import os
import stat

import pytest

import tilewright as tw
from nets import assert_close
from tilewright.codegen.llvm import machine
from tilewright.runtime.cache import cached


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def is_kept(key):
    return cached((key,), lambda: b"built again") != b"built again"


def test_other_weights_need_no_new_kernels(dense, monkeypatch):
    tw.compile(dense.model)
    monkeypatch.delattr(machine, "emit")
    weights = dense.model.graph.initializer[0]
    weights.raw_data = weights.raw_data[4:] + weights.raw_data[:4]
    feeds, expected = dense.example()
    assert_close(tw.compile(dense.model).run(feeds), expected)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"], ids=["empty", "cut", "changed"]
)
def test_a_damaged_entry_is_replaced(folder, damage):
    cached(("key",), lambda: b"first")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached(("key",), lambda: b"second") == b"second"
    assert is_kept("key")


def test_an_entry_under_another_name_is_not_believed(folder):
    cached(("a",), lambda: b"a")
    cached(("b",), lambda: b"b")
    first, second = folder.iterdir()
    second.write_bytes(first.read_bytes())
    assert [cached((key,), key.encode) for key in "ab"] == [b"a", b"b"]


def test_a_folder_that_cannot_be_made_only_costs_time(dense, folder):
    folder.write_text("a file is in the way")
    feeds, expected = dense.example()
    assert_close(tw.compile(dense.model).run(feeds), expected)


def test_a_read_only_folder_is_still_read(folder, monkeypatch):
    def refuse(*arguments):
        raise OSError(30, "Read-only file system")

    cached(("old",), lambda: b"old")
    # Permissions would not stop the root user.
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(os, "replace", refuse)
    assert [is_kept("old"), is_kept("new"), is_kept("new")] == [True, False, False]
    assert len(list(folder.iterdir())) == 1


def test_the_limit_removes_what_was_used_longest_ago(folder, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "1")
    folder.mkdir(mode=0o700)
    (folder / "notes.txt").write_text("not ours")
    for key in range(30):
        cached((key,), lambda: bytes(100_000))
        for entry in folder.iterdir():
            os.utime(entry, (0, entry.stat().st_mtime - 10))
        assert is_kept(0)
        assert sum(entry.stat().st_size for entry in folder.iterdir()) <= 2**20
    assert [is_kept(29), is_kept(1), (folder / "notes.txt").exists()] == [True, False, True]


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_folder_that_others_can_write_to_is_not_used(folder, mode):
    cached(("old",), lambda: b"planted")
    folder.chmod(mode)
    with pytest.warns(UserWarning, match="is not used, since another user"):
        assert [is_kept("old"), is_kept("new"), len(list(folder.iterdir()))] == [False, False, 1]


def test_another_users_folder_is_not_used(folder, monkeypatch):
    cached(("old",), lambda: b"planted")
    if os.geteuid() == 0:
        os.chown(folder, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    with pytest.warns(UserWarning, match="is not used, since another user"):
        assert not is_kept("old")


def test_an_entry_that_others_can_write_to_is_replaced(folder):
    cached(("key",), lambda: b"planted")
    (entry,) = folder.iterdir()
    entry.chmod(0o666)
    assert cached(("key",), lambda: b"ours") == b"ours"
    assert is_kept("key") and stat.S_IMODE(entry.stat().st_mode) == 0o644


def test_a_limit_of_zero_turns_it_off(folder, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "0")
    assert [is_kept("key"), is_kept("key"), folder.exists()] == [False] * 3


def test_a_bad_limit(dense, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "lots")
    with pytest.raises(tw.Error, match=r"TILEWRIGHT_CACHE_MB.*'lots'"):
        tw.compile(dense.model)


def test_processes_share_a_full_folder(folder, monkeypatch, python):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "1")
    script = """
        from tilewright.runtime.cache import cached
        contents = [bytes([key]) * 60_000 for key in np.random.default_rng().integers(24, size=300)]
        print(all(cached((content[0],), lambda: content) == content for content in contents))
    """
    assert python(script, copies=3) == ["True"] * 3
    assert {entry.suffix for entry in folder.iterdir()} == {".kernel"}
