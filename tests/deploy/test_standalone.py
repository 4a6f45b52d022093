import ctypes
import os
import platform
import re
import subprocess
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from nets import Net, assert_close, in_float64
from tilewright.cli.app import compile_model
from tilewright.deploy import linker
from tilewright.deploy.entry import Entry, Native
from tilewright.deploy.header import Status, prefix_for
from tilewright.deploy.processor import has_features
from tilewright.deploy.unit import Unit
from tilewright.ir import Buffer
from tilewright.runtime.cpu import host
from tilewright.runtime.cpu.features import CPUID_BITS
from tilewright.runtime.cpu.loader import Library
from tilewright.runtime.plan import Host
from tilewright.runtime.sizes import OPERATORS, evaluate_size

EXAMPLE = Path(__file__).parents[2] / "examples" / "run_model.c"
ODD_NAME = 'picks */ "é\n#error %s\\'
pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="libraries are made for Linux")


class Tensor(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_char_p) for name in ("name", "dtype")),
        *((name, ctypes.c_int64) for name in ("bytes", "rank")),
        ("shape", ctypes.c_int64 * 4),
    )


def words(values):
    return (ctypes.c_int64 * len(values))(*values)


def make_net():
    """It has weights, temporaries, scratch, libm, indices from data, and sizes that are divided and checked."""
    net = Net(n=2, width=9)
    x, picks = net.input("n", 3, 6, "width"), net.feed([3, 0, -1], "int64", ODD_NAME)
    y = net.Relu(net.Conv(x, net.random(4, 3, 3, 3), strides=[1, 2], pads=[1, 0, 1, 0]))
    return net, net.model(net.Sin(net.ReduceMean(y, [2, 3])), net.Gather(y, picks, axis=1, name="choose"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, require_programs):
    require_programs("ld", "readelf")
    folder = tmp_path_factory.mktemp("standalone")
    onnx.save(make_net()[1], folder / "net.onnx")
    compile_model(folder / "net.onnx", folder / "model.so", threads=2)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return tw.compile(folder / "net.onnx", threads=2)


@pytest.fixture(scope="module")
def library(folder):
    library = ctypes.CDLL(str(folder / "model.so"))
    for function in (library.model_size_name, library.model_status_text, library.model_last_error):
        function.restype = ctypes.c_char_p
    return library


@pytest.fixture
def instance(library):
    instance = ctypes.c_void_p()
    assert library.model_create(3, ctypes.byref(instance)) == Status.OK
    yield instance
    library.model_destroy(instance)


def run(library, instance, sizes, inputs):
    outputs, tensor = [], Tensor()
    while library.model_output(len(outputs), words(sizes), ctypes.byref(tensor)) == Status.OK:
        outputs.append(np.full(tensor.shape[: tensor.rank], np.nan, tensor.dtype.decode()))
        assert outputs[-1].nbytes == tensor.bytes
    pointers = [words([array.ctypes.data for array in arrays]) for arrays in (inputs, outputs)]
    return library.model_run(instance, words(sizes), *pointers), outputs


def run_example(folder, compiler, *launcher):
    """Builds the example against the library in `folder`. Gives the ended process, and its outputs if any."""
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    command = [compiler, *strict, EXAMPLE, "-I.", "model.so", "-Wl,-rpath,$ORIGIN", "-o", "run_model"]
    subprocess.run(command, cwd=folder, check=True)
    net, source = make_net()
    feeds = net.feeds()
    for name, array in zip("ab", feeds.values(), strict=True):
        array.tofile(folder / name)
    ended = subprocess.run([*launcher, "./run_model", "2", "9", *"abcd"], cwd=folder, capture_output=True, text=True)
    if ended.returncode == 0:
        expected = in_float64(source, feeds)
        actual = [
            np.fromfile(folder / name, "float32").reshape(y.shape) for name, y in zip("cd", expected, strict=True)
        ]
        assert_close(actual, expected)
    return ended


def test_one_instance_runs_any_sizes(library, instance):
    net, source = make_net()
    for n, width in ((1, 3), (3, 4000), (2, 8), (0, 5)):
        feeds = net.feeds(n=n, width=width)
        status, outputs = run(library, instance, [n, width], list(feeds.values()))
        assert status == Status.OK and outputs[1].shape == (n, 3, 6, (width - 1) // 2)
        if n and width < 100:
            assert_close(outputs, in_float64(source, feeds))


def test_it_computes_what_the_model_does(library, instance, model):
    feeds = make_net()[0].feeds(n=3, width=4000)
    for ours, theirs in zip(run(library, instance, [3, 4000], list(feeds.values()))[1], model.run(feeds), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_names_stay_out_of_the_header(library, folder):
    tensor = Tensor()
    assert library.model_input(1, words([1, 5]), ctypes.byref(tensor)) == Status.OK
    assert (tensor.name.decode(), tensor.dtype, tensor.rank, tensor.shape[0]) == (ODD_NAME, b"int64", 1, 3)
    assert [library.model_size_name(n) for n in (-1, 0, 1, 2)] == [None, b"n", b"width", None]
    assert not re.search("picks|width|#error", (folder / "model.h").read_text())
    names = {"a/my-net.v2.so": "my_net_v2", "3d.so": "model_3d", "pthread.so": "model_pthread", "é*/.so": "model__so"}
    names |= {"timer.so": "model_timer", "timers.so": "timers"}
    assert {path: prefix_for(path) for path in names} == names


def test_mistakes_give_a_status_and_leave_the_instance_usable(library, instance):
    x, picks = make_net()[0].feeds().values()
    misaligned = np.zeros(25, np.uint8)[1:].view("int64")
    for sizes, inputs, status, message in (
        ([2, 9], [x, picks + 1], Status.BAD_INDEX, b"'choose'"),
        ([-1, 9], [x, picks], Status.BAD_SIZES, b"'n' must be from 0"),
        ([2, 2**40], [x, picks], Status.BAD_SIZES, b"'width' must be from 0"),
        ([2, 1], [x, picks], Status.BAD_SIZES, b"(at '"),
        ([2, 9], [x, misaligned], Status.BAD_ARGUMENT, b"not aligned"),
        ([2, 9], [x, picks], Status.OK, b""),
    ):
        assert run(library, instance, sizes, inputs)[0] == status
        assert message in library.model_last_error(instance)
    assert library.model_last_error(instance) == library.model_last_error(None) == b""
    some, none, sizes = words([x.ctypes.data] * 2), words([0, 0]), words([2, 9])
    for arguments in ((None, some, some), (sizes, None, some), (sizes, some, none)):
        assert library.model_run(instance, *arguments) == Status.BAD_ARGUMENT
    assert library.model_run(None, sizes, some, some) == Status.BAD_ARGUMENT
    assert library.model_run(instance, words([2**24, 2**24]), some, some) == Status.OUT_OF_MEMORY
    assert run(library, instance, [2, 9], [x, picks])[0] == Status.OK
    assert (
        library.model_create(-1, ctypes.byref(ctypes.c_void_p()))
        == library.model_create(1, None)
        == Status.BAD_ARGUMENT
    )
    assert library.model_input(0, words([2**31 - 1] * 2), ctypes.byref(Tensor())) == Status.BAD_SIZES
    assert library.model_input(2, sizes, ctypes.byref(Tensor())) == Status.BAD_ARGUMENT
    assert [library.model_status_text(n) for n in (4, 99)] == [b"out of memory", b"unknown status"]
    library.model_destroy(None)


def test_callers_that_share_an_instance_are_right_or_refused(library, instance, model):
    feeds, results = make_net()[0].feeds(n=2, width=500), []

    def call():
        results.extend(run(library, instance, [2, 500], list(feeds.values())) for _ in range(20))

    callers = [threading.Thread(target=call) for _ in range(3)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    expected = model.run(feeds)[1]
    assert len(results) == 60 and any(status == Status.OK for status, _ in results)
    assert all(status == Status.BUSY or np.array_equal(outputs[1], expected) for status, outputs in results)


def test_destroy_ends_the_threads(library):
    inputs, before, started = list(make_net()[0].feeds().values()), set(os.listdir("/proc/self/task")), set()
    for turn in range(20):
        instance = ctypes.c_void_p()
        assert library.model_create(4, ctypes.byref(instance)) == Status.OK
        started |= set(os.listdir("/proc/self/task")) - before
        assert turn % 2 or run(library, instance, [2, 9], inputs)[0] == Status.OK
        library.model_destroy(instance)
    # The system may still list those that were joined last.
    assert len(started) >= 60 and len(started & set(os.listdir("/proc/self/task"))) <= 3


def test_it_needs_only_the_c_libraries_and_shows_only_its_api(folder):
    listing = subprocess.check_output(["readelf", "-W", "--dynamic", "--dyn-syms", folder / "model.so"], text=True)
    assert re.findall(r"NEEDED.*\[(.*)\]", listing) == ["libc.so.6", "libm.so.6", "libpthread.so.0"]
    declared = set(re.findall(r"(model_\w+)\(", (folder / "model.h").read_text()))
    assert set(re.findall(r"GLOBAL +DEFAULT +\d+ (\w+)", listing)) == declared and "TEXTREL" not in listing


def test_the_example_runs(folder, require_programs):
    require_programs("cc")
    ended = run_example(folder, "cc")
    assert ended.returncode == 0 and "output choose: float32 [2, 3, 6, 4]" in ended.stdout


@pytest.mark.skipif("avx2" not in host.features(), reason="the library must need more than the emulated CPU has")
def test_an_older_cpu_is_refused(folder, require_programs):
    require_programs("cc", "qemu-x86_64")
    ended = run_example(folder, "cc", "qemu-x86_64", "-cpu", "Nehalem")
    assert ended.returncode == 1 and "lacks instructions" in ended.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it asks cpuid")
def test_each_question_to_the_processor_gets_its_own_answer(tmp_path, monkeypatch, require_programs):
    """Like VNNI's, this bit lies in a register that an earlier leaf has filled. Intel's and AMD's names set it."""
    require_programs("cc")
    monkeypatch.setattr("tilewright.deploy.processor.CPUID_BITS", {(1, 0, 2): {"sse3": 0}, (0, 0, 2): {"ssse3": 16}})
    tw.compile(make_net()[1], "llvm -mcpu=x86-64 -mattr=+sse3,+ssse3", threads=1).save(tmp_path / "model.so")
    assert run_example(tmp_path, "cc").returncode == 0


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it asks cpuid")
def test_a_library_finds_the_features_that_llvm_finds():
    names, unit = [name for bits in CPUID_BITS.values() for name in bits], Unit(None)
    b, answers = Native(unit), Buffer("answers", "int64", [len(names)])
    b.store_all(answers, 0, [has_features(b, Host(host.triple(), (name,), b"")) for name in names])
    unit.add(b.function("ask", [answers]))
    loaded, found = Library([bytes(unit.emit())], ["ask"]), words([0] * len(names))
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(loaded.address("ask"))(found)
    assert {name for name, answer in zip(names, found, strict=True) if answer} == host.features() & set(names)


def test_a_feature_that_a_library_cannot_ask_for_is_refused(tmp_path):
    net = Net()
    model = tw.compile(net.model(net.Relu(net.input(4))), "llvm -mtriple=x86_64-linux-gnu -mattr=+ndd")
    with pytest.raises(tw.Error, match="whether a CPU has ndd"):
        model.save(tmp_path / "model.so")


@pytest.mark.skipif(platform.machine() == "aarch64", reason="there, the other tests run it natively")
@pytest.mark.parametrize(
    ("options", "enough", "too_old"),
    [
        ("-mattr=+dotprod", "neoverse-n1", "cortex-a53"),
        # The name brings no SVE and no LSE atomics, which only -mattr asks for.
        ("-mcpu=neoverse-v1 -mattr=-dotprod,-fullfp16,-fp16fml,-i8mm,-bf16", "cortex-a53", None),
        ("-mcpu=cortex-a76", "cortex-a76", "cortex-a72"),
        ("-mattr=+v8.2a", "cortex-a76", "cortex-a72"),
        ("-mattr=+i8mm", "max", "neoverse-n1"),
    ],
)
def test_the_example_runs_on_aarch64(tmp_path, require_programs, options, enough, too_old):
    require_programs("aarch64-linux-gnu-gcc", "qemu-aarch64")
    tw.compile(make_net()[1], f"llvm -mtriple=aarch64-linux-gnu {options}", threads=2).save(tmp_path / "model.so")
    qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"]
    assert run_example(tmp_path, "aarch64-linux-gnu-gcc", *qemu, enough).returncode == 0
    if too_old:
        assert "lacks instructions" in run_example(tmp_path, "aarch64-linux-gnu-gcc", *qemu, too_old).stderr


def test_a_library_for_android_needs_only_bionic(tmp_path, require_programs, monkeypatch):
    require_programs("ld.lld", "readelf")
    monkeypatch.setenv("TILEWRIGHT_LINKER", "ld.lld")
    net = Net()
    tw.compile(net.model(net.Relu(net.input("n"))), "llvm -mtriple=arm64-linux-android").save(tmp_path / "phone.so")
    listing = subprocess.check_output(["readelf", "-W", "-h", "-d", "--dyn-syms", tmp_path / "phone.so"], text=True)
    assert "AArch64" in listing and re.findall(r"NEEDED.*\[(.*)\]", listing) == ["libc.so", "libm.so"]
    undefined = {name for name in re.findall(r" UND (\w+)", listing) if not name.startswith(("pthread_", "sched_"))}
    from_libc = {"clock_gettime", "free", "madvise", "memcpy", "memmove", "memset", "posix_memalign"}
    assert "free" in undefined and undefined <= from_libc


def test_a_failed_save_changes_nothing(model, tmp_path, monkeypatch):
    (tmp_path / "model.so").write_text("old")
    (tmp_path / "mine.h").write_text("my own")
    with pytest.raises(tw.Error, match="Tilewright did not write"):
        model.save(tmp_path / "mine.so")
    with pytest.raises(tw.Error, match="can't write"):
        model.save(tmp_path / "absent" / "model.so")
    monkeypatch.setenv("TILEWRIGHT_LINKER", "false")
    with pytest.raises(tw.Error, match="could not link"):
        model.save(tmp_path / "model.so")
    monkeypatch.delenv("TILEWRIGHT_LINKER")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(tw.Error, match="install the package lld or binutils"):
        model.save(tmp_path / "model.so")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"model.so": "old", "mine.h": "my own"}


def test_targets_without_a_library_are_refused(tmp_path):
    net = Net()
    source = net.model(net.Relu(net.input(4)))
    with pytest.raises(tw.Error, match="uses opencl"):
        tw.compile(source, "opencl").save(tmp_path / "model.so")
    with pytest.raises(tw.Error, match="for Linux and Android"):
        linker.find_linker("arm64-apple-darwin")


def test_native_sizes_mean_what_the_runtimes_do():
    class Sizes(Entry):
        fail = None

    sizes = [(op, "a", "b") for op in OPERATORS if op not in ("select", "shr")]
    sizes += [("select", ("lt", "a", "b"), "a", 7), ("shr", "a", 2), ("floordiv", "a", 4), ("floormod", -5, "b")]
    unit, memory = Unit(None), Buffer("memory", "int64", [1])
    b = Sizes(unit, None)
    b.symbols = {"a": b.let(memory[0]), "b": b.let(memory[1])}
    b.store_all(memory, 0, list(map(b.extent, sizes)))
    unit.add(b.function("sizes", [memory]))
    loaded = Library([bytes(unit.emit())], ["sizes"])
    for first in (-9, -4, 0, 3, 8):
        for second in (-4, -1, 0, 1, 3):
            values = words([first, second, *[0] * (len(sizes) - 2)])
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(loaded.address("sizes"))(values)
            assert list(values) == [max(0, evaluate_size(size, {"a": first, "b": second})) for size in sizes]
