"""The order in which a context calls its instruments, also when one refuses or fails."""

import numpy as np
from tvm.ir.instrument import PassTimingInstrument, pass_instrument

import tvm
from tvm import relay


@pass_instrument
class Log:
    def __init__(self, label, skipped=(), fails=False):
        self.label, self.skipped, self.fails = label, skipped, fails

    def enter_pass_ctx(self):
        print(self.label, "enter")
        if self.fails:
            raise RuntimeError("no")

    def exit_pass_ctx(self):
        print(self.label, "exit")

    def should_run(self, mod, info):
        return info.name not in self.skipped

    def run_before_pass(self, mod, info):
        print(self.label, "before", info.name, info.opt_level)

    def run_after_pass(self, mod, info):
        print(self.label, "after", info.name, len(mod.functions))


@tvm.transform.module_pass(opt_level=2)
def add_constant(mod, ctx):
    return tvm.IRModule({"main": mod["main"], "constant": relay.Function([], relay.const(np.int32(ctx.opt_level)))})


mod = tvm.IRModule.from_expr(relay.exp(relay.var("x", shape=(2,))))
steps = [relay.transform.SimplifyInference(), add_constant, relay.transform.FoldConstant(), relay.transform.FastMath()]
with tvm.transform.PassContext(instruments=[Log("a", skipped=["InferType", "FoldConstant", "SimplifyInference"])]):
    tvm.transform.Sequential(steps, name="steps")(mod)
with tvm.transform.PassContext(instruments=[Log("b", ["FoldConstant"])], required_pass=["FoldConstant"]) as context:
    relay.transform.FoldConstant()(mod)
    timing = PassTimingInstrument()
    context.override_instruments([timing])
    tvm.transform.Sequential(steps)(mod)
    print([line.split(":")[0].replace("\t", ">") for line in timing.render().splitlines()])

failing = tvm.transform.PassContext(instruments=[Log("c"), Log("d", fails=True), Log("e")])
try:
    with failing:
        print("not reached")
except RuntimeError:
    print("instruments left:", len(failing.instruments))
