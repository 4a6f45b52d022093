import copy
import pickle

import numpy as np
import pytest

import tvm
from tvm import relay
from tvm.relay import nn, transform
from tvm.relay.testing import count_ops, run_infer_type, run_opt_pass
from tvm.relay.testing.temp_op_attr import TempOpAttr

X = relay.var("x", shape=(2, 3, 2))
DATA = np.arange(12, dtype="float32").reshape(2, 3, 2)


def assert_becomes(before, step, after):
    tvm.ir.assert_structural_equal(run_opt_pass(before, step), run_infer_type(after))


def test_structural_equality():
    y = relay.var("y", shape=(2, 3, 2))
    assert tvm.ir.structural_equal(relay.Function([X], nn.softmax(X, -1)), relay.Function([y], nn.softmax(y)))
    assert tvm.ir.structural_equal(-X, -y, map_free_vars=True)
    for a, b in [
        (-X, -y),
        (X - y, y - X),
        (nn.softmax(X, 1), nn.softmax(X)),
        (X + relay.const(1.0), X + relay.const(2.0)),
    ]:
        assert not tvm.ir.structural_equal(a, b)
    assert not tvm.ir.structural_equal(nn.leaky_relu(X, 0.1), nn.leaky_relu(X, 0.1000001))


def test_constants_fold_through_lets_tuples_and_ifs():
    c = relay.var("c")
    half = relay.split(relay.const([1.0, 2, 3, 4]), 2)[1]
    before = relay.Let(c, half * half, relay.If(relay.const(1) < relay.const(2), X + c, X))
    assert_becomes(before, transform.FoldConstant(), X + relay.const([9.0, 16]))


def test_dead_and_repeated_code():
    a, b = relay.var("a"), relay.var("b")
    assert_becomes(relay.Let(a, relay.exp(X), relay.Let(b, -a, -X)), transform.DeadCodeElimination(), -X)
    shared = X + relay.const(1.0)
    assert_becomes(shared * (X + relay.const(1.0)), transform.EliminateCommonSubexpr(), shared * shared)
    assert_becomes(relay.Let(a, shared, relay.Let(b, a, a * b)), transform.ToGraphNormalForm(), shared * shared)


def test_simplified_inference_gives_the_same():
    statistics = [relay.const(np.float32([1, 2, 3]) * n) for n in (1, -1, 2, 3)]
    before = relay.Function([X], nn.dropout(nn.batch_norm(X, *statistics)[0]))
    after = relay.optimize(before)[0]["main"]
    assert count_ops(after) == {"multiply": 1, "add": 1}
    np.testing.assert_allclose(*(relay.create_executor().evaluate(f)(DATA).numpy() for f in (before, after)), atol=1e-5)


def test_a_context_chooses_the_passes():
    mod = tvm.IRModule.from_expr(relay.exp(X) + relay.exp(X))
    steps = tvm.transform.Sequential([transform.InferType(), transform.EliminateCommonSubexpr(), transform.FuseOps(2)])
    disabled = relay.build_config(opt_level=3, disabled_pass=["EliminateCommonSubexpr"])
    for context, count in [(relay.build_config(), 2), (tvm.transform.PassContext(opt_level=10), 1), (disabled, 2)]:
        with context:
            assert relay.analysis.list_op_freqs(steps(mod))["exp"] == count


def test_a_pass_of_ones_own():
    class Doubler(relay.ExprMutator):
        def visit_constant(self, constant):
            return relay.const(constant.data.numpy() * 2)

    @transform.function_pass(opt_level=1)
    class Double:
        def transform_function(self, function, mod, context):
            return Doubler().visit(function)

    assert_becomes(nn.softmax(X + relay.const(2.0), axis=1), Double(), nn.softmax(X + relay.const(4.0), axis=1))


def test_variables_and_unused_functions():
    a, b, helper = relay.var("a"), relay.var("b"), relay.GlobalVar("helper")
    expr = relay.Let(a, b + X, a * X)
    assert (relay.analysis.free_vars(expr), relay.analysis.bound_vars(expr)) == ([b, X], [a])
    mod = tvm.IRModule({helper: -X, "unused": X + X, "main": helper(X)})
    assert [var.name_hint for var in transform.RemoveUnusedFunctions()(mod).get_global_vars()] == ["main", "helper"]


