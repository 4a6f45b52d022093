"""What Relay and lowered functions share: nodes, types, operators' attributes, and modules."""

from tvm import instrument, transform
from tvm._modules import missing_attribute as _missing_attribute
from tvm.ir import affine_type, analysis, attrs, base, expr, function, module, op, supply, tensor_type, type
from tvm.ir.affine_type import TensorAffineType, TupleAffineType
from tvm.ir.attrs import Attrs, DictAttrs, make_node
from tvm.ir.base import (
    EnvFunc,
    Node,
    SequentialSpan,
    SourceName,
    Span,
    assert_structural_equal,
    load_json,
    save_json,
    structural_equal,
    structural_hash,
)
from tvm.ir.expr import BaseExpr, GlobalVar, PrimExpr, Range, RelayExpr
from tvm.ir.function import BaseFunc, CallingConv
from tvm.ir.module import IRModule
from tvm.ir.op import Op, register_op_attr
from tvm.ir.tensor_type import TensorType
from tvm.ir.type import (
    FuncType,
    IncompleteType,
    PointerType,
    PrimType,
    RelayRefType,
    TupleType,
    Type,
    TypeConstraint,
    TypeKind,
    TypeVar,
)
from tvm.runtime.container import Array, Map
from tvm.tir.intrinsic_rules import register_intrin_lowering

__getattr__ = _missing_attribute(__name__)
