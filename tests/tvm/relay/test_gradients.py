"""Gradients of whole programs. `test_operator_gradients.py` has those of each operator."""

import numpy as np
import onnx
import pytest

import tvm
from tvm import relay
from tvm.contrib import graph_executor
from tvm.relay import nn
from tvm.relay.testing import check_grad, count_ops, run_infer_type
from tvm.relay.testing.temp_op_attr import TempOpAttr
from tvm.relay.transform import gradient

C = relay.const
X, Y = relay.var("x", shape=(2,)), relay.var("y", shape=(2,))


def plain(result):
    return result.numpy().tolist() if isinstance(result, tvm.nd.NDArray) else [plain(field) for field in result]


def runner(function):
    run = relay.create_executor().evaluate(function)
    return lambda *args: plain(run(*(x if isinstance(x, tuple) else np.float32(x) for x in args)))


def test_nested_ifs_run_only_the_branches_that_are_taken():
    shared, index = X * Y, relay.cast(relay.sum(Y), "int32")
    picked = relay.take(shared, index, 0, mode="fast") * X  # out of range unless it is taken
    inner = relay.If(relay.max(Y) < C(2.0), picked, shared * shared)
    function = gradient(relay.Function([X, Y], relay.If(relay.min(X) > C(0.0), inner, -shared) + Y))
    run = runner(function)
    assert run([2, 3], [0, 1]) == [[6, 10], [[3, 8], [1, 16]]]
    assert run([2, 3], [5, 7]) == [[105, 448], [[100, 294], [41, 127]]]
    assert run([-2, 3], [5, 7]) == [[15, -14], [[-5, -7], [3, -2]]]


def test_a_graph_executor_selects_gradients_with_no_nan():
    function = gradient(relay.Function([X], relay.If(relay.min(X) > C(0.0), relay.sqrt(X), X * X)))
    module = graph_executor.GraphModule(relay.build(tvm.IRModule.from_expr(function), "llvm")["default"](tvm.cpu()))
    module.run(x=np.float32([-1, 4]))
    assert module.get_output(1).numpy().tolist() == [-2, 8]


def test_closures_references_and_tuples():
    pair, a, b = relay.var("pair", relay.TupleType([X.type_annotation] * 2)), relay.var("a"), relay.var("b")
    first, second = relay.TupleGetItem(pair, 0), relay.TupleGetItem(pair, 1)
    chosen = relay.If(relay.sum(X) > C(0.0), relay.Function([a], a * first), relay.Function([b], b + first))
    scope = relay.ScopeBuilder()
    cell = scope.let("cell", relay.RefCreate(second))
    scope.let("_", relay.If(relay.sum(X) > C(5.0), relay.RefWrite(cell, relay.RefRead(cell) * X), relay.Tuple([])))
    scope.ret(chosen(relay.RefRead(cell)))
    run = runner(gradient(relay.Function([X, pair], scope.get())))
    given = np.float32([2, 3]), np.float32([5, 7])
    assert run([4, 4], given) == [[40, 84], [[10, 21], [[20, 28], [8, 12]]]]
    assert run([1, 1], given) == [[10, 21], [[0, 0], [[5, 7], [2, 3]]]]
    assert run([-1, 0], given) == [[7, 10], [[0, 0], [[1, 1], [1, 1]]]]


def power_module():
    power, base, n = relay.GlobalVar("power"), relay.var("base", shape=(2,)), relay.var("n", "int32")
    body = relay.If(relay.equal(n, C(0)), relay.ones_like(base), base * power(base, n - C(1)))
    return tvm.IRModule({power: relay.Function([base, n], body)}), power


def test_recursion_is_unrolled_if_constants_end_it():
    mod, power = power_module()
    assert runner(gradient(relay.Function([X], power(X, C(3))), mod))([2, 3]) == [[8, 27], [[12, 27]]]
    with pytest.raises(tvm.TVMError, match="constants and shapes must end it"):
        gradient(power, mod)


def test_a_program_as_a_python_script():
    mod, power = power_module()
    scope = {}
    exec(compile(relay.testing.to_python(power(C([2.0, 3.0]), C(2)), mod), "script", "exec"), scope)
    assert plain(scope[relay.testing.py_converter.OUTPUT_VAR_NAME]) == [4, 9]


def test_second_derivatives():
    first = gradient(relay.Function([X], X * X * X))
    slope = relay.TupleGetItem(relay.TupleGetItem(first(Y), 1), 0)
    assert runner(gradient(relay.Function([Y], slope)))([0, 3]) == [[0, 27], [[0, 18]]]


def test_second_derivatives_of_operators_that_take_tuples():
    joined = relay.concatenate([X, X * X], 0)
    slope = relay.TupleGetItem(relay.TupleGetItem(gradient(relay.Function([X], joined * joined))(Y), 1), 0)
    assert runner(gradient(relay.Function([Y], slope)))([1, 2]) == [[6, 36], [[14, 50]]]


def test_a_loop_with_a_constant_count():
    n = relay.var("n", shape=(), dtype="int32")
    loop = relay.loops.while_loop(lambda n, _: n < C(3), [n, Y], lambda n, y: [n + C(1), y * X])
    power = relay.Function([X], relay.TupleGetItem(loop(C(0), X), 1))
    assert runner(gradient(power))([2, 3]) == [[16, 81], [[32, 108]]]


def test_an_operator_that_a_program_defines():
    relay.op.op.register("test.cube")
    relay.op.get("test.cube").add_type_rel("Identity")
    relay.op.register_compute("test.cube", lambda _, xs, kind: [xs[0] * xs[0] * xs[0]])
    try:
        function = gradient(relay.Function([X], relay.Call(relay.op.get("test.cube"), [X])))
        for same in (function, *(mod["main"] for mod in reloaded(function))):
            assert runner(same)([1, 2]) == [[1, 8], [[3, 12]]]
    finally:
        del relay._operator._OPERATORS["test.cube"]


