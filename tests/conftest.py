import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tilewright.runtime.device import EMULATED_KINDS, get_device

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
GPUS = ("cuda", "rocm", "opencl", "vulkan")


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """The tests neither read nor fill the user's cache. It keeps no whole models, since many patch the compiler."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_CACHE", str(tmp_path_factory.mktemp("kernels")))
        patch.setenv("TILEWRIGHT_CACHE_MODELS", "0")
        yield


def missing(what):
    """CI installs every back end, so there a missing one is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(what)


@pytest.fixture(scope="session")
def lite():
    """Writes TFLite models, and runs them with LiteRT."""
    if importlib.util.find_spec("ai_edge_litert") is None:
        missing("LiteRT is not installed")
    return importlib.import_module("tflite_models")


@pytest.fixture(scope="session")
def require_programs():
    """A function that makes sure of some commands."""

    def require(*commands):
        for command in commands:
            if shutil.which(command) is None:
                missing(f"{command} is not installed")

    return require


@pytest.fixture
def run_with_ray(tmp_path, require_programs):
    """Runs a script in tmp_path. Ray reaches for the internet unless it is stopped, so there is only loopback."""
    if not importlib.util.find_spec("ray"):
        missing("ray is not installed")
    require_programs("unshare")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    settings = {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }

    def run(script):
        isolated = [Path(__file__).parents[1] / "tools" / "loopback-only", sys.executable, "-c", script]
        ended = subprocess.run(
            isolated, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True, timeout=380
        )
        assert ended.returncode == 0, ended.stderr
        return ended

    return run


@pytest.fixture
def require_gpu(monkeypatch):
    """A function that makes sure of a kind of device, real if there is one or else emulated, and returns its name.

    With an `arch`, a real device of another architecture doesn't count.
    """

    def require(kind, arch=None):
        device = get_device(kind)
        if kind in EMULATED_KINDS and not (device.exists and arch in (None, device.limits.arch)):
            monkeypatch.setenv("TILEWRIGHT_EMULATE", kind, prepend=",")
        if not get_device(kind).exists:
            missing(f"no {kind} device: {get_device(kind).problem}")
        return kind

    return require


@pytest.fixture(params=GPUS)
def gpu(request, require_gpu):
    return require_gpu(request.param)


@pytest.fixture
def require_compiler():
    """A function that makes sure of NVRTC (for "cuda") or hiprtc (for "rocm")."""
    from tilewright.errors import Error
    from tilewright.target.compilers import find_compiler

    def require(kind):
        try:
            find_compiler(kind)
        except Error as error:
            missing(str(error))

    return require


@pytest.fixture
def cuda_driver(require_compiler, monkeypatch):
    """A stand-in for NVIDIA's driver, which "cuda" then runs on with the real runtime. See cuda_stand_in.py."""
    require_compiler("cuda")
    from cuda_stand_in import Driver
    from tilewright.runtime import device
    from tilewright.runtime.gpu import cuda

    driver, load = Driver(), cuda.CudaDevice.load

    def introduce_and_load(self, kernels, *others):
        driver.introduce(kernels)
        return load(self, kernels, *others)

    monkeypatch.delenv("TILEWRIGHT_EMULATE", raising=False)
    monkeypatch.setattr(device, "_devices", {key: each for key, each in device._devices.items() if key[0] != "cuda"})
    monkeypatch.setattr(cuda, "import_extra", lambda module, extra: driver)
    monkeypatch.setattr(cuda.CudaDevice, "load", introduce_and_load)
    return driver


@pytest.fixture(scope="session", autouse=True)
def emulated_hip_also_compiles():
    """In CI, every HIP source that a test ran on the emulator must also compile for real AMD GPUs."""
    from code_objects import compile_together
    from tilewright.runtime.gpu.emulator import EmulatedDevice

    sources, load = {}, EmulatedDevice.load

    def load_and_note(device, kernels):
        sources.update((kernel.source, kernel.arch) for kernel in kernels if kernel.device == "rocm")
        return load(device, kernels)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(EmulatedDevice, "load", load_and_note)
        yield
    if sources and os.environ.get("CI"):
        compile_together(sources)
