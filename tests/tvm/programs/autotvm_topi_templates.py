"""A template in two halves, with its trials in a log and in a database."""

import numpy as np
from tvm.autotvm.measure.measure_methods import MeasureResult

import tvm
from tvm import autotvm, te
from tvm.autotvm import database, record


@autotvm.register_topi_compute("program/double")
def double(cfg, data):
    cfg.define_split("tile", cfg.axis(data.shape[0].value), num_outputs=2)
    return te.compute(data.shape, lambda i: data[i] * 2, name="doubled")


@autotvm.register_topi_schedule("program/double")
def schedule_double(cfg, outs):
    s = te.create_schedule(outs[0].op)
    cfg["tile"].apply(s, outs[0], outs[0].op.axis[0])
    print("tile", cfg["tile"].size, cfg.is_fallback)
    return s


A = te.placeholder((12,), name="A")
task = autotvm.task.create("program/double", (A,), "llvm")
print(task.workload, len(task.config_space), task.flop)

trials = [
    (autotvm.MeasureInput(task.target, task, task.config_space.get(index)), MeasureResult((cost,), 0, 1.0, index))
    for index, cost in enumerate([3.0, 2.0, 1.0, 4.0])
]
store = database.DummyDatabase()
for tried, result in trials[:2]:
    store.save(tried, result)
known, left = database.filter_inputs(store, [tried for tried, _ in trials])
print([result and result.costs for result in known], [tried.config.index for tried in left])
print([len({record.measure_str_key(tried, whole) for tried, _ in trials}) for whole in (True, False)])

with autotvm.apply_history_best(trials), tvm.target.Target("llvm"):
    B = double(A)
    run = tvm.build(schedule_double([B]), [A, B])
b = tvm.nd.empty((12,))
run(tvm.nd.array(np.arange(12, dtype="float32")), b)
print(b.numpy(), autotvm.task.get_workload([B])[0])
