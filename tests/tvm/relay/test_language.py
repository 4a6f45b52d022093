import numpy as np
import pytest

import tvm
from tvm import relay, te
from tvm.relay import TensorType, nn
from tvm.relay.testing import run_infer_type

X = np.float32([[1, -2, 3], [-4, 5, -6]])


def run(function, *args, kind="debug", **named):
    return relay.create_executor(kind).evaluate(function)(*args, **named)


def test_variables_and_constants():
    assert relay.var("x", "int8").type_annotation == relay.scalar_type("int8")
    assert relay.var("x", shape=(2,)).type_annotation == TensorType([2], "float32") != TensorType([2], "int32")
    assert relay.var("x").type_annotation is None
    given = (1, 1.0, True, np.zeros(2), tvm.nd.array(np.zeros(2)))
    assert [relay.const(value).data.dtype for value in given] == ["int32", "float32", "bool", "float32", "float64"]
    with pytest.raises(TypeError, match=r"relay\.const"):
        relay.var("x") + 1
    with pytest.raises(ValueError, match="InferType"):
        _ = relay.exp(relay.var("x", "float32")).checked_type


def test_weights_take_their_shapes_from_their_users():
    x = relay.var("x", shape=(1, 9, 9, 6), dtype="float16")
    layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
    y = nn.conv2d(x, relay.var("w"), channels=4, kernel_size=(3, 2), groups=2, **layouts)
    y = nn.batch_norm(y, *map(relay.var, "gbmv"), axis=3)[0]
    y = nn.conv2d_transpose(y, relay.var("t"), channels=5, kernel_size=(1, 1), data_layout="NHWC")
    y = nn.bias_add(nn.dense(nn.batch_flatten(y), relay.Var("d", relay.IncompleteType()), units=7), relay.var("c"))
    main = relay.transform.InferType()(tvm.IRModule.from_expr(y))["main"]
    shapes = [(1, 9, 9, 6), (3, 2, 3, 4), *[(4,)] * 4, (4, 5, 1, 1), (7, 280), (7,)]
    assert main.checked_type == relay.FuncType(
        [TensorType(s, "float16") for s in shapes], TensorType((1, 7), "float16")
    )
    assert [param.name_hint for param in main.params] == list("xwgbmvtdc")


def test_symbolic_and_unknown_sizes():
    n = te.size_var("n")
    x, anything = relay.var("x", shape=(n, 3, 4)), relay.var("y", shape=(relay.Any(), 3))
    assert run_infer_type(nn.batch_flatten(x)).checked_type == TensorType((n, 12))
    assert run_infer_type(relay.concatenate([x, x], 0)).checked_type == TensorType((2 * n, 3, 4))
    assert run_infer_type(relay.tile(anything, (2, 2))).checked_type == TensorType((relay.Any(), 6))
    reshaped = relay.reshape(anything, relay.var("shape", shape=(2,), dtype="int64"))
    assert run_infer_type(reshaped).checked_type == TensorType((relay.Any(), relay.Any()))
    assert run(relay.Function([x], relay.reshape(x, (n * 2, 6))), np.zeros((5, 3, 4), "float32")).shape == (10, 6)


A, B = relay.var("a", shape=(2, 3)), relay.var("b", shape=(4, 5))


