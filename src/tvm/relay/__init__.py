"""Relay, the classic language of models, as a way to build Tilewright's graph. See docs/relay.md."""

from tvm import _modules
from tvm.ir import IRModule as Module
from tvm.ir import SequentialSpan, SourceName, Span
from tvm.relay import analysis, backend, build_module, expr, frontend, function, loops, op, qnn, quantize, transform, ty
from tvm.relay._operator import Op
from tvm.relay.backend import vm
from tvm.relay.base import astext, pretty_print
from tvm.relay.build_module import build, build_config, create_executor, optimize
from tvm.relay.expr import (
    Call,
    Constant,
    Expr,
    Function,
    GlobalVar,
    If,
    Let,
    RefCreate,
    RefRead,
    RefWrite,
    Tuple,
    TupleGetItem,
    TupleWrapper,
    Var,
    bind,
    const,
    var,
)
from tvm.relay.expr_functor import ExprFunctor, ExprMutator, ExprVisitor
from tvm.relay.op import *
from tvm.relay.op import annotation, image, nn, random, vision
from tvm.relay.parser import SpanCheck, fromtext, parse, parse_expr
from tvm.relay.scope_builder import ScopeBuilder
from tvm.relay.transform import PassContext, Sequential, function_pass, module_pass
from tvm.relay.ty import (
    Any,
    FuncType,
    IncompleteType,
    RefType,
    ShapeVar,
    TensorType,
    TupleType,
    Type,
    TypeConstraint,
    TypeKind,
    TypeVar,
    scalar_type,
)
from tvm.relay.type_functor import TypeFunctor, TypeMutator, TypeVisitor
from tvm.runtime.params import load_param_dict, save_param_dict

__getattr__ = _modules.missing_attribute(__name__)
