"""The parts of which a program makes an importer of its own."""

import numpy as np

import tvm
from tvm import relay
from tvm.relay.frontend import common

rng = np.random.RandomState(0)


def values(*shape):
    return relay.const(rng.uniform(-1, 1, shape).astype("float32"))


def show(*results):
    folded = common.fold_constant(relay.Tuple(results))
    print([np.round(each.data.numpy().astype("float64"), 4).tolist() for each in folded.fields])


convert = common.AttrCvt("sum", {"axes": "axis", "keep": ("keepdims", 0, bool)}, ignores=["name"], excludes=["bad"])
show(convert([values(2, 3)], {"axes": [1], "keep": 1, "name": "s"}), common.Renamer("negative")([values(2)], {}))
try:
    convert([values(2)], {"bad": 1})
except NotImplementedError:
    print("excluded")

attrs = common.StrAttrsDict({"kernel": "(3, 3)", "on": "True", "rate": "0.5", "end": "[None, 2]", "n": "None"})
print(attrs.get_int_tuple("kernel"), attrs.get_bool("on"), attrs.get_float("rate"), attrs.get_int_tuple("end"))
print(attrs.get_int("n"), attrs.get_str("absent", "default"), attrs.has_attr("on"))

table = common.ExprTable()
weight = table.new_const(np.ones((2, 3), "float32"))
print(weight.name_hint, common.infer_shape(weight), list(table.params), table.has_expr("x"))
print(common.set_span(relay.nn.relu(weight), "layer").span.source_name.name)
show(common.try_resolve_var_to_const(weight, {weight.name_hint: tvm.nd.array(np.ones((2, 3), "float32"))}))
show(common.ensure_scalar_shape(values(1, 1)))

steps, state = [values(2, 3) for _ in range(3)], values(2, 2)
outputs, last = common.rnn_cell(steps, state, values(2, 3), values(2, 2), values(2), values(2), backwards=True)
show(*outputs, last)
for before in (True, False):
    weights = values(6, 3), values(6, 2), values(6), values(6)
    outputs, last = common.gru_cell(steps, state, *weights, linear_before_reset=before, backwards=before)
    show(*outputs, last)
peepholes = {name: values(2, 2) for name in ("p_i", "p_f", "p_o")}
weights = values(8, 3), values(8, 2), values(8), values(8), values(2, 2)
outputs, last, cell = common.lstm_cell(steps, state, values(2, 2), *weights, **peepholes)
show(*outputs, last, cell)
