"""Plans whose storages and kernels lie on GPUs, or on a GPU and the CPU."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from gpu_kernels import launch
from nets import Net
from tilewright.codegen import compile_kernel
from tilewright.codegen.llvm import compile_host
from tilewright.ir import Buffer, Builder, Var, intrinsics
from tilewright.runtime.array import Array
from tilewright.runtime.device import get_device
from tilewright.runtime.executor import Executor
from tilewright.runtime.gpu.launches import GpuJob
from tilewright.runtime.plan import Copy, Launch, Plan, Pointer, Port, Step, Storage
from tilewright.runtime.saved import load_plan, save_plan
from tilewright.target import host_cpu, parse_target

TABLE = np.float32([10, 20, 30, 40])
BYTES = ("mul", "n", 4)


def lookup(kind):
    n = Var("n", is_size=True)
    at, table, y = Buffer("at", "int32", [n]), Buffer("table", "float32", [4]), Buffer("y", "float32", [n])
    with launch((n + 31) // 32, 32) as (b, block, thread), b.if_(block * 32 + thread < n):
        b.store(y[block * 32 + thread], table[intrinsics.checked_index(at[block * 32 + thread], 4)])
    return compile_kernel(b.function("lookup", [at, table, y, n]), parse_target(kind))


def halve():
    n, b = Var("n", is_size=True), Builder()
    x, y = Buffer("x", "float32", [n]), Buffer("y", "float32", [n])
    with b.loop(n) as i:
        b.store(y[i], x[i] / 2)
    return compile_kernel(b.function("halve", [x, y, n]), host_cpu())


def mixed_plan(kind):
    """Looks up on the GPU, halves on the CPU, and copies that back to the GPU."""
    return Plan(
        kind,
        compile_host(host_cpu()),
        inputs=(Port("at", "int32", ("n",), 0),),
        outputs=(Port("half", "float32", ("n",), 4), Port("again", "float32", ("n",), 5)),
        checks=(),
        storages=(
            Storage("input", BYTES, kind),
            Storage("constant", 16, kind, offset=64),
            Storage("temporary", ("add", BYTES, 16), kind),
            Storage("temporary", BYTES),
            Storage("output", BYTES),
            Storage("output", BYTES, kind),
        ),
        kernels=(lookup(kind), halve()),
        body=(
            Step("lookup", ("gather_7",), (Launch(0, (Pointer(0), Pointer(1), Pointer(2, 16), "n")),)),
            Step("down", (), (Copy(Pointer(3), Pointer(2, 16), BYTES),)),
            Step("halve", ("div",), (Launch(1, (Pointer(3), Pointer(4), "n")),)),
            Step("up", (), (Copy(Pointer(5), Pointer(4), BYTES),)),
        ),
        constants=np.concatenate([np.zeros(16, "float32"), TABLE]).view("uint8"),
    )


def indices(count):
    return np.random.default_rng(count).integers(0, 4, count).astype("int32")


def test_data_flows_both_ways_for_any_size(gpu, tmp_path):
    save_plan(mixed_plan(gpu), tmp_path / "mixed.tw")
    executor = Executor(load_plan(tmp_path / "mixed.tw"), 1)

    def check(count):
        for output in executor.run({"at": indices(count)}):
            assert isinstance(output, np.ndarray) and output.tolist() == (TABLE[indices(count)] / 2).tolist()

    for count in (5, 0, 1000, 5):
        check(count)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, range(30, 60)))
    seconds = executor.time_steps({"at": indices(9)})
    assert len(seconds) == 4 and min(seconds) > 0


def test_device_arrays_go_in_and_out(gpu):
    executor, device = Executor(mixed_plan(gpu), 1), get_device(gpu)
    at = Array.from_numpy(indices(9), device)
    first = executor.run({"at": at})
    unaligned = executor.run({"at": at.view([8], offset=4)}, on_device=False)
    assert [output.device for output in first] == [get_device("cpu"), device]
    assert first[1].numpy().tolist() == (TABLE[indices(9)] / 2).tolist()
    assert unaligned[1].tolist() == first[1].numpy()[1:].tolist()
    with pytest.raises(tw.Error, match=r"'at'.*float32"):
        executor.run({"at": first[1]})


def test_a_copy_of_a_device_array_has_its_own_values(gpu):
    original = Array.from_numpy(TABLE, get_device(gpu))
    copies = copy.deepcopy(original), pickle.loads(pickle.dumps(original))
    original.copy_from(-TABLE)
    assert all(each.device is original.device and each.numpy().tolist() == TABLE.tolist() for each in copies)


def test_a_bad_index_names_its_node_and_leaves_the_model_usable(gpu):
    executor = Executor(mixed_plan(gpu), 1)
    with pytest.raises(tw.Error, match="gather_7"):
        executor.run({"at": np.int32([1, 4])})
    assert executor.run({"at": np.int32([1, 3])})[0].tolist() == [10, 20]


def test_a_plan_for_an_absent_device_is_refused(gpu):
    with pytest.raises(tw.Error, match=rf"no device {gpu}\(99\)"):
        Executor(mixed_plan(gpu), 1, [get_device(gpu, 99)])


def test_a_job_that_is_refitted_to_new_sizes_is_as_good_as_a_new_one(gpu, monkeypatch):
    net, made, create = Net(n=3), [], GpuJob.__init__
    monkeypatch.setattr(GpuJob, "__init__", lambda *arguments: made.append(create(*arguments)))
    table, past = net.random(4, 8), net.input("n", 8)
    y = net.Concat(past, net.Gather(table, net.feed(np.int64([1, 3]))), axis=0)
    model = tw.compile(net.model(y, net.ReduceMax(y, [0], keepdims=0)), gpu)
    for count in (70, 0, 3, 3, 69, 3):
        x, at = net.random(count, 8), indices(count + 2)[:2].astype("int64")
        with pytest.raises(tw.Error, match="out of range"):
            model(x, at + 4)
        expected = np.concatenate([x, table[at]])
        assert all(map(np.array_equal, model(x, at), [expected, expected.max(0)]))
    assert len(made) == 1


def test_an_input_on_the_device_takes_no_room_of_its_own(gpu, monkeypatch):
    net, device, taken = Net(), get_device(gpu), []
    model = tw.compile(net.model(net.ReduceMax(net.input(256, 256), [1], keepdims=0)), gpu)
    x = net.random(256, 256)
    there, allocate = Array.from_numpy(x, device), device.allocate
    monkeypatch.setattr(device, "allocate", lambda nbytes: taken.append(nbytes) or allocate(nbytes))
    assert np.array_equal(model(there).numpy(), x.max(1)) and max(taken) < x.nbytes
    assert np.array_equal(model(-x), (-x).max(1)) and max(taken) >= x.nbytes
    assert np.array_equal(model(there).numpy(), x.max(1))
