"""Devices, their arrays, and what they refuse."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from gpu_kernels import launch, prepare, run
from tilewright.cli.gpus import survey_gpus
from tilewright.ir import Buffer, Scope, Var, intrinsics
from tilewright.runtime.array import Array
from tilewright.runtime.device import BACK_ENDS, get_device

CPU = get_device("cpu")


@pytest.mark.parametrize("dtype", ["float32", "int8", "bool", ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(), (0,), (4, 0), (3, 5)])
def test_arrays_travel(gpu, dtype, shape):
    values = np.asarray(np.random.default_rng(0).integers(0, 3, shape)).astype(dtype)
    there = Array.from_numpy(values, get_device(gpu))
    back = there.copy_to(there.device).copy_to(CPU).numpy()
    assert back.dtype == values.dtype and back.shape == shape and (back == values).all()


def test_views_share_memory(gpu):
    array = Array.from_numpy(np.arange(12, dtype="int8"), get_device(gpu))
    array.view([3], offset=5).copy_from(np.arange(6, dtype="int8")[::-2])
    assert array.view([3], "int8x4").numpy().tolist() == [[0, 1, 2, 3], [4, 5, 3, 1], [8, 9, 10, 11]]
    with pytest.raises(tw.Error, match="no part of"):
        array.view([3], "int32", 4)
    with pytest.raises(tw.Error, match=r"can't copy int8\[2\] into int8\[12\]"):
        array.copy_from(np.zeros(2, "int8"))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "bool", "int64"])
def test_dlpack_shares_memory_and_keeps_it_alive(dtype):
    array = Array.empty([2, 3], dtype, CPU)
    owner, address = weakref.ref(array.memory.handle), array.memory.address
    shared = Array.from_dlpack(array.__dlpack__())
    del array
    gc.collect()
    assert (shared.memory.address, shared.shape, shared.dtype) == (address, (2, 3), dtype) and owner() is not None
    del shared
    gc.collect()
    assert owner() is None


def test_dlpack_with_numpy():
    values = np.arange(6, dtype="float32").reshape(2, 3)
    assert np.shares_memory(np.from_dlpack(Array.from_dlpack(values.__dlpack__())), values)
    with pytest.raises(tw.Error, match="contiguous"):
        Array.from_dlpack(values.T.__dlpack__())
    capsule = values.__dlpack__()
    Array.from_dlpack(capsule)
    for used in (capsule, "text"):
        with pytest.raises(tw.Error, match="DLPack"):
            Array.from_dlpack(used)


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="only later capsules can be read-only")
def test_a_read_only_capsule_is_refused():
    values = np.ones(3)
    assert Array.from_dlpack(values.__dlpack__(max_version=(1, 0))).shape == (3,)
    values.flags.writeable = False
    with pytest.raises(tw.Error, match="read-only"):
        Array.from_dlpack(values.__dlpack__(max_version=(1, 0)))


def test_dlpack_on_cuda(require_gpu):
    array = Array.from_numpy(np.float32([1, 2]), get_device(require_gpu("cuda")))
    shared = Array.from_dlpack(array.__dlpack__())
    assert shared.memory.address == array.memory.address and shared.numpy().tolist() == [1, 2]
    assert shared.device is (CPU if array.device.emulated else array.device)


def test_absent_devices_can_be_named_but_not_used():
    for device in (get_device("vpi"), get_device("cuda", 99), get_device("opencl", -1)):
        assert not device.exists
        with pytest.raises(tw.Error, match="there is no device"):
            Array.empty([1], "float32", device)


def test_only_the_environment_switches_the_emulator_on(monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_EMULATE", raising=False)
    assert not get_device("cuda").emulated
    monkeypatch.setenv("TILEWRIGHT_EMULATE", "yes")
    with pytest.raises(tw.Error, match="TILEWRIGHT_EMULATE may name cuda and rocm"):
        get_device("cuda")


def test_every_back_end_is_listed(gpu):
    lines, found, absent = survey_gpus()
    assert {facts["target"] for facts in found} | set(absent) == set(BACK_ENDS) - {"cpu"}
    assert get_device(gpu).limits.name in dict(lines)[f"{gpu}:0"]


def fill():
    """A kernel whose blocks, threads and shared floats are arguments."""
    sizes = blocks, threads, floats = [Var(name, is_size=True) for name in ("blocks", "threads", "floats")]
    y = Buffer("y", "float32", [threads])
    with launch(blocks, threads) as (b, _, i):
        tile = b.allocate("tile", "float32", [floats], Scope.SHARED)
        b.store(tile[i], 7)
        b.evaluate(intrinsics.barrier())
        b.store(y[i], tile[threads - 1 - i])
    return b.function("fill", [y, *sizes])


def test_what_is_too_much_is_refused_and_the_device_stays_usable(gpu):
    y = np.zeros(8, "float32")
    for sizes, message in [
        ((1, 5000, 8), "5,000 threads"),
        ((2**31, 8, 8), "blocks"),
        ((1, 8, 10**8), "shared memory"),
    ]:
        with pytest.raises(tw.Error, match=f"{message}.* allows"):
            run(fill(), gpu, y, *sizes)
    with pytest.raises(tw.Error, match="out of memory"):
        Array.empty([2**50], "float32", get_device(gpu))
    job, (result, *_) = prepare(fill(), gpu, [y, 1, 8, 8])
    with pytest.raises(tw.Error, match="multiple of 4 bytes"):
        job.point(0, 0, result.memory.view(2))
    with pytest.raises(tw.Error, match=r"is on cpu\(0\)"):
        job.point(0, 0, Array.wrap(y).memory)
    assert job.time()[0] > 0 and (result.numpy() == 7).all()
