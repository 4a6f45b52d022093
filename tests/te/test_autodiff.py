"""The one rule, on tensor expressions that no operator has, and the work that it leaves to do."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import ir, ops, te
from tilewright.graph import Graph, Symbol, constant, flow, graph_input
from tilewright.graph.autodiff import gradients
from tilewright.graph.constants import constant_array
from tilewright.ir import intrinsics
from tilewright.ir.traverse import nodes
from tilewright.ops.windows import Slide
from tilewright.te.evaluate import evaluate_tensors
from tilewright.te.reduction import Reduce, reduce_by
from tilewright.te.tensor import ComputeOp, operations

F64 = "float64"
rng = np.random.default_rng(0)


def check(y, values, sizes=None):
    """The whole Jacobians, against finite differences."""
    jacobians = evaluate_tensors(te.gradient(y, list(values)), values, sizes)
    for (x, value), jacobian in zip(values.items(), jacobians, strict=True):
        for at in np.ndindex(value.shape):
            step = np.zeros(value.shape)
            step[at] = 1e-6
            above, below = (evaluate_tensors([y], values | {x: value + s}, sizes)[0] for s in (step, -step))
            np.testing.assert_allclose(jacobian[(..., *at)], (above - below) / 2e-6, rtol=1e-6, atol=1e-7)


def of_ones(function, values, dtype="float32", order=1):
    x = te.placeholder((len(values),), dtype)
    y = function(x)
    for _ in range(order):
        (y,) = te.gradient(y, [x], te.compute(y.shape, lambda *i: te.const(1, dtype)))
    return evaluate_tensors([y], {x: np.array(values, dtype)})[0].tolist()


def mapped(formula):
    return lambda x: te.compute(x.shape, lambda i: formula(x[i]))


def work(tensors):
    """The most terms that any stage sums for all its elements."""

    def terms(op):
        sums = [[int(n) for _, n in node.ranges] for node in nodes(*op.body) if isinstance(node, Reduce)]
        return np.prod(op.outputs[0].shape) * max(map(np.prod, sums), default=1)

    return max(terms(op) for op in operations(tensors) if isinstance(op, ComputeOp))


def random_index(rng, variables):
    index = ir.as_index(int(rng.integers(-2, 4)))
    for var in variables:
        index = index + var * int(rng.choice([0, 0, 1, 1, -1, 2, 3, 4, -2]))
    divisor = int(rng.integers(2, 5))
    forms = [index, index, index // divisor, index % divisor, index // divisor + variables[0], ir.minimum(index, 2)]
    return [*forms, index // 2 % divisor, index * variables[-1]][rng.integers(8)]


def random_read(rng):
    x, sizes = te.placeholder(rng.integers(1, 7, 2).tolist(), F64), rng.integers(1, 5, 3).tolist()

    def element(i, j):
        ranges = [(0, sizes[2]), (-1, sizes[2]), (0, i + 1), (j, sizes[2])]
        begin, extent = ranges[rng.integers(4)]
        k = te.reduce_axis(extent, begin=begin)
        at = [random_index(rng, [i, j, k]) for _ in range(2)]
        inside = ir.all_of(*((n >= 0) & (n < size) for n, size in zip(at, x.shape, strict=True)))
        return te.sum(x[at] * ir.cast(k + 2 * i + 5, F64), k, where=inside)

    return x, te.compute(sizes[:2], element)


def test_any_index_map_is_inverted_exactly():
    """A linear map's Jacobian is its results for the unit inputs."""
    for seed in range(60):
        x, y = random_read(np.random.default_rng(seed))
        (jacobian,) = evaluate_tensors(te.gradient(y, [x]), {})
        value = rng.integers(-9, 9, x.shape).astype(F64)
        assert (np.tensordot(jacobian, value) == evaluate_tensors([y], {x: value})[0]).all(), seed


@pytest.mark.parametrize(
    ("function", "most"),
    [
        (lambda x: ops.reshape(x, shape=(3, 32, 40, 24)), 1),
        (lambda x: ops.slice_axis(ops.pad(x, widths=[(1, 2)] * 4), 2, -2, 1, -3), 3),
        (lambda x: ops.tile(x, repeats=(1, 2, 1, 3)), 6),
        (lambda x: ops.depth_to_space(x, 2), 1),
        (lambda x: ops.max_pool(x, window=[Slide(2, 2)] * 2), 1),
        (lambda x: ops.average_pool(x, window=[Slide(3, 2, 1, 1, 1)] * 2), 9),
        (lambda x: ops.conv(x, te.placeholder((8, 2, 3, 3)), window=[Slide(3, 1, 2)] * 2, groups=4), 18),
        (lambda x: ops.standardize(x, axes=(2, 3), epsilon=0.1), 1),
    ],
)
def test_the_gradient_takes_about_as_long_as_the_function(function, most):
    x = te.placeholder((5, 8, 48, 48))
    y = function(x)
    assert work(te.gradient(y, [x], te.placeholder(y.shape))) <= most * 5 * 8 * 48 * 48


