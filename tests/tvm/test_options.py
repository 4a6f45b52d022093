"""Whatever a classic program passes takes effect or is refused."""

import numpy as np
import pytest

import tvm
from tilewright.runtime.callbacks import FUNCTIONS
from tvm import autotvm, relay, te
from tvm.contrib import graph_executor
from tvm.transform import PassContext

X = relay.var("x", shape=(4,))


@pytest.fixture
def register():
    names = []
    yield lambda name, function: names.append(name) or tvm.register_func(name, function)
    for name in names:
        del FUNCTIONS[name]


def adding(target):
    a = te.placeholder((4,))
    b = te.compute((4,), lambda i: a[i] + 1234.5)
    return tvm.build(te.create_schedule(b.op), [a, b], target)


def first_result(module, device):
    result = tvm.nd.empty((4,), device=device)
    module(tvm.nd.array(np.zeros(4, "float32"), device), result)
    return result.numpy()[0]


@pytest.mark.parametrize("kind", ["cuda", "opencl"])
def test_a_callback_edits_the_source(kind, require_gpu, register):
    target, device = require_gpu(kind), tvm.device(kind)
    before = adding(target)
    edits = {
        "cuda": lambda code, target: code.replace("1234.5", "7.5"),
        "opencl": lambda code: code.replace("1234.5", "7.5"),
    }
    register(f"tvm_callback_{kind}_postproc", edits[kind])
    assert (first_result(before, device), first_result(adding(target), device)) == (1234.5, 7.5)
    model = relay.build(relay.Function([X], X + relay.const(1234.5)), target)
    executor = graph_executor.GraphModule(model["default"](device))
    executor.run(x=np.zeros(4, "float32"))
    assert executor.get_output(0).numpy()[0] == 7.5


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("opencl_postproc", lambda code: None, "must return the source"),
        ("opencl_postproc", lambda code: "", "must still define the kernel"),
        ("vulkan_postproc", lambda code: code, "without that step"),
    ],
)
def test_callbacks_that_cannot_be_followed(register, name, function, message):
    register(f"tvm_callback_{name}", function)
    with pytest.raises(tvm.TVMError, match=message):
        adding(name.partition("_")[0])


def test_a_callback_compiles_the_source(register):
    register("tvm_callback_cuda_compile", lambda code, target: f"// {target.kind.name} {'1234.5' in code}")
    (function,) = adding("cuda -arch=sm_80").built.values()
    assert function.plan.kernels[0].code == b"// cuda True\0"


def count(name, step, body):
    with PassContext(opt_level=3):
        return step(tvm.IRModule.from_expr(body)).astext().count(name)


def test_options_of_passes():
    twice, share = relay.exp(X) + relay.exp(X), relay.transform.EliminateCommonSubexpr
    assert count("exp(", share(fskip=lambda call: call.op.name == "exp"), twice) == 2
    assert count("exp(", share(lambda call: call.checked_type.dtype == "int8"), twice) == 1
    bound = relay.var("v")
    once, eliminate = relay.Let(bound, relay.exp(X), relay.abs(bound)), relay.transform.DeadCodeElimination
    assert [count("let ", eliminate(inline_once=flag), once) for flag in (False, True)] == [1, 0]
    assert count("let ", eliminate(True), relay.Let(bound, relay.exp(X), bound + bound)) == 1
    steps = relay.qnn.op.dequantize(relay.const([1], "int8"), relay.const(0.5), relay.const(0))
    assert [count("dequantize", relay.transform.FoldConstant(flag), steps) for flag in (False, True)] == [1, 0]


def test_hints_about_speed_are_accepted():
    config = {"tir.disable_vectorize": True, "tir.UnrollLoop": {"auto_max_step": 8}}
    assert PassContext(config=config).config == config
    with tvm.build_config(auto_unroll_max_step=8, unroll_explicit=False, restricted_func=True):
        assert count("exp(", relay.transform.FuseOps(fuse_opt_level=2), relay.exp(X)) == 1


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: PassContext(config={"tir.disable_vectorise": True}), "is it 'tir.disable_vectorize'"),
        (lambda: PassContext(config={"tir.UnrollLoop": {"auto_max_stp": 8}}), "no option 'auto_max_stp'"),
        (lambda: PassContext(config={"tir.noalias": False}), "must not overlap"),
        (lambda: PassContext(instruments=[object()]), "is no instrument"),
        (lambda: tvm.build_config(instrument_bound_checkers=True), "TILEWRIGHT_CHECKED"),
        (lambda: tvm.build_config(auto_unrol_max_step=8), "no option"),
        (lambda: autotvm.LocalBuilder(build_kwargs={"a": 1}), "build_kwargs is left out"),
        (lambda: te.reduce_axis((0, 4), thread_tag="threadIdx.x"), "bind it"),
        (lambda: adding("llvm").time_evaluator("default_function", tvm.cpu(), nmber=1), "no option 'nmber'"),
        (lambda: tvm.nd.from_dlpack(np.frombuffer(b"abcd", "uint8")), "read-only"),
    ],
)
def test_what_is_refused(use, message, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CHECKED", raising=False)
    with pytest.raises(tvm.TVMError, match=message):
        use()


def test_a_timer_prepares_each_batch(register):
    seen, arrays = [], [tvm.nd.array(np.zeros(4, "float32")) for _ in range(2)]
    register("prepare", lambda *args: seen.append(list(args)))
    adding("llvm").time_evaluator("default_function", tvm.cpu(), 1, 3, 0, "prepare")(*arrays)
    assert len(seen) >= 3 and all(args == arrays for args in seen)
