"""Templates, their configurations, and the tasks that tuners work on."""

from tvm.autotvm.task import dispatcher, relay_integration, space, task
from tvm.autotvm.task.code_hash import attach_code_hash, attach_code_hash_to_arg
from tvm.autotvm.task.dispatcher import (
    ApplyConfig,
    ApplyGraphBest,
    ApplyHistoryBest,
    DispatchContext,
    FallbackContext,
    clear_fallback_cache,
)
from tvm.autotvm.task.relay_integration import extract_from_multiple_program, extract_from_program
from tvm.autotvm.task.space import ConfigEntity, ConfigSpace
from tvm.autotvm.task.task import Task, args_to_workload, create, deserialize_args, get_config, serialize_args, template
from tvm.autotvm.task.topi_integration import (
    TaskExtractEnv,
    get_workload,
    register_topi_compute,
    register_topi_schedule,
)
