"""Makes a program compute in another type."""

from __future__ import annotations

from tilewright.dtype import as_dtype
from tvm.ir import IRModule
from tvm.relay import ty
from tvm.relay.expr import Call, Constant, Expr, Function, Var, const, rewrite
from tvm.relay.transform._passes import FunctionPass
from tvm.relay.type_functor import TypeMutator
from tvm.transform import PassContext, PassInfo


class _Retyping(TypeMutator):
    def __init__(self, src: str, dst: str) -> None:
        self.src, self.dst = as_dtype(src), as_dtype(dst)

    def visit_tensor_type(self, tt: ty.TensorType) -> ty.TensorType:
        return ty.TensorType(tt.dims, self.dst) if tt.dtype == self.src else tt

    def expr(self, old: Expr, new: Expr) -> Expr:
        match new:
            case Var(type_annotation=ty.Type() as declared):
                return Var(new.name_hint, self.visit(declared), new.span)
            case Constant() if new.value.dtype == self.src:
                return const(new.data, self.dst, new.span)
            case Call():
                changed = [name for name, value in new.attrs.items() if name.endswith("dtype") and value == self.src]
                return Call(new.op, new.args, {**new.attrs, **dict.fromkeys(changed, self.dst)}, span=new.span)
            case Function(ret_type=ty.Type() as declared):
                return Function(new.params, new.body, self.visit(declared), new.type_params, new.attrs, new.span)
        return new


class ChangeDatatype(FunctionPass):
    """Variables, constants and operators' results of the type `src` become `dst`."""

    def __init__(self, src: str, dst: str) -> None:
        retyping = _Retyping(src, dst)

        def change(function: Function, mod: IRModule, context: PassContext) -> Function:
            changed: Function = rewrite(function, retyping.expr)
            return changed

        super().__init__(change, PassInfo(0, "ChangeDatatype"))
