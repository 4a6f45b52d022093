"""Bounded sizes on GPUs: the same launches for all their values, and so one CUDA graph."""

import math
import re

import numpy as np
import pytest

import tilewright as tw
from nets import Net, assert_close, in_float64, in_onnxruntime
from random_graphs import random_case
from random_graphs.graph import is_static
from test_state import BOUND, decoder, empty_caches, follow, roughly, tokens
from tilewright.ir import Buffer, Builder, Scope, Var
from tilewright.ir.passes.device_sizes import read_sizes
from tilewright.runtime.plan import Launch, Pointer, Write, walk
from tilewright.runtime.sizes import evaluate_size, symbols_in

slow = pytest.mark.slow


def on_device(model):
    return {size for item in walk(model._plan.body) if isinstance(item, Write) for size in item.sizes}


def on_host(model):
    """The symbols on which launches, or the places of temporaries, depend."""
    plan = model._plan
    arguments = [x for item in walk(plan.body) if isinstance(item, Launch) for x in item.arguments]
    sizes = [x.offset if isinstance(x, Pointer) else x for x in arguments]
    return set(symbols_in([*sizes, *(each.nbytes for each in plan.storages if each.kind == "temporary")]))


def most_blocks(model, **sizes):
    def blocks(launch):
        numbers = {
            str(n): evaluate_size(x, sizes) for n, x in enumerate(launch.arguments) if not isinstance(x, Pointer)
        }
        return math.prod(evaluate_size(extent, numbers) for extent in model._plan.kernels[launch.kernel].grid)

    return max(blocks(item) for item in walk(model._plan.body) if isinstance(item, Launch))


def joined_rows(dtype="float32", depth=8):
    """The second part lies at an offset, and the product and the softmax have barriers."""
    net = Net(dtype=dtype)
    joined = net.Concat(net.Relu(net.input(2, "n", depth)), net.Neg(net.input(2, "m", depth)), axis=1)
    return net, net.model(joined, net.Softmax(net.MatMul(joined, net.random(depth, 40) / depth)))


def check_sizes(compiled, net, model, *pairs):
    for n, m in pairs:
        feeds = net.feeds(n=n, m=m)
        assert_close(compiled.run(feeds), in_float64(model, feeds))


@pytest.mark.parametrize(
    ("kind", "checked"),
    [
        ("cuda", "0"),
        *(pytest.param(*x, marks=slow) for x in [("rocm", "0"), ("opencl", "0"), ("vulkan", "0"), ("opencl", "1")]),
    ],
)
def test_launches_do_not_depend_on_bounded_sizes(require_gpu, monkeypatch, kind, checked):
    monkeypatch.setenv("TILEWRIGHT_CHECKED", checked)
    net, model = joined_rows()
    compiled = tw.compile(model, require_gpu(kind), max_sizes={"n": 70, "m": 9})
    assert on_device(compiled) == {"n", "m"} and not on_host(compiled)
    check_sizes(compiled, net, model, (3, 2), (70, 9), (0, 1), (33, 0), (0, 0), (3, 2))
    with pytest.raises(tw.Error, match="at most 70"):
        compiled.run(net.feeds(n=71, m=1))


@slow
def test_spare_clusters_leave_whole_and_wait_for_the_kernel_before(cuda_driver):
    cuda_driver.capability, cuda_driver.multiprocessors = 90, 132
    net, model = joined_rows("float16", depth=2048)
    compiled = tw.compile(model, "cuda", max_sizes={"n": 70, "m": 9})
    kernels = compiled._plan.kernels
    assert any(kernel.cluster > 1 for kernel in kernels) and not on_host(compiled)
    for kernel in kernels:
        definition = kernel.source.decode().partition(f" {kernel.name}(")[2].partition("\n}\n")[0]
        assert "griddepcontrol.wait" in definition.rpartition("\n  } else {")[2]
    check_sizes(compiled, net, model, (3, 2), (0, 0), (70, 9))


def test_a_size_with_a_wasteful_bound_stays_on_the_host_but_narrows_indices(require_gpu):
    net = Net()
    model = net.model(net.Add(net.input("n", 1), net.input(1, "m")))
    compiled = tw.compile(model, require_gpu("cuda"), max_sizes={"n": 4096, "m": 4096})
    assert on_device(compiled) == {"n"} and on_host(compiled) == {"m"}
    assert most_blocks(compiled, m=1) <= 32
    (kernel,) = compiled._plan.kernels
    assert "long long" not in re.split(r"__launch_bounds__.*", kernel.source.decode())[1]
    check_sizes(compiled, net, model, (1, 1), (4096, 3), (5, 4096))


