"""`tvm.testing`, and its plugin in a pytest of its own."""

import os
import re
import subprocess
import sys

import pytest

import tvm

SUITE = """
import tvm.testing

size = tvm.testing.parameter(1, 2)
word, length = tvm.testing.parameters(("ab", 2), ("cde", 3))
made = []

@tvm.testing.fixture(cache_return_value=True)
def zeros(size):
    made.append(size)
    return [0] * size

def test_product(zeros, size, word, length):
    assert zeros == [0] * size and len(word) == length and made.count(size) == 1
    zeros.append(1)

class TestClass:
    size = tvm.testing.parameter(by_dict={"seven": 7})
    low, high = tvm.testing.parameters((1, 2), (5, 6), ids=["first", "second"])

    def test_method(self, size, low, high):
        assert size == 7 and high == low + 1

def test_listed(target, dev):
    assert (target, dev) in tvm.testing.enabled_targets()

@tvm.testing.parametrize_targets("llvm -mcpu=x86-64", "vpi")
def test_named(dev):
    assert dev == tvm.cpu()

@tvm.testing.parametrize_targets
@tvm.testing.exclude_targets("vpi")
@tvm.testing.known_failing_targets("llvm")
def test_failing(target):
    assert False

@tvm.testing.uses_gpu
@tvm.testing.requires_llvm
@tvm.testing.requires_package("numpy")
def test_present():
    assert [mark.name for mark in tvm.testing.requires_cuda()] == ["cuda", "gpu", "skipif"]
    assert [mark.name for mark in tvm.testing.requires_gpu.marks()] == ["gpu", "skipif"]

@tvm.testing.requires_package("no_such_package")
def test_no_package(): assert False
@tvm.testing.requires_cuda
def test_no_cuda(): assert False
@tvm.testing.requires_cudagraph
def test_no_cudagraph(): assert False
@tvm.testing.requires_opencl
def test_no_opencl(): assert False
@tvm.testing.requires_rocm
def test_no_rocm(): assert False

if __name__ == "__main__":
    tvm.testing.main()
"""


def test_the_plugin(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    command = [sys.executable, "test_suite.py", "-v", "--strict-markers"]
    environment = {**os.environ, "TVM_TEST_TARGETS": "llvm;vpi"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    outcomes = dict(re.findall(r"::test_(.+) (PASSED|SKIPPED|XFAIL)", done.stdout))
    assert sum(name.startswith("product") for name in outcomes) == 4
    assert sum(name.startswith("method") and "seven" in name for name in outcomes) == 2
    assert {name: outcome for name, outcome in outcomes.items() if outcome != "PASSED"} == {
        **dict.fromkeys(["listed[vpi]", "named[vpi]", "no_package", "no_cuda", "no_cudagraph"], "SKIPPED"),
        **{"no_opencl": "SKIPPED", "no_rocm": "SKIPPED", "failing[llvm]": "XFAIL"},
    }
    assert {"listed[llvm]", "named[llvm -mcpu=x86-64]", "present"} <= set(outcomes)


def test_assert_allclose_compares_shapes_too():
    tvm.testing.assert_allclose([1.0, 1.0], 1 + 1e-8)
    for other in ([[1.0, 1.0]], [1.0, 1.001]):
        with pytest.raises(AssertionError):
            tvm.testing.assert_allclose([1.0, 1.0], other)
