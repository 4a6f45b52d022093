"""Registering operators, and what passes and builds ask of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tvm import topi
from tvm._views import Object
from tvm.error import TVMError
from tvm.relay import _operator
from tvm.relay._custom import CustomOp
from tvm.relay._kinds import OpPattern as OpPattern
from tvm.relay._operator import get as get
from tvm.relay._operator import register_op_attr
from tvm.target import Target

Hook = Callable[..., Any]


def register(op_name: str, describe: str = "") -> None:
    """A new operator. It needs a type relation, and to be built a computation."""
    _operator.register(CustomOp(op_name, describe))


@dataclass
class OpImplementation(Object):
    compute: Hook
    schedule: Hook
    name: str = "default"
    plevel: int = 10


@dataclass
class OpSpecialization(Object):
    implementations: list[OpImplementation] = field(default_factory=list)
    condition: None = None


class OpStrategy(Object):
    """The ways to compute a call. The one with the highest level is taken."""

    def __init__(self) -> None:
        self.specializations = [OpSpecialization()]

    def add_implementation(self, compute: Hook, schedule: Hook, name: str = "default", plevel: int = 10) -> None:
        self.specializations[0].implementations.append(OpImplementation(compute, schedule, name, plevel))

    def best(self) -> OpImplementation:
        if not self.specializations[0].implementations:
            raise TVMError("the strategy has no implementation; give it one with add_implementation")
        return max(self.specializations[0].implementations, key=lambda each: each.plevel)


def register_compute(op_name: str, compute: Hook | None = None, level: int = 10) -> Any:
    """`compute(attrs, inputs, out_type)` gives a list of tensors."""
    return register_op_attr(op_name, "FTVMCompute", compute, level)


def register_strategy(op_name: str, fstrategy: Hook | None = None, level: int = 10) -> Any:
    """`fstrategy(attrs, inputs, out_type, target)` gives an `OpStrategy`."""
    return register_op_attr(op_name, "FTVMStrategy", fstrategy, level)


def register_schedule(op_name: str, schedule: Hook, level: int = 10) -> Any:
    """A strategy of the registered computation, with `schedule(attrs, outs, target)`."""
    compute = get(op_name).get_attr("FTVMCompute")
    if compute is None:
        raise TVMError(f"{op_name} needs register_compute before a schedule")

    def strategy(attrs: Any, inputs: Any, out_type: Any, target: Target) -> OpStrategy:
        result = OpStrategy()
        result.add_implementation(compute, schedule, f"{op_name}.generic")
        return result

    return register_strategy(op_name, strategy, level)


def schedule_injective(attrs: Any, outs: Any, target: Any) -> Any:
    return topi.schedules.for_target(target)(outs)


schedule_reduce = schedule_broadcast = schedule_injective


def register_injective_schedule(op_name: str, level: int = 10) -> Any:
    return register_schedule(op_name, schedule_injective, level)


register_broadcast_schedule = register_reduce_schedule = register_injective_schedule


def register_pattern(op_name: str, pattern: int, level: int = 10) -> Any:
    return register_op_attr(op_name, "TOpPattern", pattern, level)


def register_stateful(op_name: str, stateful: bool, level: int = 10) -> Any:
    return register_op_attr(op_name, "TOpIsStateful", stateful, level)


def register_shape_func(op_name: str, data_dependent: Any, shape_func: Hook | None = None, level: int = 10) -> Any:
    """Sizes come from the computation itself, so the function is only kept. Those from data are refused."""
    if any(data_dependent) if isinstance(data_dependent, list | tuple) else data_dependent:
        raise TVMError(f"the shape of {op_name} can't depend on its operands' values; compose it of Relay's operators")
    return register_op_attr(op_name, "FShapeFunc", shape_func, level)


def register_gradient(op_name: str, fgradient: Hook | None = None, level: int = 10) -> Any:
    return register_op_attr(op_name, "FPrimalGradient", fgradient, level)


def register_alter_op_layout(op_name: str, alter_layout: Hook | None = None, level: int = 10) -> Any:
    return register_op_attr(op_name, "FTVMAlterOpLayout", alter_layout, level)


def register_convert_op_layout(op_name: str, convert_layout: Hook | None = None, level: int = 10) -> Any:
    return register_op_attr(op_name, "FTVMConvertOpLayout", convert_layout, level)


def register_infer_correct_layout(op_name: str, infer_layout: Hook | None = None, level: int = 10) -> Any:
    return register_op_attr(op_name, "FInferCorrectLayout", infer_layout, level)


def register_legalize(op_name: str, legal_op: Hook | None = None, level: int = 10) -> Any:
    return register_op_attr(op_name, "FTVMLegalize", legal_op, level)


def register_mixed_precision_conversion(op_name: str, func: Hook | None = None, level: int = 10) -> Any:
    return register_op_attr(op_name, "FTVMMixedPrecisionConversionType", func, level)


def register_fake_quantization_to_integer(op_name: str, func: Hook | None = None, level: int = 10) -> Any:
    return register_op_attr(op_name, "FTVMFakeQuantizationToInteger", func, level)


def register_optional_fake_quantization_to_integer(op_name: str, func: Hook | None = None, level: int = 10) -> Any:
    return register_op_attr(op_name, "FTVMOptionalFakeQuantizationToInteger", func, level)