def test_a_kernel_whose_shared_memory_depends_on_the_size_is_left_alone():
    n, y, b = Var("n", is_size=True), Buffer("y", "float32", [1]), Builder()
    with b.threads(n, "threadIdx.x") as thread:
        b.store(b.allocate("row", "float32", [n], Scope.SHARED)[thread], 1.0)
    assert read_sizes(b.function("fill", [y, n]), {n: 64}, {}) is None


@slow
def test_a_bounded_size_may_also_count_launches(require_gpu):
    net = Net(n=3)
    model = net.model(net.RNN(net.input("n", 2, 4), net.random(1, 5, 4), net.random(1, 5, 5) / 4, hidden_size=5))
    compiled = tw.compile(model, require_gpu("opencl"), max_sizes={"n": 9})
    for feeds in (net.feeds(n=n) for n in (3, 9, 1)):
        assert_close(compiled.run(feeds), in_onnxruntime(model, feeds))


@pytest.mark.parametrize(
    ("capability", "precision", "compare"),
    [(75, "float32", assert_close), *(pytest.param(x, "float16", roughly, marks=slow) for x in (80, 90))],
)
def test_a_decoder_runs_all_lengths_from_one_graph(cuda_driver, capability, precision, compare):
    cuda_driver.capability = capability
    proto, ties = decoder("separate")
    model = tw.compile(proto, "cuda", precision=precision, state=ties, max_sizes={"past": BOUND})
    session, (prompt, *rest) = model.session(), tokens(1, 3, *[1] * (BOUND - 3))
    state = follow(session, proto, ties, empty_caches(proto, 1), [prompt, *rest[:2]], compare)
    assert cuda_driver.calls["cuGraphInstantiate"] == 1

    cuda_driver.calls.clear()
    follow(session, proto, ties, state, rest[2:], compare)
    assert cuda_driver.calls["cuGraphLaunch"] == len(rest[2:])
    for call in ("cuGraphInstantiate", "cuGraphExecKernelNodeSetParams", "cuLaunchKernel", "cuMemAlloc"):
        assert cuda_driver.calls[call] == 0

    session.reset()
    session.run(prompt)
    cuda_driver.calls.clear()
    cuda_driver.waits = 0
    session.run(rest[0])
    assert cuda_driver.waits == cuda_driver.calls["cuGraphLaunch"] == 1
    assert not cuda_driver.calls["cuMemcpyDtoDAsync"] and not cuda_driver.calls["cuGraphInstantiate"]


@slow
def test_a_mask_that_is_only_looked_up_needs_no_bound(require_gpu):
    net = Net()
    present = net.Concat(net.input("past", name="past"), net.input(1, name="new"), axis=0)
    positions = net.Range(np.array(0), net.Squeeze(net.Shape(present)), np.array(1))
    model = net.model(net.Mul(present, net.Gather(net.input("total", name="mask"), positions)), present)
    compiled = tw.compile(model, require_gpu("cuda"), state={"past": present}, max_sizes={"past": 4})
    assert not on_host(compiled)
    session = compiled.session()
    assert session(new=[2], mask=[3]).tolist() == [6]
    assert session(new=[5], mask=np.arange(1, 100, dtype="float32")).tolist() == [2, 10]
    with pytest.raises(tw.Error, match="out of range"):
        session(new=[7], mask=[1, 1])


@slow
def test_one_token_does_not_pay_for_the_longest_prompt(require_gpu):
    net = Net()
    new = net.input("length", 512, name="new")
    present = net.Concat(net.input("past", 512, name="past"), new, axis=0)
    model = net.model(net.Softmax(net.MatMul(new, net.Transpose(present))), present)
    bounds = {"past": 4096, "length": 4096}
    compiled = tw.compile(model, require_gpu("cuda"), state={"past": present}, max_sizes=bounds)
    assert on_device(compiled) == {"past"} and most_blocks(compiled, length=1) <= 1024
    session, rows = compiled.session(), net.random(4, 512) / 8
    session(rows[:3])
    assert_close([session(rows[3:])], in_float64(model, {"new": rows[3:], "past": rows[:3]})[:1])


@slow
def test_random_graphs(require_gpu):
    cases = [random_case(seed, most_elements=1000) for seed in range(12)]
    sizes = [{size for x in case.inputs for size in x.shape if not is_static(size)} for case in cases]
    assert np.count_nonzero(list(map(len, sizes))) >= 2
    for case, own in zip(cases, sizes, strict=True):
        if own:
            bounds = {"n" + "_".join(map(str, size)): max(size) + 5 for size in own}
            case.check(tw.compile(case.model(), require_gpu("opencl"), max_sizes=bounds).run)
