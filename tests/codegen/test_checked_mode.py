"""With TILEWRIGHT_CHECKED=1, an access outside a buffer is an error that names it, and is never made."""

import numpy as np
import pytest

import tilewright as tw
from nets import Net
from tilewright import ops, te
from tilewright.compiler.build import build
from tilewright.ir import Builder, Scope
from tilewright.runtime.array import Array
from tilewright.runtime.device import get_device

WILD = 2**40


@pytest.fixture(autouse=True)
def checked_mode(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CHECKED", "1")


@pytest.fixture(params=["cpu", "cuda", "rocm", "opencl", "vulkan"])
def target(request, require_gpu):
    return "cpu" if request.param == "cpu" else require_gpu(request.param)


def test_each_kind_of_access(target):
    """Only its guard needs the size of `source`."""
    offsets = [te.var(name, "int64") for name in ("scalar", "vector", "masked", "private", "stored")]

    def body(ins, outs):
        b, (source,), (result,) = Builder(), ins, outs
        scalar, vector, masked, private, stored = offsets
        kept = b.allocate("kept", "float32", [4], Scope.LOCAL)
        with b.vectorize(4) as i:
            b.store(kept[i], source[scalar] + source[vector + i] + te.if_then_else(i < 2, source[masked + i], 0))
        with b.vectorize(4) as i:
            b.store(result[stored + i], kept[private + i])
        return b

    A = te.placeholder((te.var("n"),), name="source")
    (B,) = te.extern([(4,)], [A], body, name="result")
    function, device = build(te.create_schedule(B), [A, B, *offsets], target, "shifted"), get_device(target)

    def run(*numbers):
        result = Array.from_numpy(np.zeros(4, "float32"), device)
        function(Array.from_numpy(np.arange(8, dtype="float32"), device), result, *numbers)
        return result.numpy().tolist()

    strays = ["reads outside its buffer 'source'"] * 3 + ["reads.*'kept' of 4 elements", "writes.*'result'"]
    legal = [7, 4, 6, 0, 0]
    for position, stray in enumerate(strays):
        for offset in (legal[position] + 1, -1, WILD):
            with pytest.raises(tw.Error, match=f"checked mode: kernel 'shifted.*' {stray}"):
                run(*legal[:position], offset, *legal[position + 1 :])
    assert run(*legal) == [17, 19, 13, 14]


def shifted_copy(name):
    A = te.placeholder((4,), name=name)
    B = te.compute((4,), lambda i: A[i + 1])
    return build(te.create_schedule(B), [A, B])


def test_the_cache_keeps_the_modes_and_the_names_apart(monkeypatch):
    arrays = np.zeros(5, "float32")[:4], np.zeros(4, "float32")
    for name in ("first", "second"):
        with pytest.raises(tw.Error, match=f"outside its buffer '{name}'"):
            shifted_copy(name)(*arrays)
    monkeypatch.setenv("TILEWRIGHT_CHECKED", "0")
    assert not shifted_copy("first").plan.kernels[0].checks_indices
    monkeypatch.setenv("TILEWRIGHT_CHECKED", "yes")
    with pytest.raises(tw.Error, match="TILEWRIGHT_CHECKED must be 0 or 1"):
        shifted_copy("first")


def test_a_saved_model_stays_checked_and_names_its_node(monkeypatch, tmp_path):
    monkeypatch.setattr(ops.indexing, "checked_index", lambda index, size: index)
    net = Net()
    tw.compile(net.model(net.Gather(net.input(3, 7), net.input(1, dtype="int64"), name="lookup"))).save(tmp_path / "m")
    monkeypatch.delenv("TILEWRIGHT_CHECKED")
    with pytest.raises(tw.Error, match=r"reads outside its buffer .* of 21 elements.*'lookup'"):
        tw.load(tmp_path / "m")(np.zeros((3, 7), "float32"), [WILD])
