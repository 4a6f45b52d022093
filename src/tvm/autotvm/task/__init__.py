"""Templates, their configurations, and the tasks that tuners work on."""

from tvm import _modules
from tvm.autotvm.task import dispatcher, relay_integration, space, task
from tvm.autotvm.task.dispatcher import ApplyConfig, ApplyHistoryBest, DispatchContext, FallbackContext
from tvm.autotvm.task.relay_integration import extract_from_multiple_program, extract_from_program
from tvm.autotvm.task.space import ConfigEntity, ConfigSpace
from tvm.autotvm.task.task import Task, args_to_workload, create, deserialize_args, get_config, serialize_args, template

__getattr__ = _modules.missing_attribute(__name__)
