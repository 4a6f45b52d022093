"""Passes that change a module's structure must keep its values. Each test compiles all its versions as one program."""

import warnings

import numpy as np
import pytest

import tvm
from tvm import relay
from tvm.relay import dataflow_pattern as dp
from tvm.relay import nn
from tvm.relay import transform as T
from tvm.relay.testing import count_ops, run_infer_type, run_opt_pass
from tvm.relay.transform import suffixes

RANDOM = np.random.default_rng(0)


def weights(*shape):
    return relay.const(RANDOM.uniform(0.5, 1.5, shape).astype("float32"))


def rewritten(expr, *steps, **options):
    with tvm.transform.PassContext(opt_level=4, **options):
        return tvm.transform.Sequential(steps)(expr if isinstance(expr, tvm.IRModule) else tvm.IRModule.from_expr(expr))


def flat(result):
    return [result.numpy()] if hasattr(result, "numpy") else [each for field in result for each in flat(field)]


def assert_agree(functions, *inputs, others=None, tolerance=1e-5):
    params = [relay.var(f"in{n}", shape=x.shape, dtype=str(x.dtype)) for n, x in enumerate(inputs)]
    main = relay.Function(params, relay.Tuple([function(*params) for function in functions]))
    first, *rest = relay.create_executor("vm", tvm.IRModule.from_expr(main, others)).evaluate()(*inputs)
    for result in rest:
        for got, wanted in zip(flat(result), flat(first), strict=True):
            assert got.shape == wanted.shape
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
    return flat(first)


def data(*shape):
    return RANDOM.standard_normal(shape).astype("float32")


@pytest.mark.slow
def test_operators_follow_another_layout():
    """All sizes are equal, so that a wrong axis is no type error."""
    x = relay.var("x", shape=(4, 4, 4, 4))
    y = nn.conv2d(x, weights(4, 4, 1, 1))
    results = [
        nn.batch_norm(y * weights(4, 1, 4) + weights(4), *(weights(4) for _ in range(4)))[0],
        relay.argmax(y, (1, 3)),
        relay.variance(y, (0, -1)) + relay.sum(y, (0, 2)),
        y + relay.mean(y, (2, 3), exclude=True),
        relay.split(relay.concatenate([y, -y], 1), 2, 1)[1] * weights(1, 1, 4, 4),
        relay.strided_slice(nn.pad(y, ((0, 0), (0, 0), (1, 0), (0, 2))), [1, 0, -1], [3, 3, 0], [1, 2, -1]),
        nn.max_pool2d(relay.transpose(y, (0, 2, 3, 1)), 2) + relay.squeeze(relay.max(y, (0, 2, 3), True), [0]),
    ]
    function = relay.Function([x], relay.Tuple(results))
    layouts = ["NHWC", "default"], ["NCHW2c", "OIHW"]
    versions = [rewritten(function, T.ConvertLayout({"nn.conv2d": each}))["main"] for each in layouts]
    assert [version.body[3].attrs.src_layout for version in versions] == ["NHWC", "NCHW2c"]
    assert_agree([function, *versions], data(4, 4, 4, 4), tolerance=1e-4)


def test_a_transposed_kernel_keeps_its_meaning():
    x = relay.var("x", shape=(1, 2, 1, 1, 2))
    function = relay.Function([x], nn.conv3d_transpose(x, weights(2, 2, 1, 1, 1), kernel_layout="OIDHW"))
    step = T.ConvertLayout({"nn.conv3d_transpose": ["NDHWC", "default"]})
    assert_agree([function, rewritten(function, step)["main"]], data(1, 2, 1, 1, 2))


@pytest.mark.slow
def test_weights_take_in_scales_padding_and_siblings():
    x = relay.var("x", shape=(1, 2, 4, 4))
    padded = nn.pad(nn.relu(x * weights(2, 1, 1)), ((0, 0), (0, 0), (1, 0), (0, 2)))
    scaled = nn.relu(nn.conv2d(padded, weights(2, 2, 2, 2)) + weights(2, 1, 1)) * weights(2, 1, 1)
    negated = nn.relu(nn.conv2d(-x, weights(2, 2, 1, 1))) * relay.const(-2.0)
    rows = relay.reshape(x, (8, 4))
    siblings = [nn.conv2d(x, weights(n, 2, 1, 1)) for n in (1, 2, 3)] + [nn.dense(rows, weights(3, 4)) for _ in "abc"]
    function = relay.Function([x], relay.Tuple([scaled, negated, *siblings]))
    after = rewritten(function, T.FoldExplicitPadding(), T.FoldScaleAxis(), T.BatchingOps())["main"]
    counts = count_ops(after)
    assert [counts[name] for name in ("nn.pad", "multiply", "nn.conv2d", "nn.dense")] == [0, 1, 3, 0]
    assert_agree([function, after], data(1, 2, 4, 4))


