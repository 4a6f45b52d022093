"""Each kernel family and some small models, compiled for AArch64 and run under qemu with their own thread pool."""

import itertools
import subprocess
import types
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from kernel_cases import CASES, MODELS
from narrow_cases import Whole, assert_exact, convolutions, integers, products, small
from nets import assert_close
from packed_cases import assert_product, matrix_of, plan_of, rounded
from tilewright.graph import graph_input
from tilewright.runtime.cpu import layout
from tilewright.runtime.inputs import bind_symbols
from tilewright.runtime.memory import align
from tilewright.runtime.plan import Pointer
from tilewright.runtime.sizes import evaluate_size

TARGET = "llvm -mtriple=aarch64-linux-gnu"
LINKER, DISASSEMBLER, EMULATOR = "aarch64-linux-gnu-gcc", "aarch64-linux-gnu-objdump", "qemu-aarch64"
THREADS = 2
EVERYTHING = {name: (case, TARGET) for name, case in (CASES | MODELS).items()}
EVERYTHING |= {f"{name} by sdot": (MODELS[name], f"{TARGET} -mattr=+dotprod") for name in MODELS if "integer" in name}


def link(plans, folder):
    """One program with the kernels of all the plans, and the position of each kernel in its table."""
    codes = {kernel.name: kernel.code for plan in plans for kernel in plan.kernels}
    for name, code in (codes | {"pool": plans[0].host.pool}).items():
        (folder / f"{name}.o").write_bytes(code)
    declarations = "".join(f"void {name}(void);\n" for name in codes)
    (folder / "table.c").write_text(f"{declarations}void *const kernels[] = {{{', '.join(codes)}}};\n")
    macros = [f"-D{name}={value}" for name, value in vars(layout).items() if name.isupper()]
    sources = [Path(__file__).with_name("run_launches.c"), *folder.iterdir()]
    subprocess.run([LINKER, "-static", "-pthread", *macros, *sources, "-lm", "-o", folder / "program"], check=True)
    return folder / "program", list(codes)


def emulate(program, names, plan, feeds):
    symbols = bind_symbols(plan.inputs, plan.checks, [feeds[port.name].shape for port in plan.inputs])
    sizes = [evaluate_size(storage.nbytes, symbols) for storage in plan.storages]
    starts = [0, *itertools.accumulate(map(align, sizes))]
    memory = np.full(starts[-1], 0xFF, np.uint8)
    for storage, start, size in zip(plan.storages, starts, sizes, strict=False):
        if storage.kind == "constant":
            memory[start:][:size] = plan.constants[storage.offset :][:size]
    for port in plan.inputs:
        memory[starts[port.storage] :][: sizes[port.storage]] = np.frombuffer(feeds[port.name].tobytes(), np.uint8)

    def value(x):
        return starts[x.storage] + value(x.offset) if isinstance(x, Pointer) else evaluate_size(x, symbols)

    launches, words, scratch = [launch for step in plan.steps for launch in step.launches], [], 0
    for launch in launches:
        kernel, values = plan.kernels[launch.kernel], list(map(value, launch.arguments))
        numbers = {str(position): each for position, each in enumerate(values)}
        scratch = max(scratch, align(evaluate_size(kernel.scratch_bytes, numbers)))
        words += [names.index(kernel.name), max(0, evaluate_size(kernel.grid[0], numbers)), len(values)]
        words += [word for argument in launch.arguments for word in (isinstance(argument, Pointer), value(argument))]
    request = np.array([THREADS, len(launches), scratch, len(memory), *words], "<i8").tobytes() + memory.tobytes()
    reply = subprocess.run([EMULATOR, program], input=request, stdout=subprocess.PIPE, check=True, timeout=600).stdout
    return [
        np.ndarray(list(map(value, port.shape)), str(port.dtype), reply, starts[port.storage]) for port in plan.outputs
    ]


@pytest.fixture(scope="module")
def built(tmp_path_factory, require_programs):
    require_programs(LINKER, EMULATOR)
    plans = {}
    for name, (case, target) in EVERYTHING.items():
        net, y = case.make()
        plans[name] = tw.compile(net.model(y), target, threads=THREADS)._plan
    return link(list(plans.values()), tmp_path_factory.mktemp("aarch64")), plans


@pytest.mark.parametrize("name", EVERYTHING)
@pytest.mark.slow
def test_under_qemu(built, name):
    (program, kernel_names), plans = built
    case, _ = EVERYTHING[name]
    net, y = case.make()
    for feeds in (net.feeds(**sizes) for sizes in case.sizes):
        assert_close(emulate(program, kernel_names, plans[name], feeds), case.reference(net.model(y), feeds))


@pytest.mark.slow
@pytest.mark.parametrize(("target", "seen"), [(TARGET, np.asarray), (f"{TARGET} -mattr=+dotprod", rounded)])
def test_packed_weights_under_qemu(target, seen, tmp_path, require_programs):
    require_programs(LINKER, EMULATOR)
    cases = [matrix_of(kind, columns=256) for kind in ("q8_0", "q4_k", "q6_k", "iq4_nl", "int8 by row")]
    x, given = np.random.default_rng(0).standard_normal((23, 256), "float32"), graph_input("x", "float32", (23, 256))
    plan = plan_of([given], [matrix.linear(given, may_quantise=True) for matrix, _ in cases], target, THREADS)
    for ours, (_, floats) in zip(emulate(*link([plan], tmp_path), plan, {"x": x}), cases, strict=True):
        assert_product(ours, seen(x), floats)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "makes", "opcode"),
    [
        ("bfloat16", [products, convolutions, small], "bfmmla"),
        ("float16", [small], "fmlal2"),
        ("int8", [integers], "smmla"),
    ],
)
def test_matrix_instructions_under_qemu(dtype, makes, opcode, tmp_path, require_programs):
    require_programs(LINKER, EMULATOR, DISASSEMBLER)
    net = Whole(dtype)
    model = net.model(*(y for make in makes for y in make(net)))
    plan = tw.compile(model, f"{TARGET} -mcpu=neoverse-v1", threads=THREADS)._plan
    program, names = link([plan], tmp_path)
    assert opcode in subprocess.check_output([DISASSEMBLER, "-d", *tmp_path.glob("tw_*.o")], text=True)
    emulated = types.SimpleNamespace(run=lambda feeds: emulate(program, names, plan, feeds))
    for n in (1, 5):
        assert_exact([emulated], model, net.feeds(n=n))
