"""The virtual machine. The recorded programs compare its everyday use with TVM's."""

import numpy as np
import pytest

import tvm
from tvm import relay, rpc
from tvm.runtime.profiler_vm import VirtualMachineProfiler
from tvm.runtime.vm import Executable, VirtualMachine

WEIGHT = (np.arange(48, dtype="float32").reshape(12, 4) % 7 - 3) / 4
ROWS = np.arange(20, dtype="float32").reshape(5, 4) - 9


def layer():
    """With tuples at both ends, and a result that is an input."""
    x, w = relay.var("x", shape=(relay.Any(), 4)), relay.var("w", shape=WEIGHT.shape)
    pair = relay.var("pair", relay.TupleType([relay.scalar_type("int32"), relay.scalar_type("float32")]))
    y = relay.nn.dense(x, w) * relay.TupleGetItem(pair, 1)
    return relay.Function([pair, x, w], relay.Tuple([y, relay.Tuple([x, relay.TupleGetItem(pair, 0)])]))


@pytest.fixture(scope="module")
def executable():
    return relay.vm.compile(layer(), "llvm", params={"w": WEIGHT})


def check(machine, rows=ROWS):
    y, (same, number) = machine.run((7, 2.0), x=rows, w=WEIGHT)
    np.testing.assert_array_equal(y.numpy(), rows @ WEIGHT.T * 2)
    np.testing.assert_array_equal(same.numpy(), rows)
    assert number.numpy() == 7
    return same


@pytest.mark.parametrize("memory", ["pooled", {tvm.cpu(): "naive"}])
def test_one_compilation_serves_all_shapes(compilations, memory):
    machine = VirtualMachine(relay.vm.compile(layer(), params={"w": WEIGHT}), tvm.cpu(), memory)
    first = check(machine)
    for count in (5, 0, 1, 67):
        check(machine, np.ones((count, 4), "float32"))
    np.testing.assert_array_equal(first.numpy(), ROWS)
    assert len(compilations) == 1


@pytest.mark.slow
def test_on_a_gpu(gpu):
    device = tvm.device(gpu)
    machine = VirtualMachine(relay.vm.compile(layer(), gpu, params={"w": WEIGHT}), device)
    assert check(machine).device == device


def test_any_may_turn_out_to_be_one_but_a_named_size_is_the_same_everywhere():
    def adding(size):
        a, b = (relay.var(name, shape=(size(), 4)) for name in "aa")
        return VirtualMachine(relay.vm.compile(relay.Function([a, b], a - b)), tvm.cpu())

    machine, n = adding(relay.Any), tvm.te.size_var("n")
    for a, b in [(ROWS, ROWS[::-1]), (ROWS[:1], ROWS), (ROWS, ROWS[:1])]:
        np.testing.assert_array_equal(machine.run(a, b).numpy(), a - b)
    with pytest.raises(tvm.TVMError, match="broadcast"):
        machine.run(ROWS, ROWS[:2])
    with pytest.raises(tvm.TVMError, match="the size 'n' is 5"):
        adding(lambda: n).run(ROWS, ROWS[:1])
    with pytest.raises(tvm.TVMError, match="'n' must be the whole of some parameter's axis"):
        adding(lambda: 2 * n)


def test_inputs_stay_set_and_results_are_the_callers_own(executable):
    machine, rows = VirtualMachine(executable, tvm.cpu()), tvm.nd.array(ROWS)
    machine.set_one_input("main", "x", rows)
    with pytest.raises(tvm.TVMError, match=r"no value was given for 'pair\.0'"):
        machine.run()
    machine.set_one_input("main", 0, (1, 1.0))
    same = machine.run()[1][0]
    rows.copyfrom(-ROWS)
    outputs = [tvm.nd.empty(x.shape, x.dtype) for x in machine.get_outputs()]
    machine.invoke_with_outputs("main", None, outputs)
    assert (same.numpy().tolist(), outputs[1].numpy().tolist()) == (ROWS.tolist(), (-ROWS).tolist())


def test_late_bound_constants(executable, tmp_path):
    whole, lib = executable.save()
    light = Executable.load_exec(whole, lib)
    light.move_late_bound_consts(tmp_path / "constants", byte_limit=64)
    light = Executable.load_exec(*light.save())
    with pytest.raises(tvm.TVMError, match="load_late_bound_consts first"):
        VirtualMachine(light, tvm.cpu())
    others = {name: x.numpy() + 1 for name, x in Executable.load_exec(whole, lib).get_late_bound_consts(64).items()}
    with pytest.raises(tvm.TVMError, match="not this executable's"):
        light.load_late_bound_consts_from_map(others)
    light.load_late_bound_consts(tmp_path / "constants")
    check(VirtualMachine(light, tvm.cpu()))


@pytest.mark.slow
def test_through_a_server(executable, tmp_path):
    executable.mod.export_library(tmp_path / "model.tar")
    server = rpc.Server(port=0, silent=True)
    try:
        remote = rpc.connect(server.host, server.port)
        remote.upload(tmp_path / "model.tar")
        machine = VirtualMachine(remote.load_module("model.tar"), remote.cpu())
        check(machine)
        assert len(machine.benchmark(remote.cpu(), (1, 1.0), ROWS, repeat=2, number=1, end_to_end=True).results) == 2
    finally:
        server.terminate()


def test_what_an_executable_shows(executable):
    report = VirtualMachineProfiler(executable, tvm.cpu()).profile((1, 1.0), ROWS)
    assert {row["Name"] for row in report.calls} == set(executable.primitive_ops)
    for name in executable.primitive_ops:
        assert name in executable.bytecode and name in executable.stats and name in executable.primitives
    assert "define" in executable.lib.get_source()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda machine: machine.run(x=ROWS), "'pair' is missing"),
        (lambda machine: machine.run(1, ROWS), "'pair' takes a tuple of 2"),
        (lambda machine: machine.run((2**40, 1.0), ROWS), "don't fit"),
        (lambda machine: machine.run((1, 1.0), ROWS.T), r"'x' .* shape \(4, 5\)"),
        (lambda machine: machine.run((1, 1.0), ROWS.astype("int8")), "'x' .* int8"),
        (lambda machine: machine.invoke("other"), "no 'other'"),
        (lambda machine: machine.get_outputs(), "no outputs yet"),
        (lambda machine: machine.set_one_input("main", "y", ROWS), "no parameter 'y'"),
        (lambda machine: machine.invoke_with_outputs("main", {"pair": (1, 1.0), "x": ROWS}, []), "the results are"),
    ],
)
def test_mistakes(executable, use, message):
    with pytest.raises(tvm.TVMError, match=message):
        use(VirtualMachine(executable, tvm.cpu()))


def test_bad_bytecode(executable):
    bytecode, lib = executable.save()
    x = relay.var("x", shape=(2,))
    cases = [
        (bytecode, relay.vm.compile(relay.Function([x], -x)).lib, "not the one that was saved"),
        (bytecode[:-1], lib, "cut short"),
        (bytecode[:8] + b"\x09" + bytecode[9:], lib, "format version 9"),
        (b"\x3d\x21\x4f\x2f" * 8, lib, "not a saved Tilewright VM executable"),
    ]
    for *arguments, message in cases:
        with pytest.raises(tvm.TVMError, match=message):
            Executable.load_exec(*arguments)