def test_simplifying_keeps_signed_zeros_and_narrowing_casts():
    x = relay.var("x", shape=(2, 3))
    for kept in (x + relay.const(0.0), x * relay.const(0.0), x.astype("float16").astype("float32")):
        assert tvm.ir.structural_equal(run_opt_pass(kept, T.SimplifyExpr()), run_infer_type(kept))
    for same in (x * relay.ones_like(x), x - relay.const(0.0), x.astype("float64").astype("float32")):
        assert run_opt_pass(relay.transpose(relay.transpose(same)), T.SimplifyExpr()) is x


def control_flow():
    """Recursion, a closure, a shared value, and a reference whose reads and writes must keep their order."""
    x, n, total = relay.var("x", shape=(2,)), relay.var("n", "int32"), relay.var("total", shape=(2,))
    loop, cell, first, ignored, y = map(relay.var, ("loop", "cell", "first", "ignored", "y"))
    shared = relay.exp(x)
    step = relay.If(relay.equal(n, relay.const(0)), total, loop(n - relay.const(1), total * shared + x))
    result = relay.If(relay.sum(x) > relay.const(0.0), first + relay.RefRead(cell), first * relay.RefRead(cell))
    write = relay.RefWrite(cell, loop(relay.const(3), relay.Function([y], y - shared)(x)))
    for var, value in [(ignored, write), (first, relay.RefRead(cell)), (cell, relay.RefCreate(x))]:
        result = relay.Let(var, value, result)
    return relay.Function([x], relay.Let(loop, relay.Function([n, total], step, total.type_annotation), result))


@pytest.mark.slow
def test_passes_keep_recursion_and_references():
    function, given = control_flow(), np.float32([0.5, -0.25])
    steps = [
        [T.ToANormalForm(), T.DeadCodeElimination(inline_once=True), T.FuseOps()],
        [T.ToANormalForm(), T.ToGraphNormalForm(), T.EliminateCommonSubexpr(), T.ToBasicBlockNormalForm()],
        [T.PartialEvaluate(), T.FoldConstant(), T.FuseOps(0), T.DefuseOps()],
    ]
    lifted = rewritten(function, T.LambdaLift())
    assert len(lifted.functions) == 3
    others = {name: each for name, each in lifted.by_name.items() if name != "main"}
    versions = [rewritten(function, *each)["main"] for each in steps]
    (result,) = assert_agree([function, lifted["main"], *versions], given, others=others)
    total = given - np.exp(given)
    for _ in range(3):
        total = total * np.exp(given) + given
    np.testing.assert_allclose(result, given + total, rtol=1e-5)


def test_effects_in_operands_are_neither_dropped_nor_moved():
    x, y, cell = relay.var("x", shape=(2,)), relay.var("y", shape=(2,)), relay.var("cell")

    def doubling(result):
        return relay.Let(relay.var("_"), relay.RefWrite(cell, relay.RefRead(cell) * relay.const(2.0)), result)

    double, read = relay.var("double"), relay.RefRead(cell)
    results = [
        relay.TupleGetItem(relay.Tuple([doubling(x), x]), 1),
        relay.zeros_like(doubling(x)) + relay.ndarray_size(doubling(x)).astype("float32"),
        relay.RefRead(cell) + relay.exp(doubling(x)) * x,
        relay.Let(double, relay.Function([y], doubling(y)), double(x) + double(x)),
        relay.Let(relay.var("dead"), read, doubling(read)),
        relay.If(relay.const(True), x, doubling(x)),
        relay.RefRead(cell),
    ]
    function = relay.Function([x], relay.Let(cell, relay.RefCreate(x), relay.Tuple(results)))
    a, b, c = (dp.wildcard() for _ in range(3))
    patterns = T.MergeComposite([("fma", a * b + c), ("if", dp.is_if(a, b, c)), ("let", dp.is_let(a, b, c))])
    steps = T.FoldConstant(), T.SimplifyExpr(), T.FuseOps(), T.PartialEvaluate(), T.DeadCodeElimination(), patterns
    versions = [rewritten(function, step)["main"] for step in steps]
    results = assert_agree([function, *versions, T.un_cps(T.to_cps(function))], np.float32([1, -2]))
    assert [results[4].tolist(), results[6].tolist()] == [[64, -128], [128, -256]]


def test_a_read_that_a_closure_shares_happens_before_it_is_made():
    x, y = relay.var("x", shape=(1,)), relay.var("y", shape=(1,))
    cell, closure = relay.var("cell"), relay.var("closure")
    read = relay.RefRead(cell)
    body = relay.Let(relay.var("_"), relay.RefWrite(cell, x * relay.const(10.0)), closure(x) + read)
    body = relay.Let(cell, relay.RefCreate(x), relay.Let(closure, relay.Function([y], y + read), body))
    assert assert_agree([relay.Function([x], body)], np.float32([1])) == [3]


