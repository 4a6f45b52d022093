"""The operators of imported models that have no classic spelling. They are in no registry, but can be saved."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import pkgutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tilewright import ops
from tilewright.graph import apply
from tvm import ir
from tvm.error import TVMError
from tvm.relay._operator import Op, Values

if TYPE_CHECKING:
    import onnx

PREFIX = "tilewright."


class NativeOp(Op):
    """One of Tilewright's own, with those of its optional operands that are `present`."""

    def __init__(self, operator: ops.Operator, present: tuple[bool, ...], attributes: tuple[str, ...]) -> None:
        self.operator, self.present, self.attribute_names = operator, present, attributes
        operands = [f"x{n}" for n, given in enumerate(present) if given]

        def definition(**given: Any) -> Any:
            inputs = [given.pop(f"x{n}", None) for n in range(len(present))]
            return apply(operator, *inputs, **given)

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [
            inspect.Parameter(n, kind, annotation="Value" if n in operands else "") for n in (*operands, *attributes)
        ]
        definition.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        super().__init__(PREFIX + operator.name, definition)

    def _compared(self) -> list[tuple[str, object]]:
        return [("name", self.name), ("present", self.present)]

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_native, (self.operator.name, self.present, self.attribute_names)


native_op = functools.cache(NativeOp)


class OnnxOp(Op):
    """A whole model, for one whose statements Relay's expressions can't all show."""

    def __init__(self, model: onnx.ModelProto, input_names: Sequence[str]) -> None:
        from tilewright.frontends.onnx import apply_onnx

        def definition(inputs: Values) -> Any:
            outputs = apply_onnx(model, dict(zip(input_names, inputs, strict=True)))
            return outputs[0] if len(outputs) == 1 else tuple(outputs)

        self.model, self.input_names = model, tuple(input_names)
        super().__init__(f"{PREFIX}onnx", definition)

    def _compared(self) -> list[tuple[str, object]]:
        return [("model", self.model.SerializeToString(deterministic=True)), ("input_names", self.input_names)]

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_onnx, (self.model.SerializeToString(), self.input_names)


@functools.cache
def _members() -> list[object]:
    modules = (importlib.import_module(each.name) for each in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}."))
    return [member for module in modules for member in vars(module).values()]


@functools.cache
def _operators() -> dict[str, ops.Operator]:
    return {member.name: member for member in _members() if isinstance(member, ops.Operator)}


@functools.cache
def attribute_classes() -> dict[str, type]:
    """The plain records that operators take as attributes."""
    records = (member for member in _members() if isinstance(member, type) and dataclasses.is_dataclass(member))
    return {
        each.__name__: each for each in records if each.__module__.startswith(ops.__name__) and each is not ops.Operator
    }


def is_known(op: NativeOp) -> bool:
    return _operators().get(op.operator.name) is op.operator


def restore_native(name: str, present: Sequence[bool], attributes: Sequence[str]) -> NativeOp:
    if name not in _operators():
        raise TVMError(f"there is no operator {PREFIX + name[:80]!r}")
    return native_op(_operators()[name], tuple(present), tuple(attributes))


def restore_onnx(content: bytes, input_names: Sequence[str]) -> OnnxOp:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        return OnnxOp(onnx.ModelProto.FromString(content), input_names)
    except DecodeError:
        raise TVMError("the ONNX model in it is damaged") from None


def by_name(name: str, operand_count: int, attributes: Sequence[str]) -> NativeOp:
    return restore_native(name.removeprefix(PREFIX), [True] * operand_count, attributes)


def has_readable_name(op: ir.Op) -> bool:
    """Whether its name, with a call's arguments, says all that it is."""
    return all(op.present) and is_known(op) if isinstance(op, NativeOp) else not op.name.startswith(PREFIX)
