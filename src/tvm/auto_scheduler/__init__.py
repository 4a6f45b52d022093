"""The auto-scheduler: generated schedules for users' own computations, and a front to the tuner of models.

See docs/auto-scheduler.md.
"""

from tvm.auto_scheduler.compute_dag import ComputeDAG, LayoutRewriteOption
from tvm.auto_scheduler.cost_model import RandomModel, XGBModel
from tvm.auto_scheduler.dispatcher import ApplyHistoryBest, ApplyHistoryBestOrSample, DispatchContext
from tvm.auto_scheduler.measure import (
    LocalBuilder,
    LocalRPCMeasureContext,
    LocalRunner,
    MeasureInput,
    MeasureResult,
    RayRunner,
    RPCRunner,
)
from tvm.auto_scheduler.measure_record import RecordReader, RecordToFile, load_best_record, load_records, save_records
from tvm.auto_scheduler.relay_integration import extract_tasks, is_auto_scheduler_enabled
from tvm.auto_scheduler.search_policy import EmptyPolicy, PreloadCustomSketchRule, PreloadMeasuredStates, SketchPolicy
from tvm.auto_scheduler.search_task import HardwareParams, SearchTask, TuningOptions, auto_schedule, create_task
from tvm.auto_scheduler.task_scheduler import TaskScheduler
from tvm.auto_scheduler.workload_registry import make_workload_key, register_workload
