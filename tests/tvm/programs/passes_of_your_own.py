"""Passes made of classes, chosen by a context, and applied to some functions only."""

import numpy as np

import tvm
from tvm import relay


def names(expr):
    found = []
    relay.analysis.post_order_visit(expr, lambda e: found.append(e) if isinstance(e, relay.Call) else None)
    return [call.op.name if isinstance(call.op, tvm.ir.Op) else "call" for call in found]


@relay.transform.function_pass(opt_level=1)
class Scale:
    def __init__(self, factor):
        self.factor, self.visits = factor, 0

    def transform_function(self, func, mod, ctx):
        self.visits += 1
        return relay.Function(func.params, func.body * relay.const(self.factor), attrs=func.attrs)


def function(body):
    x = relay.var("x", shape=(2,))
    return relay.Function([x], body(x))


mod = tvm.IRModule(
    {
        "main": function(lambda x: relay.exp(x) + relay.exp(x) / relay.const(np.float32(4))),
        "helper": function(relay.negative),
        "frozen": function(relay.abs).with_attr("SkipOptimization", 1),
    }
)
scale = Scale(3.0)
print(isinstance(scale, Scale), isinstance(scale, relay.transform.FunctionPass), scale.info.name, scale.info.opt_level)
steps = tvm.transform.Sequential([scale, relay.transform.EliminateCommonSubexpr()])
for options in (
    {"opt_level": 0},
    {},
    {"opt_level": 3, "disabled_pass": ["Scale"]},
    {"required_pass": ["EliminateCommonSubexpr"]},
):
    with tvm.transform.PassContext(**options):
        result = steps(mod)
    print([names(result[name]) for name in ("main", "helper", "frozen")], scale.visits)
result = tvm.ir.transform.ApplyPassToFunction(scale, "help.*")(mod)
print(names(result["main"]), names(result["helper"]))
result = relay.transform.DivToMul()(relay.transform.RemoveUnusedFunctions()(result))
print([name.name_hint for name in result.get_global_vars()], names(result["main"]))