def test_a_dead_branch_needs_no_types():
    x, y = relay.var("x", shape=(2,)), relay.var("y", shape=(2,))
    v = relay.var("v")
    dead = relay.Let(v, relay.exp(x), relay.Function([y], y + v)(-v))
    function = relay.Function([x], relay.If(relay.const(True), -x, dead))
    assert_agree([function, *(rewritten(function, step)["main"] for step in (T.FuseOps(), T.LambdaLift()))], data(2))


def test_continuations():
    x, y = relay.var("x", shape=(2,)), relay.var("y", shape=(2,))
    mod = tvm.IRModule({"square": relay.Function([y], y * y)})
    square = mod.get_global_var("square")
    function = relay.Function([x], relay.If(relay.sum(x) > relay.const(0.0), square(x) + x, -x) * square(-x))
    continued = T.to_cps(function, mod)
    assert len(continued.params) == len(mod["square_cps"].params) == 2
    assert_agree([function, T.un_cps(continued)], np.float32([3, -2]), others=mod.by_name)


def test_a_function_that_is_called_with_two_sizes_keeps_asking_for_them():
    x, y = relay.var("x", shape=(2,)), relay.var("y", shape=(relay.Any(),))
    size = relay.Function([y], relay.shape_of(-y))
    function = relay.Function([x], relay.Tuple([size(x), size(relay.concatenate([x, x], 0))]))
    assert_agree([function, rewritten(function, T.FoldConstant())["main"]], data(2))


def test_mixed_precision_through_branches_and_functions():
    x, y, v = relay.var("x", shape=(2, 4)), relay.var("y", shape=(2, 4)), relay.var("v")
    mod = tvm.IRModule({"layer": relay.Function([y], nn.dense(y, weights(4, 4)))})
    branches = relay.If(relay.sum(x) > relay.const(0.0), relay.exp(v), nn.relu(v))
    mod["main"] = relay.Function([x], relay.Let(v, nn.dense(x, weights(4, 4)), mod.get_global_var("layer")(branches)))
    after = rewritten(mod, T.ToMixedPrecision())
    assert after["layer"].ret_type.dtype == "float32" and after["layer"].body.args[0].checked_type.dtype == "float16"
    after = after.replace_global_vars({"layer": "narrow"})
    others = {"layer": mod["layer"], "narrow": after["narrow"]}
    assert_agree([mod["main"], after["main"]], data(2, 4) / 4, others=others, tolerance=1e-2)


def test_an_operator_in_no_list():
    mod = tvm.IRModule.from_expr(relay.sin(relay.var("x", shape=(2,))))
    with pytest.raises(tvm.TVMError, match="registered for sin"):
        T.ToMixedPrecision(missing_op_mode=0)(mod)
    with pytest.warns(UserWarning, match="registered for sin"):
        T.ToMixedPrecision()(mod)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert T.ToMixedPrecision("bfloat16", 2)(mod)["main"].ret_type.dtype == "bfloat16"


def groups(expr, **options):
    main = rewritten(expr, T.SimplifyInference(), T.FuseOps(), **options)["main"]
    parts = []
    relay.analysis.post_order_visit(main.body, parts.append)
    return [list(count_ops(part)) for part in parts if isinstance(part, relay.Function)]


def test_fusion_shows_the_compilers_groups():
    x = relay.var("x", shape=(1, 4, 4, 2))
    for _ in range(2):
        x = nn.relu(nn.conv2d(x, weights(1, 1, 2, 2), data_layout="NHWC", kernel_layout="HWIO") + weights(2))
    y = nn.dense(nn.batch_flatten(nn.max_pool2d(x, 2, layout="NHWC")), weights(3, 18))
    layer = ["nn.conv2d", "add", "nn.relu"]
    assert sorted(groups(y)) == sorted([layer, layer, ["nn.max_pool2d"], ["nn.batch_flatten", "nn.dense"]])
    assert max(map(len, groups(y, config={"relay.FuseOps.max_depth": 2}))) == 2
    tvm.ir.assert_structural_equal(rewritten(y, T.FuseOps(), T.DefuseOps()), rewritten(y, T.InferType()))


def test_other_sizes():
    x = relay.var("x", shape=(2, 3))
    mod = tvm.IRModule.from_expr(relay.cumsum(x, 1) + relay.const(1.0))
    assert T.ChangeBatch({x: 0}, 5)(mod)["main"].ret_type.concrete_shape == (5, 3)
    flexible = T.FlexibleShapeDispatch([2, 4], auto_pad=True)(mod)
    assert flexible["main_4"].ret_type.concrete_shape == (4, 3)
    given = data(3, 3)
    result = relay.create_executor("vm", flexible).evaluate()(given)
    np.testing.assert_allclose(result.numpy(), given.cumsum(1) + 1, atol=1e-6)


