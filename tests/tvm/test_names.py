"""Each public name of TVM 0.19 is here with its signature, or in the table of what is left out."""

import importlib
import re
from pathlib import Path

import pytest

import classic_names
import tvm
from classic_names import signature_fault
from tvm._left_out import LEFT_OUT


def test_no_name_is_unexplained():
    assert not classic_names.unexplained()


@pytest.mark.parametrize(
    "theirs, ours, fits",
    [
        ("a b?", "a b? c?", True),
        ("a b?", "* **", True),
        ("a b?", "b? a?", False),
        ("a b?", "a b", False),
        ("a b?", "a =b?", False),
        ("a b?", "a **", False),
        ("a", "a b", False),
        ("a =b?", "a", False),
    ],
)
def test_signatures_are_compared_by_how_calls_bind(theirs, ours, fits):
    assert (signature_fault(theirs.split(), ours.split()) is None) == fits


def test_what_is_left_out_says_what_to_use():
    assert not hasattr(tvm, "relax") and not hasattr(tvm.te.operation, "create_prim_func")
    with pytest.raises(tvm.TVMError, match=r"TensorIR.*left out.*ir_builder"):
        tvm.te.create_prim_func([])
    with pytest.raises(AttributeError, match=r"IRModule.get_constructor \(algebraic data types\)"):
        tvm.IRModule().get_constructor(0)
    with pytest.raises(tvm.TVMError, match=r"mps.matmul \(hardware"):
        importlib.import_module("tvm.contrib.mps").matmul()
    with pytest.raises(ImportError, match=r"Relax.*Use Relay"):
        importlib.import_module("tvm.relax.frontend")
    with pytest.raises(ImportError, match=r"microTVM"):
        exec("import tvm.micro")


def test_the_manual_lists_what_is_left_out():
    section = (
        (Path(__file__).parents[2] / "docs/classic-tvm.md").read_text().lower().partition("## what is left out")[2]
    )
    rows = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)[1:]
    assert sorted(rows) == sorted(reason.what.lower() for reason in LEFT_OUT)


def test_a_module_is_one_object_under_all_its_names():
    from topi.nn.pad import pad

    import topi

    assert importlib.import_module("tvm.ndarray") is tvm.nd is tvm.runtime.ndarray
    assert importlib.import_module("tvm.relay.nn.layers") is importlib.import_module("tvm.relay.op.nn.layers")
    assert topi.nn.pad is pad and callable(pad)
    assert importlib.import_module("tvm.relay.transform.recast").recast is tvm.relay.transform.recast
