"""Runs cases under whichever `tvm` can be imported. It needs only NumPy besides, since TVM's own Python runs it too.

As a program, it reads a batch of cases from each line of its input, and writes a line with what they gave.
"""

import json
import os
import sys
import warnings

import numpy as np

import tvm
from tvm import relay, te, tir, topi
from tvm.contrib import graph_executor

LENGTH = 8
"""The number of elements in the inputs of a tensor expression."""
TVM_TARGET = "llvm -opt-level=0"
SHAPED_BY_DATA = ("segment_sum", "sparse_fill_empty_rows", "sparse_reshape")
"""Operators whose results' shapes TVM leaves open."""
NAMES = {"np": np, "te": te, "tir": tir, "topi": topi, "relay": relay, "C": relay.const}


def pack(array, dtype=None):
    """As JSON holds it. A float is written with the fewest digits that tell it from the others of its type."""
    flat = array.ravel()
    values = [float(str(x)) for x in flat] if array.dtype.kind == "f" else [int(x) for x in flat]
    return [str(dtype or array.dtype), list(array.shape), values]


def unpack(packed):
    dtype, shape, values = packed
    return np.array(values, "float32" if dtype == "bfloat16" else dtype).reshape(shape)


def _storable(x):
    """NumPy has no bfloat16."""
    return x.astype("float32") if x.dtype == "bfloat16" else x


def run_expressions(cases, target, device):
    """Those that are element-wise share one loop."""
    arrays = {name: unpack(packed) for name, packed in cases[0]["inputs"].items()}
    inputs = {name: te.placeholder(x.shape, str(x.dtype), name) for name, x in arrays.items()}
    dtypes = {}

    def value(n, i):
        names = {**NAMES, **inputs, "i": i, "k": te.reduce_axis((0, LENGTH), "k")}
        result = eval(cases[n]["program"], names)
        dtypes[n] = str(result.dtype)
        return _storable(result)

    def reduced(n):
        return te.compute((LENGTH,), lambda i: value(n, i))

    outputs = {}
    for n, case in enumerate(cases):
        if case["kind"] == "topi":
            outputs[n] = value(n, None)
        elif case["kind"] == "reduction":
            outputs[n] = reduced(n)
    shared = [n for n in range(len(cases)) if n not in outputs]
    if shared:
        tensors = te.compute((LENGTH,), lambda i: [value(n, i) for n in shared])
        outputs.update({n: tensors[at] if len(shared) > 1 else tensors for at, n in enumerate(shared)})
    tensors = [outputs[n] for n in range(len(cases))]
    schedule = te.create_schedule(list(dict.fromkeys(x.op for x in tensors)))
    results = [tvm.nd.empty([int(size) for size in x.shape], x.dtype, device) for x in tensors]
    function = tvm.build(schedule, [*inputs.values(), *tensors], target)
    function(*(tvm.nd.array(x, device) for x in arrays.values()), *results)
    return [[pack(result.numpy(), dtypes[n])] for n, result in enumerate(results)]


def relay_module(cases, is_open=None):
    """One function that gives the results of all, its arguments, and each case's results.

    `is_open(case, input, axis)` says which sizes are declared as `Any()`.
    """
    arrays, results = {}, []
    for n, case in enumerate(cases):
        names = {}
        for name, packed in case["inputs"].items():
            shape = [relay.Any() if is_open and is_open(case, name, at) else x for at, x in enumerate(packed[1])]
            names[name] = relay.var(f"{name}{n}", shape=shape, dtype=packed[0])
            arrays[f"{name}{n}"] = unpack(packed)
        result = eval(case["program"], {**NAMES, **names})
        several = isinstance(result, (list, relay.expr.TupleWrapper))
        results.append([result[at] for at in range(len(result))] if several else [result])
    module = tvm.IRModule.from_expr(relay.Tuple([x for each in results for x in each]))
    return module, {param.name_hint: arrays[param.name_hint] for param in module["main"].params}, results


def run_relay(cases, target, device, is_open=None):
    module, arrays, results = relay_module(cases, is_open)
    if is_open or any(name in case["program"] for case in cases for name in SHAPED_BY_DATA):
        given = tvm.runtime.vm.VirtualMachine(relay.vm.compile(module, target), device).run(**arrays)
    else:
        executor = graph_executor.GraphModule(relay.build(module, target)["default"](device))
        executor.run(**arrays)
        given = map(executor.get_output, range(executor.get_num_outputs()))
    outputs = (pack(output.numpy()) for output in given)
    return [[next(outputs) for _ in each] for each in results]


def run(cases, target="llvm", device=None):
    """For each case, its results. All are Relay's, or none."""
    together = run_relay if cases[0]["kind"] == "relay" else run_expressions
    with tvm.transform.PassContext(config={"tir.disable_cse_tir": True}):  # LLVM 22 rejects what that pass makes
        return together(cases, target, device or tvm.cpu())


def attempt(cases, target, device=None):
    """What `run` gives, or the text of its error."""
    try:
        return run(cases, target, device)
    except Exception as error:
        return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[-1][-200:]}"


def attempt_apart(cases, target):
    """In a process of its own, so that a crash is one more refusal."""
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        with os.fdopen(writing, "w") as pipe:
            json.dump(attempt(cases, target), pipe)
        os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        text = pipe.read()
    os.waitpid(child, 0)
    return json.loads(text) if text else "it crashed"


def answers(cases, try_together):
    """For each case, its results or the text of its error. A batch that fails is halved."""
    found = try_together(cases)
    if not isinstance(found, str):
        return found
    half = len(cases) // 2
    return answers(cases[:half], try_together) + answers(cases[half:], try_together) if half else [found]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what TVM prints is no reply
    print(json.dumps(tvm.__version__), file=replies, flush=True)
    # What TVM sets up in its first build is then set up for all the forks.
    first = {"kind": "relay", "program": "relay.exp(a)", "inputs": {"a": pack(np.ones(2, "float32"))}}
    run([first], TVM_TARGET)
    for line in sys.stdin:
        found = answers(json.loads(line), lambda cases: attempt_apart(cases, TVM_TARGET))
        print(json.dumps(found), file=replies, flush=True)
