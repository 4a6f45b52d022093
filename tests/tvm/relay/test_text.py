"""Relay's text and JSON. The recorded programs compare what is printed with TVM's."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import tvm
from nets import Net
from relay_cases import GROUPS, combined
from tvm import relay
from tvm.ir import assert_structural_equal, load_json, save_json
from tvm.relay._text import scanner
from tvm.relay.transform import InferType

KEPT = Path(__file__).parents[2] / "formats"
ROUND_TRIPS = {"text": lambda module: relay.parse(module.astext()), "json": lambda module: load_json(save_json(module))}
either_way = pytest.mark.parametrize("again", ROUND_TRIPS.values(), ids=ROUND_TRIPS)


def test_text_that_tvm_printed_and_json_of_the_first_version():
    module = relay.parse((KEPT / "relay-0.19.txt").read_text())
    assert_structural_equal(load_json((KEPT / "relay-1.json").read_text()), module)
    x = np.float32([[1, 0, 0, 0], [0, 1, 2, 3]])
    product = x @ (np.arange(8).reshape(4, 2) - 3)
    sums = np.where(product > 0, product, product / 4).cumsum(1).cumsum(1)
    difference, numbers = relay.create_executor("vm", module).evaluate()(**{"input.1": x, "n": 2})
    assert (difference.numpy().tolist(), numbers.numpy().tolist()) == ((sums[:, :1] - sums[:, 1:]).tolist(), [1, 2])


@either_way
@pytest.mark.parametrize("group", ["movements", "convolutions", pytest.param(None, marks=pytest.mark.slow)])
def test_operators_keep_their_attributes(again, group):
    for cases in [GROUPS[group]] if group else GROUPS.values():
        module = InferType()(tvm.IRModule.from_expr(combined(cases)[0]))
        assert_structural_equal(again(module), module)


@either_way
def test_awkward_names_and_numbers(again):
    size = tvm.te.size_var("n")
    pair = relay.var("t", relay.TupleType([relay.scalar_type("int8")] * 2))
    others = [relay.var(name, shape=(size * 2, size)) for name in ("t.1", "onnx::Conv_0", "a/b:0", 'x "y" */')]
    values = [(1 / 3, "float32"), (1 / 3, "float64"), (0.1, "float16"), (-0.0, "float32"), (-np.inf, "float32")]
    values += [(np.nan, "float32"), (-(2**63), "int64"), (200, "uint8"), (1e-45, "float32")]
    fields = [relay.TupleGetItem(pair, 1), others[0] / others[2], relay.nn.leaky_relu(others[1], 1 / 7), others[3]]
    function = relay.Function([pair, *others], relay.Tuple([*fields, *(relay.const(*each) for each in values)]))
    module = InferType()(tvm.IRModule.from_expr(function.with_attr("note", 'a "b"\n')))
    assert_structural_equal(again(module), module)
    assert [param.name_hint for param in again(module)["main"].params] == [param.name_hint for param in function.params]


@pytest.mark.parametrize("again", [*ROUND_TRIPS.values(), lambda module: pickle.loads(pickle.dumps(module))])
def test_imported_models(again):
    net = Net()
    x = net.input(1, 2, 4, 4)
    resized = net.Resize(net.Softsign(net.Pad(x, np.int64([0, 0, 1, 0] * 2))), None, np.float32([1, 1, 2, 1.5]))
    for result in (net.ReduceMax(net.Cast(resized, to=6), keepdims=0), net.NonZero(x)):
        module = InferType()(relay.frontend.from_onnx(net.model(result))[0])
        assert "tilewright." in str(module)
        assert_structural_equal(again(module), module)


@pytest.mark.slow
@either_way
def test_long_programs(again):
    y = x = relay.var("x", "int32")
    for _ in range(1200):
        y = relay.Let(v := relay.var("v"), relay.const(1), relay.Tuple([v]) if y is x else y)
    module = InferType()(tvm.IRModule.from_expr(y))
    assert_structural_equal(again(module), module)


def test_infix_operators_bind_as_in_arithmetic():
    assert relay.create_executor().evaluate(relay.parse_expr("let %a = 20; %a - 3 - %a/5 * 2 == 9")).numpy()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def @main() {\n  add(1 2)\n}", "line 2, column 9: expected ',' or '\\)', but found '2'"),
        ("def @main(%x: int32) {\n\n %y }", "line 3, column 2: %y is not defined"),
        ("{ let %x = 1; 2 }; %x", "column 20: %x is not defined"),
        ("nn.nothing(1)", "column 1: there is no operator 'nn.nothing'"),
        ("nn.relu(1f, beta=2)", "nn.relu has no attribute 'beta'"),
        ("cast(1)", "cast needs the attribute 'dtype'"),
        ("fn (%x: Tensor[(2), real]) { %x }", "column 21: there is no type 'real'"),
        ("300i8", "doesn't fit in int8"),
        ("meta[relay.Constant][0]", "show_meta_data=True"),
        ("1 /* open", "column 3: this comment is never closed"),
        ('#[version = "0.0.4"]\n1', "version 0.0.4"),
        ("type List { Nil }", "algebraic data types are left out"),
        ("def @main() {\n  add(1, 2f) }", r"add\(int32, float32\) at line 2, column 3"),
        ("1\n#[metadata]\n{", "line 2, column 1: the metadata can't be read"),
        ("(" * 5000, "limit of 100 levels"),
        ("fn () {" * 5000, "limit of 100 levels"),
        ("if (True) {1} else " * 5000, "limit of 100 levels"),
        ("negative(" * 5000, "limit of 100 levels"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_text(text, message):
    with pytest.raises(tvm.error.DiagnosticError, match=message):
        relay.parse(text)


def test_text_has_a_limit_of_size():
    with pytest.raises(tvm.TVMError, match="longer than the limit"):
        relay.parse(" " * scanner.MOST_CHARACTERS + "1")


def test_bad_json():
    valid = json.loads(save_json(relay.var("x", "int32")))
    doubling = [["TupleType", []], *(["TupleType", [{"node": n}] * 2] for n in range(60))]
    changes = [
        ({"version": 2}, "version 2"),
        ({"format": None}, "use relay.parse"),
        ({"nodes": [["Var", {"node": 0}, None, None, None]]}, "doesn't come before it"),
        ({"nodes": [["Var", 3, None, None, None]]}, "wrong kind"),
        ({"nodes": [["print", "hello"]]}, "damaged"),
        ({"nodes": doubling}, "over 100,000 parts"),
    ]
    for change, message in changes:
        with pytest.raises(tvm.TVMError, match=message):
            load_json(json.dumps(valid | change))
    with pytest.raises(tvm.TVMError, match="only Relay can be saved"):
        save_json(tvm.te.placeholder((1,)))
