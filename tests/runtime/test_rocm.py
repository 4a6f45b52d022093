"""The HIP runtime, against a stand-in for AMD's library and against the real one with no GPU."""

import ctypes
import gc
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from gpu_kernels import call, word
from tilewright.dtype import FLOAT32
from tilewright.runtime.array import Array
from tilewright.runtime.device import Limits
from tilewright.runtime.gpu.rocm import open_device
from tilewright.runtime.plan import Kernel

SCALE = Kernel("tw_scale", "rocm", b"\x7fELF", (2, 1, 1), (4, 1, 1), arch="gfx1100", alignments=(4, 4, 0))


@pytest.fixture(scope="module")
def rocm_path(tmp_path_factory):
    if not (shutil.which("c++") or os.environ.get("CI")):
        pytest.skip("the stand-in needs a C++ compiler")
    folder, headers = tmp_path_factory.mktemp("rocm"), Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "include")
    (folder / "lib").mkdir()
    source, library = Path(__file__).with_name("hip_stand_in.cpp"), folder / "lib" / "libamdhip64.so"
    subprocess.run(["c++", "-std=c++17", "-shared", "-fPIC", f"-I{headers}", source, "-o", library], check=True)
    return folder


@pytest.fixture
def stand_in(rocm_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(rocm_path))
    library = ctypes.CDLL(str(rocm_path / "lib" / "libamdhip64.so"))
    yield library
    gc.collect()
    assert library.live_objects() == 0


def test_limits(stand_in):
    assert open_device("rocm", 0).limits == Limits(
        "Stand-in", "gfx90a", 64, 1000, 64 << 10, 110, (1024, 512, 256), (2**31 - 1, 65536, 65535), memory_bytes=1 << 20
    )
    with pytest.raises(tw.Error, match="has 2 AMD GPUs"):
        open_device("rocm", 2)


def test_a_launch_on_the_second_device(stand_in):
    device, values = open_device("rocm", 1), np.arange(8, dtype="float32")
    x, y = Array.from_numpy(values, device), Array.empty([8], "float32", device)
    job = device.load([SCALE]).job([call(SCALE, [x.memory, y.memory, word(-1.5, FLOAT32)])])
    assert job.time() == [pytest.approx(2e-3)]
    job.point(0, 0, y.memory)
    job.run()
    assert (y.copy_to(device).copy_to(open_device("rocm", 0)).numpy() == values * 2.25).all()
    current = ctypes.c_int()
    stand_in.hipGetDevice(ctypes.byref(current))
    assert current.value == 0


def test_another_librarys_tensor_is_released_only_after_our_work(stand_in, monkeypatch):
    device = open_device("rocm", 1)
    with monkeypatch.context() as patch:
        patch.setattr("tilewright.runtime.dlpack.get_device", lambda kind, index: device)
        theirs = Array.from_numpy(np.ones(8, "float32"), device)
        x = Array.from_dlpack(theirs.__dlpack__())
    job = device.load([SCALE]).job([call(SCALE, [x.memory, x.memory, word(2, FLOAT32)])])
    job.run()
    assert stand_in.queued_work() == 1
    del x
    assert stand_in.queued_work() == 0


def test_errors_leave_the_device_usable(stand_in):
    device = open_device("rocm", 1)
    held = device.allocate(700 << 10)
    with pytest.raises(tw.Error, match="out of memory"):
        device.allocate(700 << 10)
    del held
    assert device.allocate(700 << 10).nbytes == 700 << 10
    with pytest.raises(tw.Error, match=r"compiled for gfx942 can't run on rocm\(1\), a gfx1100"):
        device.load([replace(SCALE, arch="gfx942")])
    with pytest.raises(tw.Error, match="hipErrorInvalidImage"):
        device.load([replace(SCALE, code=b"text")])


def test_an_unknown_version_is_refused(stand_in):
    stand_in.set_version(50200000)
    with pytest.raises(tw.Error, match="is HIP 5"):
        open_device("rocm", 0)
    stand_in.set_version(60342134)


def test_the_real_library_has_every_function(require_compiler):
    require_compiler("rocm")
    program = "from tilewright.runtime.gpu.rocm import open_device; open_device('rocm', 99)"
    # ROCm's libraries may need a newer C++ library than this process has loaded.
    libraries = {"LD_LIBRARY_PATH": str(Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib"))}
    result = subprocess.run([sys.executable, "-c", program], env=os.environ | libraries, capture_output=True, text=True)
    assert "AMD GPU" in result.stderr.splitlines()[-1]