def test_symbolic_sizes():
    n, m = te.size_var("n"), te.size_var("m")
    x = te.placeholder((n, m), F64)
    flat = ops.reshape(ops.tile(x, repeats=(2, 1)), shape=(-1,))
    pooled = ops.adaptive_pool(ops.reshape(flat, shape=(1, 1, m, 2 * n)), size=(2, 3), average=True)
    for y in (ops.cumsum(te.compute(flat.shape, lambda i: te.sin(flat[i])), axis=0, reverse=True), pooled):
        check(y, {x: rng.standard_normal((3, 2))}, {n: 3, m: 2})
    (back,) = te.gradient(flat, [x], te.placeholder(flat.shape, F64))
    extents = [
        extent for op in operations([back]) for axis in getattr(op, "reduce_axis", ()) for extent in [axis.extent]
    ]
    assert extents == [2]


def test_functions_that_no_operator_uses():
    a, b = te.placeholder((3,), F64), te.placeholder((3,), F64)
    formulas = [
        lambda a, b: intrinsics.exp2(a) + intrinsics.expm1(b) * intrinsics.log1p(a * a),
        lambda a, b: intrinsics.atan2(a, b) + intrinsics.copysign(a, b) + intrinsics.multiply_add(a, b, a),
        lambda a, b: ir.binary("mod", a * 9, b) + (a * 7) % b + a // b,
    ]
    y = te.compute((3,), lambda i: sum(formula(a[i], b[i]) for formula in formulas))
    check(y, {a: np.array([0.3, -1.21, 0.77]), b: np.array([-0.83, 0.52, 1.9])})


def test_reductions_that_are_nested_guarded_or_a_programs_own():
    x = te.placeholder((3, 4), F64)
    k, r = te.reduce_axis(4), te.reduce_axis(3, begin=1)
    weighted = te.comm_reducer(
        lambda a, b: (a[0] + b[0], (a[0] * a[1] + b[0] * b[1]) / (a[0] + b[0])), lambda *types: (0.0, 0.0)
    )
    hypot = te.comm_reducer(lambda a, b: te.sqrt(a * a + b * b), lambda _: 1.0)
    elements = [
        lambda i: te.sum(te.exp(x[i, k] - te.max(x[i, r] * x[0, k], r)), k),
        lambda i: te.if_then_else(i > 0, reduce_by("mul", x[i - 1, k], k, where=k != i), x[0, 0]),
        lambda i: weighted((te.exp(x[i, k]), x[2 - i, k]), k)[1],
        lambda i: hypot(x[i, r], r) * te.min(x[i, k], k, init=0.1),
    ]
    for element in elements:
        check(te.compute((3,), element), {x: rng.standard_normal((3, 4))})


def test_kinks_ties_and_zeros():
    assert of_ones(ops.relu, [0, 1, -1]) == [1, 1, 0]
    assert of_ones(ops.absolute, [0, 1, -1]) == [1, 1, -1]
    assert of_ones(ops.softplus, [0]) == [0.5]
    assert of_ones(ops.reduce_max, [0, 1, 1, -1]) == [0, 1, 0, 0]
    assert of_ones(ops.reduce_min, [np.inf, np.inf]) == [1, 0]
    assert of_ones(ops.reduce_prod, [0, 2, 3]) == [6, 0, 0]
    assert of_ones(ops.reduce_prod, [0, 2, 0]) == [0, 0, 0]
    assert of_ones(ops.reduce_prod, [0, 2, 0], order=2) == [2, 0, 2]
    assert of_ones(ops.log_softmax, [1, 1, 1, 1]) == [0, 0, 0, 0]
    assert of_ones(mapped(lambda x: te.power(x, 0.0) + te.power(0.0, x + 1)), [0]) == [0]
    np.testing.assert_allclose(of_ones(ops.sigmoid, [-200, -60, 200]), [0, np.exp(-60), 0], rtol=1e-6)


def test_a_branch_that_is_not_taken_has_no_effect():
    assert of_ones(mapped(lambda x: ir.select(x > 0, te.sqrt(x), -x)), [4, 0, -1]) == [0.25, -1, -1]
    assert of_ones(lambda x: ops.where(ops.greater(x, 0), ops.sqrt(x), x), [4, 0, -1]) == [0.25, 1, 1]
    assert np.isnan(of_ones(ops.sqrt, [-1])).all()
    squared_sine = lambda x: ops.integer_power(ops.sin(x), exponent=2)  # noqa: E731
    assert of_ones(squared_sine, [0], order=2) == [2]  # though the sine's cotangent is zero there


def test_narrow_floats_round_once():
    assert of_ones(mapped(lambda x: x / 1000 / 1000 * 1000 * 1000), [1], "float16") == [1]


