"""Relay's types."""

from __future__ import annotations

from tvm._modules import missing_attribute
from tvm.ir.base import Node as RelayNode
from tvm.ir.tensor_type import Any, TensorType
from tvm.ir.type import FuncType, IncompleteType, TupleType, Type, TypeConstraint, TypeKind, TypeVar
from tvm.ir.type import RelayRefType as RefType

__all__ = [
    "Any",
    "FuncType",
    "IncompleteType",
    "RefType",
    "RelayNode",
    "ShapeVar",
    "TensorType",
    "TupleType",
    "Type",
    "TypeConstraint",
    "TypeKind",
    "TypeVar",
    "is_dynamic",
    "scalar_type",
]


def ShapeVar(name: str) -> TypeVar:
    return TypeVar(name, TypeKind.ShapeVar)


def scalar_type(dtype: str) -> TensorType:
    return TensorType((), dtype)


def is_dynamic(tensor_type: Type) -> bool:
    if isinstance(tensor_type, TupleType):
        return any(map(is_dynamic, tensor_type.fields))
    return isinstance(tensor_type, TensorType) and not all(isinstance(size, int) for size in tensor_type.dims)


__getattr__ = missing_attribute(__name__)