def test_what_a_pass_reads():
    @transform.function_pass(opt_level=0)
    class Windows:
        def transform_function(self, function, mod, context):
            self.pool, self.conv = function.body.attrs, function.body.args[0].attrs
            return function

    y = nn.conv2d(relay.var("x", shape=(1, 2, 9, 9)), relay.var("w"), padding=(1, 2), channels=3, kernel_size=3)
    step = Windows()
    mod = step(tvm.IRModule.from_expr(nn.max_pool2d(y, pool_size=2, strides=2)))
    assert (step.conv.padding, step.conv.kernel_size) == ((1, 2, 1, 2), (3, 3))
    assert (step.pool.padding, step.pool.pool_size, step.pool.strides) == ((0, 0, 0, 0), (2, 2), (2, 2))
    assert mod.functions == {mod.get_global_var("main"): mod["main"]}


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda mod: transform.InferType()(mod["main"]), "takes a module"),
        (lambda mod: tvm.transform.Sequential([transform.InferType]), "takes passes"),
        (lambda mod: tvm.transform.module_pass(lambda *_: None)(mod), "must return a module"),
        (lambda mod: transform.function_pass(lambda *_: None)(mod), "must be a Relay function"),
        (lambda mod: relay.ExprVisitor().visit(mod), "expected a Relay expression"),
        (lambda mod: relay.bind(X, {X: DATA}), "expected a Relay expression"),
        (lambda mod: tvm.IRModule(mod["main"]), "from_expr"),
        (lambda mod: relay.build(mod, params=[DATA]), "dictionary"),
        (lambda mod: relay.const([1, 2**40]), "does not fit in int32"),
        (lambda mod: relay.add(X, 2**40), "does not fit in int32"),
        (lambda mod: (-X).checked_type, "InferType"),
        (lambda mod: relay.testing.init.Xavier("normal"), "rnd_type"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(tvm.TVMError, match=message):
        mistake(tvm.IRModule.from_expr(-X))


def test_a_copied_or_pickled_module_has_the_same_operators():
    mod = tvm.IRModule.from_expr(nn.softmax(X + relay.const([1.0, 2.0])))
    for other in (copy.deepcopy(mod), pickle.loads(pickle.dumps(mod))):
        assert other["main"].body.op is relay.op.get("nn.softmax") and tvm.ir.structural_equal(other, mod)


@pytest.fixture
def doubling_hook():
    relay.op.register_legalize("negative", lambda attrs, args, types: args[0] * relay.const(-2.0))
    yield
    relay.op.get("negative").reset_attr("FTVMLegalize")


def test_every_way_to_compile_calls_hooks_and_the_trace(doubling_hook):
    mod, seen = tvm.IRModule.from_expr(-X), []
    with relay.build_config(trace=lambda module, info, is_before: seen.append((info.name, is_before))):
        for compile_it in (relay.optimize, relay.build):
            seen.clear()
            compile_it(mod, "llvm")
            assert seen.index(("Legalize", True)) < seen.index(("Legalize", False)) < seen.index(("FuseOps", True))
    with tvm.transform.PassContext(disabled_pass=["Legalize"]):
        assert count_ops(relay.optimize(mod)[0]["main"]) == {"negative": 1}


def test_an_operator_says_how_it_follows_a_layout():
    def follow(attrs, new_layouts, old_layouts, types):
        (old,), (new,) = old_layouts, new_layouts or old_layouts
        return transform.infer_layout_utils.InferCorrectLayoutOutput([new], [new], {"axis": new.index(old[attrs.axis])})

    y = nn.softmax(nn.conv2d(relay.var("x", shape=(1, 2, 3, 3)), relay.var("w", shape=(2, 2, 1, 1))), axis=1)
    tvm.ir.register_op_attr("nn.softmax", "FInferCorrectLayout", follow)
    try:
        after = run_opt_pass(y, transform.ConvertLayout({"nn.conv2d": ["NHWC", "default"]}))
    finally:
        y.op.reset_attr("FInferCorrectLayout")
    assert (after.op.name, after.args[0].attrs.axis) == ("layout_transform", 3)


def test_an_executor_calls_hooks():
    x = relay.var("x", shape=(2,))
    with TempOpAttr("sin", "FTVMLegalize", lambda attrs, inputs, types: -inputs[0]):
        run = relay.create_executor("vm").evaluate(relay.Function([x], relay.sin(x)))
    assert run(np.float32([1, -2])).numpy().tolist() == [-1, 2]