def test_a_gradient_can_be_scheduled_and_built():
    n = te.size_var("n")
    x, w, head = te.placeholder((n,)), te.placeholder((3,)), te.placeholder((n // 2,))
    k = te.reduce_axis(3)
    y = te.compute((n // 2,), lambda i: te.sum(te.if_then_else(2 * i + k > 0, x[2 * i + k - 1], 0) * w[k], k))
    dx, dw = te.gradient(y, [x, w], head)
    schedule = te.create_schedule([dx, dw])
    schedule[dx].vectorize(schedule[dx].split(dx.op.axis[0], factor=4)[1])
    kernel = tw.build(schedule, [x, w, head, dx, dw])
    values = {t: rng.standard_normal(size).astype("float32") for t, size in ((x, 11), (w, 3), (head, 5))}
    arrays = [kernel.array(value) for value in (*values.values(), values[x] * 0, values[w] * 0)]
    kernel(*arrays)
    for found, expected in zip(arrays[3:], evaluate_tensors([dx, dw], values, {n: 11}), strict=True):
        np.testing.assert_allclose(found.numpy(), expected, rtol=1e-5)


def test_what_has_no_gradient_is_refused():
    x, state = te.placeholder((4,), name="x"), te.placeholder((4,))
    sums = te.scan(te.compute((1,), lambda _: x[0]), te.compute((4,), lambda t: state[t - 1] + x[t]), state)
    bits = mapped(lambda x: intrinsics.reinterpret(intrinsics.reinterpret(x, "int32") + 1, "float32"))
    for y, head, message in [
        (sums, None, "a scan or an external function"),
        (mapped(lambda x: intrinsics.call_extern("cbrtf", "float32", x, pure=True))(x), None, r"cbrtf\(\)"),
        (bits(x), None, "reinterpret"),
        (ops.cast(x, dtype="int32"), None, "whose type is int32"),
        (ops.exp(x), te.placeholder((4, 3)), r"must end in the output's, \(4,\)"),
    ]:
        with pytest.raises(tw.Error, match=message):
            te.gradient(y, [x], head)
    v = graph_input("v", "float32", (4,))
    (chosen,) = flow.branch(graph_input("c", "bool", ()), lambda: [ops.exp(v)], lambda: [v])
    with pytest.raises(tw.Error, match="through a branch"):
        gradients([chosen], [v], [v])


def backward_operators(y, inputs):
    g = graph_input("g", y.dtype, y.shape)
    graph = Graph([*inputs, g], [(x.name, d) for x, d in zip(inputs, gradients([y], [g], inputs), strict=True)])
    return [node.op.name for node in graph.nodes if node.op.kind is ops.Kind.HEAVY]


def test_a_graphs_products_and_gathers_get_their_kernels():
    x = graph_input("x", "float32", (Symbol("n", 8), 16, 32, 32))
    w, matrix = graph_input("w", "float32", (8, 16, 3, 3)), graph_input("m", "float32", (32, 10))
    ids = graph_input("ids", "int64", (100,))
    assert backward_operators(ops.matmul(x, matrix), [x, matrix]) == ["matmul", "matmul"]
    conv = ops.conv(x, w, window=[Slide(3, 2)] * 2)
    assert backward_operators(conv, [x, w]) == ["conv_transpose", "_patches", "matmul"]
    assert backward_operators(ops.take(x, ids, axis=2), [x])[-1] == "scatter_nd"
    assert backward_operators(ops.pad(x, widths=[(0, 0), (0, 0), (2, 2), (2, 2)], mode="reflect"), [x]) == [
        "scatter_nd"
    ]


def test_scatters_are_the_gathers_transposed():
    """On tensors large enough for the rule to choose a scatter. <g, f(x)> is <gradient, x> for a linear f."""
    x = constant(rng.standard_normal((2, 30, 40)))
    image, ids = ops.expand_dims(x, [0]), constant(rng.integers(-30, 30, (2, 50, 40)))
    for y in [
        ops.take(x, ops.reshape(ops.slice_axis(ids, 2, 0, 1), shape=(2, 50)), axis=1),
        ops.take_along_axis(ops.slice_axis(x, 2, 0, 4), ops.slice_axis(ids, 2, 0, 4), axis=1),
        ops.pad(ops.slice_axis(x, 2, 0, 3), widths=[(0, 0), (3, 4), (0, 0)], mode="edge"),
        ops.adaptive_pool(image, size=(7, 6), average=True),
        ops.grid_sample(image, constant(rng.uniform(-1.2, 1.2, (1, 6, 7, 2)))),
    ]:
        g = constant(rng.standard_normal(y.shape))
        (found,) = gradients([y], [g], [x])
        products = [(constant_array(a) * constant_array(b)).sum() for a, b in ((g, y), (found, x))]
        np.testing.assert_allclose(*products, rtol=1e-10)


def test_the_sign_of_zero_has_no_slope():
    x = constant([0.0, 2.0])
    assert constant_array(gradients([ops.sign(x)], [constant([1.0, 1.0])], [x])[0]).tolist() == [0, 0]


def test_of_several_updates_only_the_last_has_a_gradient():
    x, updates, ids = constant([1.0, 2, 3]), constant([4.0, 5, 6, 7]), constant([2, 0, 2])
    found = gradients([ops.scatter_along_axis(x, ids, updates)], [constant([10.0, 20, 30])], [x, updates])
    assert [constant_array(each).tolist() for each in found] == [[0, 20, 0], [0, 10, 30, 0]]
