"""Ctrl-C, a full disk and long use. See also test_threads.py and test_cache.py."""

import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from nets import Net

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="processes are looked at in /proc")


def test_after_ctrl_c_all_works_and_nothing_is_left(python, tmp_path, monkeypatch):
    net = Net()
    x = net.input(300, 64)
    # Enough different kernels for LLVM to get processes of its own.
    onnx.save(net.model(*(net.Neg(net.Slice(x, [0], [300 - n])) for n in range(9))), tmp_path / "many.onnx")
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    script = """
        import os, signal, threading
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, signal.default_int_handler)

        def press(stage, done, total):
            if stage == "compiling kernels" and done > 0:
                os.killpg(0, signal.SIGINT)  # as a terminal does

        try:
            tw.compile("many.onnx", threads=2, progress=press)
        except KeyboardInterrupt:
            print("interrupted", threading.active_count())
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            print("alone")
        model, x = tw.compile("many.onnx", threads=2), np.random.default_rng(0).random((300, 64), "float32")
        for turn in range(40):
            try:
                signal.setitimer(signal.ITIMER_REAL, 2e-5 * (1 + turn))
                for _ in range(1000):
                    model(x)
                signal.pause()
            except KeyboardInterrupt:
                assert all(np.array_equal(y, -x[: 300 - n]) for n, y in enumerate(model(x)))
    """
    assert python(script) == ["interrupted 1\nalone"]
    assert {path.suffix for path in (tmp_path / "cache").iterdir()} == {".kernel"}


def test_on_a_full_disk_models_compile_and_old_files_stay(dense, python, tmp_path, monkeypatch, require_programs):
    require_programs("ld")
    for name in ("cache", "temporary", "out"):
        (tmp_path / name).mkdir()
    for name in ("model.tw", "model.so"):
        (tmp_path / "out" / name).write_text("old")
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        model = tw.compile("dense.onnx", threads=1)
        print(model(np.zeros((2, 64), "float32")).any())
        for name in ("out/model.tw", "out/model.so"):
            try:
                model.save(name)
            except tw.Error as error:
                print(str(error).rpartition(": ")[2])
    """
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    assert python(script) == ["False\nFile too large\nFile too large"]
    left = {
        path.name: path.read_text() for name in ("cache", "temporary", "out") for path in (tmp_path / name).iterdir()
    }
    assert left == {"model.tw": "old", "model.so": "old"}


@pytest.mark.parametrize(("target", "trials"), [("cpu", []), ("opencl", ["inferences", "shapes"])])
@pytest.mark.slow
def test_memory_is_flat(target, trials, require_gpu):
    target = target if target == "cpu" else require_gpu(target)
    command = [sys.executable, "-m", "benchmarks.endurance", *trials, f"--target={target}", "--threads=1", "--brief"]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
