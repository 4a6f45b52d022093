"""Graphs written by hand, over functions from tvm.build."""

import json

import numpy as np
import pytest

import tvm
from tvm import te
from tvm.contrib import graph_executor, graph_runtime

X = np.arange(6, dtype="float32").reshape(2, 3)


def call(name, function, *inputs, flatten="1"):
    counts = {"num_inputs": str(len(inputs)), "num_outputs": "1"}
    attrs = {"func_name": function, "flatten_data": flatten, **counts}
    return {"op": "tvm_op", "name": name, "inputs": [[node, 0] for node in inputs], "attrs": attrs}


def document(*calls, storages=None, **tables):
    """Over one input, x. The last node is the output."""
    count = 1 + len(calls)
    tables = {"dltype": ["float32"] * count, "shape": [X.shape] * count, **tables}
    tables["storage_id"] = storages or list(range(count))
    tags = {"dltype": "list_str", "shape": "list_shape"}
    return {
        "nodes": [{"op": "null", "name": "x", "inputs": []}, *calls],
        "arg_nodes": [0],
        "heads": [[count - 1, 0, 0]],
        "node_row_ptr": list(range(count + 1)),
        "attrs": {key: [tags.get(key, "list_int"), items] for key, items in tables.items()},
    }


def function(name, formula, target="llvm"):
    """Of any length, and in two stages, so that it needs memory of its own."""
    a = te.placeholder((te.var("n"),), name="a")
    b = te.compute(a.shape, lambda i: formula(a[i]))
    c = te.compute(a.shape, lambda i: b[a.shape[0] - 1 - i])
    return tvm.build(te.create_schedule(c.op), [a, c], target, name=name)


@pytest.fixture(scope="module")
def library():
    library = function("double", lambda x: x * 2)
    library.import_module(function("next", lambda x: x + 1))
    return library


def result(graph, library, devices):
    module = graph_runtime.create(json.dumps(graph), library, ctx=devices)
    module.run(x=X)
    return module.get_output(0).numpy()


def test_functions_share_storage_and_a_reshape_does_nothing(library):
    calls = call("a", "double", 0), call("b", "next", 1), call("c", "double", 2), call("flat", "__nop", 3)
    graph = document(*calls, storages=[0, 1, 2, 1, 1], shape=[X.shape] * 4 + [[6]])
    np.testing.assert_array_equal(result(graph, library, tvm.cpu()), (X.ravel()[::-1] * 2 + 1) * 2)


def test_copies_cross_devices(gpu):
    library, device = function("double", lambda x: x * 2), tvm.device(gpu)
    library.import_module(function("next", lambda x: x + 1, gpu))
    calls = call("up", "__copy", 0), call("a", "next", 1), call("down", "__copy", 2), call("b", "double", 3)
    graph = document(*calls, device_index=[1, device.device_type, device.device_type, 1, 1])
    np.testing.assert_array_equal(result(graph, library, [tvm.cpu(), device]), (X + 1) * 2)
    with pytest.raises(tvm.TVMError, match=f"node 'a' can't call 'next': it was built for {gpu}.*are on cpu"):
        result(graph, library, tvm.cpu())


def test_a_function_may_call_back_into_python():
    tvm.register_func("test.graph.negate", lambda a, b: b.copyfrom(-a.numpy()), override=True)
    a = te.placeholder(X.shape)
    b = te.extern(X.shape, [a], lambda ins, outs: tvm.tir.call_packed("test.graph.negate", ins[0], outs[0]))
    library = tvm.build(te.create_schedule(b.op), [a, b], name="negate")
    np.testing.assert_array_equal(result(document(call("y", "negate", 0, flatten="0")), library, tvm.cpu()), -X)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (document(call("y", "triple", 0)), "node 'y' can't call 'triple': the library has no such function"),
        (document(call("y", "double", 0, 0)), "given 3 tensors, but takes 'a'"),
        (document(call("y", "double", 0, flatten="0")), r"was given an array of shape \(2, 3\)"),
        (document(call("y", "double", 0), shape=[[6], [7]]), "6 in .* but 7"),
        (document(call("y", "double", 0), dltype=["int32"] * 2), "is given int32 values"),
        (document(call("y", "double", 0), dltype=["float32", "real"]), "not valid.*real"),
        (document(call("y", "double", 0), shape=[[6]]), "table 'shape' with an item for each of the 2 entries"),
        (document(call("y", "double", 0), shape=[[6], [-1]]), "not a shape of fixed sizes"),
        (document(call("y", "double", 1)), "node 'y' reads .* no earlier node"),
        (document(call("y", "__copy", 0), shape=[[6], [5]]), "of the same size"),
        (document({**call("y", "double", 0), "op": "Convolution"}), "'Convolution', so this graph has not been built"),
        ({**document(), "heads": [[0, 1]]}, "node 'x' has no output 1"),
        ({**document(), "arg_nodes": []}, "'arg_nodes' must list the inputs"),
        ({"name": "something else"}, "no list of 'nodes'"),
    ],
)
def test_a_fault_is_named(library, graph, message):
    with pytest.raises(tvm.TVMError, match=message):
        result(graph, library, tvm.cpu())


def test_text_cut_short_is_refused(library):
    with pytest.raises(tvm.TVMError, match="not JSON text, or is cut short"):
        graph_executor.create(json.dumps(document())[:-9], library, tvm.cpu())


def variants(thing):
    """`thing` with each of its parts in turn replaced by something else."""
    yield from (None, -1, 7, "?", [], {}, [[]])
    for key in thing if isinstance(thing, dict) else range(len(thing)) if isinstance(thing, list) else ():
        for part in variants(thing[key]):
            changed = thing.copy()
            changed[key] = part
            yield changed


def test_no_change_to_the_json_gives_another_kind_of_error(library):
    graphs = list(variants(json.loads(json.dumps(document(call("y", "double", 0), device_index=[1, 1])))))
    refused = 0
    for graph in graphs:
        try:
            result(graph, library, tvm.cpu())
        except tvm.TVMError:
            refused += 1
    assert refused > 0.8 * len(graphs)
