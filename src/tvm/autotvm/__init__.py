"""AutoTVM: tuning users' own templates. See docs/tuning.md."""

from tvm.autotvm import callback, measure, record, task, tophub, tuner
from tvm.autotvm.env import GLOBAL_SCOPE
from tvm.autotvm.measure import (
    LocalBuilder,
    LocalRunner,
    MeasureErrorNo,
    MeasureInput,
    MeasureResult,
    RPCRunner,
    measure_option,
)
from tvm.autotvm.task import (
    ConfigEntity,
    ConfigSpace,
    create,
    get_config,
    register_topi_compute,
    register_topi_schedule,
    template,
)
from tvm.autotvm.task.dispatcher import ApplyGraphBest, ApplyHistoryBest, DispatchContext, FallbackContext

apply_history_best = ApplyHistoryBest
apply_graph_best = ApplyGraphBest
