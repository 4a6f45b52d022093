"""Each CPU family on awkward sizes: as native code, and on the interpreter, where a stray access shows."""

import platform

import pytest

import tilewright as tw
from interpreted import Interpreted
from kernel_cases import CASES, MODELS
from nets import assert_close, check
from tilewright.compiler.model import compile_graph
from tilewright.frontends.onnx import import_onnx
from tilewright.options import Options
from tilewright.target import CpuTarget, host_cpu
from tilewright.target.placement import Placement

BASELINE = "llvm -mcpu=x86-64" if platform.machine() in ("x86_64", "AMD64") else "cpu"
# The interpreter takes seconds over the larger ones.
SMALL = [
    "matmul of one column",
    "matmul transposed",
    "matmul with batched weights",
    "matmul all symbolic",
    "conv of one channel",
    "conv padded beyond its window",
    "conv 1-D",
    "depthwise strided",
    "depthwise 1-D",
    "max pool dilated int8",
    "attention of one query",
    "softmax symbolic",
    "layer norm",
    "sum symbolic",
    "map gather",
    "map symbolic",
]


@pytest.mark.parametrize("name", CASES)
def test_this_machine(name):
    case = CASES[name]
    check(*case.make(), reference=case.reference, sizes=case.sizes, threads=2)


@pytest.mark.parametrize(("number", "name"), list(enumerate(CASES)))
def test_oldest_instructions_on_one_thread_or_five(number, name):
    case = CASES[name]
    check(*case.make(), reference=case.reference, sizes=case.sizes, target=BASELINE, threads=(1, 5)[number % 2])


@pytest.mark.parametrize("name", MODELS)
def test_small_model(name):
    case = MODELS[name]
    check(*case.make(), reference=case.reference, sizes=case.sizes, threads=5)


@pytest.mark.parametrize(
    ("name", "family"), [("residual network", "winograd"), ("inverted bottleneck", "conv_depthwise")]
)
def test_algorithm_that_saves_work(name, family):
    model = check(*MODELS[name].make(), reference=MODELS[name].reference, target=BASELINE)
    assert family in [step.name for step in model._plan.steps]


@pytest.mark.parametrize("name", SMALL)
def test_no_stray_access(name):
    case = CASES[name]
    net, y = case.make()
    model = Interpreted(net.model(y))
    for feeds in (net.feeds(**sizes) for sizes in case.sizes):
        assert_close(model.run(feeds), case.reference(net.model(y), feeds))


class Wide(CpuTarget):
    """The tiles of AVX-512 on any machine: LLVM splits vectors that are too wide."""

    vector_bits, registers = 512, 32


@pytest.mark.parametrize("name", ["residual network", "inverted bottleneck", "encoder"])
def test_tiles_for_wide_vectors_and_many_cores(name):
    (net, y), case = MODELS[name].make(), MODELS[name]
    plan = compile_graph(import_onnx(net.model(y)), Options(Placement.on(Wide(**vars(host_cpu()))), threads=16))
    feeds = net.feeds(**case.sizes[-1])
    assert_close(tw.Model(plan, 2).run(feeds), case.reference(net.model(y), feeds))
