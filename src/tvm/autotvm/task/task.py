"""Templates, and tasks: a template with its arguments and a target."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tilewright.compiler.build import build
from tilewright.ir import Expr, Var
from tilewright.ir.expr import Cast, Select
from tilewright.runtime.module import Module
from tilewright.te import Schedule
from tilewright.te.reduction import Reduce
from tilewright.te.tensor import Axis, ComputeOp, PlaceholderOp, Read, Tensor, operations
from tvm import te
from tvm._views import classic, native, plain
from tvm.autotvm.task.dispatcher import ApplyConfig, DispatchContext
from tvm.autotvm.task.space import ConfigSpace, FallbackConfigEntity, InstantiationError
from tvm.error import InvalidValue
from tvm.target import Target


class FlopCalculationError(InvalidValue):
    pass


class TaskTemplate:
    """One function that gives a schedule and its tensors, or a compute and a schedule that are registered apart."""

    def __init__(self) -> None:
        self.fcompute: Callable[..., Any] | None = None
        self.fschedule: Callable[..., Any] | None = None
        self.fcustomized: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.fcustomized:
            return self.fcustomized(*args, **kwargs)
        if not (self.fcompute and self.fschedule):
            raise InvalidValue("a task needs both register_topi_compute and register_topi_schedule under its name")
        result = self.fcompute(*args, **kwargs)
        outputs = list(result) if isinstance(result, list | tuple) else [result]
        inputs = [op.outputs[0] for op in operations(native(outputs)) if isinstance(op, PlaceholderOp)]
        return self.fschedule(outputs), [*classic(inputs), *outputs]


class MissingTask(TaskTemplate):
    def __init__(self, taskname: str) -> None:
        super().__init__()
        self._name = taskname

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        known = list(TASK_TABLE)
        raise InvalidValue(f"there is no template named {self._name!r}, only {known}; TVM's built-in ones are left out")


TASK_TABLE: dict[str, TaskTemplate] = {}


def serialize_args(args: Iterable[Any]) -> tuple[Any, ...]:
    """Arguments as a log holds them."""

    def serialize(value: Any) -> Any:
        if isinstance(value, Tensor):
            return ("TENSOR", serialize_args(value.shape), str(value.dtype))
        if isinstance(value, tuple):
            return tuple(map(serialize, value))
        if isinstance(value, str | Var):
            return str(value)
        if value is None or isinstance(value, int | float):
            return value
        raise InvalidValue(f"a template takes tensors, numbers, strings, None and lists of those, not {value!r}")

    return serialize(plain(tuple(args)))


def deserialize_args(args: Iterable[Any]) -> list[Any]:
    return [te.placeholder(*arg[1:]) if isinstance(arg, tuple) and arg[:1] == ("TENSOR",) else arg for arg in args]


def args_to_workload(args: Iterable[Any], task_name: str | None = None) -> tuple[Any, ...]:
    return serialize_args(args if task_name is None else [task_name, *args])


def template(task_name: Any, func: Callable[..., Any] | None = None) -> Any:
    """`@template` or `@template("name")`. A later template of the same name replaces the earlier."""
    if callable(task_name):
        return template(task_name.__name__, task_name)
    if func is None:
        return functools.partial(template, task_name)

    @functools.wraps(func)
    def configured(*args: Any, **kwargs: Any) -> Any:
        workload = args_to_workload(inspect.signature(func).bind(*args, **kwargs).args, task_name)
        with ApplyConfig(DispatchContext.current.query(Target.current(), workload)):
            return func(*args, **kwargs)

    vars(configured)["task_name"] = task_name
    TASK_TABLE[task_name] = TaskTemplate()
    TASK_TABLE[task_name].fcustomized = configured
    return configured


def get_config() -> Any:
    """The configuration of the template that is running."""
    context = DispatchContext.current
    return context.config if isinstance(context, ApplyConfig) else FallbackConfigEntity()


class Task:
    """One that was read from a log has only a name and arguments."""

    is_kernel = False
    """Whether it is a model's kernel rather than a user's template."""

    def __init__(self, name: str, args: Sequence[Any]) -> None:
        self.name, self.args = name, serialize_args(args)
        registered = TASK_TABLE.get(name) or MissingTask(name)
        self.func: Callable[..., Any] = registered.fcustomized or registered
        self.kwargs: dict[str, Any] = {}
        self.config_space: Any = None
        self.target: Any = None
        self.target_host: Any = None
        self.flop: float = 0

    @property
    def workload(self) -> tuple[Any, ...]:
        return (self.name, *self.args)

    def instantiate(self, config: Any) -> tuple[Any, Any]:
        """The schedule and its tensors."""
        with ApplyConfig(config):
            made = self.func(*deserialize_args(self.args))
        if not (isinstance(made, tuple | list) and len(made) == 2 and isinstance(made[0], te.Schedule)):
            raise InvalidValue(f"the template {self.name!r} must return a schedule and its tensors, not {made!r}")
        return made[0], made[1]

    @property
    def home(self) -> str | None:
        """The module of the user's functions, which a worker gets by value."""
        function = self.func.fcompute if isinstance(self.func, TaskTemplate) else self.func
        return function.__module__ if function else None

    def build(self, config: Any) -> Module:
        with Target(self.target):
            schedule, tensors = self.instantiate(config)
        if not config.valid():
            raise InstantiationError("; ".join(config.errors))
        return build(schedule.native, native(tensors), self.target.spec)

    def build_reference(self) -> Module:
        """The same computation for this machine's CPU, with no schedule."""
        with self.target:
            schedule, tensors = self.instantiate(self.config_space.get(self.config_space.get_next_index(-1)))
        return build(Schedule(schedule.native.outputs), native(tensors), "cpu")

    def __repr__(self) -> str:
        return f"Task(func_name={self.name}, args={self.args}, kwargs={self.kwargs}, workload={self.workload})"


def create(
    task_name: Any, args: Sequence[Any], target: Any, target_host: Any = None, template_key: str | None = None
) -> Task:
    """The task of a template, or of its name. This runs the template once, to find its knobs."""
    if callable(task_name):
        task = Task(vars(task_name).get("task_name", task_name.__name__), args)
        task.func = task_name
    else:
        task = Task(task_name, args)
    task.target, task.config_space = Target(target, target_host), ConfigSpace()
    task.target_host = task.target.host
    with task.target:
        schedule, _ = task.instantiate(task.config_space)
    task.config_space.code_hash = getattr(schedule.native, "code_hash", None)
    task.flop = task.config_space.flop or compute_flop(schedule)
    return task


def compute_flop(sch: Any) -> int:
    """The arithmetic operations of a schedule's computes, without those on indices."""

    def points(axes: Sequence[Axis]) -> int:
        extents = [axis.extent for axis in axes if isinstance(axis.extent, int)]
        if len(extents) < len(axes):
            raise FlopCalculationError("can't count the operations of a loop of unknown length; use cfg.add_flop")
        return math.prod(extents)

    def count(node: Expr) -> int:
        if isinstance(node, Read) or not node.operands:
            return 0
        if isinstance(node, Reduce):
            each = sum(map(count, (*node.reducer.combined, *node.sources)))
            return 0 if node.value_index else points(node.axes) * each
        inner = list(map(count, node.operands))
        return inner[0] + max(inner[1:]) if isinstance(node, Select) else sum(inner) + (not isinstance(node, Cast))

    ops = operations(op.outputs[0] for op in sch.native.outputs)
    return sum(points(op.axis) * sum(map(count, op.body)) for op in ops if isinstance(op, ComputeOp))
