"""Walking and rewriting expressions and types, and asking about the parts of a program."""

import numpy as np

import tvm
from tvm import relay
from tvm.relay.frontend import common


class Depth(relay.ExprFunctor):
    def visit_call(self, call):
        return 1 + max(map(self.visit, call.args))

    def visit_var(self, var):
        return 0

    visit_constant = visit_var


class Operators(relay.ExprVisitor):
    names = ()

    def visit_call(self, call):
        super().visit_call(call)
        self.names += (call.op.name,)


class Leaky(relay.ExprMutator):
    def visit_call(self, call):
        call = super().visit_call(call)
        return relay.nn.leaky_relu(call.args[0], 0.25) if call.op.name == "nn.relu" else call


class Batched(relay.TypeMutator):
    def visit_tensor_type(self, tt):
        return relay.TensorType([8, *tt.shape], tt.dtype)


x = relay.var("x", shape=(2, 3))
shared = relay.nn.relu(x - relay.const(1.0))
y = relay.transpose(shared * shared + shared)
leaky, visitor = Leaky().visit(y), Operators()
visitor.visit(leaky)
print(Depth().visit(y), visitor.names)

deep = x
for _ in range(1500):
    deep = relay.nn.relu(deep)
print(Depth().visit(Leaky().visit(deep)))

print(
    relay.pretty_print(
        Batched().visit(relay.FuncType([x.type_annotation], relay.TupleType([relay.scalar_type("int8")])))
    )
)
print(common.infer_shape(leaky), common.infer_channels(leaky, transpose=True), common.infer_type(y).checked_type.dtype)
print(common.infer_value(leaky, {"x": np.float32([[-3, 0, 1], [2, 3, 4]])}).numpy().tolist())
print(common.shape_of(y, start=1).data.numpy().tolist(), common.try_infer_value(y)[1], len(common.unbind(y)))
changed = relay.frontend.ChangeDatatype("float32", "float64")(tvm.IRModule.from_expr(y))["main"].checked_type
print(relay.pretty_print(changed))