def reloaded(function):
    mod = tvm.IRModule.from_expr(function)
    return [relay.fromtext(mod.astext()), tvm.ir.load_json(tvm.ir.save_json(mod))]


def test_gradients_are_read_back_from_text_and_json():
    text = '<ir_version: 10, opset_import: ["" : 21]> g (float[2] x) => (float[2] y) { y = Gelu(x) }'
    imported = relay.frontend.from_onnx(onnx.parser.parse_model(text), {"x": (2,)})[0]["main"]
    function = gradient(relay.Function([X], nn.leaky_relu(imported(X), 0.25)))
    assert {"nn.leaky_relu.grad", "tilewright.gelu.grad"} <= set(count_ops(function))
    for mod in reloaded(function):
        np.testing.assert_allclose(runner(mod["main"])([1, -1])[1], [[1.083315, -0.083315 / 4]], rtol=1e-5)
    with pytest.raises(tvm.TVMError, match="there is no operator"):
        relay.parse_expr("exp" + ".grad" * 2000)


def test_sizes_that_are_not_known():
    x, w = relay.var("x", shape=(relay.Any(), 2)), relay.var("w")
    function = gradient(relay.Function([x, w], relay.mean(nn.dense(x, w, units=1))))
    assert str(run_infer_type(function).ret_type.fields[1]) == "(Tensor[(?, 2), float32], Tensor[(1, 2), float32])"
    assert runner(function)([[1, 2], [3, 4]], [[2, 4]]) == [16, [[[1, 2], [1, 2]], [[2, 3]]]]


def test_a_long_chain_takes_no_stack():
    y = X
    for _ in range(1100):
        y = relay.negative(y)
    assert count_ops(gradient(relay.Function([X], y)))["negative.grad"] == 1100


def test_check_grad_finds_a_wrong_rule():
    function = relay.Function([X, Y], relay.exp(X) * Y)
    options = {"inputs": [np.float32([1, 2]), np.float32([3, 4])], "eps": 1e-2, "target_devices": [("llvm", tvm.cpu())]}
    with TempOpAttr("exp", "FPrimalGradient", lambda call, g: [g * call.args[0]]):
        with pytest.raises(AssertionError, match="the gradient at 'x'"):
            check_grad(function, **options)
    check_grad(function, **options)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: gradient(X), "must be a Relay function"),
        (lambda: gradient(relay.Function([X], X), mode="forward"), "unknown mode"),
        (lambda: gradient(relay.Function([X], Y)), "'y' is not a parameter"),
        (lambda: gradient(relay.Function([X], relay.GlobalVar("f")(X))), "give its module as `mod`"),
        (lambda: gradient(relay.Function([X], relay.Function([Y], X))), "a function or a reference can't be"),
        (lambda: gradient(relay.Function([n := relay.var("n", "int32")], n * n)), "only floats have gradients"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises(tvm.TVMError, match=message):
        attempt()


@pytest.mark.slow
def test_training_follows_pytorch_for_twenty_steps():
    torch = pytest.importorskip("torch")
    F, rng = torch.nn.functional, np.random.default_rng(0)
    shapes = {"conv": (8, 3, 3, 3), "bias": (8,), "deep": (8, 1, 3, 3), "down": (16, 8, 3, 3), "gamma": (16,)}
    shapes |= {"beta": (16,), "dense": (5, 16)}
    values = {name: (rng.standard_normal(shape) * 0.3).astype("float32") for name, shape in shapes.items()}
    images, labels = rng.standard_normal((12, 3, 12, 12), "float32"), rng.integers(0, 5, 12)

    w = {name: relay.var(name, shape=shape) for name, shape in shapes.items()}
    y = nn.max_pool2d(
        nn.relu(nn.bias_add(nn.conv2d(data := relay.var("data", shape=images.shape), w["conv"], padding=1), w["bias"])),
        2,
        2,
    )
    y = relay.tanh(nn.conv2d(y + nn.conv2d(y, w["deep"], padding=1, groups=8), w["down"], strides=2))
    y = nn.dense(nn.layer_norm(nn.batch_flatten(nn.global_avg_pool2d(y)), w["gamma"], w["beta"]), w["dense"])
    loss = nn.cross_entropy_with_logits(nn.log_softmax(y), C(np.eye(5, dtype="float32")[labels]))
    step = relay.create_executor().evaluate(gradient(relay.Function([data, *w.values()], loss)))

    t = {name: torch.tensor(value, requires_grad=True) for name, value in values.items()}
    optimiser, ours, theirs = torch.optim.SGD(t.values(), lr=0.1), [], []
    for _ in range(20):
        loss, (_, *gradients) = step(images, *values.values())
        values = {name: value - 0.1 * g.numpy() for (name, value), g in zip(values.items(), gradients, strict=True)}
        ours.append(float(loss.numpy()))

        y = F.max_pool2d(F.relu(F.conv2d(torch.tensor(images), t["conv"], t["bias"], padding=1)), 2)
        y = torch.tanh(F.conv2d(y + F.conv2d(y, t["deep"], padding=1, groups=8), t["down"], stride=2))
        y = F.linear(F.layer_norm(y.mean((2, 3)), (16,), t["gamma"], t["beta"]), t["dense"])
        optimiser.zero_grad()
        (loss := F.cross_entropy(y, torch.tensor(labels))).backward()
        optimiser.step()
        theirs.append(loss.item())
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
    assert ours[-1] < 0.7 * ours[0]
