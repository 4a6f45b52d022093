import pytest

import tvm
from tvm import te


@pytest.mark.parametrize(("setting", "threads"), [("3", 3), ("0", None), ("", None)])
def test_the_environment_sets_the_number_of_threads(monkeypatch, setting, threads):
    monkeypatch.setenv("TVM_NUM_THREADS", setting)
    A = te.compute((4,), lambda i: i)
    assert tvm.build(te.create_schedule(A.op), [A], name="f")["f"].built.threads == threads