@pytest.mark.parametrize(
    ("expr", "message"),
    [
        (A + B, r"add\(Tensor\[\(2, 3\), float32\], Tensor\[\(4, 5\), float32\]\): .* don't broadcast"),
        (nn.dense(A, B), r"nn.dense\(Tensor\[\(2, 3\), float32\], Tensor\[\(4, 5\), float32\]\): can't multiply"),
        (nn.dense(A, A, units=3), "don't have units=3"),
        (nn.conv2d(A, B), r"nn.conv2d\(Tensor\[\(2, 3\)"),
        (nn.bias_add(A, relay.const([1.0])), "needs vectors of 3 float32"),
        (A * relay.const(2), "float32 and int32"),
        (relay.reshape(A, (0, 0, 0)), r"can't reshape \(2, 3\) to \(0, 0, 0\)"),
        (relay.sum(A, axis=2), "axis 2 is out of range"),
        (relay.exp(relay.Tuple([A])), "data must be a tensor"),
        (nn.dense(A, relay.var("w")), "give 'w' a shape"),
        (A + relay.var("w"), "can't infer the type of 'w'"),
        (relay.TupleGetItem(relay.Tuple([A]), 1), "has no field 1"),
        (relay.If(A, A, A), "must be a bool"),
        (relay.If(relay.var("c", "bool"), A, B), "branches of an if have different types"),
        (relay.Function([A], A)(B), r"'a' is declared as Tensor\[\(2, 3\), float32\], but is Tensor\[\(4, 5\)"),
        (relay.Function([A], A, TensorType(())), "result is declared as float32"),
        (relay.Function([A], B), "'b' is not a parameter"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_type_errors(expr, message):
    with pytest.raises(tvm.TVMError, match=message):
        run_infer_type(expr)


@pytest.mark.parametrize("kind", ["debug", "graph", "vm"])
def test_lets_tuples_closures_and_global_functions(kind):
    y, f, double = relay.var("y"), relay.var("f"), relay.GlobalVar("double")
    z, pair = relay.var("z", shape=(2, 3)), relay.var("pair", relay.TupleType([A.type_annotation] * 2))
    closure = relay.Function([y], y - relay.TupleGetItem(pair, 1))
    main = relay.Function(
        [A, pair], relay.Let(f, closure, relay.Tuple([f(f(double(A))), relay.Tuple([A, relay.const(7)])]))
    )
    mod = tvm.IRModule({double: relay.Function([z], z + z), "main": main})
    result = relay.create_executor(kind, mod, tvm.cpu(), "llvm").evaluate()(tvm.nd.array(X), pair=(X, X * X))
    np.testing.assert_array_equal(result[0].numpy(), 2 * X - 2 * X * X)
    np.testing.assert_array_equal(result[1][0].asnumpy(), X)
    assert result[1][1].numpy() == 7


def choice():
    builder = relay.ScopeBuilder()
    total = builder.let("total", relay.sum(A))
    with builder.if_scope(total > relay.const(0.0)):
        builder.ret(A / total)
    with builder.else_scope():
        builder.ret(-A)
    return relay.Function([A], builder.get())


def test_if_in_an_executor_and_in_a_graph():
    interpreted = relay.create_executor().evaluate(choice())
    module = tvm.contrib.graph_executor.GraphModule(relay.build(choice(), "llvm")["default"](tvm.cpu()))
    for x, expected in [(X, -X), (-X, -X / 3)]:
        module.run(a=x)
        np.testing.assert_allclose(module.get_output(0).numpy(), expected, rtol=1e-6)
        np.testing.assert_allclose(interpreted(x).numpy(), expected, rtol=1e-6)


def test_shapes_that_depend_on_data():
    x = relay.var("x", shape=(relay.Any(),), dtype="int32")
    values, _, _, count = relay.unique(x)
    function = relay.Function([x], relay.strided_slice(values, [0], count))
    distinct = relay.create_executor("vm").evaluate(function)
    assert [distinct(np.int32(given)).numpy().tolist() for given in ([3, 1, 3], [2, 2, 2], [5, 4])] == [
        [1, 3],
        [2],
        [4, 5],
    ]
    shape = relay.var("shape", shape=(1,), dtype="int64")
    with pytest.raises(tvm.TVMError, match="newshape depends on the inputs' values, which only create_executor"):
        relay.build(relay.Function([A, shape], relay.reshape(A, shape)), "llvm")


@pytest.mark.parametrize(
    ("args", "named", "message"),
    [
        ((), {}, "'a' is missing"),
        ((X,), {"a": X}, "given twice"),
        ((X, X), {}, "2 arguments were given"),
        ((X.T,), {}, r"declared as Tensor\[\(2, 3\), float32\], but is Tensor\[\(3, 2\)"),
        ((X.astype("int8"),), {}, "int8"),
    ],
)
def test_wrong_arguments(args, named, message):
    with pytest.raises(tvm.TVMError, match=message):
        run(relay.Function([A], -A), *args, **named)


def test_an_executor_runs_only_on_the_device_of_its_target():
    with pytest.raises(tvm.TVMError, match="can't run code for the target llvm"):
        relay.create_executor("graph", ctx=tvm.opencl(), target="llvm").evaluate(relay.exp(relay.const(1.0)))


def test_algebraic_data_types_are_left_out():
    for owner, name in [(relay, "Match"), (relay.prelude, "Prelude"), (relay.ExprMutator(), "visit_match")]:
        assert not hasattr(owner, name)
        with pytest.raises(tvm.TVMError, match=r"algebraic data types.*Use tuples"):
            getattr(owner, name)


def test_programs_deeper_than_the_stack():
    y = A
    for _ in range(1500):
        y = relay.negative(y)
    typed = run_infer_type(y)
    assert typed.checked_type == A.type_annotation and typed.astext().count("negative") == 1500
