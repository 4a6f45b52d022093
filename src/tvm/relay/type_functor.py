"""Base classes for programs that walk or rewrite types, with a method for each kind of type."""

from __future__ import annotations

from typing import Any

from tvm._modules import missing_member
from tvm.error import TVMError
from tvm.relay import ty

_METHODS = {
    ty.FuncType: "visit_func_type",
    ty.IncompleteType: "visit_incomplete_type",
    ty.RefType: "visit_ref_type",
    ty.TensorType: "visit_tensor_type",
    ty.TupleType: "visit_tuple_type",
    ty.TypeVar: "visit_type_var",
}


class TypeFunctor:
    def visit(self, typ: ty.Type) -> Any:
        if type(typ) not in _METHODS:
            raise TVMError(f"expected a Relay type, not a {type(typ).__name__}")
        return getattr(self, _METHODS[type(typ)])(typ)

    def _undefined(self, _: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no method for a {type(_).__name__}")

    visit_func_type = visit_incomplete_type = visit_ref_type = _undefined
    visit_tensor_type = visit_tuple_type = visit_type_var = _undefined
    __getattr__ = missing_member(f"{__name__}.TypeFunctor")


class TypeMutator(TypeFunctor):
    """Each method rebuilds the type from what visiting its parts gives."""

    def visit_func_type(self, ft: ty.FuncType) -> Any:
        args, result = list(map(self.visit, ft.arg_types)), self.visit(ft.ret_type)
        return ty.FuncType(args, result, map(self.visit, ft.type_params), ft.type_constraints)

    def visit_incomplete_type(self, it: ty.IncompleteType) -> Any:
        return it

    def visit_ref_type(self, rt: ty.RefType) -> Any:
        return ty.RefType(self.visit(rt.value))

    def visit_tensor_type(self, tt: ty.TensorType) -> Any:
        return tt

    def visit_tuple_type(self, tt: ty.TupleType) -> Any:
        return ty.TupleType(map(self.visit, tt.fields))

    def visit_type_var(self, tv: ty.TypeVar) -> Any:
        return tv


class TypeVisitor(TypeMutator):
    """Each method visits the type's parts."""

    def visit_func_type(self, ft: ty.FuncType) -> None:
        for part in (*ft.arg_types, ft.ret_type, *ft.type_params):
            self.visit(part)

    def visit_ref_type(self, rt: ty.RefType) -> None:
        self.visit(rt.value)

    def visit_tuple_type(self, tt: ty.TupleType) -> None:
        for field in tt.fields:
            self.visit(field)
