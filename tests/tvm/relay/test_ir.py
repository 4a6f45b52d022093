"""What `tvm.ir` gives to Relay: attributes, spans, and comparing by structure."""

import numpy as np
import pytest

import tvm
from tvm import relay
from tvm.ir import Op, structural_equal, structural_hash


def doubled(name="x", size=2):
    x = relay.var(name, shape=(size,))
    return relay.Function([x], x + x)


def test_equal_structures_hash_alike_and_others_do_not():
    x, y = relay.var("x", shape=(2,)), relay.var("y", shape=(2,))
    one, shared = relay.const(1.0), x + x
    module = tvm.IRModule.from_expr(doubled())
    equal = [
        (doubled(), doubled("other")),
        (relay.Tuple([one, one]), relay.Tuple([one, relay.const(1.0)])),
        (relay.nn.softmax(x), relay.nn.softmax(x, axis=-1)),
        (relay.Let(x, one, x), relay.Let(y, one, y)),
        (module, tvm.IRModule.from_expr(doubled())),
    ]
    different = [
        (x, y),
        (doubled(), doubled(size=3)),
        (shared * shared, (x + x) * (x + x)),
        (relay.Function([x, y], x - y), relay.Function([x, y], y - x)),
        (relay.const(np.arange(5000)), relay.const(np.arange(5000) % 4999)),
        (relay.const(0.0), relay.const(-0.0)),
        (doubled(), doubled().with_attr("Primitive", 1)),
        (module, module.with_attr("k", 1)),
    ]
    for pairs, expected in ((equal, True), (different, False)):
        for a, b in pairs:
            assert structural_equal(a, b) is (structural_hash(a) == structural_hash(b)) is expected
    assert structural_equal(x, y, map_free_vars=True)
    with pytest.raises(ValueError, match=r"<root>\.op"):
        tvm.ir.assert_structural_equal(x + x, x * x)


def test_an_operator_keeps_the_attribute_of_the_highest_level():
    op = Op.get("nn.relu")
    tvm.ir.register_op_attr("nn.relu", "test.level", 1)
    op.set_attr("test.level", 2, 9)
    assert op.get_attr("test.level") == 1
    with pytest.raises(tvm.TVMError, match="already"):
        op.set_attr("test.level", 3)
    op.set_attr("test.level", 4, 11)
    assert op.get_attr("test.level") == 4
    op.reset_attr("test.level")
    assert not op.has_attr("test.level")
    assert "nn.relu" in Op.list_op_names()


def test_attributes_are_set_on_copies():
    function = doubled()
    marked = function.with_attr("Primitive", tvm.tir.IntImm("int32", 1)).with_attr("Composite", "twice")
    assert (marked.attrs.Primitive.value, marked.attrs["Composite"], len(function.attrs)) == (1, "twice", 0)
    module = tvm.IRModule.from_expr(function)
    other = module.with_attr("k", 1)
    other["more"] = marked
    assert (other.get_attr("k"), module.get_attr("k"), "more" in module) == (1, None, False)


def test_a_mutator_keeps_spans_and_what_it_does_not_change():
    class Renamer(relay.ExprMutator):
        def visit_var(self, var):
            return relay.var("z") if var.name_hint == "x" else var

    span = relay.Span(relay.SourceName("file"), 1, 1, 2, 9)
    kept = relay.exp(relay.var("y"))
    changed = Renamer().visit(relay.Tuple([relay.RefCreate(relay.var("x")), kept], span))
    assert (changed.span, changed[0].value.name_hint, changed[1]) == (span, "z", kept)
