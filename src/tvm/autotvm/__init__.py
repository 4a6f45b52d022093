"""AutoTVM: tuning users' own templates. See docs/tuning.md."""

from tvm import _modules
from tvm.autotvm import callback, measure, record, task, tophub, tuner
from tvm.autotvm.measure import (
    LocalBuilder,
    LocalRunner,
    MeasureErrorNo,
    MeasureInput,
    MeasureResult,
    RPCRunner,
    measure_option,
)
from tvm.autotvm.task import ConfigEntity, ConfigSpace, create, get_config, template
from tvm.autotvm.task.dispatcher import GLOBAL_SCOPE, ApplyHistoryBest, DispatchContext, FallbackContext

apply_history_best = ApplyHistoryBest

__getattr__ = _modules.missing_attribute(__name__)
