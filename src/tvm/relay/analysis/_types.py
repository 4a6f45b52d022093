"""Questions about the types in a program. `mod` would have the algebraic data types, of which there are none."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tvm.error import TVMError
from tvm.ir import IRModule
from tvm.relay.expr import Call, Expr, Function, Var, post_order
from tvm.relay.ty import FuncType, IncompleteType, RefType, TensorType, TupleType, Type, TypeKind, TypeVar


def _members(kind: Type) -> Sequence[Type]:
    match kind:
        case TupleType():
            return kind.fields
        case FuncType():
            return (*kind.arg_types, kind.ret_type)
        case RefType():
            return (kind.value,)
    return ()


def _within(kind: Type | None) -> Iterator[Type]:
    if kind is not None:
        yield kind
        for member in (*(kind.type_params if isinstance(kind, FuncType) else ()), *_members(kind)):
            yield from _within(member)


def _written(expr: Expr | Type) -> list[Type]:
    """The types that are written in it. A function counts as a type that has its type parameters."""
    if isinstance(expr, Type):
        return list(_within(expr))
    kinds: list[Type | None] = []
    for part in post_order(expr):
        match part:
            case Var():
                kinds.append(part.type_annotation)
            case Function():
                kinds.append(FuncType((), part.ret_type or IncompleteType(), part.type_params))
            case Call():
                kinds += part.type_args
    return [each for kind in kinds for each in _within(kind)]


def bound_type_vars(expr: Expr | Type, mod: IRModule | None = None) -> list[TypeVar]:
    return list({var: None for kind in _written(expr) if isinstance(kind, FuncType) for var in kind.type_params})


def free_type_vars(expr: Expr | Type, mod: IRModule | None = None) -> list[TypeVar]:
    bound = set(bound_type_vars(expr))
    return list({kind: None for kind in _written(expr) if isinstance(kind, TypeVar) and kind not in bound})


def all_type_vars(expr: Expr | Type, mod: IRModule | None = None) -> list[TypeVar]:
    return [*bound_type_vars(expr), *free_type_vars(expr)]


def check_kind(t: Type, mod: IRModule | None = None) -> TypeKind:
    """What a tuple, a function or a reference holds must be a type of values."""
    for member in _members(t):
        if (kind := check_kind(member)) != TypeKind.Type:
            raise TVMError(f"{member} in {t} is of the kind {kind.name}, but must be a Type")
    return TypeKind(t.kind) if isinstance(t, TypeVar | IncompleteType) else TypeKind.Type


def all_dtypes(expr: Expr) -> set[str]:
    """Those of the tensors whose types have been inferred."""
    kinds = (kind for part in post_order(expr) for kind in _within(part._checked_type_))
    return {str(kind.dtype) for kind in kinds if isinstance(kind, TensorType)}