def test_quantised_operators_in_plain_ones():
    x, scale, zero = relay.var("x", shape=(8,)), relay.const(0.1), relay.const(3)
    q = relay.qnn.op.quantize(x, scale, zero)
    function = relay.Function([x], relay.qnn.op.add(q, q, scale, zero, scale, zero, relay.const(0.3), zero))
    plain = rewritten(function, relay.qnn.transform.CanonicalizeOps())["main"]
    assert not any(name.startswith("qnn.") for name in count_ops(plain))
    assert_agree([function, plain], data(8), tolerance=0)


@pytest.mark.slow
def test_deep_programs():
    x = y = relay.var("x", shape=(1, 2, 2, 2))
    y = nn.conv2d(y, weights(2, 2, 1, 1))
    for _ in range(1100):
        y = -y
    steps = T.ConvertLayout({"nn.conv2d": ["NHWC", "default"]}), T.ToANormalForm(), T.ToGraphNormalForm()
    mod = tvm.IRModule.from_expr(relay.Function([x], y))
    for step in steps:
        mod = step(mod)
    assert count_ops(mod["main"]) == {"layout_transform": 3, "nn.conv2d": 1, "negative": 1100}


@pytest.mark.slow
def test_convolutions_in_other_forms():
    x = relay.var("x", shape=(4, 4, 4, 4))
    pruned = RANDOM.uniform(0.5, 1.5, (4, 4, 3, 3)).astype("float32")
    pruned[:2, 1:] = pruned[2:, :3] = 0
    narrow, image = pruned[:, :, :1, :1], {"data_layout": "NHWC", "kernel_layout": "HWIO"}
    spread = nn.space_to_batch_nd(x, (2, 2), ((2, 2), (2, 2)))
    atrous = nn.batch_to_space_nd(nn.conv2d(spread, weights(3, 3, 4, 2), **image), (2, 2), ((0, 0), (0, 0)))
    cases = [
        (nn.conv2d(x, relay.const(narrow)), T.Conv2dToSparse2("NCHW", 1, (2, 1), 0.4), "nn.sparse_conv2d"),
        (nn.conv2d(x, relay.const(narrow.T), **image), T.Conv2dToSparse2("NHWC", 1, (2, 2), 0.4), "nn.sparse_conv2d"),
        (
            nn.conv2d(x, relay.const(pruned), padding=1),
            T.Conv2dToSparse2("NCHW", 3, (2, 1), 0.4),
            "nn.sparse_conv2d",
        ),
        (
            nn.conv2d(x, relay.const(pruned.transpose(2, 3, 1, 0)), padding=1, **image),
            T.Conv2dToSparse2("NHWC", 3, (2, 1), 0.4),
            "nn.sparse_conv2d",
        ),
        (
            nn.conv2d(x, relay.const(pruned)),
            T.ConvertLayout({"nn.conv2d": ["NCHW2c", "OIHW2i2o"]}),
            "nn.contrib_conv2d_NCHWc",
        ),
        (atrous, T.FlattenAtrousConv(), "nn.conv2d"),
    ]
    after = [rewritten(relay.Function([x], expr), step)["main"] for expr, step, _ in cases]
    assert [set(count_ops(each)) - {"layout_transform"} for each in after] == [{name} for *_, name in cases]
    functions = [relay.Function([x], relay.Tuple(each)) for each in ([c[0] for c in cases], [f.body for f in after])]
    assert_agree(functions, data(4, 4, 4, 4), tolerance=1e-4)


def test_split_arguments_and_recast():
    x = relay.var("x", shape=(2, 2))
    function = relay.Function([x], nn.dense(relay.concatenate([x, -x, x * x, x + x, x], 0), weights(3, 2)))
    split, wide = rewritten(function, T.SplitArgs(4))["main"], T.recast(function, "float64", "float64", ["nn.dense"])
    assert count_ops(split)["concatenate"] == 2 and count_ops(wide)["cast"] == 3
    assert_agree([function, split, wide], data(2, 2))


def test_spans():
    shared = relay.exp(relay.var("x", shape=(2,)))
    annotated = T.AnnotateSpans()(tvm.IRModule.from_expr(-shared + shared))
    body = annotated["main"].body
    assert body.args[1].span.line < body.args[0].span.line < body.span.line
    assert suffixes.tag_suffixes(annotated)["main"].body.span.source_name.name == "GeneratedSource_PART_2"
    body = T.CapturePostDfsIndexInSpans()(annotated)["main"].body
    assert body.args[1].span.column == body.args[0].span.column == body.span.line
